"""The result for one image, and its record in the output of `predict` and `serve`."""

import heapq
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str  # for a multi-label run, all labels joined by the separator
    confidence: float  # the probability that `label` is exactly correct
    probabilities: dict[str, float]
    labels: tuple[str, ...]
    value: float | None = None  # a regression's prediction; `label` has it as text
    low: float | None = None  # the bounds of its 90% interval; None if too few images were held out
    high: float | None = None
    unknown: bool = False  # out of distribution: the label is empty and the confidence 0
    error: str | None = None  # why the image is unreadable; the label is then empty

    def to_record(self, top: int = 1, probabilities: bool = False) -> dict[str, Any]:
        """Return the record that `predict --json` writes with these options."""
        if self.value is not None:
            return {name: getattr(self, name) for name in ("path", "value", "low", "high")}
        fields: dict[str, Any] = {"path": self.path, "label": self.label, "confidence": self.confidence}
        alternatives = [pair for pair in self.top(top) if pair[0] != self.label]  # `label` may not rank first
        ranks = range(2, min(top, len(self.probabilities)) + 1)  # the same columns for an image without a label
        for rank, (label, confidence) in zip(ranks, alternatives, strict=False):
            fields |= {f"label_{rank}": label, f"confidence_{rank}": confidence}
        return fields | ({"probabilities": self.probabilities} if probabilities else {})

    def top(self, count: int) -> list[tuple[str, float]]:
        """Return the `count` most probable classes, with their probabilities."""
        return heapq.nlargest(count, self.probabilities.items(), key=lambda item: item[1])
