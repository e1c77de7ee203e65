"""Faults of quantized exports that the label agreement on a random sample does not show."""

from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
from keras import layers
from onnx.reference import ReferenceEvaluator
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from PIL import Image

import kerasrecipes
from kerasrecipes.commands.export.command import FORMATS

ONNX = FORMATS["onnx"]
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3)).astype(np.float32)

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def build_model(*model_layers):
    keras.utils.set_random_seed(0)
    tensor = pixels = keras.Input((8, 8, 3), name="pixels")
    for layer in model_layers:
        tensor = layer(tensor)
    return keras.Model(pixels, tensor)


def quantize_onnx(model, precision, calibration=PIXELS):
    ONNX.write(model, Path("float32.onnx"))
    ONNX.quantize(model, Path("float32.onnx"), precision, [calibration], Path("quantized.onnx"))
    return Path("quantized.onnx")


def patch_int8_outputs(monkeypatch, transform):
    def open_faulty(path, names):
        predict = ONNX.open(path, names)
        return (lambda pixels: [transform(predict(pixels)[0])]) if path.stem == "int8" else predict

    monkeypatch.setitem(FORMATS, "onnx", replace(ONNX, open=open_faulty))


def test_int8_onnx_regression_extrapolates_beyond_the_calibration_range():
    positive = keras.initializers.RandomUniform(0, 0.1)
    model = build_model(
        layers.Conv2D(8, 3, activation="relu", kernel_initializer=positive),
        layers.GlobalAveragePooling2D(),
        layers.Dense(1, kernel_initializer=positive, name="value"),
    )
    (actual,) = ONNX.open(quantize_onnx(model, "int8", PIXELS / 4), ["value"])(PIXELS)
    np.testing.assert_allclose(actual, model(PIXELS), rtol=0.01)


@pytest.mark.parametrize(
    ("format_name", "precision", "activation"),
    [
        ("saved_model", "float32", "relu"),
        *(("onnx", precision, "relu") for precision in ("float32", "float16", "int8")),
        # ELU cannot be lowered, so it selects TensorFlow's converter.
        *(("litert", precision, name) for precision in ("float32", "float16", "int8") for name in ("relu", "elu")),
    ],
)
def test_a_regression_with_a_large_centre_keeps_its_precision(format_name, precision, activation):
    """Each of the 4,096 products is under half of float32's step at the centre, which is 0.125."""
    model = build_model(
        layers.Rescaling(1 / 255),
        layers.Dense(64, activation, kernel_initializer=keras.initializers.Constant(1 / 3)),
        layers.Flatten(),
        layers.Dense(1, kernel_initializer=keras.initializers.Constant(2**-8)),
        layers.Rescaling(4.0, 1_234_000.0, name="value"),
    )
    export_format, path = FORMATS[format_name], Path("float32")
    export_format.write(model, path)
    if precision != "float32":
        export_format.quantize(model, path, precision, [PIXELS], path := Path(precision))
    (actual,) = export_format.open(path, ["value"])(PIXELS)
    expected = 1_234_000 + 64 * PIXELS.mean(axis=(1, 2, 3), dtype=float) / 255
    np.testing.assert_allclose(actual[:, 0], expected, rtol=0, atol=0.125 if precision == "float32" else 0.5)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_float16_litert_keeps_a_kernel_outside_its_range_in_float32(scale):
    model = build_model(layers.Flatten(), layers.Dense(1), layers.Rescaling(scale, name="value"))
    litert = FORMATS["litert"]
    litert.write(model, Path("float32"))
    litert.quantize(model, Path("float32"), "float16", [], Path("float16"))
    np.testing.assert_allclose(litert.open(Path("float16"), ["value"])(PIXELS)[0], model(PIXELS), rtol=1e-3)


@pytest.mark.slow
def test_a_run_on_labels_with_a_large_centre_is_saved_and_exported():
    random, errors = np.random.default_rng(0), []
    for index in range(60):
        Image.fromarray((random.integers(0, 50, (6, 6, 3)) + 3 * index).astype(np.uint8)).save(f"{index}.png")
    recipe = {
        "data": {"table": "labels.csv", "task": "regression", "image_size": 6},
        "model": {"layers": ["GlobalAveragePooling2D"]},
        "training": {"epochs": 30, "learning_rate": 0.2},
    }
    for offset in (0, 1_234_000):
        Path("labels.csv").write_text(
            "path,label\n" + "\n".join(f"{index}.png,{offset + index}" for index in range(60))
        )
        run = kerasrecipes.run(recipe, out=f"offset_{offset}")
        errors.append(run.result.test.mean_absolute_error)
    assert errors[1] < 8  # a constant prediction has 15
    assert errors[1] == pytest.approx(errors[0], abs=0.5)
    for format_name in FORMATS:
        assert kerasrecipes.export(run, format_name).difference < 0.13 / 1234  # one float32 step
    assert kerasrecipes.export(run, out="float16.tflite", quantize="float16").agreement == 1


def test_int8_onnx_classifier_does_not_clip_its_logits():
    """The calibration images have the full range of pixels, but their means are all close to 128."""
    model = build_model(
        layers.Conv2D(3, 1, kernel_initializer=keras.initializers.Constant(np.eye(3).reshape(1, 1, 3, 3) / 255)),
        layers.GlobalAveragePooling2D(),
        layers.Dense(3, "softmax", kernel_initializer=keras.initializers.Identity(5), name="probabilities"),
    )
    path, pixels = quantize_onnx(model, "int8"), np.full((1, 8, 8, 3), [250, 200, 10], np.float32)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}
    np.testing.assert_allclose(ONNX.open(path, ["probabilities"])(pixels)[0], model(pixels), atol=0.02)


@pytest.mark.parametrize(
    ("normalization", "scale"),
    [
        (layers.LayerNormalization(), 20),
        (layers.LayerNormalization(epsilon=1e-12), 1e-6),
        (layers.GroupNormalization(2), 20),
        (layers.UnitNormalization(), 20),
    ],
)
def test_float16_onnx_normalization_matches_keras_in_true_float16(normalization, scale):
    model = build_model(
        layers.Rescaling(scale),
        layers.Dense(8),
        normalization,
        layers.Flatten(),
        layers.Dense(3, name="value"),
    )
    path, expected = quantize_onnx(model, "float16"), model.predict_on_batch(PIXELS)
    (actual,) = ReferenceEvaluator(onnx.load(path)).run(["value"], {"pixels": PIXELS})
    np.testing.assert_allclose(actual, expected, atol=0.03 * np.abs(expected).max())


def test_check_rejects_a_float16_overflow_that_the_cpu_runtime_hides(scratch, monkeypatch):
    def convert_every_node(model, float32_path, precision, batches, path):
        converted = OnnxModel(convert_float_to_float16(onnx.load(float32_path), keep_io_types=True))
        converted.topological_sort()
        onnx.save(converted.model, path)

    model_layers = [{"Rescaling": {"scale": 5000}}, {"Dense": {"units": 8}}, "LayerNormalization"]
    run = kerasrecipes.run(scratch, {"model.layers": model_layers, "training.learning_rate": 0.05})
    assert kerasrecipes.export(run, out="valid.onnx", quantize="float16").agreement == 1
    monkeypatch.setitem(FORMATS, "onnx", replace(ONNX, quantize=convert_every_node))
    with pytest.raises(kerasrecipes.KerasRecipesError, match=r"overflows in the tensor \S*Square"):
        kerasrecipes.export(run, out="faulty.onnx", quantize="float16")


def test_check_rejects_a_capped_regression(monkeypatch):
    """Three images in a hundred are far brighter than the others, and their labels follow."""
    random, rows = np.random.default_rng(0), ["path,label"]
    for index, label in enumerate([*range(97), 180, 190, 200]):
        Image.fromarray((random.integers(0, 50, (6, 6, 3)) + label).astype(np.uint8)).save(f"{index}.png")
        rows.append(f"{index}.png,{label}")
    Path("labels.csv").write_text("\n".join(rows))
    run = kerasrecipes.run(
        {
            "data": {"table": "labels.csv", "task": "regression", "image_size": 6, "split": {"validation": 0.3}},
            "model": {"layers": ["GlobalAveragePooling2D"]},
            "training": {"epochs": 15, "learning_rate": 0.2},
        }
    )
    assert kerasrecipes.export(run, out="valid.onnx", quantize="int8").agreement == 1
    patch_int8_outputs(monkeypatch, lambda values: np.minimum(values, 110))
    with pytest.raises(kerasrecipes.KerasRecipesError, match="predicts 110 for the run's extreme value"):
        kerasrecipes.export(run, out="faulty.onnx", quantize="int8")


def test_check_rejects_a_lost_rare_class(scratch, photos, write_photos, monkeypatch):
    write_photos(photos, ("red", "green"), count=80, start=12)
    run = kerasrecipes.run(scratch, {"training.learning_rate": 0.05, "training.epochs": 8})
    assert kerasrecipes.export(run, out="valid.onnx", quantize="int8").agreement == 1
    patch_int8_outputs(monkeypatch, lambda probabilities: probabilities * (np.array(run.classes) != "blue"))
    with pytest.raises(kerasrecipes.KerasRecipesError, match='loses the class "blue"'):
        kerasrecipes.export(run, out="faulty.onnx", quantize="int8")
