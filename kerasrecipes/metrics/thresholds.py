"""Fits a recipe's `decision` on held-out images: one class's threshold and the out-of-distribution limit."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from kerasrecipes.data.names import normalize_unicode
from kerasrecipes.errors import InputError
from kerasrecipes.metrics.statistics import (
    Limit,
    compute_precision_limit,
    compute_tolerance_limit,
    count_effective_groups,
    count_groups,
    count_required_groups,
)
from kerasrecipes.recipe.schema import Decision

if TYPE_CHECKING:
    from kerasrecipes.tasks.task import Task

MIN_PROBABILITY, MAX_PROBABILITY = 1e-30, 1 - 1e-6  # float32 still distinguishes these from 0 and 1
DISTANCE_TOLERANCE = 1e-4  # so that rounding does not reject the image that set the limit
SHORTAGE_ADVICE = "Add data."


def fit_decision(
    task: "Task",
    decision: Decision,
    probabilities: np.ndarray,
    targets: np.ndarray,
    group_indices: np.ndarray,
    distances: np.ndarray | None,
    row_name: str = "images",
) -> tuple["Task", list[str]]:
    """Return `task` with the fitted decision, and a note for each target that the held-out images do not assure."""
    notes = []
    if decision.positive is not None:
        column = list(task.classes).index(positive := normalize_unicode(decision.positive))
        if not (is_positive := targets[:, column]).any():
            raise InputError(f'decision.positive: no image of "{positive}" could be held out to set its threshold on.')
        if decision.specificity and is_positive.all():
            raise InputError(f'decision.specificity: all the held-out {row_name} are "{positive}". {SHORTAGE_ADVICE}')
        threshold = select_threshold(decision, probabilities[:, column], is_positive, group_indices)
        task = task.with_threshold(positive, threshold.value)
        if not threshold.is_assured and decision.recall:
            shortage = _describe_shortage(decision.recall, group_indices[is_positive], f' of "{positive}"', row_name)
            notes.append(f"decision.recall={decision.recall:g} is not assured: {shortage}")
        elif not threshold.is_assured and decision.specificity:
            qualifier = f' that are not "{positive}"'
            shortage = _describe_shortage(decision.specificity, group_indices[~is_positive], qualifier, row_name)
            notes.append(f"decision.specificity={decision.specificity:g} is not assured: {shortage}")
        elif not threshold.is_assured:
            notes.append(
                f"decision.precision={decision.precision:g} is not assured by any threshold on the held-out "
                f"{row_name}, so the threshold is an estimate. {SHORTAGE_ADVICE}"
            )
    if decision.unknown and distances is not None:
        limit = compute_tolerance_limit(-distances.astype(np.float64), group_indices, 1 - decision.unknown)
        task = replace(task, max_distance=DISTANCE_TOLERANCE - limit.value)
        if not limit.is_assured:
            shortage = _describe_shortage(1 - decision.unknown, group_indices)
            notes.append(f"decision.unknown={decision.unknown:g} is not assured: {shortage}")
    return task, notes


def _describe_shortage(fraction: float, group_indices: np.ndarray, qualifier: str = "", unit: str = "images") -> str:
    actual = f"{count_groups(group_indices):,}"
    if count_groups(group_indices) < len(group_indices):
        unit = "groups"
        if (effective_count := int(count_effective_groups(group_indices))) < count_groups(group_indices):
            actual += f" of unequal size, which count as {effective_count:,}"
    return (
        f"it needs {count_required_groups(fraction):,} held-out {unit}{qualifier}, and there are {actual}, "
        f"so the threshold is an estimate. {SHORTAGE_ADVICE}"
    )


def select_threshold(
    decision: Decision, probabilities: np.ndarray, targets: np.ndarray, group_indices: np.ndarray
) -> Limit:
    """Return the probability threshold for the recall, specificity or precision, from one class's column."""
    # Specificity is the recall of the negatives under negated scores.
    sign, targets = (-1, ~targets) if decision.specificity else (1, targets)
    scores = sign * compute_log_odds(probabilities)
    if recall := decision.recall or decision.specificity:
        limit = compute_tolerance_limit(scores[targets], group_indices[targets], recall)
        score = limit.value
    else:
        limit = compute_precision_limit(scores, targets, group_indices, decision.precision or 0)
        score = scores[targets & (scores >= limit.value)].min(initial=scores.max())
    # Lowering the threshold adds no false positive down to the next negative, so it goes to the middle of that gap.
    negative_scores = scores[~targets & (scores < score)]
    if len(negative_scores):
        positive_scores = scores[targets & (scores > negative_scores.max())]
        score = min(score, (positive_scores.min(initial=score) + negative_scores.max()) / 2)
    else:
        score -= 0.01
    threshold = float(1 / (1 + np.exp(-max(sign * score, np.log(MIN_PROBABILITY)))))
    if decision.specificity and threshold > MAX_PROBABILITY:  # the negatives' scores are clipped, and may reach it
        threshold = max(threshold, float(np.nextafter(np.float32(probabilities[targets].max()), np.float32(2))))
    return replace(limit, value=threshold)


def compute_log_odds(probabilities: np.ndarray) -> np.ndarray:
    clipped = np.clip(np.nan_to_num(probabilities.astype(np.float64)), MIN_PROBABILITY, MAX_PROBABILITY)
    return np.log(clipped) - np.log1p(-clipped)
