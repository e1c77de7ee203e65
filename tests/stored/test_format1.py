"""A project that version 0.1.0 stored in another directory opens, predicts as it did and can be continued."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from run_helpers import assert_same_weights

import kerasrecipes
from kerasrecipes.recipe.serialization import serialize_recipe
from kerasrecipes.system.csv_io import read_csv

FIXTURE_DIRECTORY = Path(__file__).parent


@pytest.fixture(autouse=True)
def project(tmp_path, in_tmp_path):
    shutil.unpack_archive(FIXTURE_DIRECTORY / "format1.tar.xz", tmp_path, filter="data")
    runpy.run_path(str(FIXTURE_DIRECTORY / "make_format1.py"))["register"]()


def get_model_mtimes():
    return {path: path.stat().st_mtime_ns for path in Path("runs").glob("**/model.keras")}


def read_splits(run):
    return {row["hash"]: row["split"] for row in read_csv(Path(run, "splits.csv"))}


def test_every_run_predicts_as_it_did():
    for directory, expected in json.loads(Path("answers.json").read_text()).items():
        for prediction in kerasrecipes.load(directory).predict("photos"):
            label, *probabilities = expected.pop(prediction.path)
            assert prediction.label == label
            np.testing.assert_allclose(list(prediction.probabilities.values()), probabilities, atol=1e-5)
        assert not expected


@pytest.mark.parametrize("name", ["padded", "tags", "frozen"])
def test_run_directory_and_saved_recipe_both_return_the_stored_run(name):
    mtimes = get_model_mtimes()
    assert kerasrecipes.run(f"runs/{name}").folder == Path("runs", name)
    run = kerasrecipes.run(f"runs/{name}/recipe.yaml", out=f"runs/{name}")
    assert get_model_mtimes() == mtimes
    assert f"{run.result.test.accuracy:.1%}" in repr(run)


def test_keys_listed_by_the_defaults_1_error_give_the_stored_recipe():
    with pytest.raises(kerasrecipes.InputError, match=r"defaults: this key was removed(.|\n)*resize: crop"):
        kerasrecipes.load_recipe("frozen.yaml", {"defaults": 1})
    overrides = {"data.resize": "crop", "data.split.groups": "stated", "model.head.standardize": False}
    overrides |= {"training.label_smoothing": 0, "training.class_weights": "none", "training.warmup": 0}
    overrides |= {"phases.train.epochs": 30, "phases.train.keep": "best", "model.head.ensemble_size": 1}
    expected = serialize_recipe(kerasrecipes.load_recipe("runs/frozen"))
    assert serialize_recipe(kerasrecipes.load_recipe("frozen.yaml", overrides)) == expected


def test_saved_recipe_retrains_the_same_model():
    retrained = kerasrecipes.run("runs/padded/recipe.yaml", out="again")
    assert read_splits("again") == read_splits("runs/padded")
    assert_same_weights(retrained, kerasrecipes.load("runs/padded"), 1e-5)


def test_unfinished_run_resumes_to_the_uninterrupted_weights(capsys):
    resumed = kerasrecipes.run("runs/stopped")
    assert resumed.folder == Path("runs/stopped")
    assert "Resuming phase head" in capsys.readouterr().err
    assert_same_weights(resumed, kerasrecipes.load("runs/unbroken"), 1e-5)


def test_continuing_keeps_the_splits_the_pixels_and_the_head(capsys):
    recipe = {"data": {"folder": "photos"}, "model": {"weights": "runs/frozen"}, "training": {"learning_rate": 1e-9}}
    base_run, continued = kerasrecipes.load("runs/frozen"), kerasrecipes.run(recipe, {"training.epochs": 1})
    assert read_splits(continued.folder) == read_splits(base_run.folder)
    assert "afresh" not in capsys.readouterr().err
    actual, expected = ([prediction.label for prediction in run.predict("photos")] for run in (continued, base_run))
    assert actual == expected


def test_search_is_extended_with_its_stored_defaults():
    stored_trials = read_csv(Path("runs/tuned-search/trials.csv"))
    search = kerasrecipes.search("runs/tuned-search", {"search.trials": 3})
    trials = read_csv(search.folder / "trials.csv")
    assert search.folder == Path("runs/tuned-search")
    assert [row["status"] for row in trials] == ["completed"] * 3
    assert [row["val_loss"] for row in trials[:2]] == [row["val_loss"] for row in stored_trials]
    assert search.run.spec.model.decoder == 1
    assert read_splits(search.run.folder) == read_splits("runs/frozen")


def test_benchmark_cells_load_with_the_accuracies_in_the_table():
    accuracies = [kerasrecipes.load(cell).result.test.accuracy for cell in Path("runs/suite").glob("cells/*/seed-*")]
    table = Path("runs/suite/table.md").read_text()
    assert len(accuracies) == 2
    assert all(f"{100 * accuracy:.1f}" in table for accuracy in accuracies)


def test_export_and_evaluate_use_the_stored_decoder():
    assert kerasrecipes.export("runs/padded", "litert").difference < 1e-4
    predictions = json.loads(Path("answers.json").read_text())["runs/padded"]
    is_correct = [prediction[0] == Path(path).parent.name for path, prediction in predictions.items()]
    metrics = kerasrecipes.evaluate("runs/padded", "photos")
    assert metrics.accuracy == pytest.approx(np.mean(is_correct))
