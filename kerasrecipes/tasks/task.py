"""The interface of a task. Targets, outputs and decisions are arrays of shape [images, outputs] in every task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.models import layer_names
from kerasrecipes.objectives import REPORTED_METRICS, list_metrics
from kerasrecipes.recipe.schema import Phase
from kerasrecipes.storage.metrics import Monitor

MAX_LISTED_CLASSES = 8
EDGE_CASE_COUNT = 5  # images of each class, or at each end of a regression's range


@dataclass(frozen=True)
class Task(ABC):
    classes: Sequence[str]  # the names of the model's outputs
    separator: str = ""
    monitor: Monitor = "loss"  # scores include it, even if it is not one of their fields
    # The fitted values, which result.json stores under the same names.
    thresholds: list[float] | None = None
    temperature: float = 1.0  # the divisor of the output layer's weights
    target: tuple[float, float] | None = None  # the centre and scale of a regression's training labels
    limits: tuple[float, float] | None = None  # a regression's minimum and maximum, if both are frequent labels
    margin: float | None = None  # half the width of a regression's interval
    positive: str | None = None  # these six are the fields of `FittedDecision`
    threshold: float | None = None
    max_distance: float | None = None
    group_pooling: str | None = None
    group_threshold: float | None = None
    group_by: list[str] | None = None

    activation: ClassVar[str]
    report_template: ClassVar[str]
    has_confusion_matrix: ClassVar[bool] = False
    output: ClassVar[str] = layer_names.PROBABILITIES  # the name of the model's last layer, and of an export's output
    has_open_label_set: ClassVar[bool] = False  # whether a label that training never saw is valid
    metric: ClassVar[Monitor] = "accuracy"  # the metric that `fit` reports beside the loss
    probe_offset: ClassVar[float] = 0.0  # added to synthetic logits
    has_margins: ClassVar[bool] = False  # whether `compute_margins` can spare recomputing a decision in float32

    def compute_margins(self, logits: np.ndarray) -> np.ndarray:
        """Return the distance from each row of `logits` to the nearest decision boundary."""
        return np.zeros(len(logits))

    def compute_prior_logits(self, class_frequencies: np.ndarray, example_count: int) -> np.ndarray:
        """Return the initial output bias: the logits of `class_frequencies`, smoothed by `1 / example_count`."""
        return np.zeros_like(class_frequencies)

    def fit_output_scale(self, train_examples: Sequence[Example]) -> Self:
        """Return the task with the label statistics that `create_output_layer` needs."""
        return self

    def adapt_output_scale(
        self, target: Sequence[float] | None, limits: Sequence[float] | None, train_examples: Sequence[Example]
    ) -> tuple[Self, float, float]:
        """Return the task that continues a run with this `target` and `limits`, and its logits' gain and offset."""
        return self, 1.0, 0.0

    def attach_label(self, example: Example, text: str) -> Example:
        """Return `example` with the label parsed from `text`, a cell of a run's CSV files."""
        return replace(example, label=text)

    def compute_error(self, label: str, predicted: str) -> float:
        """Return the error of one row of predictions.csv."""
        return float(label != predicted)

    def with_threshold(self, positive: str, threshold: float) -> Self:
        return replace(self, positive=positive, threshold=threshold)

    def compute_keras_decisions(self, probabilities: Any) -> Any:
        """Compute the decisions with `keras.ops`, for an export."""
        return probabilities

    def compute_max_difference(self, outputs: np.ndarray, other_outputs: np.ndarray) -> float:
        """Return the maximum absolute difference, in probability or in standard deviations of the labels."""
        return float(np.abs(outputs - other_outputs).max())

    def compute_agreement(self, outputs: np.ndarray, other_outputs: np.ndarray) -> np.ndarray:
        """Return, for each image, whether `outputs` and `other_outputs` give the same decision."""
        return np.all(
            (self.compute_decisions(outputs) == self.compute_decisions(other_outputs)) & np.isfinite(outputs), axis=1
        )

    @property
    def class_names(self) -> Sequence[str] | None:
        """None if the outputs are not classes."""
        return self.classes

    @property
    def output_description(self) -> str:
        return f"{len(self.classes)} classes"

    @property
    def export_metadata(self) -> dict[str, Any]:
        """The values that a client of an export needs to interpret its output."""
        return {"activation": self.activation, "thresholds": self.thresholds}

    @property
    def summary_notes(self) -> list[str]:
        return []

    def describe_labels(self, examples: Sequence[Example], quote: Callable[[str], str]) -> str:
        names = ", ".join(map(quote, self.classes[:MAX_LISTED_CLASSES]))
        return f"{self.output_description}: {names}" + ", …" * (len(self.classes) > MAX_LISTED_CLASSES)

    def compute_imbalance_ratio(self, class_counts: Sequence[int]) -> float:
        """Return the imbalance that `class_weights: balanced` would remove, or 1 if it does not apply."""
        return 1.0

    def validate_examples(self, examples: Sequence[Example]) -> None:  # noqa: B027
        """Raise an `InputError` if `examples` are labelled for another task."""

    def validate_prediction_options(self, top: int, probabilities: bool, prefix: str = "") -> None:  # noqa: B027
        """Raise an `InputError` if predictions lack these columns. `prefix` precedes the option names."""

    def get_prediction_fields(self, probabilities: np.ndarray, decision: np.ndarray) -> dict[str, Any]:
        """Return the task-specific fields of one image's `Prediction`."""
        by_class = dict(zip(self.classes, probabilities.tolist(), strict=True))
        return {"probabilities": by_class, "labels": self.get_labels(decision)}

    def compute_attribution_weights(self, class_indices: np.ndarray) -> np.ndarray:
        """Return, for each of `class_indices`, the weights of the logits whose sum a heat map explains."""
        return (class_indices[:, None] == np.arange(len(self.classes))).astype(np.float32)

    def compute_uncertainties(self, probabilities: np.ndarray) -> np.ndarray:
        """Return a score for each image that is higher nearer to a decision boundary. Without any, all are equal."""
        return np.zeros(len(probabilities))

    @abstractmethod
    def select_edge_cases(self, targets: np.ndarray, sample_targets: np.ndarray) -> list[np.ndarray]:
        """Return arrays of the indices in `targets` that a random sample with `sample_targets` represents poorly."""

    @abstractmethod
    def describe_quantization_defect(
        self, actual: np.ndarray, expected: np.ndarray, actual_decisions: np.ndarray, expected_decisions: np.ndarray
    ) -> str:
        """Describe how the outputs `actual` fail on the edge cases in `expected`, or return ""."""

    @staticmethod
    def compute_balancing_weights(targets: np.ndarray) -> np.ndarray:
        """Return each image's sample weight: the mean inverse frequency of its classes."""
        class_counts = targets.sum(axis=0)
        class_weights = class_counts.sum() / np.count_nonzero(class_counts) / np.maximum(class_counts, 1)
        return _average_class_weights(targets, class_weights)

    def compute_mapped_weights(self, targets: np.ndarray, class_weights: Mapping[str, float]) -> np.ndarray:
        """Return each image's sample weight: the mean of its classes' `class_weights`, which default to 1."""
        return _average_class_weights(targets, np.array([class_weights.get(name, 1) for name in self.classes]))

    @abstractmethod
    def compute_targets(self, examples: Sequence[Example]) -> np.ndarray: ...

    @abstractmethod
    def create_output_layer(self) -> Any:
        """Return the Keras layer that follows the logits, or a function that applies several."""

    @abstractmethod
    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        """Compute the output layer's values with NumPy."""

    def create_keras_loss(self, phase: Phase) -> Any:
        from kerasrecipes.tasks.keras_objectives import create_loss

        return create_loss(phase) if phase.loss else self.create_default_loss(phase)

    @abstractmethod
    def create_default_loss(self, phase: Phase) -> Any: ...

    @property
    def loss_weight(self) -> float:
        """The factor that makes the default loss independent of the targets' unit."""
        return 1.0

    @abstractmethod
    def create_keras_metrics(self) -> list[Any]: ...

    @abstractmethod
    def calibrate(self, logits: np.ndarray, targets: np.ndarray, group_indices: np.ndarray) -> Self:
        """Return the task with the temperature, thresholds or margin fitted on held-out `logits`."""

    @abstractmethod
    def compute_decisions(self, probabilities: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def get_labels(self, decision: np.ndarray) -> tuple[str, ...]: ...

    def format_labels(self, decisions: np.ndarray) -> list[str]:
        """Format each row of `decisions` as a table's label cell."""
        return [self.separator.join(self.get_labels(row)) for row in decisions]

    @abstractmethod
    def compute_confidence(self, probabilities: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        """Return the predicted probability that each row of `decisions` is entirely correct."""

    @abstractmethod
    def compute_score_fields(
        self, probabilities: np.ndarray, decisions: np.ndarray, targets: np.ndarray
    ) -> dict[str, Any]:
        """Return the fields of a `Score`."""

    def compute_monitor_fields(self, probabilities: np.ndarray, targets: np.ndarray) -> dict[str, float | None]:
        """Return a `Score`'s extra field for a Keras or registered `monitor`. A stored run's may be unregistered."""
        if self.monitor in REPORTED_METRICS or self.monitor.partition("(")[0] not in list_metrics():
            return {}
        from kerasrecipes.tasks.keras_objectives import compute_monitor

        is_finite = np.isfinite(probabilities).all()  # the trainer reports a divergence; a metric might raise first
        return {
            self.monitor: compute_monitor(self.monitor, self.classes, targets, probabilities) if is_finite else None
        }

    @abstractmethod
    def compute_metrics_fields(
        self, probabilities: np.ndarray, decisions: np.ndarray, targets: np.ndarray, group_indices: np.ndarray
    ) -> dict[str, Any]:
        """Return the fields that `Metrics` adds to `Score`."""


def _average_class_weights(targets: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """Return the mean of `class_weights` over each image's classes, or 1 for an image without any."""
    label_counts = targets.sum(axis=1)
    mean_weights = targets @ class_weights.astype(np.float32) / np.maximum(label_counts, 1)
    return np.where(label_counts, mean_weights, 1).astype(np.float32)
