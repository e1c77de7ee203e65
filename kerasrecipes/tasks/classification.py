"""The base of single- and multi-label classification. Targets and decisions have a boolean column for each class."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.metrics.curves import ThresholdCurve
from kerasrecipes.metrics.statistics import compute_auc_intervals, compute_proportion_interval, count_groups
from kerasrecipes.tasks.task import EDGE_CASE_COUNT, Task

MIN_LOG_ARGUMENT = 1e-12
MAX_TEMPERATURE = 10  # and its reciprocal is the minimum
MIN_IMAGES_FOR_TEMPERATURE = 30  # fewer would fit noise
# Quantization loses a class if it keeps under this fraction of its images. With fewer, it can be a borderline label.
MIN_CLASS_AGREEMENT, MIN_IMAGES_FOR_CLASS_AGREEMENT = 0.25, 3


class Classification(Task):
    report_template = "classification.html"
    precision_metric: ClassVar[str]  # the name of the classes' mean average precision

    def compute_targets(self, examples: Sequence[Example]) -> np.ndarray:
        indices = {name: index for index, name in enumerate(self.classes)}
        rows = [row for row, example in enumerate(examples) for _ in example.names]
        targets = np.zeros((len(examples), len(self.classes)), bool)
        targets[rows, [indices[name] for example in examples for name in example.names]] = True
        return targets

    def get_labels(self, decision: np.ndarray) -> tuple[str, ...]:
        return tuple(self.classes[index] for index in np.flatnonzero(decision).tolist())

    def create_output_layer(self) -> Any:
        import keras

        return keras.layers.Activation(self.activation, name=self.output)

    def calibrate(self, logits: np.ndarray, targets: np.ndarray, group_indices: np.ndarray) -> Self:
        """Fit the temperature that minimizes the cross-entropy of `logits`."""
        from scipy.optimize import minimize_scalar

        if len(logits) < MIN_IMAGES_FOR_TEMPERATURE:
            return self
        # As in Platt scaling, smooth the targets; otherwise a split without errors would give a confidence of 1.
        logits = logits.astype(np.float64)
        target_logit = (self.smooth_targets(targets, 1 / (len(logits) + 2)) * logits).sum(axis=1).mean()
        optimum = minimize_scalar(  # the cross-entropy is convex in the inverse temperature
            lambda inverse: self.compute_log_normalizer(logits * inverse).mean() - target_logit * inverse,
            bounds=(1 / MAX_TEMPERATURE, MAX_TEMPERATURE),
        )
        return replace(self, temperature=round(1 / float(optimum.x), 4))

    def compute_score_fields(
        self, probabilities: np.ndarray, decisions: np.ndarray, targets: np.ndarray
    ) -> dict[str, Any]:
        present = np.flatnonzero(targets.any(axis=0))
        curves = (ThresholdCurve.from_scores(probabilities[:, index], targets[:, index]) for index in present)
        areas = [(curve.auc, curve.average_precision) for curve in curves]
        true_positives, totals = (targets & decisions).sum(axis=0), targets.sum(axis=0) + decisions.sum(axis=0)
        return {
            "accuracy": (decisions == targets).all(axis=1).mean(),
            "balanced_accuracy": self.compute_balanced_accuracy(decisions, targets),
            "loss": self.compute_loss(probabilities, targets),
            "auc": _average_defined([auc for auc, _ in areas]),
            self.precision_metric: _average_defined([precision for _, precision in areas]) or 0.0,
            "macro_f1": (2 * true_positives / np.maximum(totals, 1)).sum() / max(np.count_nonzero(totals), 1),
            "micro_f1": 2 * true_positives.sum() / max(totals.sum(), 1),
            **self.compute_monitor_fields(probabilities, targets),
        }

    def compute_metrics_fields(
        self, probabilities: np.ndarray, decisions: np.ndarray, targets: np.ndarray, group_indices: np.ndarray
    ) -> dict[str, Any]:
        auc_interval, class_intervals = compute_auc_intervals(probabilities, targets, group_indices)
        columns = zip(self.classes, class_intervals, probabilities.T, decisions.T, targets.T, strict=True)
        return {
            "interval": compute_proportion_interval((decisions == targets).all(axis=1), group_indices),
            "auc_interval": auc_interval,
            "per_class": {
                name: _compute_class_metrics(scores, predictions, targets, group_indices) | {"auc_interval": interval}
                for name, interval, scores, predictions, targets in columns
            },
        }

    def select_edge_cases(self, targets: np.ndarray, sample_targets: np.ndarray) -> list[np.ndarray]:
        deficits = np.maximum(EDGE_CASE_COUNT - sample_targets.sum(axis=0), 0)
        return [np.flatnonzero(column)[:deficit] for column, deficit in zip(targets.T, deficits, strict=True)]

    def describe_quantization_defect(
        self, actual: np.ndarray, expected: np.ndarray, actual_decisions: np.ndarray, expected_decisions: np.ndarray
    ) -> str:
        image_counts, kept_counts = expected_decisions.sum(axis=0), (actual_decisions & expected_decisions).sum(axis=0)
        for name, image_count, kept_count in zip(self.classes, image_counts, kept_counts, strict=True):
            if image_count >= MIN_IMAGES_FOR_CLASS_AGREEMENT and kept_count < MIN_CLASS_AGREEMENT * image_count:
                return f'loses the class "{name}": it predicts it for {kept_count} of the run\'s {image_count} images'
        return ""

    @abstractmethod
    def compute_log_normalizer(self, logits: np.ndarray) -> np.ndarray:
        """Return each row's log partition function. The cross-entropy is this minus the target-weighted logits."""

    @abstractmethod
    def smooth_targets(self, targets: np.ndarray, error_rate: float) -> np.ndarray:
        """Return soft targets in which each label is incorrect with probability `error_rate`."""

    @abstractmethod
    def compute_loss(self, probabilities: np.ndarray, targets: np.ndarray) -> float: ...

    @abstractmethod
    def compute_balanced_accuracy(self, decisions: np.ndarray, targets: np.ndarray) -> float: ...


def _compute_class_metrics(
    scores: np.ndarray, predictions: np.ndarray, targets: np.ndarray, group_indices: np.ndarray
) -> dict[str, Any]:
    """Return the fields of `ClassMetrics`, except `auc_interval`, from one class's column."""
    curve = ThresholdCurve.from_scores(scores, targets)
    return {
        "count": targets.sum(),
        "group_count": count_groups(group_indices[targets]),
        "precision": targets[predictions].mean() if predictions.any() else None,
        "recall": predictions[targets].mean() if targets.any() else None,
        "recall_interval": compute_proportion_interval(predictions[targets], group_indices[targets]),
        "specificity": None if targets.all() else 1 - predictions[~targets].mean(),
        "specificity_interval": compute_proportion_interval(~predictions[~targets], group_indices[~targets]),
        "false_alarms": predictions[~targets].sum(),
        "auc": curve.auc,
        "average_precision": curve.average_precision,
    }


def compute_mean_recall(decisions: np.ndarray, targets: np.ndarray) -> float:
    """Return the macro recall over the classes that occur in `targets`."""
    counts = targets.sum(axis=0)
    return float(((decisions & targets).sum(axis=0)[counts > 0] / counts[counts > 0]).mean()) if counts.any() else 1.0


def _average_defined(values: Sequence[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return sum(defined_values) / len(defined_values) if defined_values else None
