"""Features of the Python API only: arrays, registered backbones and layers, and `build`."""

import keras
import numpy as np
import pytest
from run_helpers import assert_same_weights, get_weights

import kerasrecipes

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def build_nested_model(shape, seed=1):
    def create_convolution(name):
        return keras.layers.Conv2D(64, 3, name=name, kernel_initializer=keras.initializers.HeNormal(seed))

    inner = keras.Sequential(
        [create_convolution("first"), keras.layers.BatchNormalization(name="norm"), create_convolution("second")]
    )
    outer_input = keras.Input(shape)
    outer = keras.Model(outer_input, keras.layers.Dropout(0.5)(create_convolution("third")(inner(outer_input))))
    pixels = keras.Input(shape)
    return keras.Model(pixels, outer(keras.layers.Rescaling(1 / 255)(pixels)))


@pytest.mark.slow
def test_registered_backbone_is_cut_cached_and_unfrozen(photos):
    kerasrecipes.register_backbone("mine", build_nested_model, image_size=12, stages={"top": "third"})
    phases = {"head": {"epochs": 1}, "top": {"unfreeze": "top", "epochs": 1, "learning_rate": 0.01}}
    recipe = {"data": {"folder": photos, "split": {"validation": 0}}, "model": {"backbone": "mine"}, "phases": phases}
    recipe["training"] = {"optimizer": "sgd", "batch_size": 8}
    cached = kerasrecipes.run(recipe)
    assert [phase.cut for phase in cached.result.phases] == ["pooled_average", "second"]
    assert_same_weights(cached, kerasrecipes.run(recipe, {"training.cache": False}), 1e-5)
    before, after = get_weights(kerasrecipes.build(recipe)), get_weights(cached)
    changed = {name.split("/")[-2] for name in after if not np.array_equal(before[name], after[name])}
    assert changed == {"third", "logits"}
    assert "mine top" in kerasrecipes.plan(recipe).text

    kerasrecipes.register_backbone(
        "mine", lambda shape: build_nested_model(shape, seed=2), image_size=12, stages={"top": "third"}
    )
    reseeded = kerasrecipes.run(recipe)
    assert reseeded.folder != cached.folder
    assert reseeded.result.features_computed == 36


def test_registered_layer_trains_and_reloads(scratch, photos):
    @kerasrecipes.register_layer
    class Doubled(keras.Layer):
        def call(self, values):
            return 2 * values

    run = kerasrecipes.run(scratch, {"model.layers": ["Doubled", "Flatten"]})
    assert run.result.model.requires == ["keras", "Doubled"]
    assert len(kerasrecipes.load(run.folder).predict(photos)) == 36


def test_arrays_train_and_predict_and_a_repeated_call_reuses_the_run():
    labels = np.array(["dark", "light"] * 20, dtype=object)
    images = np.random.default_rng(0).integers(0, 100, (40, 6, 6), dtype=np.uint8)
    images[1::2] += 150

    def train():
        data = kerasrecipes.from_arrays(images, labels) | {"image_size": 4}
        return kerasrecipes.run({"data": data, "model": {"layers": ["Flatten"]}, "training": {"learning_rate": 0.2}})

    run = train()
    assert [prediction.label for prediction in run.predict(images)] == list(labels)
    assert train().folder == run.folder
    assert run.predict(np.full((9, 9, 3), 200, np.uint8))[0].label == "light"
    with pytest.raises(kerasrecipes.InputError, match="expected uint8"):
        run.predict(images / 255)


def test_built_model_trains_only_the_unfrozen_layers_in_plain_keras(resnet):
    built = kerasrecipes.build(resnet | {"phases": {"top": {"unfreeze": "5%", "learning_rate": 0.01}}})
    before = get_weights(built)
    built.compile("top").fit(*built.arrays("train"), epochs=2, verbose=0)
    changed = [name for name, value in get_weights(built).items() if not np.array_equal(before[name], value)]
    assert changed == ["layer4_1_conv2/kernel", "head_block_1_queries/kernel", "logits/kernel", "logits/bias"]


def test_from_arrays_is_idempotent_and_never_overwrites():
    images = np.zeros((2, 4, 4), np.uint8)
    with pytest.raises(kerasrecipes.InputError, match="found nan"):
        kerasrecipes.from_arrays(images, ["a", float("nan")], path="mine.npz")
    assert kerasrecipes.from_arrays(images, [0, 1], path="mine.npz") == kerasrecipes.from_arrays(
        images, [0, 1], path="mine.npz"
    )
    with pytest.raises(kerasrecipes.InputError, match="already holds something else"):
        kerasrecipes.from_arrays(images, [1, 0], path="mine.npz")
