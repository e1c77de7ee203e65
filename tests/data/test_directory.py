import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from kerasrecipes.errors import InputError


def get_rows(dataset):
    return [(example.digest, example.label, example.split) for example in dataset.examples]


def test_class_directories_are_split_70_10_20(tmp_path, write_photos, open_data):
    dataset = open_data(folder=write_photos(tmp_path, count=20))
    assert dataset.classes == ("blue", "green", "red")
    assert [np.bincount(dataset.labels(split)).tolist() for split in dataset.counts] == [[14] * 3, [2] * 3, [4] * 3]
    assert all(Path(example.path).parent.name == example.label for example in dataset.examples)


def test_names_suffixes_and_nesting_change_nothing(photos, open_data):
    expected = open_data(folder=photos)
    (photos / "red" / "2024" / "may").mkdir(parents=True)
    for index, name in enumerate(["A.PNG", "b.JPG", "猫 é.png", "no_suffix", "c.jpg_large", "2024/may/d.png"]):
        (photos / "red" / f"{index}.png").rename(photos / "red" / name)
    assert open_data(folder=photos).fingerprint == expected.fingerprint


def test_hidden_system_and_other_files_are_neither_classes_nor_images(photos, write_photos, open_data):
    expected = open_data(folder=photos)
    write_photos(photos, [".ipynb_checkpoints", "__MACOSX/red", "red/@eaDir"], count=1, start=50)
    for name in ["red/._0.png", "red/Thumbs.db", "red/notes.txt", "README", "red/0.NEF"]:
        (photos / name).write_text("text")
    (photos / "empty").mkdir()
    os.mkfifo(photos / "red" / "pipe")
    dataset = open_data(folder=photos)
    assert (dataset.fingerprint, dataset.skipped) == (expected.fingerprint, ())


def test_links_are_followed_and_loops_are_not(tmp_path, photos, open_data):
    expected = open_data(folder=photos)
    (photos / "blue").rename(tmp_path / "elsewhere")
    (photos / "blue").symlink_to(tmp_path / "elsewhere")
    for name, target in [("red/up", ".."), ("red/far", "../.."), ("red/self", "self"), ("blue/back", photos)]:
        (photos / name).symlink_to(target)
    assert open_data(folder=photos).fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    "layout",
    [
        ("train/{}", "validation/{}", "test/{}"),
        ("Train/{}", "VAL/{}", "Testing/{}"),
        ("seg_train/{}", "seg_valid/{}", "seg_test/{}"),
        ("{}/train", "{}/val", "{}/test"),
    ],
)
def test_given_splits_are_kept(tmp_path, write_photos, open_data, layout):
    for class_index, pattern in enumerate(layout):
        write_photos(tmp_path, [pattern.format(name) for name in "ab"], count=4 - class_index, start=10 * class_index)
    dataset = open_data(folder=tmp_path)
    assert (dataset.classes, dataset.counts) == (("a", "b"), {"train": 8, "validation": 6, "test": 4})


def test_numbered_classes_match_by_name_across_splits(tmp_path, write_photos, open_data):
    train = write_photos(tmp_path / "a", ["1", "2", "10"], count=8)
    validation = write_photos(tmp_path / "b", ["10", "1"], count=2, start=20)
    dataset = open_data(folder={"train": train, "validation": validation})
    assert dataset.classes == ("1", "2", "10")
    assert sorted(dataset.labels("validation")) == [0, 0, 2, 2]
    assert dataset.counts == {"train": 18, "validation": 4, "test": 6}
    assert dataset.notes == ('The validation split has no image of "2".',)


def test_accents_from_macos_name_the_same_class(tmp_path, write_photos, open_data):
    write_photos(tmp_path / "train", ["café", "чай"])
    write_photos(tmp_path / "val", [unicodedata.normalize("NFD", "café")], start=20)
    assert open_data(folder=tmp_path).classes == ("café", "чай")


def test_loose_image_does_not_disable_splits_within_classes(tmp_path, write_photos, open_data):
    write_photos(tmp_path, ["a/train", "a/test", "b/train", "b/test", "a"], count=2)
    with pytest.raises(InputError, match="is in none of them"):
        open_data(folder=tmp_path)


def test_plot_of_search_is_not_class(photos, write_photos, open_data):
    write_photos(photos / "runs", ["my-search"], count=1)
    for name in ("search.json", "trials.csv"):
        (photos / "runs/my-search" / name).touch()
    assert open_data(folder=photos).classes == ("blue", "green", "red")


def test_class_may_be_called_train(tmp_path, write_photos, open_data):
    assert open_data(folder=write_photos(tmp_path, ["bus", "train"])).classes == ("bus", "train")


@pytest.mark.parametrize(
    "directories",
    [
        ["train/a", "train/b", "extra/a"],
        ["train", "test1"],
        ["train", "val", "x"],
        ["TrainImages/a", "TrainImages/b", "Held out/a", "Held out/b"],
    ],
)
def test_directories_that_may_be_splits_or_classes_are_rejected(tmp_path, write_photos, open_data, directories):
    with pytest.raises(InputError, match="splits or classes"):
        open_data(folder=write_photos(tmp_path, directories, count=2))
    assert len(open_data(folder={"train": tmp_path}).classes) > 1


def test_unlabelled_test_directory_is_excluded(tmp_path, write_photos, open_data):
    write_photos(tmp_path, ["train/a", "train/b", "test"], count=10)
    dataset = open_data(folder=tmp_path)
    assert dataset.counts == {"train": 14, "validation": 2, "test": 4}
    assert "10 images of the test folder have no labels" in dataset.notes[0]


def test_labels_from_names_are_relabelled_by_the_first_match(tmp_path, write_photos, open_data):
    for file in list(write_photos(tmp_path, ["Maine_Coon", "pug", "unsure"], count=4).glob("*/*")):
        file.rename(tmp_path / f"{file.parent.name}_{file.name}")
    source = {"folder": tmp_path, "label_pattern": r"(.+)_\d+"}
    assert open_data(**source).classes == ("Maine_Coon", "pug", "unsure")
    dataset = open_data(**source, relabel={"[A-Z]*": "cat", "*": "dog"}, drop=["unsure"])
    assert {(Path(example.path).name[:3], example.label) for example in dataset.examples} == {
        ("Mai", "cat"),
        ("pug", "dog"),
    }


def test_include_keeps_only_matching_files(tmp_path, write_photos, open_data):
    write_photos(tmp_path, ["a/Imgs", "b/Imgs", "a/Other"], count=3)
    dataset = open_data(folder=tmp_path, include="*/Imgs/*.png")
    assert [Path(example.path).parent.name for example in dataset.examples] == ["Imgs"] * 6


@pytest.mark.parametrize("name", ["{}.png", "{}_mask.png", "masks/{}.png", "../masks/{}.png"])
def test_masks_are_excluded(photos, open_data, name):
    for file in list(photos.glob("*/*.png")):
        Image.open(file).save(file.with_suffix(".jpg"))
        file.unlink()
    expected = open_data(folder=photos)
    for index in range(12):
        mask = photos / "red" / name.format(index)
        mask.parent.mkdir(exist_ok=True)
        Image.fromarray(np.tri(40, k=index, dtype=np.uint8) * 255).save(mask)
    dataset = open_data(folder=photos)
    assert dataset.fingerprint == expected.fingerprint
    assert "12 masks" in dataset.notes[0]


def test_photos_of_masks_are_kept(tmp_path, write_photos, open_data):
    assert len(open_data(folder=write_photos(tmp_path, ["mask", "bare"])).examples) == 24


def test_duplicate_with_two_labels_is_in_one_split_and_reported(photos, open_data):
    for index in range(6):
        shutil.copy(photos / "red" / f"{index}.png", photos / "blue" / f"copy{index}.png")
    dataset = open_data(folder=photos)
    assert len({(example.digest, example.split) for example in dataset.examples}) == 36
    assert "different labels: found 6" in dataset.notes[0]


def test_duplicates_across_given_splits_are_reported(tmp_path, write_photos, open_data):
    write_photos(tmp_path / "train")
    write_photos(tmp_path / "test", count=2, start=11)
    dataset = open_data(folder=tmp_path)
    assert dataset.counts["test"] == 6
    assert "given splits can flatter the results: found 3" in dataset.notes[0]


def test_class_with_one_image_is_trained_on(photos, write_photos, open_data):
    dataset = open_data(folder=write_photos(photos, ["rare"], count=1, start=40))
    assert [split for _, label, split in get_rows(dataset) if label == "rare"] == ["train"]


def test_unreadable_and_unlabelled_files_are_reported_and_skipped(photos, open_data):
    (photos / "red" / "cut.jpg").write_bytes((photos / "red" / "0.png").read_bytes()[:900])
    (photos / "red" / "empty.jpg").touch()
    (photos / "blue" / "gone.jpg").symlink_to("nowhere.jpg")
    shutil.copy(photos / "red" / "0.png", photos / "loose.png")
    dataset = open_data(folder=photos)
    assert len(dataset.examples) == 36
    assert {Path(file.path).name: file.reason.split(" (")[0] for file in dataset.skipped} == {
        "cut.jpg": "is damaged",
        "empty.jpg": "is empty",
        "gone.jpg": "does not exist",
        "loose.png": "is in no class's folder",
    }


def test_many_unreadable_files_are_error(photos, open_data):
    for file in photos.glob("*/[01].png"):
        file.write_text("<html>")
    with pytest.raises(InputError, match="6 of 36 images cannot be used"):
        open_data(folder=photos)


def test_class_that_is_mostly_unreadable_is_error_unless_dropped(photos, open_data):
    (photos / "rare").mkdir()
    (photos / "rare" / "only.jpg").touch()
    with pytest.raises(InputError, match=r'class "rare"(.|\n)*only.jpg is empty'):
        open_data(folder=photos)
    assert open_data(folder=photos, drop="rare").skipped == ()


@pytest.mark.parametrize(
    ("directories", "cause"),
    [
        ([], "found no images"),
        (["."], "found only images.*label_pattern"),
        (["cat"], 'at least two classes to train on, found only "cat"'),
        (["PetImages/cat", "PetImages/dog"], "name the folder .*PetImages"),
        (["train/cat", "train/dog", "val/Cat"], '"Cat" in the validation or test split.*Did you mean "cat"'),
    ],
)
def test_untrainable_directory_raises_with_the_cause(tmp_path, write_photos, open_data, directories, cause):
    with pytest.raises(InputError, match=f"data.folder: .*{cause}"):
        open_data(folder=write_photos(tmp_path, directories, count=2))


def test_missing_directory_raises_with_its_path(tmp_path, open_data):
    with pytest.raises(InputError, match="absent does not exist"):
        open_data(folder=tmp_path / "absent")


def test_split_inside_another_is_rejected(photos, open_data):
    with pytest.raises(InputError, match=r"data\.folder\.test: .* is part of"):
        open_data(folder={"train": photos, "test": photos / "red"})


@pytest.mark.slow
def test_flowers102_agrees_with_its_table(shared, open_data):
    dataset = open_data(folder=shared / "data" / "flowers102")
    assert dataset.classes == tuple(map(str, range(1, 103)))
    assert get_rows(dataset) == get_rows(open_data(table=shared / "data" / "flowers102.csv"))
