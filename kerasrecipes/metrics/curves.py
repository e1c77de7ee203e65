"""One-vs-rest ROC and precision-recall curves, and the areas under them."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class ThresholdCurve:
    scores: np.ndarray  # distinct, in descending order
    true_positives: np.ndarray  # the counts with each score as the threshold
    false_positives: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, targets: np.ndarray) -> Self:
        order = np.argsort(-scores)
        sorted_scores = np.nan_to_num(scores[order].astype(np.float64))
        end_indices = np.flatnonzero(np.diff(sorted_scores, append=-np.inf))
        true_positives = np.cumsum(targets[order])[end_indices]
        return cls(sorted_scores[end_indices], true_positives, end_indices + 1 - true_positives)

    @property
    def recall(self) -> np.ndarray:
        return self.true_positives / self.true_positives[-1]

    @property
    def precision(self) -> np.ndarray:
        return self.true_positives / (self.true_positives + self.false_positives)

    @property
    def false_positive_rate(self) -> np.ndarray:
        return self.false_positives / self.false_positives[-1]

    @property
    def auc(self) -> float | None:
        """None without both positives and negatives."""
        if not (self.true_positives[-1] and self.false_positives[-1]):
            return None
        heights = self.recall - np.diff(self.recall, prepend=0) / 2
        return float(np.diff(self.false_positive_rate, prepend=0) @ heights)

    @property
    def average_precision(self) -> float | None:
        if not (positive_count := self.true_positives[-1]):
            return None
        return float(np.diff(self.true_positives, prepend=0) @ self.precision / positive_count)
