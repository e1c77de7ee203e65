import csv
import io
import json
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from sklearn import metrics

import kerasrecipes
from kerasrecipes.cli import main
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.metrics.scores import SplitPredictions, compute_metrics
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.tasks import create_task

pytestmark = pytest.mark.usefixtures("in_tmp_path")
COLOURS = "red", "green", "blue"


@pytest.fixture
def recipe():
    """Each label brightens its own channel."""
    generator, lines = np.random.default_rng(0), ["path,label"]
    for index in range(140):
        present = [bool((index % 7 + 1) & bit) for bit in (1, 2, 4)]
        Image.fromarray((generator.integers(0, 120, (6, 6, 3)) + 120 * np.array(present)).astype(np.uint8)).save(
            f"{index}.png"
        )
        lines.append(f"{index}.png,{'; '.join(np.array(COLOURS)[present])}")
    Path("labels.csv").write_text("\n".join(lines))
    return {
        "data": {"table": "labels.csv", "label_separator": ";", "image_size": 6, "split": {"validation": 0.25}},
        "model": {"layers": ["GlobalAveragePooling2D"]},
        "training": {"epochs": 25, "learning_rate": 0.2},
    }


def test_run_predict_evaluate_report_and_export_agree(recipe):
    run = kerasrecipes.run(recipe, out="run")
    assert run.classes == sorted(COLOURS)
    assert run.result.test.mean_average_precision == 1
    assert len(run.result.thresholds) == 3
    assert "mean average precision" in repr(run)
    assert "mean average precision" in Path("run/report.html").read_text()
    stdout = CliRunner().invoke(main, ["predict", "run", "2.png", "3.png", "6.png"]).stdout
    assert [row["label"] for row in csv.DictReader(io.StringIO(stdout))] == ["green;red", "blue", "blue;green;red"]
    rows = read_csv(run.folder / "predictions.csv")
    for row, prediction in zip(rows, run.predict([row["path"] for row in rows]), strict=True):
        assert (row["predicted"], float(row["confidence"])) == (
            prediction.label,
            pytest.approx(prediction.confidence, abs=1e-5),
        )
    assert kerasrecipes.evaluate(run, "labels.csv").micro_f1 > 0.98
    exported = kerasrecipes.export(run, "litert", quantize="float16")
    description = json.loads(exported.description.read_text())
    assert (description["activation"], description["thresholds"]) == ("sigmoid", run.result.thresholds)
    assert exported.original.validation.accuracy == run.result.validation.accuracy


@pytest.mark.slow
def test_a_search_ranks_by_mean_average_precision(recipe):
    space = {"tuner": "grid", "space": {"training.learning_rate": [1e-6, 0.2]}}
    actual = kerasrecipes.search(recipe | {"search": space}, {"training.learning_rate": 1e-9, "training.epochs": 8})
    assert actual.overrides == {"training.learning_rate": 0.2}
    assert float(read_csv(actual.folder / "trials.csv")[-1]["val_mean_average_precision"]) > 0


def test_rows_of_one_file_are_merged_and_dropping_a_label_keeps_the_image(recipe):
    Path("labels.csv").write_text("path,label\n0.png,b\n0.png,a\n1.png,a;;a\n2.png,none\n3.png,x;b\n")
    data = {"data.drop": "none", "data.relabel": {"x": "a"}, "data.split": {"validation": 0, "test": 0}}
    dataset = open_dataset(kerasrecipes.load_recipe(recipe, data))
    labels = {Path(example.path).name: example.label for example in dataset.examples}
    assert dataset.classes == ("a", "b")
    assert labels == {"0.png": "a;b", "1.png": "a", "2.png": "", "3.png": "a;b"}


def test_rare_label_with_unique_combinations_is_in_every_split(recipe):
    rows = (f"{index}.png,c{index % 10};d{index // 10 % 2}" + ";rare" * (index < 5) for index in range(140))
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    dataset = open_dataset(kerasrecipes.load_recipe(recipe))
    assert [dataset.class_counts["rare", split] for split in dataset.counts] == [3, 1, 1]


@pytest.mark.parametrize("separator", ["|", "/"])
def test_wrong_separator_error_names_the_expected_one(recipe, separator):
    with pytest.raises(kerasrecipes.InputError, match=f'expected "[{separator}]" between labels, found "'):
        kerasrecipes.run(recipe, {"data.label_separator": separator})


@pytest.mark.parametrize(
    ("cell", "overrides", "message"),
    [
        ("a;b", ["data.label_separator=null"], "data.label_separator=;"),
        ('"a, b"', ["data.label_separator= "], 'found "a,"'),
    ],
)
def test_ambiguous_label_cells_are_rejected(recipe, cell, overrides, message):
    Path("labels.csv").write_text(f"path,label\n0.png,a\n1.png,b\n2.png,{cell}\n")
    with pytest.raises(kerasrecipes.InputError, match=message):
        open_dataset(kerasrecipes.load_recipe(recipe, overrides))


def test_metrics_loss_and_thresholds_match_scikit_learn_and_keras():
    generator = np.random.default_rng(0)
    targets = generator.random((300, 4)) < [0.5, 0.3, 0.1, 0.2]
    task = create_task(list("abcd"), {"label_separator": ";"})
    task = task.calibrate(
        logits := targets * 2 - 2 + generator.normal(size=targets.shape), targets, np.arange(len(targets))
    )
    probabilities = task.compute_probabilities(logits / task.temperature)
    examples = [Example("", "", "test", "", bytes, tags=task.get_labels(row)) for row in targets]
    actual, decisions = (
        compute_metrics(SplitPredictions(task, examples, probabilities)),
        probabilities >= task.thresholds,
    )
    assert actual.mean_average_precision == pytest.approx(metrics.average_precision_score(targets, probabilities))
    assert actual.accuracy == pytest.approx(metrics.accuracy_score(targets, decisions))
    assert actual.macro_f1 == pytest.approx(metrics.f1_score(targets, decisions, average="macro"))
    assert actual.micro_f1 == pytest.approx(metrics.f1_score(targets, decisions, average="micro"))
    assert actual.loss == pytest.approx(
        float(keras.losses.BinaryCrossentropy()(targets * 1.0, probabilities)), rel=1e-4
    )
    for column in range(4):
        precision, recall, _ = metrics.precision_recall_curve(targets[:, column], probabilities[:, column])
        best = (2 * precision * recall / np.maximum(precision + recall, 1e-9)).max()
        assert metrics.f1_score(targets[:, column], decisions[:, column]) == pytest.approx(best)
