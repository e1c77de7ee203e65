from pathlib import Path

import numpy as np
import pytest

import kerasrecipes
from kerasrecipes.data.loader import open_dataset

pandas = pytest.importorskip("pandas")
pytestmark = pytest.mark.usefixtures("in_tmp_path", "photos")
FILES = [f"{name}/{index}.png" for name in ("red", "blue") for index in range(12)]


def test_run_on_a_dataframe_is_repeatable_without_it(scratch, monkeypatch):
    frame = pandas.DataFrame({"file": [f"photos/{file}" for file in FILES], "label": [1] * 12 + [2] * 11 + [None]})
    run = kerasrecipes.run(scratch | {"data": {"table": frame, "image_size": 8}}, ["training.epochs=1"])
    assert run.classes == ["1", "2"]
    assert kerasrecipes.evaluate(run, frame[8:16]).count == 8
    saved = run.folder.resolve() / "recipe.yaml"
    monkeypatch.chdir("photos")
    assert len(open_dataset(kerasrecipes.load_recipe(saved)).examples) == 23


def test_dataframes_support_splits_templates_indices_and_array_cells():
    tags = [np.array(["warm", "red"])] * 12 + [np.array(["blue"])] * 12
    frame = pandas.DataFrame({"label": tags}, index=FILES)
    data = {"table": {"train": frame[::2], "test": frame[1::2]}, "path_template": "photos/{}", "label_separator": ";"}
    dataset = open_dataset(kerasrecipes.load_recipe({"data": data}))
    assert dataset.classes == ("blue", "red", "warm")
    assert dataset.counts["test"] == 12


def test_init_accepts_a_dataframe():
    frame = pandas.DataFrame({"image": [Path("photos", file) for file in FILES], "kind": ["a"] * 12 + ["b"] * 12})
    assert open_dataset(kerasrecipes.load_recipe(kerasrecipes.init(frame))).classes == ("a", "b")
