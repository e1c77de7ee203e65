"""Single-label classification: a softmax and its argmax, unless the positive class has a threshold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.errors import InputError
from kerasrecipes.metrics.thresholds import MIN_PROBABILITY, compute_log_odds
from kerasrecipes.recipe.schema import Phase
from kerasrecipes.tasks.classification import MIN_LOG_ARGUMENT, Classification, compute_mean_recall


class SingleLabelClassification(Classification):
    activation, precision_metric = "softmax", "average_precision"
    has_margins = has_confusion_matrix = True

    def compute_margins(self, logits: np.ndarray) -> np.ndarray:
        if self.threshold is None:
            return _compute_top_two_gap(logits)
        positive_logits, negative_logits = logits[:, self._is_positive][:, 0], logits[:, ~self._is_positive]
        log_odds = positive_logits - self.compute_log_normalizer(negative_logits)
        threshold_gap = log_odds - compute_log_odds(np.array(self.threshold))
        negative_gap = _compute_top_two_gap(negative_logits) if negative_logits.shape[1] > 1 else np.inf
        return np.where(threshold_gap >= 0, threshold_gap, np.minimum(-threshold_gap, negative_gap))

    @property
    def _is_positive(self) -> np.ndarray:
        return np.array([name == self.positive for name in self.classes])

    def compute_prior_logits(self, class_frequencies: np.ndarray, example_count: int) -> np.ndarray:
        return np.log(class_frequencies + 1 / example_count)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(logits - self.compute_log_normalizer(logits)[:, None])

    def compute_log_normalizer(self, logits: np.ndarray) -> np.ndarray:
        maximum = logits.max(axis=1)
        return maximum + np.log(np.exp(logits - maximum[:, None]).sum(axis=1))

    def smooth_targets(self, targets: np.ndarray, error_rate: float) -> np.ndarray:
        return np.where(targets, 1 - error_rate, error_rate / (targets.shape[1] - 1))

    def compute_decisions(self, probabilities: np.ndarray) -> np.ndarray:
        if self.threshold is not None:  # the positive class then ranks either first or last
            probabilities = np.where(self._is_positive, np.where(probabilities >= self.threshold, 2, -1), probabilities)
        return probabilities.argmax(axis=1)[:, None] == np.arange(probabilities.shape[1])

    def compute_keras_decisions(self, probabilities: Any) -> Any:
        from keras import ops

        if self.threshold is not None:
            is_above = ops.cast(probabilities >= self.threshold, "float32")
            probabilities = probabilities + self._is_positive.astype(np.float32) * (4 * is_above - 2)
        # Select the first maximum. Keras's argmax uses operations that ONNX and LiteRT lack.
        is_maximum = ops.cast(probabilities >= ops.max(probabilities, axis=1, keepdims=True), "float32")
        priorities = is_maximum * np.arange(len(self.classes), 0, -1, dtype=np.float32)
        return priorities >= ops.max(priorities, axis=1, keepdims=True)

    def compute_confidence(self, probabilities: np.ndarray, decisions: np.ndarray) -> np.ndarray:
        return (probabilities * decisions).sum(axis=1)

    def compute_loss(self, probabilities: np.ndarray, targets: np.ndarray) -> float:
        return float(-np.log(np.maximum(probabilities[targets].astype(np.float64), MIN_LOG_ARGUMENT)).mean())

    def compute_balanced_accuracy(self, decisions: np.ndarray, targets: np.ndarray) -> float:
        return compute_mean_recall(decisions, targets)

    def compute_imbalance_ratio(self, class_counts: Sequence[int]) -> float:
        return max(class_counts) / max(min(class_counts), 1)

    def validate_examples(self, examples: Sequence[Example]) -> None:
        if any(example.tags is not None for example in examples):
            raise InputError("data.label_separator: the run gives one label for each image.")

    def compute_attribution_weights(self, class_indices: np.ndarray) -> np.ndarray:
        # The weights sum to 0, because an offset on all logits changes no probability.
        return super().compute_attribution_weights(class_indices) - np.float32(1 / len(self.classes))

    def compute_uncertainties(self, probabilities: np.ndarray) -> np.ndarray:
        if self.threshold is not None:  # the distance to it is measured in logits
            probabilities = np.log(np.maximum(probabilities, MIN_PROBABILITY))
        return -self.compute_margins(probabilities)

    def create_default_loss(self, phase: Phase) -> Any:
        import keras

        return keras.losses.CategoricalCrossentropy(label_smoothing=phase.label_smoothing)

    def create_keras_metrics(self) -> list[Any]:
        import keras

        return [keras.metrics.CategoricalAccuracy(name=self.metric)]


def _compute_top_two_gap(logits: np.ndarray) -> np.ndarray:
    return np.diff(np.partition(logits, -2, axis=1)[:, -2:])[:, 0]
