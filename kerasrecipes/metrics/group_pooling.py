"""`decision.level: group`: pools the predictions for a subject's images, and fits a threshold on the pooled values."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.metrics.scores import SplitPredictions
from kerasrecipes.metrics.thresholds import fit_decision
from kerasrecipes.recipe.schema import Decision

if TYPE_CHECKING:
    from kerasrecipes.tasks.task import Task

PARENT_DIRECTORY = "directory"  # the identifier whose value is the name of an image's parent directory
PATH_IDENTIFIER_PREFIXES = "path:", "filename:"
MIN_POSITIVE_FRACTION_FOR_MEAN = 0.5  # of a positive group's images; below it, the mean dilutes the positive ones


def get_subject_ids(examples: Sequence[Example]) -> list[str]:
    """Return the ID under which each example is pooled. Unlike in `compute_group_ids`, copies join no subjects."""
    return [item.group or group_id for item, group_id in zip(examples, compute_group_ids(examples), strict=True)]


def index_rows(group_ids: Sequence[str]) -> dict[str, list[int]]:
    """Return the row indices of each of `group_ids`, in order of first appearance."""
    rows = defaultdict(list)
    for index, group_id in enumerate(group_ids):
        rows[group_id].append(index)
    return dict(rows)


def get_group_task(task: "Task") -> "Task":
    """Return the task that decides on pooled probabilities."""
    return replace(task, threshold=task.group_threshold)


def pool_probabilities(task: "Task", probabilities: np.ndarray) -> np.ndarray:
    """Reduce one group's `probabilities` of shape [images, classes] to [classes], by `task.group_pooling`."""
    if task.group_pooling == "max":
        return probabilities[probabilities[:, list(task.classes).index(task.positive or "")].argmax()]
    return probabilities.mean(axis=0, dtype=np.float64)


def pool_predictions(predictions: SplitPredictions) -> SplitPredictions:
    """Return one row for each subject, with its ID as the example's path.

    Its label is `task.positive` if any image has that label, and otherwise the most frequent one. Out-of-distribution
    images are excluded from the pooling, and a subject is out of distribution if all its images are.
    """
    task, examples, distances = predictions.task, predictions.examples, predictions.distances
    rows_by_subject, component_ids = index_rows(get_subject_ids(examples)), compute_group_ids(examples)
    subjects, probabilities = [], []
    for subject_id, rows in rows_by_subject.items():
        counts = Counter(examples[row].label for row in rows)
        label = min(counts, key=lambda name: (name != task.positive, -counts[name], name))
        subjects.append(replace(examples[rows[0]], path=subject_id, label=label, group=component_ids[rows[0]]))
        known_rows = [row for row in rows if not predictions.unknown[row]]
        probabilities.append(pool_probabilities(task, predictions.probabilities[known_rows or rows]))
    if distances is not None:
        distances = np.array([distances[rows].min() for rows in rows_by_subject.values()])
    return SplitPredictions(get_group_task(task), subjects, np.stack(probabilities), distances=distances)


def fit_group_decision(
    decision: Decision, held_out: SplitPredictions, all_examples: Sequence[Example]
) -> tuple["Task", list[str]]:
    """Return `held_out.task` with the group-level fields fitted, and notes for the user."""
    task = replace(held_out.task, group_pooling=_select_pooling(held_out), group_by=_find_identifiers(all_examples))
    notes = []
    if ungrouped_count := sum(not example.group for example in all_examples):
        notes.append(f"decision.level=group: {ungrouped_count:,} images have no group ID, so each is its own group.")
    if task.positive is None:
        return task, notes
    pooled = pool_predictions(replace(held_out, task=task))
    fitted, threshold_notes = fit_decision(
        task, decision, pooled.probabilities, pooled.targets, pooled.group_indices, None, row_name="groups"
    )
    return replace(task, group_threshold=fitted.threshold), notes + [f"For groups, {note}" for note in threshold_notes]


def _select_pooling(held_out: SplitPredictions) -> str:
    """Select from the labels alone. Selecting by the scores would invalidate the threshold's confidence level."""
    is_positive = np.array([example.label == held_out.task.positive for example in held_out.examples])
    fractions = [is_positive[rows].mean() for rows in index_rows(get_subject_ids(held_out.examples)).values()]
    fractions = [fraction for fraction in fractions if fraction]
    return "max" if fractions and np.mean(fractions) < MIN_POSITIVE_FRACTION_FOR_MEAN else "mean"


def _find_identifiers(examples: Sequence[Example]) -> list[str]:
    """Return the names by which `predict` groups new images: the columns that formed the groups, or else path parts."""
    pair_counts = Counter(pair for example in examples for pair in example.identifiers)
    names = sorted({name for (name, _), count in pair_counts.items() if count > 1})
    if columns := [name for name in names if not name.startswith((*PATH_IDENTIFIER_PREFIXES, "directory:"))]:
        return columns
    # "directory:2" is a depth below the training data's root, which new images do not share.
    pairs = {(example.group, PurePath(example.path).parent.name) for example in examples if example.group}
    if len(pairs) == len(dict(pairs)) == len({name for _, name in pairs}):
        return [PARENT_DIRECTORY]
    return [name for name in names if name.startswith(PATH_IDENTIFIER_PREFIXES)]
