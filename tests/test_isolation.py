"""A run needs no network, bad input needs little memory, and stored files never run code."""

import os
import resource
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import keras
import pytest

import kerasrecipes
from kerasrecipes import InputError
from kerasrecipes.models.builder import build_seeded_backbone
from kerasrecipes.models.saved_model import load_model

pytestmark = pytest.mark.usefixtures("in_tmp_path")

AUDITED_SCRIPT = """
import runpy, sys
def log_network_event(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        print("NETWORK", event, arguments, file=sys.stderr)
sys.addaudithook(log_network_event)
runpy.run_module("kerasrecipes", run_name="__main__")
"""


@pytest.mark.slow
def test_run_with_cached_weights_makes_no_network_call(photos):
    Path("recipe.yaml").write_text(
        "data: {folder: photos, image_size: 32}\nmodel: {backbone: mobilenet_v3_small}\ntraining: {epochs: 1}"
    )
    build_seeded_backbone(kerasrecipes.load_recipe("recipe.yaml"))
    unshare_command = ["unshare", "--net", "--map-root-user"]
    can_isolate = (
        shutil.which("unshare") and subprocess.run([*unshare_command, "true"], capture_output=True).returncode == 0
    )
    command = [*(unshare_command if can_isolate else []), sys.executable, "-c", AUDITED_SCRIPT, "run", "recipe.yaml"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "NETWORK" not in process.stderr, process.stderr


def create_huge_png():
    def create_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    header = create_chunk(b"IHDR", struct.pack(">IIBBBBB", 60_000, 60_000, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n" + header + create_chunk(b"IDAT", zlib.compress(bytes(10**6))) + create_chunk(b"IEND", b"")
    )


def limit_memory_and_cpu_time():
    resource.setrlimit(resource.RLIMIT_DATA, (500_000_000,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (20,) * 2)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30))
WIDE_SUITE = "runs: [{recipe: quickstart, vary: {" + "".join(f"k{n}: [1, 2], " for n in range(60)) + "}}]"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory differently")
@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("run", ALIASES, "once aliases are expanded"),
        ("run", "a: &a [*a]", "nested more than"),
        ("run", "a: " + "[" * 5000, "nested more than"),
        ("run", "#" * 10**7, "larger than the limit"),
        ("run", "extends: [input.yaml]", "extending itself"),
        ("run", "extends: [" + "quickstart, " * 999 + "]", "at most 32 files"),
        ("run", "data: {folder: huge}", "pixels"),
        ("benchmark", WIDE_SUITE, "limit of 1,000 runs"),
    ],
    ids=["aliases", "alias cycle", "depth", "size", "extends cycle", "extends count", "pixels", "suite"],
)
def test_input_past_a_limit_is_rejected_within_resource_limits(command, text, message):
    Path("input.yaml").write_text(text)
    for name in "ab":
        Path("huge", name).mkdir(parents=True)
        Path("huge", name, "1.png").write_bytes(create_huge_png())
    process = subprocess.run(
        [sys.executable, "-m", "kerasrecipes", command, "input.yaml"],
        capture_output=True,
        text=True,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # each thread reserves memory
        preexec_fn=limit_memory_and_cpu_time,
    )
    assert process.returncode == 2, process.stderr
    assert message in process.stderr, process.stderr


def test_model_file_with_a_lambda_layer_is_rejected():
    keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: [Path("ran").touch(), x][1])]).save("a.keras")
    Path("ran").unlink()
    with pytest.raises(InputError, match="Can't load"):
        load_model(Path("a.keras"))
    assert not Path("ran").exists()
