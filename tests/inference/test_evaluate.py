import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from sklearn import metrics

import kerasrecipes
from kerasrecipes import InputError
from kerasrecipes.cli import main
from kerasrecipes.system.csv_io import write_csv


def test_evaluate_matches_classes_by_name(photos, write_photos, in_tmp_path):
    recipe = {
        "data": {"folder": photos, "image_size": 4, "relabel": {"red": "warm", "green": "leafy", "*": "cold"}},
        "model": {"layers": ["Flatten"]},
        "training": {"learning_rate": 0.1, "epochs": 10},
    }
    run = kerasrecipes.run(recipe, out="run")

    new_directory = write_photos(Path("new"), ["warm", "leafy"], start=50)  # no "cold", the first of the run's classes
    (new_directory / "warm/50.png").rename(new_directory / "leafy/wrong.png")
    output = json.loads(CliRunner().invoke(main, ["evaluate", "run", "new"]).stdout)
    predictions = run.predict(new_directory)
    pairs = (
        [Path(prediction.path).parent.name for prediction in predictions],
        [prediction.label for prediction in predictions],
    )
    assert output["accuracy"] == pytest.approx(metrics.accuracy_score(*pairs)) == pytest.approx(23 / 24)
    assert (output["seen_in_training"], output["per_class"]["cold"]["count"]) == (0, 0)

    training_metrics = kerasrecipes.evaluate(run, photos)  # relabelled like the training data
    assert (training_metrics.accuracy, training_metrics.seen_in_training) == (1, run.result.counts["train"])

    shutil.move(new_directory / "warm", new_directory / "Warm")  # the run's catch-all would make these "cold"
    with pytest.raises(InputError, match='Did you mean "warm"'):
        kerasrecipes.evaluate(run, new_directory)


@pytest.mark.parametrize("settings", [{"columns": {"group": "pen"}}, {"split": {"groups": ["pen"]}}])
def test_evaluate_counts_the_groups_of_the_runs_column(scratch, photos, in_tmp_path, settings):
    paths = sorted(photos.glob("*/*.png"))
    write_csv(
        Path("labels.csv"),
        ["path", "label", "pen"],
        [(path, path.parent.name, index // 2) for index, path in enumerate(paths)],
    )
    run = kerasrecipes.run(
        scratch | {"data": {"table": "labels.csv", "image_size": 4, **settings}}, {"training.epochs": 1}
    )
    assert run.result.test.group_count == run.result.test.count / 2
    assert kerasrecipes.evaluate(run, "labels.csv").group_count == len(paths) / 2


def test_evaluate_counts_resized_copies_once(small_run, in_tmp_path):
    generator = np.random.default_rng(0)
    Path("new/red").mkdir(parents=True)
    for _ in range(6):
        image = Image.fromarray(generator.integers(0, 256, (8, 8, 3), np.uint8))
        for size in (96, 64):
            image.resize((size, size), Image.BICUBIC).save(f"new/red/{generator.bytes(6).hex()}.png")
    result = kerasrecipes.evaluate(small_run, "new")
    assert (result.count, result.group_count) == (12, 6)


def test_relabel_into_an_existing_class_is_reapplied(scratch, photos, in_tmp_path):
    run = kerasrecipes.run(scratch, {"data.relabel": {"blue": "green"}})
    assert kerasrecipes.evaluate(run, photos).per_class["green"].count == 24


def test_regression_rejects_non_numeric_labels(write_photos, in_tmp_path):
    data = {"folder": write_photos(Path("ages"), ["1", "2", "3"]), "task": "regression", "image_size": 4}
    run = kerasrecipes.run({"data": data, "model": {"layers": ["Flatten"]}, "training": {"epochs": 1}})
    with pytest.raises(InputError, match="expects a number as each label"):
        kerasrecipes.evaluate(run, write_photos(Path("new"), ["young", "old"], count=2))
