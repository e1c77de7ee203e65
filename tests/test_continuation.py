"""Continue from a stored run with `model.weights: RUN`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from run_helpers import get_weights

import kerasrecipes
from kerasrecipes.data.dataset import SPLITS, Example
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.data.splits.assignment import assign_splits, create_folds
from kerasrecipes.models.backbones.catalog import BUILT_IN
from kerasrecipes.models.backbones.hub_config import HubModel
from kerasrecipes.models.backbones.transformers import ViTConfig
from kerasrecipes.models.builder import build_network
from kerasrecipes.models.heads import adapt_layers, list_unadapted_layers
from kerasrecipes.recipe.serialization import serialize_recipe
from kerasrecipes.system.csv_io import read_csv

pytestmark = pytest.mark.usefixtures("in_tmp_path")
NO_TRAINING = {"learning_rate": 1e-30, "epochs": 1}


def read_splits(run):
    return {row["hash"]: row["split"] for row in read_csv(run.folder / "splits.csv")}


def build_continuation(run, photos, **sections):
    return {"data": {"folder": photos}, "model": {"weights": run.folder}, "training": NO_TRAINING} | sections


def test_continuation_keeps_weights_and_computes_only_new_features(resnet, photos, write_photos):
    exact = {"training.precision": "float32"}
    first = kerasrecipes.run(resnet, {"model.head.units": [8], "data.resize": "pad"} | exact, out="first")
    write_photos(photos, ["red", "green", "blue", "amber"], count=5, start=100)
    second = kerasrecipes.run(build_continuation(first, photos), {"data.split.seed": 9} | exact, out="second")
    assert second.classes == ["amber", "blue", "green", "red"]
    assert second.result.features_computed == 20
    assert second.result.model == first.result.model
    assert read_splits(first).items() < read_splits(second).items()
    before, after = get_weights(first), get_weights(second)
    for name in before:
        np.testing.assert_allclose(after[name][..., 1:] if "logits" in name else after[name], before[name], atol=1e-7)
    assert kerasrecipes.run("second/recipe.yaml", out="second").result == second.result


def test_continuation_of_a_layers_model_removes_its_temperature(scratch, photos, write_photos):
    write_photos(photos, count=40)
    first = kerasrecipes.run(scratch, {"data.split.validation": 0.3}, out="first")
    built = kerasrecipes.build(build_continuation(first, photos))
    assert first.result.temperature != 1
    for name, value in get_weights(first).items():
        factor = first.result.temperature if "logits" in name else 1
        np.testing.assert_allclose(get_weights(built)[name], value * factor, rtol=1e-6)


def test_training_images_of_any_ancestor_are_never_tested(scratch, photos, write_photos, tmp_path):
    first = kerasrecipes.run(scratch, out="first")
    second = kerasrecipes.run(build_continuation(first, write_photos(tmp_path / "others", start=50)), out="second")
    shutil.rmtree("first")
    shutil.copytree(photos, "given/test")
    write_photos(tmp_path / "given/train", start=200)
    dataset = open_dataset(kerasrecipes.load_recipe(build_continuation(second, "given")))
    assert len(dataset.split("test")) == first.result.counts["test"]
    assert any("stay in that split: found 30" in note for note in dataset.notes)


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([None, None, "g", "h"]), st.booleans()), max_size=60),
    st.integers(0, 9),
)
def test_growing_data_moves_nothing_out_of_training(rows, seed):
    examples = [Example("", label, "train", str(index), bytes, group) for index, (label, group, _) in enumerate(rows)]
    old = [example for example, (*_, is_old) in zip(examples, rows, strict=True) if is_old]
    fractions = {"validation": 0.2, "test": 0.2}
    before = {example.digest: example.split for example in assign_splits(old, fractions, 0)}
    after = assign_splits(examples, fractions, seed, before)
    assert len(after) == len(examples)
    assert all(example.split == before.get(example.digest, example.split) for example in after)
    assert all(len({example.split for example in after if example.group == group}) <= 1 for group in "gh")


def test_different_backbone_or_missing_splits_file_is_rejected(scratch, photos):
    first = kerasrecipes.run(scratch, out="first")
    with pytest.raises(kerasrecipes.InputError, match="built on `layers`, and this recipe on resnet18"):
        kerasrecipes.run(build_continuation(first, photos, model={"weights": "first", "backbone": "resnet18"}))
    (first.folder / "splits.csv").unlink()
    with pytest.raises(kerasrecipes.InputError, match="training images of that run are unknown"):
        kerasrecipes.run(build_continuation(first, photos))


def write_table(name, rows):
    Path(name).write_text("\n".join(",".join(map(str, row)) for row in rows))
    return {"table": name}


def test_given_splits_are_kept_although_a_group_spans_them(scratch, photos):
    rows = [(path, path.parent.name, SPLITS[int(path.stem) % 3], "site") for path in photos.glob("*/*")]
    data = write_table("labels.csv", [("path", "label", "split", "group"), *rows])
    first = kerasrecipes.run(scratch | {"data": data | {"image_size": 8}})
    assert (
        open_dataset(kerasrecipes.load_recipe(build_continuation(first, photos, data=data))).counts
        == first.result.counts
    )


def test_new_images_inherit_their_groups_split_and_folds_exclude_trained_groups(scratch, photos, write_photos):
    def write_patient_table(directory):
        rows = [(path, path.parent.name, f"{path.parent.name}{int(path.stem) % 12}") for path in directory.glob("*/*")]
        return write_table(f"{directory.name}.csv", [("path", "label", "group"), *rows])

    first = kerasrecipes.run(scratch | {"data": write_patient_table(photos) | {"image_size": 8}})
    before = {row["group"]: row["split"] for row in read_csv(first.folder / "splits.csv")}
    later = write_patient_table(write_photos(photos.with_name("later"), count=24, start=120))
    dataset = open_dataset(kerasrecipes.load_recipe(build_continuation(first, photos, data=later)))
    assert all(example.split == before[example.group] for example in dataset.examples)
    assert {before[example.group] for fold in create_folds(dataset, 2, 0) for example in fold.split("validation")} == {
        "validation"
    }


@pytest.mark.parametrize(("blocks", "is_reset"), [([2, 3], False), ([1, 3], True)])
def test_head_statistics_are_reset_when_its_blocks_change(blocks, is_reset, monkeypatch, scratch):
    small = ViTConfig(hidden_size=8, num_hidden_layers=3, num_attention_heads=1, intermediate_size=8).to_architecture()
    monkeypatch.setitem(BUILT_IN, "small", HubModel(small, "tests/small"))
    model = {"backbone": "small", "weights": "random", "head": {"pooling": "attention", "standardize": True}}
    recipe = kerasrecipes.load_recipe({"data": {"folder": "photos", "image_size": 32}, "model": model})
    first = build_network(recipe, "ab")
    adapt_layers(list_unadapted_layers(first.new_layers), [[np.eye(8)] * 3])
    kerasrecipes.run(scratch, {"training.epochs": 1}, out="first")  # for a complete result.json
    first.model.save("first/model.keras")
    record = json.loads(Path("first/result.json").read_text())
    record |= {"recipe": serialize_recipe(recipe), "classes": ["a", "b"], "temperature": 1}
    Path("first/result.json").write_text(json.dumps(record))
    later = kerasrecipes.load_recipe(recipe, {"model.weights": "first", "model.head.blocks": blocks})
    assert bool(list_unadapted_layers(build_network(later, "ab").new_layers)) == is_reset


@pytest.mark.parametrize("images_per_video", [1, 2])
def test_a_patient_keeps_its_split_when_the_group_has_another_name(scratch, photos, write_photos, images_per_video):
    """Each patient has one image in each run. In the first, a video may join two patients into one group."""
    paths = sorted(photos.glob("*/*"))
    rows = [(path, path.parent.name, index, index // images_per_video) for index, path in enumerate(paths)]
    data = write_table("first.csv", [("path", "label", "patient_id", "video"), *rows])
    first = kerasrecipes.run(scratch | {"data": data | {"image_size": 8}})
    split_by_path = {row["path"]: row["split"] for row in read_csv(first.folder / "splits.csv")}
    later_paths = sorted(write_photos(photos.with_name("later"), count=len(paths) // 3, start=120).glob("*/*"))
    rows = [(path, path.parent.name, index) for index, path in enumerate(later_paths)]
    data = write_table("later.csv", [("path", "label", "patient_id"), *rows])
    dataset = open_dataset(kerasrecipes.load_recipe(build_continuation(first, photos, data=data)))
    expected = {str(later): split_by_path[str(path)] for later, path in zip(later_paths, paths, strict=True)}
    assert {example.path: example.split for example in dataset.examples} == expected


def write_textures(directory, indices, size):
    for index in indices:
        pixels = np.random.default_rng(index).integers(0, 256, (8, 8, 3), dtype=np.uint8)
        path = Path(directory, "ab"[index % 2], f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC).save(path)
    return directory


@pytest.fixture
def texture_run(scratch):
    overrides = {"data.folder": write_textures("original", range(40), 96), "training.epochs": 1}
    write_textures("resized", range(40), 64)
    return kerasrecipes.run(scratch, overrides, out="first")


def get_splits_by_name(run):
    return {Path(row["path"]).name: row["split"] for row in read_csv(run.folder / "splits.csv")}


def open_resized(model):
    dataset = open_dataset(kerasrecipes.load_recipe({"data": {"folder": "resized"}, "model": model}))
    return {Path(example.path).name: example.split for example in dataset.examples}, " ".join(dataset.notes)


def test_resized_copies_inherit_splits_after_the_originals_are_deleted(texture_run):
    expected = get_splits_by_name(texture_run)
    shutil.rmtree("original")
    assert open_resized({"weights": "first"})[0] == expected
    assert open_resized({"teacher": "first", "layers": ["Flatten"]})[0] == expected
    assert kerasrecipes.evaluate("first", "resized").seen_in_training == 28
    assert kerasrecipes.evaluate("first", write_textures("unseen", range(40, 80), 64)).seen_in_training == 0
    kerasrecipes.run(build_continuation(texture_run, "unseen"), out="second")
    shutil.rmtree("first")
    assert open_resized({"weights": "second"})[0] == expected


def test_missing_signatures_are_recomputed_from_unchanged_files(texture_run):
    expected, path = get_splits_by_name(texture_run), texture_run.folder / "signatures.npz"
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(kerasrecipes.InputError, match=r"Cannot read .*signatures\.npz"):
        open_resized({"weights": "first"})
    path.unlink()
    actual, notes = open_resized({"weights": "first"})
    assert actual == expected
    assert "cannot be recognised" not in notes
    write_textures("original", range(40), 80)
    assert "Copies of 28 images that an earlier run trained on cannot be" in open_resized({"weights": "first"})[1]
