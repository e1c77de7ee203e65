"""Drift reports and `compare --on`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy import stats

import kerasrecipes
from kerasrecipes import InputError
from kerasrecipes.cli import main
from kerasrecipes.system.csv_io import read_csv, write_csv

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def new_photos(small_run, write_photos, tmp_path):
    return write_photos(tmp_path / "new", [small_run.classes[index] for index in (2, 0, 1)], start=50)


def write_flat_copy(source, brightness=1.0):
    (directory := Path(f"flat-{brightness}")).mkdir()
    for index, path in enumerate(sorted(source.glob("*/*.png"))):
        Image.fromarray((np.asarray(Image.open(path)) * brightness).astype(np.uint8)).save(directory / f"{index}.png")
    return directory


def test_drift_is_reported_for_darkened_images_only(small_run, new_photos):
    directory = write_flat_copy(new_photos)
    (directory / "broken.png").write_text("text")
    Image.new("RGB", (8, 8), "white").save(directory / "white.png")
    output = json.loads(CliRunner().invoke(main, ["evaluate", str(small_run.folder), str(directory)]).stdout)
    assert (output["is_drifted"], output["count"], len(output["skipped"])) == (False, 37, 1)
    assert output["most_unfamiliar"][0]["path"] == str(directory / "white.png")
    expected = np.mean([item.confidence for item in small_run.predict(directory) if not item.error])
    assert output["tests"]["confidence"]["current"] == pytest.approx(expected, abs=1e-3)
    report = kerasrecipes.evaluate(small_run, write_flat_copy(new_photos, 0.3))
    assert report.tests["embeddings"].is_drifted
    assert report.unfamiliar_fraction > 0.9


def test_a_run_without_a_reference_tests_only_its_predictions(small_run, write_photos):
    directory, red_photos = (
        Path(shutil.copytree(small_run.folder, "old")),
        write_photos(Path("new"), ["red"], 60, start=50),
    )
    (directory / "drift_reference.npz").write_text("damaged")
    with pytest.raises(InputError, match=r"Cannot read .*drift_reference"):
        kerasrecipes.evaluate(directory, red_photos, unlabelled=True)
    (directory / "drift_reference.npz").unlink()
    report = kerasrecipes.evaluate(directory, red_photos, unlabelled=True)
    assert (list(report.tests), report.most_unfamiliar) == (["confidence", "class_fractions"], [])
    assert report.tests["class_fractions"].is_drifted
    assert "only its predictions are tested" in report.notes[0]


def test_drift_excludes_training_images_and_needs_several_groups(small_run, new_photos):
    report = kerasrecipes.evaluate(small_run, small_run.folder.parent / "photos", unlabelled=True)
    assert report.seen_in_training == 36 - report.count == small_run.result.counts["train"]
    with pytest.raises(InputError, match="Too few independent groups for a drift test: 1 in the new"):
        kerasrecipes.evaluate(small_run, new_photos / "red", group_by="directory")


def test_misspelled_labels_are_an_error_and_not_a_drift_report(small_run, new_photos):
    write_csv(Path("labels.csv"), ("path", "label"), [(path, "rad") for path in new_photos.glob("red/*")])
    with pytest.raises(InputError, match=r'Did you mean "red".*--unlabelled'):
        kerasrecipes.evaluate(small_run, "labels.csv")


def copy_run_with_classes(run, name, classes):
    directory = Path(shutil.copytree(run.folder, name))
    result = json.loads((directory / "result.json").read_text())
    (directory / "result.json").write_text(json.dumps(result | {"classes": classes}))
    return kerasrecipes.load(directory)


def test_compare_tests_the_lead_on_unseen_images(small_run, new_photos):
    first, second, third = small_run.classes
    swapped = copy_run_with_classes(small_run, "swapped", [second, first, third])
    shutil.copytree(small_run.folder.parent / "photos", new_photos, dirs_exist_ok=True)
    seen = {row["path"] for row in read_csv(small_run.folder / "splits.csv") if row["split"] != "test"}
    paths = [
        path
        for path in new_photos.glob("*/*")
        if str(small_run.folder.parent.joinpath("photos", *path.parts[-2:])) not in seen
    ]
    hits = np.array(
        [[item.label == Path(item.path).parent.name for item in run.predict(paths)] for run in (swapped, small_run)]
    )
    wins, losses = int((hits[1] > hits[0]).sum()), int((hits[1] < hits[0]).sum())

    comparison = kerasrecipes.compare(swapped, small_run, on=new_photos)
    (lead,) = comparison.leads
    assert (comparison.leader, comparison.new_data.seen_count, lead.images) == (small_run, len(seen), len(paths))
    assert lead.lead == pytest.approx((wins - losses) / len(paths))
    assert lead.is_clear == (stats.binomtest(wins, wins + losses).pvalue < 0.05)
    result = CliRunner().invoke(main, ["compare", "swapped", str(small_run.folder), "--on", "new", "data.drop=[blue]"])
    assert f"On {sum(path.parent.name != 'blue' for path in paths)} new images it is" in result.stdout


def test_compare_counts_a_missing_class_as_errors(small_run, new_photos):
    older = copy_run_with_classes(small_run, "older", [name.replace("red", "pink") for name in small_run.classes])
    scores = kerasrecipes.compare(small_run, older, on=new_photos).new_data
    assert scores.metrics[1] is None
    assert {item.error for (_, label), item in scores.errors[1].items() if label == "red"} == {1}


def test_compare_rejects_data_that_is_all_seen_and_overrides_without_data(small_run):
    rows = [(row["path"], row["label"]) for row in read_csv(small_run.folder / "splits.csv") if row["split"] != "test"]
    write_csv(Path("seen.csv"), ("path", "label"), rows)
    with pytest.raises(InputError, match=f"trained or validated on all {len(rows)} images"):
        kerasrecipes.compare(small_run, on="seen.csv")
    with pytest.raises(InputError, match="no effect without --on"):
        kerasrecipes.compare(small_run, overrides=["data.drop=[red]"])
