"""Each backend trains, fine-tunes and resumes in a process of its own. TensorFlow then loads and exports its runs."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from run_helpers import assert_same_weights

import kerasrecipes
from kerasrecipes import backends
from kerasrecipes.inference.heatmaps import create_gradient_explainer
from kerasrecipes.system import hardware
from kerasrecipes.system.csv_io import read_csv

SCRIPT = """
import contextlib
import numpy as np
import run_helpers, kerasrecipes
from kerasrecipes.inference.heatmaps import create_gradient_explainer

kerasrecipes.run("default.yaml", {"training.epochs": 10, "training.precision": "bfloat16"}, out="default")
kerasrecipes.run("stopped.yaml", out="uninterrupted")
with contextlib.suppress(KeyboardInterrupt):
    kerasrecipes.run("stopped.yaml", out="resumed", callbacks=[run_helpers.Interrupt(4)])
kerasrecipes.run("stopped.yaml", out="resumed")
student = kerasrecipes.load("runs/student")
explain = create_gradient_explainer(student.model, student.task)
np.save("heat.npy", explain(np.load("pixels.npy"), np.arange(3)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_runs_of_another_backend_resume_and_export(backend, tmp_path, in_tmp_path):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"the {backend} extra is not installed")
    tests_directory = Path(__file__).parent
    shutil.unpack_archive(tests_directory / "stored/format2.tar.xz", tmp_path, filter="data")
    np.save("pixels.npy", pixels := np.random.default_rng(0).integers(0, 256, (3, 12, 12, 3), np.uint8))
    environment = os.environ | {"KERAS_BACKEND": backend, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (tests_directory, tests_directory.parent)))
    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]

    assert "Resuming phase top" in process.stderr
    assert_same_weights(kerasrecipes.load("resumed"), kerasrecipes.load("uninterrupted"), 1e-6)
    run = kerasrecipes.load("default")
    assert backend in run.result.versions
    assert run.result.phases[0].precision.frozen == "bfloat16"
    assert run.result.test.accuracy > 0.8
    labels = {Path(prediction.path).resolve(): prediction.label for prediction in run.predict("photos")}
    test_rows = [row for row in read_csv(run.folder / "predictions.csv") if row["split"] == "test"]
    assert [row["predicted"] for row in test_rows] == [labels[Path(row["path"])] for row in test_rows]
    assert run.result.cross_validation.accuracy > 0.8
    assert kerasrecipes.export("uninterrupted", "litert").difference < 1e-4
    student = kerasrecipes.load("runs/student")
    expected_heat = create_gradient_explainer(student.model, student.task)(pixels, np.arange(3))
    np.testing.assert_allclose(np.load("heat.npy"), expected_heat, atol=1e-4)


@pytest.mark.parametrize(("compute_capability", "expected"), [(7, []), (8, ["bfloat16"])])
def test_a_gpu_uses_bfloat16_from_ampere_on(monkeypatch, compute_capability, expected):
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)
    monkeypatch.setattr(backends.get_backend(), "get_compute_capability", lambda: compute_capability)
    assert backends.get_fast_precisions() == expected
