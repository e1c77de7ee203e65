"""The attention head, and the defaults that train a head."""

import keras
import numpy as np
import pytest
from PIL import Image
from run_helpers import Interrupt, assert_same_weights, get_weights, read_history
from scipy.special import softmax

import kerasrecipes
from kerasrecipes.data.file_scanner import find_images
from kerasrecipes.models import heads
from kerasrecipes.recipe.schema import Head

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def register_small_backbone(scale=1.0):
    """Register a backbone whose feature map has one position for each 4 x 4 pixels."""

    def build(shape):
        pixels = keras.Input(shape)
        random = {"kernel_initializer": keras.initializers.HeNormal(0)}
        first = keras.layers.Conv2D(16, 4, 4, activation="relu", name="first", **random)
        last = keras.layers.Conv2D(256, 3, padding="same", name="last", **random)
        features = last(first(keras.layers.Rescaling(1 / 255)(pixels)))
        return keras.Model(pixels, keras.layers.Rescaling(scale)(features))

    kerasrecipes.register_backbone("small", build, image_size=32)


@pytest.fixture
def spots(tmp_path):
    """The class is the colour of one small spot in noise. Its coordinates are in the file name."""
    random = np.random.default_rng(0)
    for channel, name in enumerate(("red", "green")):
        (directory := tmp_path / "spots" / name).mkdir(parents=True)
        for index in range(50):
            pixels, (row, column) = random.integers(0, 140, (32, 32, 3), np.uint8), random.integers(1, 7, 2)
            pixels[4 * row : 4 * row + 4, 4 * column : 4 * column + 4, channel] = 255
            Image.fromarray(pixels).save(directory / f"{index}_{row}_{column}.png")
    register_small_backbone()
    return {"data": {"folder": directory.parent}, "model": {"backbone": "small", "head": {"pooling": "attention"}}}


@pytest.mark.parametrize("token_count", [6, 3])
def test_attention_is_a_softmax_weighted_mean_per_channel_group_for_any_token_count(token_count):
    tokens = keras.Input((2, 6, 16))
    model = keras.Model(tokens, heads.build_attention_pooling(tokens, Head(queries=3)))
    model.input_spec = keras.InputSpec(ndim=4)
    random = np.random.default_rng(0)
    values, expected = random.normal(size=(4, 2, token_count, 16)), []
    for block in range(2):
        queries, patches = random.normal(size=(16, 8 * 3)), values[:, block, 1:]
        model.get_layer(f"head_block_{block + 1}_queries").set_weights([queries * 16 / heads.QUERY_GAIN])
        for query, attention in enumerate(softmax(patches @ queries, axis=1).T):
            group = query // 3
            expected.append(np.einsum("nb,bnc->bc", attention, patches[..., 2 * group : 2 * group + 2]))
    expected = np.hstack([heads.SUMMARY_GAIN * values[:, 1, 0], *expected])
    np.testing.assert_allclose(model(values) * expected.shape[1] / heads.OUTPUT_GAIN, expected, atol=1e-4)


def test_downsampling_averages_the_patches_and_keeps_the_class_token():
    tokens = keras.Input((9, 1))
    shrunk = keras.Model(tokens, heads.build_tokens([tokens], (2, 4), 2))(np.arange(9.0).reshape(1, 9, 1))
    assert np.ravel(shrunk).tolist() == [0, 1.5, 3.5, 5.5, 7.5]


def test_a_sample_of_tokens_gives_the_same_weights_with_the_cache_and_without(spots):
    overrides = {"model.head.tokens": 16, "training.epochs": 2, "training.optimizer": "sgd"}
    overrides |= {"training.precision": "float32", "training.learning_rate": 0.03}
    cached = kerasrecipes.run(spots, overrides)
    assert_same_weights(cached, kerasrecipes.run(spots, overrides | {"training.cache": False}), 1e-6)
    unsampled = kerasrecipes.run(spots, overrides | {"model.head.tokens": 64})
    assert not np.allclose(get_weights(cached)["logits/kernel"], get_weights(unsampled)["logits/kernel"], atol=1e-5)


@pytest.mark.parametrize(("ensemble_size", "min_accuracy"), [(1, 1), (5, 0.95)])
def test_attention_weights_peak_at_the_discriminative_spot(spots, ensemble_size, min_accuracy):
    run = kerasrecipes.run(spots, {"model.head.ensemble_size": ensemble_size})
    assert run.result.test.accuracy >= min_accuracy
    assert len(read_history(run)) * run.result.phases[0].steps >= 100
    examples = find_images([spots["data"]["folder"]])[0]
    peaks = (
        np.unravel_index(outputs["attention"].mean(axis=2).argmax(), (8, 8))
        for outputs in run.predict_examples(examples)
    )
    coordinates = [[int(part) for part in example.path.removesuffix(".png").split("_")[-2:]] for example in examples]
    assert np.mean(np.abs(np.array(list(peaks)) - coordinates).max(axis=1) <= 1) > 0.5  # chance is 9 in 64


@pytest.mark.parametrize("pooling", ["attention", "average"])
def test_predictions_are_invariant_to_the_feature_scale(spots, pooling):
    overrides, confidences = {"model.head.pooling": pooling, "training.epochs": 3}, []
    for scale in (1e-3, 1e3):
        register_small_backbone(scale)
        run = kerasrecipes.run(spots, overrides)
        confidences.append([prediction.probabilities["red"] for prediction in run.predict(spots["data"]["folder"])])
    np.testing.assert_allclose(*confidences, atol=1e-3)


@pytest.mark.slow
def test_an_attention_run_resumes_continues_and_exports(spots):
    spots["training"] = {"epochs": 3}
    uninterrupted = kerasrecipes.run(spots, out="unbroken")
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(spots, out="broken", callbacks=[Interrupt(1)])
    assert_same_weights(uninterrupted, kerasrecipes.run(spots, out="broken"))
    continued = kerasrecipes.run(spots, {"model.weights": "unbroken", "training.learning_rate": 1e-9, "data.limit": 9})
    actual, expected = get_weights(continued), get_weights(uninterrupted)
    np.testing.assert_allclose(actual["head_standardize/variance"], expected["head_standardize/variance"], atol=1e-6)
    # The two queries of the first fold's head, in each of the eight channel groups.
    actual, expected = (weights["head_block_1_queries/kernel"].reshape(-1, 8, 10) for weights in (actual, expected))
    np.testing.assert_allclose(actual[..., :2], expected[..., :2], atol=1e-6)
    for format in ("onnx", "litert", "saved_model"):
        assert kerasrecipes.export(uninterrupted, format).difference < 1e-4


def test_fine_tuning_with_no_other_setting_starts_from_the_frozen_run(spots):
    spots["model"]["head"]["ensemble_size"] = 1  # a frozen ensemble would train on the validation images too
    frozen, tuned = kerasrecipes.run(spots), kerasrecipes.run(spots | {"phases": {"tune": {"unfreeze": "20%"}}})
    assert [phase.name for phase in tuned.result.phases] == ["head", "tune"]
    assert tuned.result.phases[0].validation == frozen.result.phases[0].validation
    assert tuned.result.test.accuracy >= frozen.result.test.accuracy
    assert kerasrecipes.run(tuned.folder / "recipe.yaml", out=tuned.folder).result.seconds == tuned.result.seconds


def test_naming_the_phase_changes_no_setting(spots):
    named = kerasrecipes.load_recipe(spots | {"phases": {"mine": {}}})
    assert named.phases["mine"] == kerasrecipes.load_recipe(spots).phases["train"]


def test_a_callback_that_sets_the_rate_gets_an_optimizer_without_a_schedule(scratch):
    callback = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=0, min_delta=100)
    run = kerasrecipes.run(scratch | {"phases": {"only": {}}}, callbacks=[callback])
    assert [float(row["learning_rate"]) for row in read_history(run)] == pytest.approx([1e-3, 1e-3, 5e-4])


def test_a_callback_can_set_the_rate_in_the_phase_added_for_the_head(resnet, monkeypatch):
    monkeypatch.setattr("kerasrecipes.recipe.resolver.MIN_FROZEN_STEPS", 1)
    monkeypatch.setattr("kerasrecipes.recipe.resolver.FROZEN_EPOCHS", 1)
    overrides = {"phases.train.unfreeze": "5%", "training.epochs": 1, "model.head.pooling": "average"}
    run = kerasrecipes.run(
        resnet, overrides, callbacks=[keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)]
    )
    assert [float(row["learning_rate"]) for row in read_history(run)] == pytest.approx([5e-4, 5e-6])


def test_default_class_weights_raise_the_recall_of_a_rare_class():
    random = np.random.default_rng(0)
    rare = np.arange(1500) % 40 == 0
    brightness = 110 + 30 * rare + random.normal(0, 15, 1500)
    images = np.broadcast_to(brightness[:, None, None], (1500, 8, 8)).astype(np.uint8).copy()
    images[:, 0, :2] = random.integers(100, 120, (1500, 2))  # so that no two are the same file
    register_small_backbone()
    data = kerasrecipes.from_arrays(images, np.where(rare, "rare", "common")) | {"image_size": 8}
    recipe = {"data": data | {"split": {"groups": "stated"}}, "model": {"backbone": "small"}}
    recalls = [
        np.mean(
            [prediction.label == "rare" for prediction in kerasrecipes.run(recipe, overrides).predict(images[rare])]
        )
        for overrides in ({}, {"training.class_weights": "none"})
    ]
    assert recalls[0] > max(0.3, recalls[1] + 0.15)
    assert kerasrecipes.run(recipe).result.test.accuracy > 0.9


def test_reading_tokens_from_disk_and_validating_in_litert_change_no_result(spots, monkeypatch):
    overrides = {"model.head.tokens": 16, "training.epochs": 2}
    expected = kerasrecipes.run(spots, overrides, out="usual")
    monkeypatch.setattr("kerasrecipes.features.extractor.MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("kerasrecipes.training.trainer.MIN_BYTES_FOR_LOWERING", 0)
    actual = kerasrecipes.run(spots, overrides, out="other")
    assert_same_weights(expected, actual)
    losses = ([float(row["val_loss"]) for row in read_history(run)] for run in (expected, actual))
    np.testing.assert_allclose(*losses, atol=1e-5)


def test_build_and_run_initialize_the_head_identically(spots):
    for file in sorted((spots["data"]["folder"] / "red").iterdir())[:30]:
        file.unlink()
    built = kerasrecipes.build(spots).model
    run = kerasrecipes.run(
        spots, {"model.head.ensemble_size": 1, "training.epochs": 1, "training.learning_rate": 1e-12}
    )
    bias = built.get_layer("logits").bias.numpy()
    assert bias[0] - bias[1] > 0.5
    np.testing.assert_allclose(get_weights(run)["logits/bias"] * run.result.temperature, bias, atol=1e-4)
    np.testing.assert_allclose(
        get_weights(run)["head_standardize/mean"], built.get_layer("head_standardize").adapt_mean.numpy(), atol=1e-4
    )
