"""Predicting the same images again runs no frozen layer, and gives the same outputs."""

import subprocess
import sys

import numpy as np
import pytest

import kerasrecipes
from kerasrecipes.data import pixel_loader
from kerasrecipes.storage.cache import get_shared_store

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def pool(tmp_path, write_photos):
    return write_photos(tmp_path / "pool", count=8, start=100)


@pytest.fixture
def decoded_paths(monkeypatch):
    """Record each decoded image. A frozen layer cannot run on an image without decoding it."""
    paths, load = [], pixel_loader._load
    monkeypatch.setattr(
        pixel_loader, "_load", lambda example, *args: paths.append(example.path) or load(example, *args)
    )
    return paths


def predict_probabilities(run, pool, **options):
    return np.array([list(prediction.probabilities.values()) for prediction in run.predict(pool, **options)])


def test_new_run_with_the_same_backbone_reuses_float32_features(resnet, photos, pool, decoded_paths):
    resnet["data"]["image_size"] = 64
    first = kerasrecipes.run(resnet, {"training.precision": "int8"})
    expected_embeddings = first.embed(pool)
    for path in (pool / "red").iterdir():
        (photos / "red" / path.name).write_bytes(path.read_bytes())
    second = kerasrecipes.run(resnet, {"training.precision": "int8", "seed": 5})
    decoded_paths.clear()
    cached, embeddings = predict_probabilities(second, pool), second.embed(pool)
    assert not decoded_paths
    assert np.allclose(embeddings, expected_embeddings, atol=1e-5)
    pixels = pixel_loader.load_pixels(second.create_examples(pool), second.spec.model.format)
    assert cached == pytest.approx(np.asarray(second.model(pixels)), abs=1e-4)
    mixed = [photos / "blue/0.png", pool, b"", photos / "blue/1.png"]
    assert [prediction.confidence for prediction in second.predict(mixed)] == [
        prediction.confidence for prediction in second.predict(mixed, cache=False)
    ]

    script = "import sys, kerasrecipes as k; k.load(sys.argv[1]).predict('pool'); sys.exit('keras' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, second.folder], check=True)


def test_cache_survives_a_large_pool_serves_keras_and_misses_for_an_edited_model(
    resnet, photos, pool, decoded_paths, monkeypatch
):
    run, store = kerasrecipes.run(resnet, {"model.head.pooling": "average"}), get_shared_store()
    decoded_paths.clear()
    predict_probabilities(run, photos)
    assert not decoded_paths  # training cached their features

    uncached, shards = predict_probabilities(run, pool, cache=False), set(store.stat_shards())
    with monkeypatch.context() as patch:
        patch.setenv("KERASRECIPES_CACHE_GB", f"{(store.get_size_bytes() + 20_000) / 1e9:.9f}")
        images = np.random.default_rng(0).integers(0, 255, (1000, 32, 32, 3), np.uint8)
        assert np.array_equal(predict_probabilities(run, images), predict_probabilities(run, images))
        assert shards < set(store.stat_shards())
    (run.folder / "head.tflite").unlink()
    predict_probabilities(kerasrecipes.load(run.folder), pool)
    decoded_paths.clear()
    assert predict_probabilities(kerasrecipes.load(run.folder), pool) == pytest.approx(uncached, abs=1e-5)
    assert not decoded_paths

    kernel = next(weight for weight in run.model.weights if weight.name == "kernel")
    kernel.assign(-kernel)
    run.model.save(run.folder / "model.keras")
    assert predict_probabilities(kerasrecipes.load(run.folder), pool) != pytest.approx(uncached, abs=1e-3)
