"""Regression. The head learns standardized labels, and the model's last layer restores their unit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.errors import InputError
from kerasrecipes.metrics.statistics import compute_conformal_margin, compute_error_interval
from kerasrecipes.models import layer_names
from kerasrecipes.recipe.schema import Phase
from kerasrecipes.system.progress import log_info
from kerasrecipes.tasks.task import EDGE_CASE_COUNT, Task

COVERAGE = 0.9
# With this many labels at both their minimum and their maximum, the output is a scaled sigmoid. A linear output would
# be biased towards the centre by the loss of every prediction beyond a limit.
MIN_FRACTION_AT_LIMIT, MIN_COUNT_AT_LIMIT = 0.1, 5
AGREEMENT_TOLERANCE = 0.25  # between a quantized model's value and the run's, in standard deviations of the labels
MIN_RELATIVE_SCALE = 1e-3  # of the centre; below this, float32 rounding dominates standardized differences
# Beyond these, a continued run's labels are taken to have another unit than the earlier run's.
MAX_CENTRE_SHIFT, MAX_SCALE_RATIO = 3, 10  # the shift is in standard deviations
SIGMOID_SATURATION = 3
# Quantization may change an extreme value by this many standard deviations, plus this fraction of its own deviation.
EXTREME_ABSOLUTE_TOLERANCE, EXTREME_RELATIVE_TOLERANCE = 0.25, 0.05
_NO_INTERVAL_NOTE = (
    "Values have no prediction interval, which needs 9 held-out groups of equal size, or 9 separate images. "
    "Add data or, if the run has no cross-validation, set data.split.folds."
)


class Regression(Task):
    activation, output, metric, report_template = "linear", layer_names.VALUE, "mean_absolute_error", "regression.html"
    class_names, output_description, has_open_label_set = None, "A number", True
    probe_offset = 3.0  # some losses are defined only for positive values

    @property
    def centre(self) -> float:
        return self.target[0] if self.target else 0.0

    @property
    def scale(self) -> float:
        return self.target[1] if self.target else 1.0

    def fit_output_scale(self, train_examples: Sequence[Example]) -> Self:
        """Use the median and the mean absolute deviation, which are robust to outliers."""
        if not len(values := self.compute_targets(train_examples)):
            return self
        centre = float(np.median(values))
        deviation = float(np.abs(values - centre).mean()) * math.sqrt(math.pi / 2)
        limits = float(values.min()), float(values.max())
        min_count = max(MIN_COUNT_AT_LIMIT, MIN_FRACTION_AT_LIMIT * len(values))
        is_bounded = all((values == limit).sum() >= min_count for limit in limits)
        return replace(self, target=(centre, deviation or 1.0), limits=limits if is_bounded else None)

    def adapt_output_scale(
        self, target: Sequence[float] | None, limits: Sequence[float] | None, train_examples: Sequence[Example]
    ) -> tuple[Self, float, float]:
        """Keep the earlier run's predictions, unless the new labels exceed its `limits` or have another unit."""
        if not target:  # a classifier
            return self, 1.0, 0.0
        centre, scale = target
        if limits:
            (low, high), labels = limits, self.compute_targets(train_examples)
            if ((low <= labels) & (labels <= high)).all():
                return replace(self, limits=(low, high)), 1.0, 0.0
            log_info(f"The labels exceed the earlier run's limits of {low:g} to {high:g}, so its predictions change.")
        is_same_unit = (
            abs(centre - self.centre) <= MAX_CENTRE_SHIFT * max(scale, self.scale)
            and scale <= MAX_SCALE_RATIO * self.scale
        )
        if not is_same_unit:
            log_info(
                f"The labels (median {self.centre:g}, deviation {self.scale:g}) are on another scale than the earlier "
                f"run's (median {centre:g}, deviation {scale:g}), so its predictions are mapped to the new scale."
            )
        if limits and self.limits:
            return self, 1.0, 0.0
        if limits:  # approximate the sigmoid by the line that reaches each limit at a logit of ±SIGMOID_SATURATION
            centre, scale = (low + high) / 2, (high - low) / (2 * SIGMOID_SATURATION)
        if not is_same_unit:
            return self, scale / target[1], (centre - target[0]) / target[1]
        return replace(self, limits=None), scale / self.scale, (centre - self.centre) / self.scale

    def compute_targets(self, examples: Sequence[Example]) -> np.ndarray:
        return np.array([float(example.label) for example in examples]).reshape(-1, 1)

    def create_output_layer(self) -> Any:
        import keras

        if not self.limits:
            return keras.layers.Rescaling(self.scale, self.centre, name=self.output)
        low, high = self.limits
        sigmoid = keras.layers.Activation("sigmoid", name=layer_names.VALUE_FRACTION)
        return lambda logits: keras.layers.Rescaling(high - low, low, name=self.output)(sigmoid(logits))

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        if not self.limits:
            return logits * self.scale + self.centre
        low, high = self.limits
        return low + (high - low) * np.exp(-np.logaddexp(0, -logits))

    def create_default_loss(self, phase: Phase) -> Any:
        import keras

        return keras.losses.MeanAbsoluteError()

    @property
    def loss_weight(self) -> float:
        return 1 / self.scale

    def create_keras_metrics(self) -> list[Any]:
        import keras

        return [keras.metrics.MeanAbsoluteError(name=self.metric)]

    def calibrate(self, logits: np.ndarray, targets: np.ndarray, group_indices: np.ndarray) -> Self:
        errors = np.abs(self.compute_probabilities(logits) - targets)[:, 0]
        return replace(self, margin=compute_conformal_margin(errors, group_indices, COVERAGE))

    def compute_interval(self, value: float) -> tuple[float, float] | tuple[None, None]:
        low, high = self.limits or (-math.inf, math.inf)
        return (None, None) if self.margin is None else (max(value - self.margin, low), min(value + self.margin, high))

    def compute_decisions(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities

    def get_labels(self, decision: np.ndarray) -> tuple[str, ...]:
        return (format_number(decision[0]),)

    def compute_confidence(self, probabilities: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        """Return the prediction interval's nominal coverage."""
        return np.full(len(decisions), 0.0 if self.margin is None else COVERAGE)

    def compute_error(self, label: str, predicted: str) -> float:
        return abs(float(label) - float(predicted))

    def compute_max_difference(self, outputs: np.ndarray, other_outputs: np.ndarray) -> float:
        return super().compute_max_difference(outputs, other_outputs) / max(
            self.scale, MIN_RELATIVE_SCALE * abs(self.centre)
        )

    def compute_agreement(self, outputs: np.ndarray, other_outputs: np.ndarray) -> np.ndarray:
        return np.abs(outputs - other_outputs)[:, 0] <= AGREEMENT_TOLERANCE * self.scale

    @property
    def export_metadata(self) -> dict[str, Any]:
        return super().export_metadata | {"margin": self.margin, "limits": self.limits}

    @property
    def summary_notes(self) -> list[str]:
        return [_NO_INTERVAL_NOTE] if self.margin is None else []

    def describe_labels(self, examples: Sequence[Example], quote: Callable[[str], str]) -> str:
        values = self.compute_targets(examples)
        return f"Numbers from {values.min():g} to {values.max():g}. If they are classes, write `task: classification`."

    def validate_prediction_options(self, top: int, probabilities: bool, prefix: str = "") -> None:
        if top > 1 or probabilities:
            raise InputError(
                f"{prefix}top and {prefix}probabilities are for runs with classes, and this one predicts a number."
            )

    def get_prediction_fields(self, probabilities: np.ndarray, decision: np.ndarray) -> dict[str, Any]:
        low, high = self.compute_interval(value := float(format_number(decision[0])))
        return {"probabilities": {}, "labels": (), "value": value, "low": low, "high": high}

    def select_edge_cases(self, targets: np.ndarray, sample_targets: np.ndarray) -> list[np.ndarray]:
        order = np.argsort(targets[:, 0], kind="stable")
        return [order[::-1][:EDGE_CASE_COUNT], order[:EDGE_CASE_COUNT]]

    def describe_quantization_defect(
        self, actual: np.ndarray, expected: np.ndarray, actual_decisions: np.ndarray, expected_decisions: np.ndarray
    ) -> str:
        indices = np.concatenate(self.select_edge_cases(expected, expected))
        for value, extreme in zip(actual[indices, 0], expected[indices, 0], strict=True):
            limit = EXTREME_ABSOLUTE_TOLERANCE * self.scale + EXTREME_RELATIVE_TOLERANCE * abs(extreme - self.centre)
            if not abs(value - extreme) <= limit:
                return (
                    f"predicts {value:.7g} for the run's extreme value {extreme:.7g}, "
                    f"and a difference of at most {limit:.2g} is allowed"
                )
        return ""

    def compute_score_fields(
        self, probabilities: np.ndarray, decisions: np.ndarray, targets: np.ndarray
    ) -> dict[str, Any]:
        errors = probabilities - targets
        return {
            "loss": np.abs(errors).mean() / self.scale,
            "mean_absolute_error": np.abs(errors).mean(),
            "r2": 1 - (errors**2).mean() / targets.var() if np.ptp(targets) else None,
            "root_mean_squared_error": np.sqrt((errors**2).mean()),
            **self.compute_monitor_fields(probabilities, targets),
        }

    def compute_metrics_fields(
        self, probabilities: np.ndarray, decisions: np.ndarray, targets: np.ndarray, group_indices: np.ndarray
    ) -> dict[str, Any]:
        errors = np.abs(probabilities - targets)
        return {
            "mean_absolute_error_interval": compute_error_interval(errors[:, 0], group_indices),
            "constant_error": np.abs(targets - self.centre).mean(),
            "coverage": None if self.margin is None else (errors <= self.margin).mean(),
        }


def format_number(value: float) -> str:
    """Format `value` with float32 precision and no exponent."""
    return np.format_float_positional(np.float32(value), trim="-")
