"""The commands, tasks and decisions on the default ensemble."""

import shutil
from pathlib import Path
from statistics import mean

import keras
import numpy as np
import pytest
import small_resnet
from click.testing import CliRunner
from PIL import Image
from run_helpers import Interrupt, assert_same_weights

import kerasrecipes
from kerasrecipes.cli import main
from kerasrecipes.commands.benchmark.comparison import Row, format_verdict, group_comparable_rows, rank_rows
from kerasrecipes.commands.benchmark.suite import Cell
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.models.saved_model import load_model_without_validation
from kerasrecipes.system.csv_io import read_csv, write_csv
from kerasrecipes.training import distillation

pytestmark = [pytest.mark.usefixtures("in_tmp_path", "install_backbone"), pytest.mark.slow]


@pytest.fixture
def install_backbone(monkeypatch):
    small_resnet.install(monkeypatch)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, write_photos):
    """Two classes of 40 images, in groups of two."""
    directory = tmp_path_factory.mktemp("ensemble")
    paths = sorted(write_photos(directory / "photos", ("red", "green"), count=40).glob("*/*"))
    rows = [(path, path.parent.name, index // 2) for index, path in enumerate(paths)]
    write_csv(directory / "labels.csv", ("path", "label", "group"), rows)
    data = {"table": directory / "labels.csv", "image_size": 64}
    return {"data": data, "model": {"backbone": small_resnet.NAME}, "training": {"epochs": 3, "batch_size": 16}}


@pytest.fixture(scope="module")
def run(recipe):
    directory = recipe["data"]["table"].parent
    with pytest.MonkeyPatch.context() as patch:
        small_resnet.install(patch)
        patch.setenv("KERASRECIPES_CACHE", str(directory / "cache"))
        return kerasrecipes.run(recipe, out=directory / "run")


def read_rows(run, name, *splits):
    return [row for row in read_csv(run.folder / name) if row["split"] in splits]


def test_summary_and_model_card_say_that_the_validation_images_were_trained_on(run):
    assert "trained on the validation images too" in repr(run)
    assert "trained on, and held out in the first fold" in (run.folder / "model_card.md").read_text()


def test_plan_counts_the_images_of_all_folds(recipe):
    assert "as 5 heads, each without one fold of 64 images" in repr(kerasrecipes.plan(recipe))


def test_interrupted_run_predicts_and_resumes_to_the_same_result(recipe, run):
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(recipe, out="resumed", callbacks=[Interrupt(2)])
    assert np.abs(kerasrecipes.load("resumed").model.get_layer("logits").get_weights()[0]).max() > 0
    resumed = kerasrecipes.run(recipe, out="resumed")
    assert_same_weights(resumed, run)
    assert resumed.result.validation == run.result.validation


def test_folds_stopped_with_a_callback_start_again_as_an_ensemble_without_it(recipe):
    overrides = {"data.split.folds": 2, "training.epochs": 2}
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(recipe, overrides, out="run", callbacks=[Interrupt(5)])  # in the model after the folds'
    assert kerasrecipes.run(recipe, overrides, out="run").result.validation.count == 64


def test_heat_map_is_written_from_the_merged_queries(run):
    path = read_rows(run, "splits.csv", "test")[0]["path"]
    result = CliRunner().invoke(main, ["predict", str(run.folder), path, "--heat-maps", "maps"])
    assert result.exit_code == 0, result.output
    (heat_map,) = Path("maps").iterdir()
    assert Image.open(heat_map).size


def test_ensemble_and_single_head_are_compared_on_the_validation_split(recipe, run):
    overrides = {"model.head.ensemble_size": 1, "training.learning_rate": 1e-30, "training.epochs": 1}
    single = kerasrecipes.run(recipe, overrides)
    paths = {row["path"] for row in read_rows(run, "splits.csv", "validation")}
    predictions = [row for row in read_rows(run, "predictions.csv", "validation") if row["path"] in paths]
    accuracy = mean(row["label"] == row["predicted"] for row in predictions)
    rows = [
        Row(Cell(name, "", kerasrecipes.load_recipe(recipe), (0,)), [cell_run])
        for name, cell_run in (("single", single), ("ensemble", run), ("repeat", run))
    ]
    (group,) = group_comparable_rows(rows[:2])
    assert [row.validation_metrics[0].count for row in group] == [len(paths)] * 2
    assert group[1].validation_metrics[0].accuracy == accuracy
    lead = 100 * (accuracy - single.result.validation.accuracy)
    assert f"ensemble. Its lead over single is {lead:.1f} points" in format_verdict(rank_rows(group))
    (ensembles,) = group_comparable_rows(rows[1:])
    assert [row.validation_metrics[0].count for row in ensembles] == [64, 64]

    comparison = kerasrecipes.compare(single, run)
    assert (comparison.leader, comparison.shared_image_count) == (run, len(paths))
    assert [line.split()[3] for line in repr(comparison).splitlines()[1:3]] == [str(64 - len(paths)), "64"]


def test_another_decision_reuses_the_weights_and_is_set_out_of_fold(recipe, run, monkeypatch):
    shutil.copytree(run.folder, "first")
    monkeypatch.setattr(keras.Model, "fit", None)
    decision = {"positive": "red", "recall": 0.8, "unknown": 0.2, "level": "group"}
    decided = kerasrecipes.run(recipe, {"decision": decision}, out="second")
    assert (decided.result.validation.count, decided.result.group_validation.count) == (64, 32)
    assert 0 < decided.result.validation.unknown <= 0.2
    assert not any("data.split.folds" in note for note in decided.result.notes)
    assert_same_weights(decided, run, 1e-4)
    first_head, second_head = (
        load_model_without_validation(item.folder).get_layer("logits").get_weights()[0] for item in (run, decided)
    )
    np.testing.assert_allclose(second_head, first_head, rtol=1e-4)


def test_decision_needs_a_class_in_some_fold_and_not_in_the_validation_split(recipe):
    overrides = {"data.split.validation": 0, "decision": {"positive": "red", "recall": 0.8}}
    assert open_dataset(kerasrecipes.load_recipe(recipe, overrides)).counts["validation"] == 0
    with pytest.raises(kerasrecipes.InputError, match=r"there are none.*set data\.split\.folds"):
        open_dataset(kerasrecipes.load_recipe(recipe, overrides | {"model.head.ensemble_size": 1}))
    rows = [(row["path"], row["label"]) for row in read_csv(recipe["data"]["table"])]
    write_csv(Path("one_red.csv"), ("path", "label"), rows[:41])
    with pytest.raises(kerasrecipes.InputError, match="A fold can hold it out only if it has two separate"):
        open_dataset(kerasrecipes.load_recipe(recipe, overrides | {"data.table": "one_red.csv"}))


def test_student_learns_from_the_head_that_did_not_train_on_validation(recipe, run, monkeypatch):
    teachers = []
    monkeypatch.setattr(
        distillation,
        "load_model_without_validation",
        lambda path: teachers.append(path) or load_model_without_validation(path),
    )
    model = {"teacher": run.folder, "layers": ["Flatten"]}
    student = kerasrecipes.run(recipe | {"model": model}, {"data.image_size": 8, "augment.views": None})
    assert teachers == [run.folder]
    assert read_rows(student, "splits.csv", "validation") == read_rows(run, "splits.csv", "validation")


def test_continued_run_reproduces_the_first_folds_validation_predictions(recipe, run):
    overrides = {"training.learning_rate": 1e-30, "training.epochs": 1}
    continued = kerasrecipes.run(recipe | {"model": {"weights": run.folder}}, overrides).result
    assert continued.cross_validation is None
    assert continued.validation.accuracy == run.result.validation_split.accuracy
    assert continued.temperature == 1  # too few images to calibrate
    logits = np.load(run.folder / "out_of_fold.npz")["logits"]
    rows = read_rows(run, "splits.csv", "train", "validation")
    losses = [
        np.logaddexp(*row_logits) - row_logits[run.classes.index(row["label"])]
        for row, row_logits in zip(rows, logits, strict=True)
        if row["split"] == "validation"
    ]
    assert continued.validation.loss == pytest.approx(np.mean(losses), abs=2e-3)


def test_later_phase_starts_from_the_merged_head_and_validation_stays_held_out(recipe):
    phases = {"head": {}, "top": {"unfreeze": "5%", "epochs": 1, "learning_rate": 1e-30}}
    result = kerasrecipes.run(recipe | {"phases": phases}).result
    assert result.recipe["model"]["head"]["ensemble_size"] == 5
    assert (result.cross_validation, result.validation.count) == (None, result.counts["validation"])
    assert result.phases[1].validation.loss == pytest.approx(result.phases[0].validation.loss, abs=2e-3)


@pytest.mark.parametrize(("export_format", "precision"), [("onnx", None), ("litert", "int8"), ("saved_model", None)])
def test_exports_agree_with_the_run(run, export_format, precision):
    exported = kerasrecipes.export(run, export_format, quantize=precision)
    assert exported.difference < 1e-4
    assert "validation accuracy" not in repr(exported)


def test_drift_without_a_test_split_tests_only_the_embeddings(recipe, write_photos):
    run = kerasrecipes.run(recipe, {"data.split.test": 0, "training.epochs": 1})
    directory = write_photos(Path("new"), ("red", "green"), count=15, start=100)
    report = kerasrecipes.evaluate(run, directory, unlabelled=True, group_by="none")
    assert (list(report.tests), report.is_drifted, report.reference_count) == (["embeddings"], False, 80)
    for path in directory.glob("*/*"):
        Image.fromarray(np.asarray(Image.open(path)) // 3).save(path)
    assert kerasrecipes.evaluate(run, directory, unlabelled=True, group_by="none").is_drifted


@pytest.mark.parametrize(
    ("data", "labels"),
    [({"task": "regression"}, {"red": "1", "green": "5"}), ({"label_separator": ";"}, {"red": "a;b", "green": "b;c"})],
)
def test_regression_and_multi_label_are_calibrated_out_of_fold(recipe, data, labels):
    rows = [(row["path"], labels[row["label"]]) for row in read_csv(recipe["data"]["table"])]
    write_csv(Path("labels.csv"), ("path", "label"), rows)
    run = kerasrecipes.run(recipe | {"data": data | {"table": "labels.csv", "image_size": 64}}, {"training.epochs": 8})
    result = run.result
    assert result.validation.count == 80 - result.counts["test"]
    if "task" in data:
        assert max(result.validation.mean_absolute_error, result.test.mean_absolute_error) < 1  # a constant's is 2
        assert result.margin
    else:
        assert min(result.validation.accuracy, result.test.accuracy) > 0.9


@pytest.mark.parametrize(("count", "is_grouped"), [(2, False), (6, True)], ids=["two images", "one group"])
def test_classes_too_small_for_five_folds_still_train(recipe, write_photos, count, is_grouped):
    paths = sorted(write_photos(Path("few"), count=count).glob("*/*"))
    rows = [(path, path.parent.name, path.parent.name if is_grouped else path) for path in paths]
    no_splits = {"data.split.validation": 0, "data.split.test": 0}  # one group a class cannot be split
    write_csv(Path("few.csv"), ("path", "label", "group"), rows)
    run = kerasrecipes.run(recipe, {"data.table": "few.csv", "training.epochs": 20} | (no_splits if is_grouped else {}))
    assert run.result.cross_validation is None
    rows = read_rows(run, "splits.csv", "train")
    assert [item.label for item in run.predict([row["path"] for row in rows])] == [row["label"] for row in rows]
