"""Multi-label classification: a sigmoid and a threshold for each class."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.errors import InputError
from kerasrecipes.metrics.curves import ThresholdCurve
from kerasrecipes.recipe.schema import Phase
from kerasrecipes.tasks.classification import MIN_LOG_ARGUMENT, Classification, compute_mean_recall

DEFAULT_THRESHOLD = 0.5
MIN_IMAGES_FOR_THRESHOLD = 5  # positives, and as many negatives; fewer would fit noise


class MultiLabelClassification(Classification):
    activation, precision_metric = "sigmoid", "mean_average_precision"

    def compute_prior_logits(self, class_frequencies: np.ndarray, example_count: int) -> np.ndarray:
        return np.log((class_frequencies + 1 / example_count) / (1 - class_frequencies + 1 / example_count))

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits))

    def compute_log_normalizer(self, logits: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, logits).sum(axis=1)

    def smooth_targets(self, targets: np.ndarray, error_rate: float) -> np.ndarray:
        return np.where(targets, 1 - error_rate, error_rate)

    def compute_decisions(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities >= np.asarray(self.thresholds or DEFAULT_THRESHOLD)

    def compute_keras_decisions(self, probabilities: Any) -> Any:
        return probabilities >= np.asarray(self.thresholds or DEFAULT_THRESHOLD, np.float32)

    def with_threshold(self, positive: str, threshold: float) -> Self:
        class_thresholds = zip(self.classes, self.thresholds or [DEFAULT_THRESHOLD] * len(self.classes), strict=True)
        thresholds = [threshold if name == positive else value for name, value in class_thresholds]
        return replace(self, positive=positive, threshold=threshold, thresholds=thresholds)

    def compute_confidence(self, probabilities: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        return np.where(decisions, probabilities, 1 - probabilities).prod(axis=1)

    def compute_loss(self, probabilities: np.ndarray, targets: np.ndarray) -> float:
        likelihoods = np.where(targets, probabilities, 1 - probabilities.astype(np.float64))
        return float(-np.log(np.maximum(likelihoods, MIN_LOG_ARGUMENT)).mean())

    def compute_balanced_accuracy(self, decisions: np.ndarray, targets: np.ndarray) -> float:
        return (compute_mean_recall(decisions, targets) + compute_mean_recall(~decisions, ~targets)) / 2

    def validate_prediction_options(self, top: int, probabilities: bool, prefix: str = "") -> None:
        if top > 1:
            raise InputError(
                f"{prefix}top is for runs with one label for each image. {prefix}probabilities gives every class's."
            )

    def compute_uncertainties(self, probabilities: np.ndarray) -> np.ndarray:
        return -self.compute_confidence(probabilities, probabilities >= DEFAULT_THRESHOLD)

    def create_default_loss(self, phase: Phase) -> Any:
        import keras

        return keras.losses.BinaryCrossentropy(label_smoothing=phase.label_smoothing)

    def create_keras_metrics(self) -> list[Any]:
        import keras

        metric_function = keras.saving.register_keras_serializable("kerasrecipes")(_compute_exact_match)
        return [keras.metrics.MeanMetricWrapper(metric_function, name=self.metric)]

    def attach_label(self, example: Example, text: str) -> Example:
        return replace(example, label=text, tags=tuple(filter(None, text.split(self.separator))))

    def calibrate(self, logits: np.ndarray, targets: np.ndarray, group_indices: np.ndarray) -> Self:
        task = super().calibrate(logits, targets, group_indices)
        columns = zip(self.compute_probabilities(logits / task.temperature).T, targets.T, strict=True)
        return replace(task, thresholds=[_select_f1_threshold(*column) for column in columns])


def _compute_exact_match(targets: Any, probabilities: Any) -> Any:
    from keras import ops

    matches = ops.equal(targets >= DEFAULT_THRESHOLD, probabilities >= DEFAULT_THRESHOLD)
    return ops.cast(ops.all(matches, axis=-1), "float32")


def _select_f1_threshold(probabilities: np.ndarray, targets: np.ndarray) -> float:
    """Maximize F1. The threshold is the midpoint of two adjacent scores, so that rounding moves neither across it."""
    curve = ThresholdCurve.from_scores(probabilities, targets)
    if min(targets.sum(), (~targets).sum()) < MIN_IMAGES_FOR_THRESHOLD or len(curve.scores) < 2:
        return DEFAULT_THRESHOLD
    index = np.argmax((curve.true_positives / (curve.true_positives + curve.false_positives + targets.sum()))[:-1])
    return float(curve.scores[index : index + 2].mean())
