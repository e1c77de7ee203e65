import subprocess
import sys

import numpy as np
import pytest

from kerasrecipes.data.loader import open_dataset
from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.serialization import serialize_recipe
from kerasrecipes.storage.record import ImageFormat
from kerasrecipes.training.recipe_loader import load_recipe


@pytest.fixture
def given_splits(tmp_path, write_photos):
    write_photos(tmp_path / "given" / "train", count=4)
    write_photos(tmp_path / "given" / "val", count=1, start=10)
    return write_photos(tmp_path / "given" / "test", count=1, start=20).parent


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"split": {"test": 0.3}}, "data.split.test: has no effect"),
        ({"relabel": {"Red": "warm"}}, 'data.relabel: "Red" matches no label. Did you mean "red"'),
        ({"relabel": {"*e": "a", "blue": "b"}}, '"blue" matches only labels that earlier patterns took'),
        ({"drop": ["gren"]}, 'data.drop: there is no class "gren". Did you mean "green"'),
        ({"drop": ["red", "blue"]}, "at least two classes.*after relabel and drop"),
        ({"include": "*.jpg"}, "data.include: .* matches no image"),
        ({"label_pattern": "(cat)"}, "data.label_pattern: matches none"),
    ],
)
def test_a_setting_that_does_not_fit_the_data_is_an_error(given_splits, open_data, setting, message):
    with pytest.raises(InputError, match=message):
        open_data(folder=given_splits, **setting)


def test_split_seed_on_given_splits_has_an_effect_only_on_an_ensembles_folds(given_splits):
    recipe = {"data": {"folder": str(given_splits), "split": {"seed": 1}}}
    assert ("data", "split", "seed") not in open_dataset(load_recipe(recipe)).unused_keys
    with pytest.raises(InputError, match=r"data\.split\.seed: has no effect"):
        open_dataset(load_recipe(recipe, {"model.head.ensemble_size": 1}))


def test_inherited_settings_may_have_no_effect_and_the_saved_recipe_still_runs(tmp_path, given_splits):
    base = "data: {split: {test: 0.3, seed: 2}, relabel: {x.y: z, red: warm}, drop: [unsure]}"
    (tmp_path / "base.yaml").write_text(base)
    (tmp_path / "own.yaml").write_text("extends: base.yaml\ndata: {folder: given}")
    recipe = load_recipe(tmp_path / "own.yaml")
    dataset = open_dataset(recipe)
    assert (dataset.classes, dataset.unused_drops) == (("blue", "green", "warm"), ("unsure",))
    saved = load_recipe(serialize_recipe(recipe, without=dataset.unused_keys))
    assert open_dataset(saved).fingerprint == dataset.fingerprint


def test_a_fraction_of_zero_omits_the_split(photos, open_data):
    assert open_data(folder=photos, split={"test": 0}).counts == {"train": 33, "validation": 3, "test": 0}
    with pytest.raises(InputError, match=r"data\.limit\.test: has no effect"):
        open_data(folder=photos, split={"test": 0}, limit={"test": 2})


def test_limit_samples_each_split_and_keeps_every_training_class(photos, open_data):
    unlimited = open_data(folder=photos)
    limited = open_data(folder=photos, limit=2)
    assert (limited.classes, limited.counts) == (unlimited.classes, {"train": 3, "validation": 2, "test": 2})
    assert set(limited.examples) < set(unlimited.examples)
    assert open_data(folder=photos, limit={"train": 6}).counts == {**unlimited.counts, "train": 6}


@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_arrays_keep_their_pixels_labels_and_splits(tmp_path, open_data, channels):
    images = np.random.default_rng(0).integers(0, 256, (6, 5, 7, *channels), dtype=np.uint8)
    labels, splits = [10, 2, 10, 2, 10, 2], ["train"] * 2 + ["val"] * 2 + ["test"] * 2
    np.savez(tmp_path / "set.npz", images=images, labels=labels, splits=splits)
    dataset = open_data(arrays=tmp_path / "set.npz")
    examples = sorted(dataset.examples, key=lambda example: example.path)
    assert dataset.classes == ("2", "10")
    assert [(example.label, example.split[:3]) for example in examples] == [
        (str(label), split[:3]) for label, split in zip(labels, splits, strict=True)
    ]
    assert (load_pixels(examples, ImageFormat(image_size=(5, 7), resize="crop")) == images.reshape(6, 5, 7, -1)).all()
    assert load_pixels(examples, ImageFormat(image_size=(8, 8), resize="crop")).shape == (6, 8, 8, 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": np.zeros((2, 4, 4))}, "expected uint8 images.*found float64"),
        ({"images": np.zeros((2, 3, 8, 8), np.uint8)}, r"found uint8 of shape \(2, 3, 8, 8\)"),
        ({"labels": [0, 1, 2]}, "expected 2 labels"),
        ({"labels": np.array([{}, {}])}, "cannot be read: Object arrays"),
        ({"splits": ["train", "holdout"]}, 'found "holdout"'),
    ],
)
def test_invalid_arrays_raise_an_error_that_names_the_value(tmp_path, open_data, change, message):
    np.savez(tmp_path / "set.npz", **{"images": np.zeros((2, 4, 4), np.uint8), "labels": [0, 1], **change})
    with pytest.raises(InputError, match=message):
        open_data(arrays=tmp_path / "set.npz")


def test_importing_the_data_modules_loads_no_heavy_library():
    code = "import sys, kerasrecipes.data.loader, kerasrecipes.images.augmentation; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"keras", "tensorflow", "tensorflow_datasets", "cv2"} & set(modules)
