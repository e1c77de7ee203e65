"""The properties of a built backbone that planning, training and saving rely on."""

import json
import re
import subprocess
import sys

import keras
import numpy as np
import pytest

from kerasrecipes.models.backbones.builder import build_backbone
from kerasrecipes.models.backbones.catalog import BACKBONES, RegisteredBackbone, describe_backbone
from kerasrecipes.recipe.schema import Model


@pytest.fixture
def transformer(tiny_dinov2):
    return build_backbone(Model(backbone="hf://someone/tiny", weights=tiny_dinov2), (32, 48))


@pytest.mark.parametrize(
    ("name", "size", "starts", "unit_count"),
    [
        ("resnet18", 32, [0, 1, 5, 10, 15], 20),
        ("vgg16", 32, [0, 2, 4, 7, 10], 13),
        ("mobilenet_v3_small", 32, [0, 1, 5, 11, 26, 36], 52),
        ("mobilenet_v4_small", 32, [0, 1, 3, 5, 24], 45),
        ("convnext_tiny", 32, [0, 1, 4, 8, 18], 22),
        ("dinov2_small", 14, list(range(12)), 12),
    ],
)
def test_units_hold_every_weight_once_and_stages_start_at_a_single_tensor(name, size, starts, unit_count):
    model = Model(backbone=name, weights="random")
    backbone, spec = build_backbone(model, (size, size)), describe_backbone(model)
    assert list(backbone.stages.items()) == list(zip(spec.stages, starts, strict=True))
    assert (len(backbone.units), (*backbone.pooled, "attention")) == (unit_count, spec.poolings)
    full_model = keras.Model(backbone.input, backbone.pooled["average"])
    unit_layer_names = [layer.name for unit in backbone.units for layer in unit]
    assert sorted(unit_layer_names) == sorted(layer.name for layer in full_model.layers if layer.weights)
    assert all(np.any(layer.get_weights()[0]) for layer in full_model.layers if layer.weights)

    first = backbone.units[starts[-1]][0]
    # A strided convolution's padding comes before it, and inside the shortcut.
    first = next((layer for layer in full_model.layers if layer.name == f"{first.name}_pad"), first)
    last_stage = keras.Model(first.input, full_model.output)
    expected = {layer.name for unit in backbone.units[starts[-1] :] for layer in unit}
    assert {layer.name for layer in last_stage.layers if layer.weights} == expected


def test_a_second_build_has_the_same_names(tiny_dinov2):
    def list_layer_names():
        backbone = build_backbone(Model(backbone="hf://someone/tiny", weights=tiny_dinov2), (8, 8))
        config = keras.Model(backbone.input, backbone.pooled, name="whole").to_json()
        return re.findall(r'"name": "\w+"', config)

    assert list_layer_names() == list_layer_names()


def test_transformer_poolings_split_the_class_token_from_the_patches(transformer, pixels):
    tokens = transformer.units[-1][-1].output
    actual = keras.Model(transformer.input, {"tokens": tokens, **transformer.pooled}).predict_on_batch(pixels)
    patches = actual["tokens"][:, 1:]
    np.testing.assert_array_equal(actual["token"], actual["tokens"][:, 0])
    np.testing.assert_allclose(actual["average"], patches.mean(axis=1), atol=1e-6)
    np.testing.assert_array_equal(actual["max"], patches.max(axis=1))
    np.testing.assert_array_equal(actual["flatten"], patches.reshape(2, 8 * 12 * 8))


def test_positions_are_the_features_before_pooling(transformer, monkeypatch):
    assert transformer.spatial_features is transformer.units[-1][-1].output
    assert (transformer.spatial_features.shape, transformer.grid) == ((None, 1 + 8 * 12, 8), (8, 12))
    for name, last, shape, grid in [
        ("map", keras.layers.MaxPooling2D(), (None, 3, 5, 4), (3, 5)),
        ("vector", keras.layers.Flatten(), None, None),
    ]:
        model = keras.Sequential([keras.layers.Conv2D(4, 3), last])
        monkeypatch.setitem(BACKBONES, name, RegisteredBackbone(lambda _, model=model: model, 8, {}))
        backbone = build_backbone(Model(backbone=name), (8, 12))
        assert (getattr(backbone.spatial_features, "shape", None), backbone.grid) == (shape, grid)


def test_mixed_precision_can_be_set_after_building(transformer, pixels):
    model = keras.Model(transformer.input, transformer.pooled["token"])
    expected = np.array(model(pixels))
    for layer in model.layers:
        layer.dtype_policy = "mixed_bfloat16"
    actual = model(pixels)
    assert keras.backend.standardize_dtype(actual.dtype) == "bfloat16"
    np.testing.assert_allclose(keras.ops.cast(actual, "float32"), expected, atol=0.05 * np.abs(expected).max())


@pytest.mark.slow
def test_trained_backbones_reload_in_plain_keras(transformer, pixels, tmp_path):
    trained = keras.Model(transformer.input, transformer.pooled["token"])
    before = trained.get_weights()
    trained.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True, jit_compile=False)
    trained.train_on_batch(pixels, np.ones((2, 8), "float32"))
    assert not any(map(np.array_equal, before, trained.get_weights()))
    trained.save(tmp_path / "transformer.keras")
    backbone = build_backbone(Model(backbone="mobilenet_v3_small", weights="random"), (32, 48))
    convolutional = keras.Model(backbone.input, backbone.pooled["average"])
    convolutional.save(tmp_path / "convolutional.keras")
    np.save(tmp_path / "pixels.npy", pixels)
    script = """
import json, sys
sys.modules["kerasrecipes"] = None
import keras, numpy
models = [keras.saving.load_model(f"{name}.keras", safe_mode=True) for name in ("transformer", "convolutional")]
print(json.dumps([numpy.array(model(numpy.load("pixels.npy"))).tolist() for model in models]))
"""
    reloaded = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    for model, actual in zip((trained, convolutional), reloaded, strict=True):
        expected = np.array(model(pixels))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
