"""Searches in subprocesses, which communicate over pipes or loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kerasrecipes import InputError
from kerasrecipes.commands.search.command import join_search
from kerasrecipes.commands.search.state import read_state
from kerasrecipes.recipe.document import dump_yaml
from kerasrecipes.system.csv_io import read_csv

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


@pytest.fixture
def start_search(tiny_recipe):
    Path("r.yaml").write_text(dump_yaml(tiny_recipe))
    coordinators = []

    def start_process(*arguments):
        command = [sys.executable, "-m", "kerasrecipes", "search", "r.yaml", "--out", "out", *arguments]
        coordinators.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return coordinators[-1]

    yield start_process
    for coordinator in coordinators:
        coordinator.kill()
        coordinator.wait()


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return value


def list_worker_pids(coordinator):
    return [int(pid) for pid in Path(f"/proc/{coordinator.pid}/task/{coordinator.pid}/children").read_text().split()]


def has_exited(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def is_listening(pid):
    rows = [row.split() for table in Path("/proc/net").glob("tcp*") for row in table.read_text().splitlines()]
    listening = {f"socket:[{row[9]}]" for row in rows if row[3] == "0A"}
    return any(Path(os.path.realpath(link)).name in listening for link in Path(f"/proc/{pid}/fd").iterdir())


def list_running_trials():
    state = read_state(Path("out"))
    return [trial for trial in state.trials if not trial.report] if state else []


@pytest.mark.slow
def test_two_workers_run_each_trial_once_when_one_is_killed(start_search):
    coordinator = start_search("--workers", "2", "search.trials=8")
    wait_until(lambda: len(list_running_trials()) == 2)
    workers = list_worker_pids(coordinator)
    assert not any(map(is_listening, [coordinator.pid, *workers]))
    os.kill(workers[0], signal.SIGKILL)
    output, stderr = coordinator.communicate(timeout=180)
    assert coordinator.returncode == 0, stderr
    assert output.startswith("8 trials\n") and stderr.count("will run again") == 1
    assert sorted(map(int, re.findall(r"Trial (\d)/8", stderr))) == list(range(1, 9))
    rows = read_csv(Path("out/trials.csv"))
    assert [row["status"] for row in rows] == ["completed"] * 8
    assert len({row["training.learning_rate"] for row in rows}) == 8
    assert all(map(has_exited, workers))


@pytest.mark.parametrize(("stop_signal", "exit_code"), [(signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)])
@pytest.mark.slow
def test_workers_exit_with_their_coordinator(start_search, stop_signal, exit_code):
    coordinator = start_search("--workers", "2")
    wait_until(lambda: len(list_worker_pids(coordinator)) == 2)
    workers = list_worker_pids(coordinator)
    coordinator.send_signal(stop_signal)
    assert coordinator.wait() == exit_code
    wait_until(lambda: all(map(has_exited, workers)))


@pytest.mark.slow
def test_remote_worker_joins_only_with_the_secret_and_the_same_data(start_search, tiny_recipe, monkeypatch):
    monkeypatch.delenv("KERASRECIPES_SECRET", raising=False)
    coordinator = start_search("--workers", "0", "--listen", "127.0.0.1:0")
    line = next(line for line in coordinator.stderr if "Listening" in line)
    address, port, secret = re.search(r"(127\.0\.0\.1:(\d+)).*SECRET=(\w+)", line).groups()
    assert is_listening(coordinator.pid)
    with (
        socket.create_connection(("127.0.0.1", port)) as stalled,
        socket.create_connection(("127.0.0.1", port)) as malformed,
    ):
        stalled.sendall(b"\0\0")
        malformed.sendall(b"GET / HTTP/1.1\r\n\r\n")
        with pytest.raises(InputError, match="Expected the secret"):
            join_search(tiny_recipe, address=address)
        with pytest.raises(InputError, match="Authentication failed"):
            join_search(tiny_recipe, address=address, secret="wrong")
        with pytest.raises(InputError, match="Dataset fingerprint mismatch"):
            join_search(tiny_recipe, {"data.split.seed": 1}, address=address, secret=secret)
        monkeypatch.setenv("KERASRECIPES_SECRET", secret)
        trials = join_search(tiny_recipe, address=address)
        assert coordinator.wait(timeout=180) == 0
    assert trials == read_state(Path("out")).trials and len(trials) == 3
