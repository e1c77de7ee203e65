"""A stored run keeps its splits and groups when the splitter changes."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

import kerasrecipes
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.data.splits import assignment, groups
from kerasrecipes.storage.record import read_run_spec
from kerasrecipes.system.csv_io import read_csv, write_csv

STORED_RUNS = [(1, "frozen"), (1, "tags"), (2, "default"), (2, "decision"), (2, "regression"), (2, "student")]


@pytest.fixture
def unpack_project(tmp_path, in_tmp_path, monkeypatch):
    """Return a function that unpacks the project of a format, and then changes the splitter and the grouping."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assign_splits = assignment.assign_splits
    monkeypatch.setattr(
        assignment,
        "assign_splits",
        lambda examples, fractions, seed, pins: assign_splits(examples, fractions, seed + 1),
    )
    monkeypatch.setattr(groups, "find_stems", lambda examples: [list(examples[:2])])
    stored_directory = Path(__file__).parents[1] / "stored"
    runpy.run_path(str(stored_directory / "make_format1.py"))["register"]()
    return lambda format: shutil.unpack_archive(stored_directory / f"format{format}.tar.xz", tmp_path, filter="data")


def read_splits(run_directory):
    return {row["hash"]: row["split"] for row in read_csv(Path(run_directory, "splits.csv"))}


def compute_splits(source, overrides=()):
    dataset = open_dataset(kerasrecipes.load_recipe(source, overrides))
    return {example.digest: example.split for example in dataset.examples}


@pytest.mark.parametrize(("format", "name"), STORED_RUNS)
@pytest.mark.parametrize("file_name", ["", "recipe.yaml"])
def test_stored_run_is_recognised(unpack_project, format, name, file_name):
    unpack_project(format)
    directory = Path("runs", name)
    mtime = (directory / "model.keras").stat().st_mtime_ns
    assert compute_splits(directory / file_name) == read_splits(directory)
    assert kerasrecipes.run(directory / file_name, out=directory).folder == directory
    assert (directory / "model.keras").stat().st_mtime_ns == mtime


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("file_name", ["", "best.yaml"])
def test_stored_search_uses_the_splits_of_its_best_run(unpack_project, format, file_name):
    unpack_project(format)
    assert compute_splits(Path("runs/tuned-search", file_name)) == read_splits("runs/tuned-search/best")
    dataset = open_dataset(kerasrecipes.load_recipe(Path("runs/tuned-search", file_name)))
    assert dataset.fingerprint == json.loads(Path("runs/tuned-search/search.json").read_text())["data_fingerprint"]


@pytest.mark.parametrize(
    ("source", "overrides", "is_restored"),
    [
        ("default.yaml", {}, False),
        ("runs/default", {"data.split.test": 0.21}, False),
        ("runs/default", {"data.image_size": 56, "seed": 5}, True),
    ],
)
def test_only_a_stored_recipe_with_equal_split_settings_is_restored(unpack_project, source, overrides, is_restored):
    unpack_project(2)
    assert (compute_splits(source, overrides) == read_splits("runs/default")) == is_restored


@pytest.mark.parametrize(
    "edit",
    [
        lambda path: path.unlink(),
        lambda path: path.rename("photos/green/moved.jpg"),
        lambda path: Image.effect_noise((32, 32), 50).save(path.with_name("new.png")),
        lambda path: Path("runs/default/splits.csv").write_text("damaged\n1\n"),
    ],
    ids=["deleted", "relabelled", "added", "damaged"],
)
def test_changed_data_is_split_again(unpack_project, edit):
    unpack_project(2)
    edit(Path("photos/red/10.jpg"))
    assert compute_splits("runs/default") == compute_splits("default.yaml")


def test_another_source_with_the_same_images_is_split_again(unpack_project):
    unpack_project(2)
    shutil.copytree("photos", "regrouped")
    assert compute_splits("runs/default", {"data.folder": "regrouped"}) == compute_splits("default.yaml")


def test_stored_groups_are_restored_with_the_stored_fingerprint(unpack_project):
    unpack_project(2)
    path = Path("runs/default/splits.csv")
    rows = [row | {"group": f"{row['label']} {row['split']}"} for row in read_csv(path)]
    write_csv(path, list(rows[0]), [list(row.values()) for row in rows])
    dataset = open_dataset(kerasrecipes.load_recipe("runs/default"))
    assert [example.group for example in dataset.examples] == [row["group"] for row in rows]
    assert dataset.fingerprint == read_run_spec(path.parent).data_fingerprint
    assert replace(dataset, examples=dataset.examples[1:]).fingerprint != dataset.fingerprint


def test_a_limited_sample_is_restored(unpack_project):
    unpack_project(2)
    run = kerasrecipes.run("default.yaml", {"data.limit": 6, "training.epochs": 1}, out="limited")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(assignment, "sample_examples")
        assert compute_splits(run.folder) == read_splits(run.folder)
