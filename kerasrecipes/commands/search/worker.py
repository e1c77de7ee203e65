"""A worker, which requests, runs and reports trials in a loop. The coordinator starts local ones with `python -m`."""

import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import version
from multiprocessing import AuthenticationError
from pathlib import Path

from kerasrecipes.backends.defaults import import_keras
from kerasrecipes.commands.search import protocol
from kerasrecipes.commands.search.protocol import CONNECTION_ERRORS, Channel, Reply, Request, WorkerConfig
from kerasrecipes.commands.search.results import describe_trial
from kerasrecipes.commands.search.state import Trial
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.errors import InputError, KerasRecipesError
from kerasrecipes.models.training_code import list_unavailable_code
from kerasrecipes.system.environment import tune_process
from kerasrecipes.system.progress import log_info, suppress_progress
from kerasrecipes.system.user_modules import import_from_directory
from kerasrecipes.training.recipe_loader import load_recipe

RETRY_INTERVAL_SECONDS = 0.2
HEARTBEAT_INTERVAL_SECONDS = 1
IO_ERROR_EXIT_CODE = 74  # EX_IOERR: a full disk, for example, which is not a failure of the trial


def join_coordinator(dataset: Dataset, address: str, secret: str) -> list[Trial]:
    """Run trials for the coordinator at `address`, with a temporary checkpoint directory."""
    with _wrap_connection_errors():
        try:
            channel = protocol.authenticate(_connect(address), secret, is_coordinator=False)
        except AuthenticationError:
            raise InputError(f"Authentication failed at {address}. Give the secret that the search printed.") from None
    with closing(channel), tempfile.TemporaryDirectory(prefix="kerasrecipes-") as directory:
        threading.Thread(target=_send_heartbeats, args=[channel], daemon=True).start()
        with _wrap_connection_errors():
            config = channel.receive(WorkerConfig)
        return _run_trials(channel, config, dataset, Path(directory), prune=True)


def _connect(address: str) -> socket.socket:
    """Connect to `address`, with retries for a coordinator that is still starting."""
    host_and_port, timeout = protocol.parse_address("join", address), protocol.SOCKET_TIMEOUT_SECONDS
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(ConnectionRefusedError):
            return socket.create_connection(host_and_port, timeout)
        time.sleep(RETRY_INTERVAL_SECONDS)
    raise ConnectionRefusedError(f"nothing listens at {address}")


@contextmanager
def _wrap_connection_errors() -> Iterator[None]:
    try:
        yield
    except (AssertionError, *CONNECTION_ERRORS) as error:
        raise KerasRecipesError(f"No response from the search: {error}. Check that it runs with --listen.") from None


def _send_heartbeats(channel: Channel) -> None:
    """Send heartbeats until the coordinator exits or `channel` is closed."""
    with suppress(*CONNECTION_ERRORS):
        while True:
            channel.send_bytes(b"")
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)


def _run_trials(
    channel: Channel, config: WorkerConfig, dataset: Dataset, directory: Path, *, prune: bool
) -> list[Trial]:
    """Run trials until the search is finished."""
    if config.version != (local_version := version("kerasrecipes")):
        raise InputError(f"The search expects kerasrecipes {config.version}, got {local_version}.")
    if config.data_fingerprint != dataset.fingerprint:
        raise InputError(
            f"Dataset fingerprint mismatch: expected {config.data_fingerprint}, got {dataset.fingerprint}. "
            "Check that data.folder and data.split give the search's images, labels and splits."
        )
    if unavailable := list_unavailable_code(config.training_code):
        raise InputError(
            f"The search's {', '.join(unavailable)} is not registered here, or has other code. Give --import MODULE."
        )
    import_keras()
    from kerasrecipes.commands.search.checkpoints import CheckpointStore
    from kerasrecipes.commands.search.datasets import create_trial_datasets
    from kerasrecipes.commands.search.runner import TrialRunner

    datasets = create_trial_datasets(load_recipe(config.recipe), dataset, config.folds, config.seed)
    checkpoints, runner = CheckpointStore(directory, datasets), TrialRunner(datasets, directory)
    finished_trials: list[Trial] = []
    request = Request()
    while not (reply := _request_trial(channel, request)).finished:
        if (trial := reply.trial) is None:
            request = Request()
            time.sleep(RETRY_INTERVAL_SECONDS)
            continue
        with suppress_progress(bool(finished_trials)):
            (trial.report,) = runner.run_trials([trial.recipe])
        request = Request(reports={trial.number: trial.report})
        log_info(f"Trial {trial.number}: {describe_trial(trial, trial.recipe['training']['monitor'])}")
        finished_trials.append(trial)
        if prune:
            checkpoints.prune(finished_trials)
    return finished_trials


def _request_trial(channel: Channel, request: Request) -> Reply:
    with _wrap_connection_errors():
        channel.send(request)
        return channel.receive(Reply)


def main() -> None:
    """Run trials for the coordinator on standard input and output.

    `sys.argv[1]` is its checkpoint directory. The name and the directory of each module to import follow.
    """
    tune_process()
    channel = Channel(sys.stdin.buffer, os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # keeps libraries' output out of the message stream

    def exit_on_disconnect() -> None:
        # The pipe breaks however the coordinator exits. A reading thread would hang SciPy's import on Windows.
        _send_heartbeats(channel)
        os._exit(1)

    threading.Thread(target=exit_on_disconnect, daemon=True).start()
    try:
        with _wrap_connection_errors():
            config = channel.receive(WorkerConfig)
        for name, directory in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
            import_from_directory(name, Path(directory))
        with suppress_progress():
            _run_trials(channel, config, open_dataset(load_recipe(config.recipe)), Path(sys.argv[1]), prune=False)
    except (KerasRecipesError, OSError) as error:
        log_info(f"A worker stopped: {error}")
        os._exit(IO_ERROR_EXIT_CODE if isinstance(error, OSError) else 1)  # the status is set before the pipe closes


if __name__ == "__main__":
    main()
