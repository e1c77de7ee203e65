import csv
import io
import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from sklearn import metrics

import kerasrecipes
from kerasrecipes.cli import main
from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.inference.group_predictor import extract_group_ids
from kerasrecipes.metrics.group_pooling import fit_group_decision, pool_predictions
from kerasrecipes.metrics.scores import SplitPredictions
from kerasrecipes.recipe.schema import Decision
from kerasrecipes.system.csv_io import read_csv, write_csv
from kerasrecipes.tasks.single_label import SingleLabelClassification

DECISION = {"positive": "sick", "recall": 0.8, "level": "group"}


def write_patients(directory, patient_ids):
    """Write three images for each patient. Odd patients are sick, and every fourth has one healthy image."""
    rows = []
    for patient_id in patient_ids:
        generator = np.random.default_rng(patient_id)
        (directory / f"P{patient_id}").mkdir(parents=True)
        for index in range(3):
            is_sick = patient_id % 2 and (index or patient_id % 4 == 1)
            pixels = generator.normal([200, generator.normal(90 if is_sick else 60, 20), 30], 12, (6, 6, 3))
            path = f"P{patient_id}/{generator.bytes(4).hex()}.png"
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / path)
            rows.append((path, "sick" if is_sick else "healthy", f"P{patient_id}"))
    write_csv(directory / "labels.csv", ("path", "label", "patient_id"), rows)
    write_csv(directory / "paths.csv", ("path", "patient_id"), [row[::2] for row in rows])
    return directory


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("patients")
    write_patients(directory / "new", range(100, 130))
    table = write_patients(directory / "old", range(80)) / "labels.csv"
    recipe = {
        "data": {"table": table, "image_size": 6, "split": {"validation": 0.4}},
        "model": {"layers": ["GlobalAveragePooling2D"]},
        "training": {"epochs": 15, "learning_rate": 0.3},
        "decision": DECISION,
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("KERASRECIPES_CACHE", str(directory / "cache"))
        return kerasrecipes.run(recipe, out=directory / "run")


def compute_patient_means(run, directory):
    """Return each patient's mean probability of "sick" from plain Keras, by the name of their directory."""
    paths, values = sorted(directory.glob("*/*.png")), defaultdict(list)
    probabilities = np.asarray(run.model(np.float32([Image.open(path) for path in paths])))
    for path, probability in zip(paths, probabilities[:, run.classes.index("sick")], strict=True):
        values[path.parent.name].append(probability)
    return {name: np.mean(row) for name, row in values.items()}


def create_predictions(labels, groups, probabilities, distances=None, paths=None, **fitted):
    paths = paths or list(map(str, range(len(labels))))
    examples = [
        Example(path, label, "validation", path, bytes, group)
        for path, label, group in zip(paths, labels, groups, strict=True)
    ]
    task = SingleLabelClassification("abc", **fitted)
    return SplitPredictions(task, examples, np.array(probabilities), distances=distances)


def test_run_reports_the_saved_models_group_decisions(run):
    means, decision = compute_patient_means(run, run.folder.parent / "old"), run.result.decision
    rows = [row for row in read_csv(run.folder / "group_predictions.csv") if row["split"] == "test"]
    scores, targets = [means[row["group"].upper()] for row in rows], [int(row["group"][1:]) % 2 for row in rows]
    flags = [score >= decision.group_threshold for score in scores]
    assert (decision.group_pooling, decision.group_by) == ("mean", ["patient_id"])
    assert decision.group_threshold != pytest.approx(decision.threshold, abs=0.01)
    assert [float(row["positive_probability"]) for row in rows] == pytest.approx(scores, abs=1e-4)
    assert [row["predicted"] == "sick" for row in rows] == flags
    assert run.result.group_test.accuracy == pytest.approx(metrics.accuracy_score(targets, flags))
    assert run.result.group_test.auc == pytest.approx(metrics.roc_auc_score(targets, scores))
    assert f"of its {sum(targets)} test groups" in repr(run)
    assert (run.folder / "report.html").read_text().count("(this run's)") == 2


def test_predictions_table_has_the_group_and_the_positive_probability(run):
    rows = read_csv(run.folder / "predictions.csv")
    expected = [prediction.probabilities["sick"] for prediction in run.predict([row["path"] for row in rows])]
    assert [row["group"] for row in rows] == [Path(row["path"]).parent.name.lower() for row in rows]
    assert [float(row["positive_probability"]) for row in rows] == pytest.approx(expected, abs=1e-4)


def test_a_changed_decision_on_restored_splits_keeps_the_identifiers(run):
    overrides = {"decision.recall": None, "decision.specificity": 0.8}
    result = kerasrecipes.run(run.folder / "recipe.yaml", overrides, out=run.folder.parent / "specific").result
    assert result.weights_from == str(run.folder)
    assert result.decision.group_by == ["patient_id"]
    assert result.group_validation.per_class["sick"].specificity >= 0.8


def test_pooling_excludes_unknown_images_and_labels_by_any_positive():
    probabilities = [
        [0.8, 0.1, 0.1],
        [0.2, 0.7, 0.1],
        [0, 0, 1],
        [0.5, 0.3, 0.2],
        [0.1, 0.1, 0.8],
        [0, 0, 1],
        [1, 0, 0],
    ]
    predictions = create_predictions(
        "aabacca", "xxxyyyz", probabilities, np.array([0, 0, 1, 0, 0, 0, 1]),
        positive="b", threshold=0.9, max_distance=0.5, group_pooling="mean", group_threshold=0.35,
    )  # fmt: skip
    pooled = pool_predictions(predictions)
    assert [example.label for example in pooled.examples] == ["b", "c", "a"]
    assert pooled.probabilities[0] == pytest.approx([0.5, 0.4, 0.1])
    assert pooled.texts == ["b", "c", ""]
    maxima = pool_predictions(replace(predictions, task=replace(predictions.task, group_pooling="max")))
    assert maxima.probabilities[:2].tolist() == [[0.2, 0.7, 0.1], [0.5, 0.3, 0.2]]


@pytest.mark.parametrize(("labels", "expected"), [("baaaaaaa", "max"), ("bbbaaaaa", "mean")])
def test_pooling_is_the_maximum_if_few_of_a_groups_images_are_positive(labels, expected):
    paths = [f"lots/{group}/{index}.png" for index, group in enumerate("xxxxyyyy")]
    probabilities = np.random.default_rng(0).dirichlet([1, 1, 1], 8)
    held_out = create_predictions(labels, "xxxxyyyy", probabilities, paths=paths, positive="b")
    task, (note,) = fit_group_decision(Decision(positive="b", recall=0.9), held_out, held_out.examples)
    assert (task.group_pooling, task.group_by) == (expected, ["directory"])
    assert 'it needs 22 held-out groups of "b", and there are 1' in note


def test_subjects_that_share_a_copy_get_two_predictions_and_count_once():
    predictions = create_predictions("aaa", "xyz", np.eye(3), paths=["1", "1", "2"], group_pooling="mean")
    pooled = pool_predictions(predictions)
    assert pooled.texts == ["a", "b", "c"]
    assert pooled.group_indices.tolist() == [0, 0, 1]


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def read_output(result):
    assert result.exit_code == 0, result.output
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_predict_pools_a_table_by_the_runs_column_and_directories_on_request(run):
    directory = run.folder.parent / "new"
    means = compute_patient_means(run, directory)
    expected = {
        name: "sick" if mean >= run.result.decision.group_threshold else "healthy" for name, mean in means.items()
    }
    rows = read_output(invoke_cli("predict", run.folder, directory / "paths.csv", "--probabilities"))
    assert {row["group"]: row["label"] for row in rows} == expected
    assert {row["group"]: float(row["sick"]) for row in rows} == pytest.approx(means, abs=1e-4)
    by_directory = run.predict_groups(directory, group_by="directory")
    assert {Path(item.group).name: item.label for item in by_directory} == expected
    assert len(read_output(invoke_cli("predict", run.folder, directory, "--level", "image"))) == 90


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), 'no values for "patient_id"'),
        (("--group-by", "ward"), 'no values for "ward"'),
        (("--group-by", "directory", "--level", "image"), "has no effect"),
        (("--group-by", "directory", "--heat-maps", "maps"), "--level image"),
    ],
)
def test_predict_rejects_invalid_group_options(run, in_tmp_path, options, message):
    result = invoke_cli("predict", run.folder, run.folder.parent / "new", *options)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_predict_reports_unreadable_images_in_their_group(run, tmp_path):
    image = next((run.folder.parent / "new/P100").iterdir())
    rows = [(image, "=a"), ("missing.png", "=A"), ("absent.png", "b")]
    write_csv(tmp_path / "paths.csv", ("path", "Patient ID"), rows)
    for _ in range(2):  # the second call replaces the first one's output
        assert not invoke_cli("predict", run.folder, tmp_path / "paths.csv", "--out", tmp_path / "out.csv").exit_code
    first, second = read_csv(tmp_path / "out.csv")
    assert (first["group"], first["image_count"], "missing.png" in first["error"]) == ("=a", "1", True)
    assert (second["label"], second["image_count"], "absent.png" in second["error"]) == ("", "0", True)


def test_a_path_identifier_is_found_for_a_single_subject():
    examples = [Example(f"new/patient_7/{index}.png", "", "test", "", bytes) for index in range(2)]
    assert extract_group_ids(Listing(examples), ["path:patient"]) == ["patient_7"] * 2


def test_an_export_predicts_the_runs_groups(run, tmp_path):
    pytest.importorskip("ai_edge_litert")
    exported, table = kerasrecipes.export(run, "litert", tmp_path / "model.tflite"), run.folder.parent / "new/paths.csv"
    decision = json.loads(exported.description.read_text())["decision"]
    assert (decision["group_pooling"], decision["group_threshold"]) == ("mean", run.result.decision.group_threshold)
    actual, expected = (item.predict_groups(table) for item in (kerasrecipes.load(exported.path), run))
    assert [(item.group, item.label) for item in actual] == [(item.group, item.label) for item in expected]


def test_evaluate_and_compare_score_groups(run):
    directory = run.folder.parent / "new"
    means = compute_patient_means(run, directory)
    accuracy = np.mean(
        [(mean >= run.result.decision.group_threshold) == int(name[1:]) % 2 for name, mean in means.items()]
    )
    evaluation = kerasrecipes.evaluate(run, directory / "labels.csv")
    assert (evaluation.count, evaluation.groups.count) == (90, 30)
    assert evaluation.groups.accuracy == pytest.approx(accuracy)
    scores = kerasrecipes.compare(run, on=directory / "labels.csv").new_data
    assert (scores.unit, scores.count, scores.metrics[0].accuracy) == ("groups", 30, pytest.approx(accuracy))


def test_compare_excludes_new_images_of_trained_subjects(run, tmp_path):
    trained_id = next(row["group"] for row in read_csv(run.folder / "splits.csv") if row["split"] == "train")
    directory = run.folder.parent / "new"
    rows = [
        (directory / row["path"], row["label"], row["patient_id"].replace("P100", trained_id))
        for row in read_csv(directory / "labels.csv")
    ]
    write_csv(tmp_path / "labels.csv", ("path", "label", "patient_id"), rows)
    assert kerasrecipes.compare(run, on=tmp_path / "labels.csv").new_data.seen_count == 3


def test_drift_counts_the_subjects_of_an_unlabelled_table(run):
    table = run.folder.parent / "new/paths.csv"
    report = kerasrecipes.evaluate(run, table)
    assert (report.is_drifted, report.count, report.group_count) == (False, 90, 30)
    assert report.reference_group_count == run.result.test.group_count + run.result.validation.group_count
    assert kerasrecipes.evaluate(run, table, group_by="none").group_count == 90
