"""The labelling loop: `suggest`, `compare`, and progress in a notebook."""

import csv
import io
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from jupyter_client.manager import run_kernel
from scipy import stats

import kerasrecipes
from kerasrecipes.cli import main
from kerasrecipes.commands import suggest
from kerasrecipes.system.csv_io import write_csv
from kerasrecipes.tasks.single_label import SingleLabelClassification

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_selection_covers_each_uncertain_cluster_first():
    clusters = np.repeat(np.arange(6), 20)
    vectors = np.eye(6)[clusters] + np.random.default_rng(0).normal(0, 0.02, (120, 6))
    probabilities = np.array([0.5, 0.55, 0.6, 0.99, 0.99, 0.01])[clusters]
    uncertainties = SingleLabelClassification("ab").compute_uncertainties(
        np.stack([probabilities, 1 - probabilities], axis=1)
    )
    assert clusters[suggest.select_indices(vectors, uncertainties, 3)].tolist() == [0, 1, 2]


def test_uncertainty_is_highest_near_the_threshold():
    probabilities = np.array([0, 0.001, 0.04, 0.07, 0.5, 1])
    task = SingleLabelClassification(["defect", "good"]).with_threshold("defect", 0.05)
    uncertainties = task.compute_uncertainties(np.stack([probabilities, 1 - probabilities], axis=1))
    assert probabilities[np.argsort(-uncertainties)[:3]].tolist() == [0.04, 0.07, 0.5]


def test_images_that_only_a_teacher_labelled_are_still_suggested(small_run, write_photos):
    pool = write_photos(Path("pool"), count=2, start=50)
    recipe = {
        "data": {"folder": small_run.folder.parent / "photos", "unlabelled": pool, "image_size": 4},
        "model": {"layers": ["Flatten"], "teacher": small_run.folder},
        "training": {"epochs": 1},
    }
    assert len(kerasrecipes.suggest(kerasrecipes.run(recipe), pool)) == 6


def test_pool_above_max_candidates_selects_each_index_once(monkeypatch):
    monkeypatch.setattr(suggest, "MAX_CANDIDATES", 8)
    assert sorted(suggest.select_indices(np.ones((30, 4)), np.zeros(30), 50)) == list(range(30))


def test_suggest_excludes_labelled_duplicate_and_unreadable_images(small_run, write_photos):
    pool = write_photos(Path("pool"), count=3, start=11)  # the run has a label for 11.png
    shutil.copy(pool / "red/12.png", pool / "red/copy.png")
    (pool / "red/broken.png").write_text("no image")
    result = CliRunner().invoke(main, ["suggest", str(small_run.folder), "pool"])
    header, *rows = csv.reader(io.StringIO(result.stdout))
    assert header == ["path", "label", "confidence"]
    assert "broken.png" in result.stderr
    assert sorted(row[0] for row in rows) == sorted(map(str, pool.glob("*/1[23].png")))
    assert [row[1] for row in rows] == [prediction.label for prediction in small_run.predict(row[0] for row in rows)]
    assert [prediction.path for prediction in kerasrecipes.suggest(small_run, pool, 2)] == [row[0] for row in rows[:2]]


def copy_run_with_errors(run, name, error_indices, images=range(100)):
    """Copy `run`, with `images` in each split and incorrect predictions at `error_indices[split]`."""
    directory = Path(shutil.copytree(run.folder, name))
    rows = [
        (f"{name}/{split}{index}", split, f"{split}{index}", index in error_indices[split])
        for split in error_indices
        for index in images
    ]
    write_csv(directory / "splits.csv", ["path", "hash"], [(path, digest) for path, _, digest, _ in rows])
    predictions = [(path, split, "red", "blue" if is_error else "red") for path, split, _, is_error in rows]
    write_csv(directory / "predictions.csv", ["path", "split", "label", "predicted"], predictions)
    return directory


@pytest.mark.parametrize(("wins", "losses"), [(4, 0), (5, 0), (6, 0), (9, 3), (15, 4)])
def test_lead_significance_matches_mcnemars_exact_test(small_run, wins, losses):
    better = copy_run_with_errors(small_run, "better", {"validation": range(wins, wins + losses)})
    (lead,) = kerasrecipes.compare(copy_run_with_errors(small_run, "worse", {"validation": range(wins)}), better).leads
    assert lead.lead == pytest.approx((wins - losses) / 100)
    assert lead.is_clear == (stats.binomtest(wins, wins + losses).pvalue < 0.05)


def test_leader_uses_shared_validation_images_and_recipe_differences_are_listed(small_run):
    copy_run_with_errors(small_run, "a", {"validation": range(60), "test": range(100)})
    copy_run_with_errors(small_run, "b", {"validation": range(50, 70), "test": ()}, range(50, 150))
    record = Path("b/result.json")
    record.write_text(record.read_text().replace('"batch_size": 8', '"batch_size": 4'))
    Path("tables").mkdir()
    result = CliRunner().invoke(main, ["compare", "b", "a", "tables"])
    assert "a has the best accuracy on the 50 validation images" in result.stdout
    assert "Left out tables" in result.stderr
    assert "On 50 test images it is 100.0 points behind b: more than noise" in result.stdout
    assert kerasrecipes.compare(["b", "a"]).differences == {"training.batch_size": [4, 8]}
    assert datetime.fromisoformat(small_run.result.date) <= datetime.now(UTC)
    assert small_run.result.date[:10] in result.stdout
    disjoint = kerasrecipes.compare(small_run, "a")
    assert not disjoint.leads
    assert "shares no" in repr(disjoint)


def test_a_notebook_shows_progress_without_widgets():
    cell = """
import sys
sys.modules["ipywidgets"] = None
from kerasrecipes.system import progress
progress.REDRAW_INTERVAL_SECONDS = -1
with progress.show_progress("Counting", 4) as advance:
    for _ in range(4):
        advance()
"""
    messages = []
    with run_kernel() as kernel:
        assert kernel.execute_interactive(cell, output_hook=messages.append, timeout=120)["content"]["status"] == "ok"
    streams = [message["content"] for message in messages if message["msg_type"] == "stream"]
    output = "".join(stream["text"] for stream in streams)
    assert {stream["name"] for stream in streams} == {"stdout"}
    assert output.count("\n") == 1
    assert "\rCounting ━━━━━━━━━━────────── 2/4" in output
    assert output.rstrip().endswith("4/4")
