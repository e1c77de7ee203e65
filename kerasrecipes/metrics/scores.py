"""Metrics of a split's predictions, and the ordering of epochs, phases, trials and benchmark cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import stdev
from typing import TYPE_CHECKING

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.metrics.statistics import compute_proportion_interval, count_groups, encode_groups
from kerasrecipes.storage.metrics import CrossValidation, Fold, Metrics, Monitor, Score

if TYPE_CHECKING:
    from kerasrecipes.tasks.task import Task

MIN_RECALL_GAP = 0.15  # below the other classes' mean, from which the summary names a class
MIN_IMAGES_FOR_WARNING = 4  # on fewer, a good model can make a constant prediction by chance


def compute_score(task: "Task", probabilities: np.ndarray, targets: np.ndarray) -> Score:
    return Score(**task.compute_score_fields(probabilities, task.compute_decisions(probabilities), targets))


def is_better_score(candidate: Score | None, best: Score | None, monitor: Monitor) -> bool:
    """Without a validation split there are no scores, and `candidate` wins."""
    return candidate is None or best is None or candidate.rank(monitor) > best.rank(monitor)


def average_scores(scores: Sequence[Score]) -> Score:
    names = set.intersection(*(set(score.measures) for score in scores))
    return Score(**{name: sum(score.measures[name] for score in scores) / len(scores) for name in names})


@dataclass(frozen=True)
class SplitPredictions:
    task: "Task"
    examples: Sequence[Example]
    probabilities: np.ndarray
    approximate: frozenset[int] = frozenset()  # rows whose decision equals float32's, but not their probabilities
    distances: np.ndarray | None = None  # with `decision.unknown`, from the nearest training image
    folds: np.ndarray | None = None  # the fold indices of out-of-fold predictions, which are not the saved model's

    def select_rows(self, rows: Sequence[int] | np.ndarray) -> "SplitPredictions":
        distances = None if self.distances is None else self.distances[rows]
        examples = [self.examples[row] for row in rows]
        return SplitPredictions(self.task, examples, self.probabilities[rows], distances=distances)

    @cached_property
    def group_indices(self) -> np.ndarray:
        return encode_groups(compute_group_ids(self.examples))

    @cached_property
    def unknown(self) -> np.ndarray:
        if self.distances is None or self.task.max_distance is None:
            return np.zeros(len(self.probabilities), bool)
        return self.distances > self.task.max_distance

    @cached_property
    def targets(self) -> np.ndarray:
        return self.task.compute_targets(self.examples)

    @cached_property
    def decisions(self) -> np.ndarray:
        decisions = self.task.compute_decisions(self.probabilities)
        return decisions & ~self.unknown[:, None] if self.unknown.any() else decisions

    @cached_property
    def is_correct(self) -> np.ndarray:
        return np.all(self.decisions == self.targets, axis=1)

    @cached_property
    def confidence(self) -> np.ndarray:
        return np.where(self.unknown, 0, self.task.compute_confidence(self.probabilities, self.decisions))

    @cached_property
    def texts(self) -> list[str]:
        return self.task.format_labels(self.decisions)


def describe_weakest_class(metrics: Metrics) -> str | None:
    """Describe the class with the lowest recall, if it is significantly and far below the others' mean."""
    recalls = {name: row.recall for name, row in metrics.per_class.items() if row.recall is not None}
    if len(recalls) < 2:
        return None

    def get_upper_bound(name: str) -> float:
        row = metrics.per_class[name]
        indices = np.arange(row.count)
        successes = indices < round(recalls[name] * row.count)
        # Runs of formats 1 and 2 stored no `recall_interval` and no groups.
        return (row.recall_interval or compute_proportion_interval(successes, indices) or (0, 1))[1]

    name = min(recalls, key=get_upper_bound)
    recall, count = recalls[name], metrics.per_class[name].count
    other_recall = (sum(recalls.values()) - recall) / (len(recalls) - 1)
    if recall > other_recall - MIN_RECALL_GAP or get_upper_bound(name) >= other_recall:
        return None
    return (
        f'The weakest class is "{name}": {round(recall * count):,} of its {count:,} images are found '
        f"({recall:.0%}), against {other_recall:.0%} for the others."
    )


def compute_metrics(predictions: SplitPredictions) -> Metrics:
    task, arrays = predictions.task, (predictions.probabilities, predictions.decisions, predictions.targets)
    return Metrics(
        **task.compute_score_fields(*arrays),
        **task.compute_metrics_fields(*arrays, predictions.group_indices),
        count=len(predictions.examples),
        group_count=count_groups(predictions.group_indices),
        unknown=None if predictions.distances is None else predictions.unknown.mean(),
    )


def compute_cross_validation(predictions: SplitPredictions, best_epochs: list[list[int]]) -> CrossValidation:
    folds = []
    for index, epochs in enumerate(best_epochs):
        metrics = compute_metrics(predictions.select_rows(np.flatnonzero(predictions.folds == index)))
        folds.append(Fold(**metrics.measures, count=metrics.count, best_epochs=epochs))
    means = average_scores(folds).measures
    spread = {name: stdev(fold.measures[name] for fold in folds) for name in means}
    return CrossValidation(**means, spread=spread, folds=folds)


def get_constant_prediction_warning(held_out: Sequence[SplitPredictions]) -> str | None:
    """Return a warning if all `held_out` images have the same prediction although their labels differ."""
    held_out = [predictions for predictions in held_out if predictions.folds is None] or held_out
    texts = [text for predictions in held_out for text in predictions.texts]
    labels = {example.label for predictions in held_out for example in predictions.examples}
    if len(texts) < MIN_IMAGES_FOR_WARNING or len(set(texts)) > 1 or len(labels) < 2:
        return None
    return (
        f'This model answers "{texts[0]}" for all {len(texts):,} held-out images, so it is of no use as it is. '
        "Check the labels, or train for more epochs or at another learning_rate."
    )


def compute_reliability_bins(confidence: np.ndarray, correct: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean confidence, accuracy and fraction of images in each non-empty tenth of the confidence range."""
    counts, confidence_sums, correct_counts = (
        np.histogram(confidence.clip(0, 1), 10, (0, 1), weights=weights)[0]
        for weights in (None, confidence.astype(float), correct.astype(float))
    )
    used = counts > 0
    return confidence_sums[used] / counts[used], correct_counts[used] / counts[used], counts[used] / len(correct)
