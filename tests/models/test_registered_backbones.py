"""Registered backbones whose graphs differ from the published ones."""

import keras
import numpy as np
import pytest
from keras import layers

from kerasrecipes import InputError, load_recipe, register_backbone, run
from kerasrecipes.models.builder import build_network
from kerasrecipes.models.graph import Fingerprints
from kerasrecipes.models.heads import get_named_outputs
from kerasrecipes.models.source_hash import hash_source


def build_registered_network(*operations):
    def build(shape):
        features = pixels = keras.Input(shape)
        for operation in operations:
            features = operation(features)
        return keras.Model(pixels, features)

    register_backbone("custom", build, image_size=32)
    return build_network(load_recipe({"data": {"folder": "photos"}, "model": {"backbone": "custom"}}), "ab")


@pytest.mark.parametrize("convert", [np.asarray, keras.ops.convert_to_tensor])
def test_the_cache_key_covers_constants_that_differ_only_in_the_middle(convert):
    def hash_masked_graph(row):
        mask = np.ones((32, 32, 3), "float32")
        mask[row] = 0
        return Fingerprints().get_cache_key(
            build_registered_network(lambda pixels: pixels * convert(mask)).backbone.spatial_features
        )

    assert hash_masked_graph(15) == hash_masked_graph(15) != hash_masked_graph(16)


def test_a_layer_named_like_the_head_stays_in_the_backbone():
    network = build_registered_network(layers.Conv2D(4, 3), layers.Conv2D(8, 3, name="head_conv"))
    assert get_named_outputs(network.model)["embedding"].shape == (None, 8)


def test_an_unserializable_backbone_is_rejected_with_the_cause():
    with pytest.raises(InputError, match="`Lambda` layer"):
        build_registered_network(layers.Lambda(lambda pixels: pixels / 2))
    with pytest.raises(InputError, match='"twin" is used 2 times'):
        build_registered_network(*(keras.Sequential([layers.Conv2D(4, 3, name="twin")]) for _ in range(2)))


def test_a_backbone_that_litert_cannot_run_trains_and_predicts_from_cached_features(photos, in_tmp_path):
    def build(shape):
        pixels = keras.Input(shape)
        features = layers.Conv2D(32, 5)(layers.Rescaling(1 / 255)(pixels))
        return keras.Model(pixels, features * keras.ops.softplus(features))

    register_backbone("custom", build, image_size=8)
    trained = run({"data": {"folder": photos}, "model": {"backbone": "custom"}, "training": {"epochs": 1}})
    assert trained.result.runtimes == ["keras float32"]
    cached, uncached = (trained.embed(photos, cache=cache) for cache in (True, False))
    np.testing.assert_allclose(cached, uncached, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MobileNetV2", "MobileNetV3Small"])
def test_keras_applications_mobilenets_train(name, photos, in_tmp_path):
    application = getattr(keras.applications, name)
    register_backbone("custom", lambda shape: application(shape, include_top=False, weights=None), image_size=32)
    trained = run({"data": {"folder": photos}, "model": {"backbone": "custom"}, "training": {"epochs": 1}})
    assert [prediction.error for prediction in trained.predict(photos)] == [None] * 36


def test_the_cache_key_covers_state_that_a_custom_layers_source_does_not_show():
    settings = {"factor": 2.0}

    class Scale(keras.Layer):
        def call(self, values):
            return values * settings["factor"]

    def get_cache_key():
        return Fingerprints().get_cache_key(build_registered_network(Scale()).backbone.spatial_features)

    original_key = get_cache_key()
    assert get_cache_key() == original_key
    settings["factor"] = 3.0
    assert get_cache_key() != original_key


LAYER_SOURCE = """
import keras

LIMIT = 1000

def clip(values):
    return keras.ops.minimum(values, LIMIT)

class Clip(keras.Layer):
    def call(self, values):
        assert values is not None
        return clip(values)
"""


def hash_module_layer(path, source, optimize=0):
    path.write_text(source)
    namespace = {"__name__": path.stem}
    exec(compile(source, str(path), "exec", optimize=optimize), namespace)
    return hash_source(namespace["Clip"])


@pytest.mark.parametrize(("old", "new"), [("minimum", "maximum"), ("1000", "2000"), ("return clip", "return -clip")])
def test_the_source_hash_covers_methods_helpers_and_constants(tmp_path, old, new):
    edited_hash = hash_module_layer(tmp_path / "edited.py", LAYER_SOURCE.replace(old, new))
    assert edited_hash != hash_module_layer(tmp_path / "original.py", LAYER_SOURCE)


def test_the_source_hash_ignores_comments_and_bytecode(tmp_path):
    commented = LAYER_SOURCE.replace("return clip(values)", "return clip( values )  # a comment")
    optimized_hash = hash_module_layer(tmp_path / "commented.py", commented, optimize=1)  # compiled without `assert`
    assert optimized_hash == hash_module_layer(tmp_path / "original.py", LAYER_SOURCE)
