import copy
import gc
import json
import os
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx
from ai_edge_litert.interpreter import Interpreter
from click.testing import CliRunner

import kerasrecipes
from kerasrecipes.cli import main
from kerasrecipes.commands.export.command import FORMATS

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def run(scratch):
    return kerasrecipes.run(scratch, {"training.learning_rate": 0.05}, out="run")


def predict_with_onnx(path, pixels):
    return onnxruntime.InferenceSession(path).run(["probabilities"], {"pixels": pixels})[0]


def predict_with_litert(path, pixels):
    interpreter = Interpreter(str(path))  # it has no Flex operations to fall back on
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], pixels)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def predict_with_tensorflow(path, pixels):
    loaded = tf.saved_model.load(str(path))
    return loaded.signatures["serving_default"](pixels=pixels)["probabilities"]


# test_manual.py exports a transformer.
@pytest.mark.parametrize("backbone", [None, pytest.param("mobilenet_v3_small", marks=pytest.mark.slow)])
def test_each_format_matches_keras(scratch, backbone):
    size = 32
    overrides = {"data.image_size": size, "training.epochs": 1} | ({"model.backbone": backbone} if backbone else {})
    run = kerasrecipes.run(scratch, overrides)
    pixels = np.random.default_rng(0).integers(0, 256, (1, size, size, 3)).astype(np.float32)
    expected = run.model.predict_on_batch(np.repeat(pixels, 2, axis=0))[:1]
    assert 0.01 < expected.max() - expected.min() < 0.999
    for name, predict in (
        ("onnx", predict_with_onnx),
        ("litert", predict_with_litert),
        ("saved_model", predict_with_tensorflow),
    ):
        exported = kerasrecipes.export(run, name)
        np.testing.assert_allclose(predict(exported.path, pixels), expected, atol=1e-4)
        description = json.loads(exported.description.read_text())
        assert (description["classes"], description["image_size"]) == (run.classes, [size, size])
        assert (description["resize"], description["interpolation"]) == ("stretch", "bicubic")


def test_quantization_shrinks_the_file_and_reports_both_accuracies(scratch):
    run = kerasrecipes.run(scratch, {"model.head.units": [256, 256], "training.learning_rate": 0.01})
    for suffix in ("onnx", "tflite"):
        for precision, max_size_ratio in (("float16", 0.6), ("int8", 0.4)):
            exported = kerasrecipes.export(run, out=f"{precision}.{suffix}", quantize=precision)
            assert exported.path.stat().st_size == exported.quantized.bytes < max_size_ratio * exported.original.bytes
            assert exported.original.validation.loss == pytest.approx(run.result.validation.loss, abs=1e-4)
            assert repr(exported).count("validation accuracy") == 2


@pytest.mark.parametrize("fault", ["outputs", "quantized outputs", "conversion"])
def test_a_faulty_export_fails_and_leaves_nothing(run, monkeypatch, fault):
    litert = FORMATS["litert"]

    def open_with_reversed_channels(path, names):
        predict = litert.open(path, names)
        return predict if "quantized" in fault and path.stem == "float32" else lambda pixels: predict(pixels[..., ::-1])

    faulty = (
        replace(litert, write=lambda model, path: 1 / 0)
        if fault == "conversion"
        else replace(litert, open=open_with_reversed_channels)
    )
    monkeypatch.setitem(FORMATS, "litert", faulty)
    before = sorted(Path().iterdir())
    result = CliRunner().invoke(main, ["export", "run", "--out", "new/model.tflite", "--quantize", "int8"])
    assert result.exit_code == 1
    assert "Nothing was written" in result.stderr
    assert sorted(Path().iterdir()) == before


def test_moved_images_are_required_and_matched_by_hash(run, photos):
    shutil.move(photos, "elsewhere")
    with pytest.raises(kerasrecipes.InputError, match="--images"):
        kerasrecipes.export(run, "litert")
    exported = kerasrecipes.export(run, "litert", quantize="float16", images="elsewhere")
    assert exported.images == run.result.counts["validation"]


def test_invalid_arguments_are_reported_and_nothing_is_overwritten(run, monkeypatch):
    Path("existing.onnx").write_text("existing")
    monkeypatch.setitem(FORMATS, "litert", replace(FORMATS["litert"], modules=("absent_module",)))
    for arguments, message in {
        "--out existing.onnx": "already exists",
        "--format onxx": 'Did you mean "onnx"',
        "--format onnx --out model.tflite": "implies litert",
        "--format saved_model --quantize int8": "can't be quantized",
        "--format litert": "pip install absent_module",
        f"--out existing.onnx{os.sep}inner.onnx": "Can't write",
    }.items():
        result = CliRunner().invoke(main, ["export", "run", *arguments.split()])
        assert result.exit_code == 2 and message in result.stderr
    assert Path("existing.onnx").read_text() == "existing"


def test_litert_has_a_signature_from_pixels_to_probabilities(scratch, photos):
    run = kerasrecipes.run(scratch)
    pixels = np.full((1, 8, 8, 3), 90, np.float32)
    interpreter = Interpreter(str(kerasrecipes.export(run, "litert").path))
    assert interpreter.get_output_details()[0]["name"] == "probabilities"
    actual = interpreter.get_signature_runner("serving_default")(pixels=pixels)["probabilities"]
    np.testing.assert_allclose(actual, run.model(pixels), atol=1e-5)


def test_tf2onnx_graph_copies_are_garbage_collected(small_run, monkeypatch):
    class Graph:
        def __init__(self):
            self.nodes = [[self] for _ in range(3000)]

    live_graphs, counts, convert = weakref.WeakSet(), [], tf2onnx.convert.from_function

    def convert_with_copies(*arguments, **options):
        graph = Graph()
        for _ in range(30):
            live_graphs.add(graph := copy.deepcopy(graph))
            counts.append(len(live_graphs))
        return convert(*arguments, **options)

    monkeypatch.setattr(tf2onnx.convert, "from_function", convert_with_copies)
    thresholds = gc.get_threshold()
    kerasrecipes.export(small_run, "onnx")
    assert max(counts) <= 5 and gc.get_threshold() == thresholds
