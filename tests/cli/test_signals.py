"""Runs that are stopped by signals. KERASRECIPES_KILLS sets the number of seeded stop times."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import kerasrecipes
from kerasrecipes.cli import main

RECIPE = """\
data: {folder: ../photos, image_size: 32}
augment: {rotation: 15}
model: {backbone: mobilenet_v3_small}
training: {batch_size: 8, precision: float32, monitor: loss}
phases:
  head: {epochs: 12, augment: false, learning_rate: 1e-7}
  top: {unfreeze: 2%, epochs: 12, learning_rate: 1e-3, schedule: cosine}
"""
SIGNALS = (signal.SIGINT, signal.SIGKILL, signal.SIGTERM, signal.SIGKILL)
# Each stage of a run, by the files that exist once it has begun.
STAGES = {
    "features": ("run/.work", 1),
    "first phase": ("cache/features/*/[!.]*.shard", 3),  # the scan writes two
    "between phases": ("run/.work/[!.]*.npz", 1),
    "second phase": ("run/.work/[!.]*.npz", 2),
    "saving": ("run/*model.keras", 1),
    "finished": ("run/result.json", 1),
}
STOP_STAGES = ("second phase", "saving", "features", "between phases", "first phase")


def start_run(directory):
    directory.mkdir(exist_ok=True)
    (directory / "recipe.yaml").write_text(RECIPE)
    return subprocess.Popen(
        [sys.executable, "-m", "kerasrecipes", "run", "recipe.yaml", "--out", "run"],
        cwd=directory,
        env=os.environ | {"KERASRECIPES_CACHE": "cache"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores it
    )


def wait_for_stage(process, directory, stage):
    pattern, count = STAGES[stage]
    while process.poll() is None and len(list(directory.glob(pattern))) < count:
        time.sleep(0.02)
    return time.monotonic()


def finish_run(directory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERASRECIPES_CACHE", str(directory / "cache"))
        return kerasrecipes.run(directory / "recipe.yaml", out=directory / "run").model.get_weights()


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory, write_photos):
    """The root directory, the weights of an uninterrupted run, and the duration of each of its stages."""
    root = tmp_path_factory.mktemp("signals")
    write_photos(root / "photos")
    process = start_run(root / "uninterrupted")
    start_times = [wait_for_stage(process, root / "uninterrupted", stage) for stage in STAGES]
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    weights = finish_run(root / "uninterrupted")
    assert (
        kerasrecipes.load(root / "uninterrupted/run").result.kept_phase == "top"
    )  # otherwise resuming it has no effect on the weights
    return root, weights, dict(zip(STAGES, np.diff(start_times), strict=False))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("KERASRECIPES_KILLS", 2))))
def test_stopped_run_resumes_to_the_weights_of_an_uninterrupted_one(reference_run, seed):
    root, expected, durations = reference_run
    directory, stage, stop_signal = root / str(seed), STOP_STAGES[seed % 5], SIGNALS[seed % 4]
    process = start_run(directory)
    try:
        wait_for_stage(process, directory, stage)
        time.sleep(random.Random(seed).random() * durations[stage])
        process.send_signal(stop_signal)
        output = process.communicate(timeout=120)[0]
    finally:
        process.kill()
    finished = Path(directory, "run/result.json").exists()
    print(f"{stop_signal.name} in {stage} left {sorted(path.name for path in directory.glob('run/**/*.*'))}")
    if stop_signal != signal.SIGKILL and not finished:
        assert process.returncode == 130 and "same command again" in output and "Traceback" not in output, output
    for actual_weight, expected_weight in zip(finish_run(directory), expected, strict=True):
        np.testing.assert_array_equal(actual_weight, expected_weight)


def test_interrupt_that_a_library_converts_to_another_exception_exits_130(monkeypatch):
    def convert_interrupt():
        try:
            signal.raise_signal(signal.SIGTERM)
        except KeyboardInterrupt:
            raise SystemError("bad argument to internal function") from None

    monkeypatch.setattr(kerasrecipes, "cache_usage", convert_interrupt, raising=False)
    result = CliRunner().invoke(main, ["cache"])
    assert result.exit_code == 130 and "same command again" in result.stderr
