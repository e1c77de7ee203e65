"""Predicting starts without TensorFlow, and never from a file that differs from model.keras."""

import subprocess
import sys

import pytest

import kerasrecipes

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def predict_red_probabilities(directory, photos):
    return [prediction.probabilities["red"] for prediction in kerasrecipes.load(directory).predict(photos)]


def test_predict_imports_no_large_library(scratch, photos):
    kerasrecipes.run(scratch, out="run")
    command = [sys.executable, "-X", "importtime", "-m", "kerasrecipes", "predict", "run", photos / "red/0.png"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert len(process.stdout.splitlines()) == 2
    assert "numpy" in imported
    assert not imported & {"keras", "tensorflow", "scipy", "sklearn", "matplotlib"}


def test_litert_copy_is_ignored_if_damaged_missing_or_stale(scratch, photos):
    run = kerasrecipes.run(scratch, out="run")
    expected, litert_path = predict_red_probabilities("run", photos), run.folder / "predict.tflite"
    content = litert_path.read_bytes()
    litert_path.write_bytes(content[:-400] + bytes(400))
    assert predict_red_probabilities("run", photos) == pytest.approx(expected, abs=1e-6)
    litert_path.unlink()
    assert predict_red_probabilities("run", photos) == pytest.approx(expected, abs=1e-6)
    litert_path.write_bytes(content)
    output = run.model.get_layer("logits")
    output.set_weights([0 * weight for weight in output.get_weights()])
    run.model.save(run.folder / "model.keras")
    assert predict_red_probabilities("run", photos) == pytest.approx([1 / 3] * 36)
