"""A project that commit 21dfffd stored in another directory opens whole, predicts as it did and can be continued."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from run_helpers import assert_same_weights

import kerasrecipes
from kerasrecipes.commands.audit import marker
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.system.csv_io import read_csv

FINISHED_RUNS = ("default", "decision", "regression", "student")
SINGLE_HEAD = {"model.head.ensemble_size": 1}  # format 2's default


@pytest.fixture(autouse=True)
def project(tmp_path, in_tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).parent / "format2.tar.xz", tmp_path, filter="data")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def get_model_mtimes():
    return {path: path.stat().st_mtime_ns for path in Path("runs").glob("**/model.keras")}


def read_splits(run_directory):
    return {row["hash"]: row["split"] for row in read_csv(Path(run_directory, "splits.csv"))}


def assert_contains(actual, expected):
    """`actual` may have more keys than `expected`, at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-5)
    else:
        assert actual == expected


def test_every_run_predicts_as_it_did():
    for run_directory, expected in json.loads(Path("predictions.json").read_text()).items():
        assert_contains(
            [asdict(prediction) for prediction in kerasrecipes.load(run_directory).predict("photos")], expected
        )


@pytest.mark.parametrize("name", [*FINISHED_RUNS, "tuned-search/best"])
def test_stored_results_keep_their_values(name):
    stored = json.loads(Path("runs", name, "result.json").read_text())
    result = kerasrecipes.load(Path("runs", name)).result.model_dump(mode="json")
    for key in ("test", "validation", "cross_validation", "decision", "phases", "temperature", "notes"):
        assert_contains(result[key], stored[key])


@pytest.mark.parametrize("name", FINISHED_RUNS)
def test_the_same_command_with_a_single_head_returns_the_stored_run(name):
    mtimes = get_model_mtimes()
    assert kerasrecipes.run(f"{name}.yaml", SINGLE_HEAD).folder == Path("runs", name)
    assert kerasrecipes.run(f"runs/{name}/recipe.yaml", out=f"runs/{name}").folder == Path("runs", name)
    assert get_model_mtimes() == mtimes


@pytest.mark.slow
@pytest.mark.parametrize(("source", "overrides"), [("stopped.yaml", SINGLE_HEAD), ("runs/stopped", {})])
def test_unfinished_run_resumes_to_the_uninterrupted_weights(capsys, source, overrides):
    resumed = kerasrecipes.run(source, overrides)
    assert resumed.folder == Path("runs/stopped")
    assert "Resuming phase head" in capsys.readouterr().err
    assert_same_weights(resumed, kerasrecipes.load("runs/unbroken"), 1e-4)


def limit_token_count(monkeypatch):
    """Make today's default grid coarser than the stored runs' full grid of 4 tokens a side."""
    for module in ("storage.migrations", "recipe.resolver"):
        monkeypatch.setattr(f"kerasrecipes.{module}.MAX_TOKEN_COUNT", 1000)


@pytest.mark.parametrize("source", ["runs/default", "runs/default/recipe.yaml"])
def test_stored_full_grid_is_kept_above_the_token_limit(monkeypatch, source):
    limit_token_count(monkeypatch)
    assert kerasrecipes.run(source, out="runs/default").spec.recipe["model"]["head"]["grid"] == 4


@pytest.mark.slow
def test_a_search_is_extended():
    stored_trials = read_csv(Path("runs/tuned-search/trials.csv"))
    search = kerasrecipes.search("tuned.yaml", SINGLE_HEAD | {"search.trials": 3})
    trials = read_csv(search.folder / "trials.csv")
    assert search.folder == Path("runs/tuned-search")
    assert [trial["status"] for trial in trials] == ["completed"] * 3
    assert [trial["val_loss"] for trial in trials[:2]] == [trial["val_loss"] for trial in stored_trials]


def test_a_benchmark_keeps_its_cells_and_gains_one_on_the_same_splits():
    mtimes = get_model_mtimes()
    Path("suite.yaml").write_text(Path("suite.yaml").read_text().replace("[1, 2]", "[1, 2, 3]"))
    rows = kerasrecipes.benchmark("suite.yaml", SINGLE_HEAD).rows
    assert get_model_mtimes().items() > mtimes.items()
    assert len(get_model_mtimes()) == len(mtimes) + 1
    assert all(read_splits(row.runs[0].folder) == read_splits("runs/default") for row in rows)


def test_an_audit_is_recognised_at_its_original_image_paths():
    """Its marker covers absolute paths, so those of the stored project are put back."""
    stored_project = Path(json.loads(Path("runs/default/result.json").read_text())["folder"]).parents[1]
    recipe = kerasrecipes.load_recipe("default.yaml")
    dataset = open_dataset(recipe, allow_unreadable=True)
    examples = tuple(
        replace(example, path=str(stored_project / Path(example.path).relative_to(Path.cwd())))
        for example in dataset.examples
    )
    input_hashes = marker.hash_audit_inputs(recipe, replace(dataset, examples=examples))
    assert marker.find_changes(input_hashes, Path("runs/default-audit")) == []
