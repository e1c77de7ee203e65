"""The cache's capacity changes no result, and float16 tokens change no reported label."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from run_helpers import Interrupt, assert_same_weights, get_weights

import kerasrecipes
from kerasrecipes.models.graph import use_precision
from kerasrecipes.planner import FLOAT16_STORAGE
from kerasrecipes.storage.cache import get_shared_store
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.training.session import TrainingSession

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def register_scaled_backbone(scale=1.0, bright_gain=0.0):
    """`bright_gain` scales the response to images brighter than the planner's probe pattern."""

    def build(shape):
        pixels = keras.Input(shape)
        initializer = keras.initializers.HeNormal(0)
        hidden = keras.layers.Conv2D(16, 4, 4, activation="relu", kernel_initializer=initializer)
        last = keras.layers.Conv2D(64, 3, padding="same", kernel_initializer=initializer)
        excess = keras.layers.ReLU()(keras.layers.Rescaling(bright_gain, -251 * bright_gain)(pixels))
        inputs = keras.layers.Add()([keras.layers.Rescaling(1 / 255)(pixels), excess])
        return keras.Model(pixels, keras.layers.Rescaling(scale)(last(hidden(inputs))))

    kerasrecipes.register_backbone("scaled", build, image_size=32)


@pytest.fixture
def recipe(photos):
    register_scaled_backbone()
    model = {"backbone": "scaled", "head": {"pooling": "attention"}}
    return {"data": {"folder": photos}, "model": model, "training": {"epochs": 2}}


def read_predictions(run):
    return read_csv(run.folder / "predictions.csv")


@pytest.mark.parametrize(
    ("cached_fraction", "overrides"),
    [
        (0.3, {}),
        pytest.param(0, {"training.precision": "int8"}, marks=pytest.mark.slow),
        pytest.param(0.3, {"augment.rotation": 20, "augment.views": 2}, marks=pytest.mark.slow),
        pytest.param(0.3, {"training.precision": "bfloat16"}, marks=pytest.mark.slow),
    ],
)
def test_a_full_cache_changes_nothing(resnet, monkeypatch, cached_fraction, overrides):
    monkeypatch.setattr("kerasrecipes.features.extractor.MAX_IN_MEMORY_BYTES", 0)
    # A file's hash is cached only once the file is some seconds old, which would make the sizes depend on timing.
    monkeypatch.setattr("kerasrecipes.data.memoize._compute_file_keys", lambda paths: {})
    overrides = overrides | {"data.image_size": 64}
    kerasrecipes.build(resnet, overrides)  # stores the signatures
    scan_bytes = get_shared_store().get_size_bytes()
    expected = kerasrecipes.run(resnet, overrides, out="ample")
    capacity_bytes = cached_fraction * (get_shared_store().get_size_bytes() - scan_bytes)
    kerasrecipes.clear_cache()
    monkeypatch.setenv("KERASRECIPES_CACHE_GB", f"{capacity_bytes / 1e9:.9f}")
    monkeypatch.setattr("kerasrecipes.storage.cache.Store.shrink_to", lambda *_: None)  # eviction would hide an excess
    actual = kerasrecipes.run(resnet, overrides, out="full")
    assert actual.result.recipe["model"]["head"]["pooling"] == "attention"
    assert actual.result.phases[0].cut == expected.result.phases[0].cut is not None
    assert actual.result.features_computed > expected.result.features_computed + actual.result.counts["train"]
    assert (
        0.5 * capacity_bytes <= get_shared_store().get_size_bytes() - scan_bytes <= 1.5 * capacity_bytes
    )  # with indices
    assert_same_weights(actual, expected)
    assert read_predictions(actual) == read_predictions(expected)


def test_float16_tokens_halve_the_cache_and_keep_the_float32_labels(recipe, photos, write_photos):
    write_photos(photos, count=30, start=100)
    exact = kerasrecipes.run(recipe, {"training.precision": "float32"})
    exact_bytes = kerasrecipes.clear_cache()
    rounded = kerasrecipes.run(recipe)
    assert rounded.result.phases[0].precision.frozen == FLOAT16_STORAGE
    assert get_shared_store().get_size_bytes() < 0.75 * exact_bytes
    assert rounded.result.approximate_confidences > 0
    assert not np.array_equal(get_weights(rounded)["logits/kernel"], get_weights(exact)["logits/kernel"])
    labels = {prediction.path: prediction.label for prediction in rounded.predict(photos)}
    assert all(labels[row["path"]] == row["predicted"] for row in read_predictions(rounded))


@pytest.mark.parametrize(("scale", "expected"), [(1e-6, "float32"), (1, "float16"), (1e6, "float32")])
def test_tokens_outside_the_float16_range_are_stored_in_float32(recipe, scale, expected):
    register_scaled_backbone(scale)
    assert kerasrecipes.build(recipe).plan.final_cut.row_type.dtype == expected


def test_an_overflow_that_the_probe_misses_is_an_error(recipe):
    register_scaled_backbone(bright_gain=1e6)
    images = np.random.default_rng(0).integers(0, 256, (20, 32, 32, 3), np.uint8)
    with pytest.raises(kerasrecipes.InputError, match=r"overflows float16\. Set training\.precision to float32"):
        kerasrecipes.run(recipe | {"data": kerasrecipes.from_arrays(images, ["a", "b"] * 10)})


@pytest.mark.slow
def test_resuming_a_phase_that_trains_from_pixels_keeps_the_precision_of_later_phases(recipe):
    recipe |= {"augment": {"rotation": 20}, "phases": {"augmented": {}, "plain": {"augment": False}}}
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(recipe, out="resumed", callbacks=[Interrupt(1)])
    assert kerasrecipes.run(recipe, out="resumed").result.phases[1].precision.frozen == FLOAT16_STORAGE


def test_threads_read_uncached_features_while_the_network_is_in_mixed_precision(recipe, monkeypatch):
    monkeypatch.setenv("KERASRECIPES_CACHE_GB", "0")
    monkeypatch.setattr("kerasrecipes.features.extractor.MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("kerasrecipes.features.engines.is_litert_faster", lambda *_: False)
    built = kerasrecipes.build(recipe, {"training.precision": "float32"})
    examples, (pixels, _) = built.dataset.split("train"), built.arrays("train")
    with TrainingSession(built.recipe, built.dataset) as session:
        cut = session.plan.final_cut
        expected = keras.Model(session.network.model.input, cut.tensor)(pixels)
        read_rows = session.features.open_rows(cut, examples)
        with use_precision(session.network.model, "bfloat16"), ThreadPoolExecutor(4) as executor:
            actual = np.concatenate(list(executor.map(read_rows, np.array_split(np.arange(len(examples)), 9))))
    assert session.features.runtimes == {"keras float32"}
    assert session.features.computed_count == len(examples)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_a_preview_includes_the_time_for_uncached_features(recipe, monkeypatch):
    monkeypatch.setattr("kerasrecipes.training.time_estimator.MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("kerasrecipes.training.time_estimator._time_engine", lambda engine, sample, count: 100 * count)
    cached_preview = kerasrecipes.plan(recipe)
    monkeypatch.setenv("KERASRECIPES_CACHE_GB", "0")
    extra_seconds = kerasrecipes.plan(recipe).seconds - cached_preview.seconds
    assert extra_seconds == pytest.approx(100 * 2 * cached_preview.counts["train"], abs=50)
