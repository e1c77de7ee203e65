import numpy as np

import kerasrecipes
from kerasrecipes.training import data_loader


def test_single_example_batches_are_duplicated_without_changing_the_weights(scratch, in_tmp_path, monkeypatch):
    batch_sizes, load_batch = [], data_loader.DataLoader._build_batch

    def record_batch_size(self, index):
        batch = load_batch(self, index)
        batch_sizes.append(len(batch[0]))
        return batch

    monkeypatch.setattr(data_loader.DataLoader, "_build_batch", record_batch_size)
    training = {"epochs": 1, "batch_size": 1, "optimizer": "sgd", "learning_rate": 0.1}
    recipe = scratch | {"model": {"layers": scratch["model"]["layers"]}, "training": training}
    padded = kerasrecipes.run(recipe, out="padded")
    assert set(batch_sizes) == {2}
    monkeypatch.setattr(data_loader, "MIN_INPUT_COUNT", 1)
    unpadded = kerasrecipes.run(recipe, out="unpadded")
    for actual, expected in zip(padded.model.get_weights(), unpadded.model.get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
