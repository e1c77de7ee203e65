import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve

import kerasrecipes
from kerasrecipes.data.dataset import Example
from kerasrecipes.metrics.curves import ThresholdCurve
from kerasrecipes.metrics.scores import (
    SplitPredictions,
    compute_metrics,
    compute_reliability_bins,
    describe_weakest_class,
    get_constant_prediction_warning,
)
from kerasrecipes.tasks.single_label import SingleLabelClassification

TASK = SingleLabelClassification("abcd")


def softmax(logits):
    return TASK.compute_probabilities(logits)


def create_examples(labels):
    return [Example("", label, "test", str(index), bytes) for index, label in enumerate(labels)]


def test_metrics_match_scikit_learn():
    generator = np.random.default_rng(0)
    labels = generator.choice(4, 300, p=[0.6, 0.2, 0.15, 0.05])
    probabilities = softmax(generator.normal(size=(300, 4)) + 1.5 * np.eye(4)[labels])
    predicted = probabilities.argmax(axis=1)
    actual = compute_metrics(SplitPredictions(TASK, create_examples("abcd"[label] for label in labels), probabilities))
    assert actual.accuracy == pytest.approx(metrics.accuracy_score(labels, predicted))
    assert actual.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(labels, predicted))
    assert actual.loss == pytest.approx(metrics.log_loss(labels, probabilities))
    assert actual.macro_f1 == pytest.approx(metrics.f1_score(labels, predicted, average="macro"))
    precision, recall, _, _ = metrics.precision_recall_fscore_support(labels, predicted)
    assert [row.precision for row in actual.per_class.values()] == pytest.approx(precision)
    assert [row.recall for row in actual.per_class.values()] == pytest.approx(recall)
    assert actual.auc == pytest.approx(metrics.roc_auc_score(labels, probabilities, multi_class="ovr"))
    assert actual.average_precision == pytest.approx(metrics.average_precision_score(np.eye(4)[labels], probabilities))
    interval = binomtest(int((labels == predicted).sum()), 300).proportion_ci(method="exact")
    assert actual.interval == pytest.approx(tuple(interval))


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=2, max_size=30))
def test_auc_and_average_precision_match_scikit_learn_with_ties(pairs):
    scores, targets = map(np.array, zip(*pairs, strict=True))
    curve = ThresholdCurve.from_scores(scores, targets)
    if targets.all() or not targets.any():
        assert curve.auc is None
    else:
        assert curve.auc == pytest.approx(metrics.roc_auc_score(targets, scores))
        assert curve.average_precision == pytest.approx(metrics.average_precision_score(targets, scores))


def create_predictions(labels, predicted_labels):
    examples = create_examples(labels)
    return SplitPredictions(TASK, examples, softmax(np.eye(4)[["abcd".index(label) for label in predicted_labels]]))


def test_weakest_class_is_reported_only_if_significant():
    assert '"b": 20 of its 40' in describe_weakest_class(
        compute_metrics(create_predictions("a" * 40 + "b" * 40, "a" * 60 + "b" * 20))
    )
    assert describe_weakest_class(compute_metrics(create_predictions("a" * 40 + "b" * 40, "a" * 43 + "b" * 37))) is None
    assert (
        describe_weakest_class(compute_metrics(create_predictions("a" * 40 + "bb", "a" * 34 + "b" * 6 + "ab"))) is None
    )


def test_recall_and_specificity_intervals_count_subjects():
    labels, predictions = "a" * 10 + "b" * 6, "a" * 8 + "b" * 7 + "a"
    examples = [
        Example("", label, "test", f"{subject}-{image_index}", bytes, group=str(subject))
        for subject, label in enumerate(labels)
        for image_index in range(25)
    ]
    result = compute_metrics(
        SplitPredictions(TASK, examples, create_predictions(labels, predictions).probabilities.repeat(25, axis=0))
    )
    assert (result.count, result.group_count, result.per_class["a"].group_count) == (400, 16, 10)
    assert result.interval == pytest.approx(tuple(binomtest(13, 16).proportion_ci()))
    assert result.per_class["a"].recall_interval == pytest.approx(tuple(binomtest(8, 10).proportion_ci()))
    assert result.per_class["a"].specificity == pytest.approx(5 / 6)
    assert result.per_class["a"].specificity_interval == pytest.approx(tuple(binomtest(5, 6).proportion_ci()))
    assert result.per_class["c"].recall_interval is None
    assert "from 16 groups" in result.sentence


def test_reliability_bins_match_scikit_learn():
    generator = np.random.default_rng(0)
    confidence = generator.uniform(0.3, 1, 200)
    correct = generator.random(200) < confidence
    mean_confidence, accuracy, _ = compute_reliability_bins(confidence, correct)
    assert np.allclose(
        (accuracy, mean_confidence), calibration_curve(correct, confidence, n_bins=10, strategy="uniform")
    )


def test_constant_model_is_saved_with_a_leading_warning(scratch, tmp_path):
    constant_model = {"model.layers": [{"Rescaling": {"scale": 0}}], "training.monitor": "auc", "training.epochs": 1}
    run = kerasrecipes.run(scratch, constant_model, out=tmp_path / "run")
    assert repr(run).startswith("This model answers")
    assert run.result.test.auc == 0.5
    assert (run.folder / "report.html").read_text().split("</h1>")[1].lstrip().startswith('<p class="warning">This')
    assert (
        get_constant_prediction_warning([create_predictions("aabb", "aaab")])
        is get_constant_prediction_warning([create_predictions("aaaa", "aaaa")])
        is None
    )


def test_temperature_scaling_corrects_overconfidence():
    generator = np.random.default_rng(0)
    logits = generator.normal(0, 2, (5000, 5))
    labels = np.array([generator.choice(5, p=row) for row in softmax(logits)])
    assert TASK.calibrate(logits * 3, np.eye(5, dtype=bool)[labels], np.arange(5000)).temperature == pytest.approx(
        3, rel=0.08
    )


def test_error_free_validation_split_keeps_confidence_below_one():
    labels = np.arange(50) % 2
    logits = np.eye(2)[labels] * 2
    confidence = softmax(logits / TASK.calibrate(logits, logits > 0, np.arange(50)).temperature).max()
    assert confidence == pytest.approx(51 / 52, abs=0.005)
