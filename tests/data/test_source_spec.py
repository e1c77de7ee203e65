"""A stored run reads its source as it did, whatever the heuristics infer today."""

import re
import shutil
from pathlib import Path

import openpyxl
import pytest

import kerasrecipes
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.data.sources import label_columns
from kerasrecipes.system.csv_io import write_csv
from kerasrecipes.training.recipe_loader import load_recipe

HEADER = ("file", "species", "habitat")
ROWS = [(f"images/{index}.png", ("cat", "dog")[index % 2], ("farm", "town", "wood")[index % 3]) for index in range(18)]


@pytest.fixture(scope="module")
def stored_run(tmp_path_factory, write_photos):
    directory = write_photos(tmp_path_factory.mktemp("source_spec"), ["images"], count=18, size=8)
    write_csv(directory / "pets.csv", HEADER, ROWS)
    recipe = {"data": {"table": directory / "pets.csv", "image_size": 8}, "model": {"layers": ["Flatten"]}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERASRECIPES_CACHE", str(directory / "cache"))
        return kerasrecipes.run(recipe, {"training.epochs": 1}, out=directory / "run").folder


@pytest.fixture
def changed_heuristic(stored_run, monkeypatch):
    monkeypatch.setattr(label_columns, "_LABEL_NAME", re.compile("habitat"))


@pytest.mark.usefixtures("changed_heuristic")
@pytest.mark.parametrize("name", ["", "recipe.yaml"])
def test_stored_run_ignores_a_changed_heuristic(stored_run, name):
    assert open_dataset(load_recipe(stored_run / name)).classes == ("cat", "dog")


@pytest.mark.usefixtures("changed_heuristic")
def test_rerun_is_recognized_as_the_finished_run(stored_run):
    expected = (stored_run / "result.json").read_bytes()
    kerasrecipes.run(stored_run)
    assert (stored_run / "result.json").read_bytes() == expected


@pytest.mark.usefixtures("changed_heuristic")
def test_another_source_is_inferred_again(stored_run):
    table = shutil.copy(stored_run.parent / "pets.csv", stored_run.parent / "copy.csv")
    assert open_dataset(load_recipe(stored_run, {"data.table": table})).classes == ("farm", "town", "wood")


def test_override_replaces_a_stored_column(stored_run):
    assert open_dataset(load_recipe(stored_run, {"data.columns.label": "habitat"})).classes == ("farm", "town", "wood")


@pytest.mark.usefixtures("in_tmp_path")
@pytest.mark.parametrize(
    ("rows", "expected_columns"),
    [
        ([HEADER, *ROWS], {"path": "file", "label": "species", "split": "none"}),
        ([row[:2] for row in ROWS], {"path": "1", "label": "2", "split": "none"}),
        (
            [("file", "cat", "dog"), *((path, int(name == "cat"), int(name == "dog")) for path, name, _ in ROWS)],
            {"path": "file", "label": ["cat", "dog"], "split": "none"},
        ),
        (
            [
                ("file", "class", "usage"),
                *((*row[:2], "train" if index < 14 else "test") for index, row in enumerate(ROWS)),
            ],
            {"path": "file", "label": "class", "split": "usage"},
        ),
    ],
    ids=["named", "no header", "one-hot", "split column"],
)
def test_spec_as_recipe_values_gives_the_same_dataset(open_data, write_photos, rows, expected_columns):
    write_photos(Path(), ["images"], count=18, size=8)
    workbook = openpyxl.Workbook()
    worksheet = workbook.create_sheet("final")
    for row in rows:
        worksheet.append(row)
    workbook.save("pets.xlsx")
    dataset = open_data(table="pets.xlsx")
    assert dataset.source_spec == {"columns": expected_columns | {"presence": "none"}, "worksheet": "final"}
    assert open_data(table="pets.xlsx", **dataset.source_spec).fingerprint == dataset.fingerprint


@pytest.mark.usefixtures("in_tmp_path")
def test_presence_column_without_negative_rows_is_not_stored_as_none(open_data, write_photos):
    write_photos(Path(), ["images"], count=18, size=8)
    write_csv(Path("pets.csv"), ("file", "label", "confidence"), [(*row[:2], 1) for row in ROWS])
    assert "presence" not in open_data(table="pets.csv").source_spec["columns"]
