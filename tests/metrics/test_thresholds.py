import json
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image
from scipy import special, stats

import kerasrecipes
from kerasrecipes.cli import main
from kerasrecipes.commands.export.command import FORMATS
from kerasrecipes.metrics.thresholds import fit_decision, select_threshold
from kerasrecipes.recipe.schema import Decision
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.tasks.multi_label import MultiLabelClassification
from kerasrecipes.tasks.single_label import SingleLabelClassification

DECISION = {"decision": {"positive": "defect", "recall": 0.9, "unknown": 0.1}}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Two overlapping classes of red images, runs without and with a decision, and a blue outlier."""
    directory, generator = tmp_path_factory.mktemp("project"), np.random.default_rng(0)
    for name, green in (("fine", 60), ("defect", 90)):
        (directory / "photos" / name).mkdir(parents=True)
        for index in range(100):
            pixels = generator.normal([200, generator.normal(green, 20), 30], 12, (6, 6, 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(directory / "photos" / name / f"{index}.png")
    Image.new("RGB", (6, 6), (20, 70, 220)).save(directory / "outlier.png")
    recipe = {
        "data": {"folder": directory / "photos", "image_size": 6, "split": {"validation": 0.3}},
        "model": {"layers": ["GlobalAveragePooling2D"]},
        "training": {"epochs": 20, "learning_rate": 0.3},
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("KERASRECIPES_CACHE", str(directory / "cache"))
        plain = kerasrecipes.run(recipe, out=directory / "plain")
        monkeypatch.setattr("keras.Model.fit", None)
        return recipe, plain, kerasrecipes.run(recipe, DECISION, out=directory / "decided")


def test_changed_decision_reuses_weights_and_equals_retraining(project, tmp_path):
    recipe, plain, with_decision = project
    assert all(map(np.array_equal, plain.model.get_weights(), with_decision.model.get_weights()))
    assert read_csv(plain.folder / "history.csv") == read_csv(with_decision.folder / "history.csv")
    retrained = kerasrecipes.run(recipe, DECISION, out=tmp_path / "fresh").result
    assert retrained.weights_from is None
    assert dict(retrained.decision) == pytest.approx(dict(with_decision.result.decision), abs=1e-5)
    assert retrained.test.accuracy == with_decision.result.test.accuracy
    assert (
        kerasrecipes.run(recipe, DECISION | {"seed": 1}, out=plain.folder.parent / "other").result.weights_from is None
    )


def test_weights_trained_with_callbacks_are_not_reused(project, tmp_path):
    recipe = project[0] | {"training": {"epochs": 2}}
    stopping = keras.callbacks.EarlyStopping("loss", min_delta=100)
    stopped = kerasrecipes.run(recipe, out=tmp_path / "stopped", callbacks=[stopping])
    assert stopped.result.callbacks == ["EarlyStopping"]
    assert kerasrecipes.run(recipe, DECISION, out=tmp_path / "decided").result.weights_from is None


def test_predict_evaluate_and_report_apply_the_decision(project):
    _, plain, run = project
    rows = read_csv(run.folder / "predictions.csv")
    predictions = run.predict([row["path"] for row in rows])
    assert [row["predicted"] for row in rows] == [prediction.label for prediction in predictions]
    known, threshold = (
        [prediction for prediction in predictions if not prediction.unknown],
        run.result.decision.threshold,
    )
    assert all(
        (prediction.label == "defect") == (prediction.probabilities["defect"] >= threshold) for prediction in known
    )
    assert any(prediction.label != prediction.top(1)[0][0] for prediction in known)
    assert len(known) >= 0.85 * len(rows)
    outlier = run.folder.parent / "outlier.png"
    assert CliRunner().invoke(main, ["predict", str(run.folder), str(outlier)]).stdout.endswith("outlier.png,,0\n")
    assert plain.predict(outlier)[0].label
    before, after = (kerasrecipes.evaluate(item, run.folder.parent / "photos") for item in (plain, run))
    assert after.per_class["defect"].false_alarms > before.per_class["defect"].false_alarms
    assert before.unknown is None
    assert after.unknown < 0.1
    assert "false alarms among the 20 others" in repr(run)
    assert "(this run's)" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("name", FORMATS)
def test_export_decisions_match_predict(project, tmp_path, name):
    _, _, run = project
    for module in FORMATS[name].modules:
        pytest.importorskip(module)
    paths = [run.folder.parent / "outlier.png", *sorted(run.folder.parent.glob("photos/*/1*.png"))]
    exported = kerasrecipes.export(run, name, tmp_path / "model")
    if FORMATS[name].quantize:
        assert kerasrecipes.export(run, name, tmp_path / "half", quantize="float16").agreement > 0.9
    engine = FORMATS[name].open(exported.path, ["probabilities", "decision", "distance"])
    _, decision, _ = engine(np.float32([Image.open(path) for path in paths]))
    assert ["".join(np.array(run.classes)[row > 0]) for row in decision] == [
        prediction.label for prediction in run.predict(paths)
    ]
    assert json.loads(exported.description.read_text())["decision"] == dict(run.result.decision)


@pytest.mark.parametrize(("key", "count"), [("recall", 15), ("recall", 150), ("precision", 150), ("specificity", 150)])
def test_threshold_meets_its_target_with_90_percent_confidence_and_is_tight(key, count):
    generator, targets, achieved = np.random.default_rng(0), np.arange(2 * count) < count, []
    for _ in range(300):
        probabilities = special.expit(generator.normal(np.where(targets, 1.5, -1.5)))
        limit = special.logit(
            select_threshold(Decision(positive="a", **{key: 0.95}), probabilities, targets, np.arange(2 * count)).value
        )
        recall, false_positive_rate = stats.norm.sf(limit, [1.5, -1.5])
        precision = recall / (recall + false_positive_rate)
        achieved.append({"recall": recall, "precision": precision, "specificity": 1 - false_positive_rate}[key])
    assert np.mean(np.array(achieved) >= 0.95) > 0.85
    assert np.mean(achieved) < (0.995 if count < 45 else 0.985)


def test_specificity_holds_for_saturated_negatives():
    probabilities, targets = np.ones(100, np.float32), np.arange(100) < 50
    limit = select_threshold(Decision(specificity=0.9), probabilities, targets, np.arange(100))
    assert not (probabilities >= limit.value).any()


def test_an_unreachable_precision_is_rarely_assured_on_noise():
    generator, targets, decision = (
        np.random.default_rng(0),
        np.arange(400) < 200,
        Decision(positive="a", precision=0.51),
    )
    limits = [select_threshold(decision, generator.random(400), targets, np.arange(400)) for _ in range(300)]
    assert np.mean([limit.is_assured for limit in limits]) < 0.1


@pytest.mark.parametrize(("group_size", "note_count"), [(1, 0), (25, 2)])
def test_targets_are_not_assured_by_many_images_of_few_groups(group_size, note_count):
    generator, targets = np.random.default_rng(0), np.eye(2, dtype=bool)[np.arange(400) // 200]
    task, decision = SingleLabelClassification("ab"), Decision(positive="a", recall=0.95, unknown=0.05)
    probabilities = task.compute_probabilities(generator.normal(2 * targets))
    _, notes = fit_decision(task, decision, probabilities, targets, np.arange(400) // group_size, generator.random(400))
    assert sum("not assured: it needs 45 held-out groups" in note for note in notes) == len(notes) == note_count


def test_separable_classes_get_the_midpoint_threshold():
    scores = np.concatenate([np.linspace(3, 5, 200), np.linspace(-5, -3, 200)])
    for target in ({"recall": 0.8}, {"precision": 0.8}, {"specificity": 0.8}):
        assert select_threshold(
            Decision(**target), special.expit(scores), scores > 0, np.arange(400)
        ).value == pytest.approx(0.5)


@pytest.mark.parametrize("task_class", [SingleLabelClassification, MultiLabelClassification])
def test_keras_decisions_match_numpy(task_class):
    task = task_class("abc").with_threshold("b", 0.1)
    probabilities = task.compute_probabilities(np.random.default_rng(0).normal(0, 2, (200, 3)).astype(np.float32))
    assert np.array_equal(task.compute_keras_decisions(probabilities), task.compute_decisions(probabilities))
    assert np.array_equal(task.compute_decisions(probabilities)[:, 1], probabilities[:, 1] >= 0.1)


def test_logit_shift_within_the_margin_preserves_decisions():
    generator, task = np.random.default_rng(0), replace(SingleLabelClassification("abc"), positive="b", threshold=0.1)
    logits = generator.normal(0, 2, (2000, 3))
    decisions = task.compute_decisions(task.compute_probabilities(logits))
    shifts = generator.choice([-0.5, 0.5], logits.shape) * task.compute_margins(logits)[:, None]
    assert np.array_equal(task.compute_decisions(task.compute_probabilities(logits + 0.99 * shifts)), decisions)
    assert not np.array_equal(task.compute_decisions(task.compute_probabilities(logits + 1.05 * shifts)), decisions)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["decision.positive=rad", "decision.recall=0.9"], 'no class "rad". Did you mean "red"'),
        (["decision.positive=red"], "expected decision.recall or"),
        (["decision.recall=0.9"], "expected decision.positive"),
        (["decision={positive: red, recall: 0.9, precision: 0.9}"], "can't set both"),
        (["decision={positive: red, recall: 0.9, specificity: 0.9}"], "both recall and specificity"),
        (["decision.level=group"], "no images share a group"),
        (["decision.unknown=0.05", "data.split.validation=0"], "there are none"),
        (["decision.unknown=0.05", "data.task=regression"], "is for classes"),
    ],
)
def test_invalid_decision_is_rejected_before_training(scratch, in_tmp_path, overrides, message):
    with pytest.raises(kerasrecipes.InputError, match=message):
        kerasrecipes.run(scratch, overrides)
    assert not Path("runs").exists()
