"""A writer thread stores features while the next batch is computed."""

import errno
import itertools

import keras
import numpy as np
import pytest

from kerasrecipes import load_recipe
from kerasrecipes.data.dataset import Example
from kerasrecipes.features.extractor import FeatureExtractor
from kerasrecipes.models.graph import sort_nodes_topologically
from kerasrecipes.planner import Plan, find_cuts
from kerasrecipes.storage import cache
from kerasrecipes.storage.record import ImageFormat

# Every pixel of an image equals its index. The images span several batches.
SIDE, COUNT = 256, 140
EXAMPLES = [
    Example(str(index), "", "train", f"{index:064x}", lambda index=index: np.full((SIDE, SIDE, 3), index, np.uint8))
    for index in range(COUNT)
]


def extract_means():
    """Return each image's mean, read through the cache, and the number of cache hits."""
    mean = keras.layers.GlobalAveragePooling2D()(keras.Input((SIDE, SIDE, 3)))
    pixels, cut = find_cuts(sort_nodes_topologically(keras.layers.Identity()(mean)))
    plan, format = Plan((), pixels, cut, ()), ImageFormat(image_size=(SIDE, SIDE), resize="stretch")
    with cache.open_store() as store:
        features = FeatureExtractor(load_recipe({"data": {"folder": "a"}}), format, plan, store)
        return features.open_rows(cut, EXAMPLES)(np.arange(COUNT))[:, 0].round().tolist(), features.reused_count


@pytest.mark.parametrize("written_count", [0, 70, COUNT - 1])
def test_a_write_error_propagates_and_leaves_only_complete_entries(written_count, cache_directory, monkeypatch):
    save, calls = np.save, itertools.count()

    def save_until_full(file, index):
        save(file, index)
        if next(calls) == written_count:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(cache, "MAX_SHARD_BYTES", 1)
    monkeypatch.setattr(np, "save", save_until_full)
    with pytest.raises(OSError, match="No space left") as exception_info:
        extract_means()
    assert len(list(cache_directory.glob("features/*/*"))) == written_count
    assert extract_means() == (list(range(COUNT)), written_count)
    assert str(cache_directory) in str(exception_info.value)
    assert "KERASRECIPES_CACHE" in exception_info.value.__notes__[0]
