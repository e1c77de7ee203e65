"""Group new images by subject, and pool their predictions for a model with `decision.level: group`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.names import format_sample
from kerasrecipes.data.sources.table_parser import normalize_header
from kerasrecipes.data.splits.identifiers import extract_column_identifiers, extract_path_identifiers
from kerasrecipes.data.splits.joins import join_identifiers
from kerasrecipes.data.splits.subjects import is_subject_name
from kerasrecipes.errors import InputError
from kerasrecipes.inference.prediction import Prediction
from kerasrecipes.metrics.group_pooling import PARENT_DIRECTORY, get_group_task, index_rows, pool_probabilities
from kerasrecipes.system.progress import log_info
from kerasrecipes.tasks.task import Task


@dataclass(frozen=True)
class GroupPrediction:
    group: str
    label: str  # empty if no image of the group could be pooled; `probabilities` are then NaN
    confidence: float  # the pooled probability of `label`
    probabilities: dict[str, float]
    image_count: int  # of the pooled images, which excludes unreadable and out-of-distribution ones
    error: str | None = None  # names the group's unreadable images

    def to_record(self, top: int = 1, probabilities: bool = False) -> dict[str, Any]:
        """Return the record that `predict --json` writes with these options."""
        prediction = Prediction(self.group, self.label, self.confidence, self.probabilities, ())
        record = prediction.to_record(top, probabilities)
        if not self.image_count:
            record |= {name: None for name in record if name.startswith(("label_", "confidence_"))}
            record |= {"probabilities": dict.fromkeys(self.probabilities)} if probabilities else {}
        record = {"group": record.pop("path"), **record, "image_count": self.image_count}
        return record | ({"error": self.error} if self.error else {})


def resolve_group_ids(task: Task, listing: Listing, group_by: str | None) -> list[str]:
    """Return each example's group ID by `group_by`, or else by the run's identifiers, or else by a `group` column."""
    if not task.group_pooling:
        raise InputError("Predictions for groups require a run with decision.level=group, which fits their threshold.")
    run_identifiers = task.group_by or []
    for names in [[group_by]] if group_by else [run_identifiers, ["group"]]:
        if any(group_ids := extract_group_ids(listing, names)):
            if missing_count := group_ids.count(None):
                log_info(f"{missing_count:,} images have no group ID, so each is its own group, named by its path.")
            return [group_id or example.path for group_id, example in zip(group_ids, listing.examples, strict=True)]
    expected = format_sample([group_by] if group_by else run_identifiers or ["group"])
    raise InputError(
        f"This model predicts for groups, and the input has no values for {expected}. "
        f"{describe_group_options(listing)} --level image predicts for each image instead."
    )


def describe_group_options(listing: Listing) -> str:
    columns = f" ({format_sample([column.name for column in listing.metadata], 20)})" * bool(listing.metadata)
    return f'--group-by takes a column of a table{columns}, or "{PARENT_DIRECTORY}" for each image\'s directory.'


def extract_group_ids(listing: Listing, names: Sequence[str]) -> list[str | None]:
    """Join the columns or path identifiers in `names`. An image without a value in any of them gets None."""
    examples, headers = listing.examples, set(map(normalize_header, names))
    columns = [
        replace(column, is_explicit=not is_subject_name(column.name))
        for column in listing.metadata
        if normalize_header(column.name) in headers
    ]
    if not columns and list(names) == [PARENT_DIRECTORY]:
        return [str(Path(example.path).parent) for example in examples]
    identifiers = list(extract_column_identifiers(examples, columns))
    # Identifiers are read below the common directory. An example at the root exposes that too, for a single subject.
    for padding in ([], [Example("/", "", "test", "", bytes)]):
        identifiers = identifiers or [
            replace(identifier, values=identifier.values[: len(examples)])
            for identifier in extract_path_identifiers([*examples, *padding])
            if identifier.name in names and identifier.counts
        ]
    # Identifiers are case-folded, and the output should have the table's own spelling.
    cells = dict(zip(columns[0].paths, columns[0].cells, strict=True)) if columns else {}
    spellings: dict[str, str] = {}
    return [
        spellings.setdefault(key, cells.get(example.path) or key) if isinstance(key, str) else None
        for key, example in zip(join_identifiers(identifiers, len(examples)), examples, strict=True)
    ]


def pool_group_predictions(
    task: Task, predictions: Sequence[Prediction], group_ids: Sequence[str]
) -> Iterator[GroupPrediction]:
    """Yield a prediction for each distinct ID in `group_ids`, in order of first appearance."""
    task = get_group_task(task)
    for group_id, rows in index_rows(group_ids).items():
        members = [predictions[row] for row in rows]
        error = " ".join(member.error for member in members if member.error) or None
        known = [list(member.probabilities.values()) for member in members if not (member.error or member.unknown)]
        if not known:
            yield GroupPrediction(group_id, "", 0.0, dict.fromkeys(task.classes, np.nan), 0, error)
            continue
        pooled = pool_probabilities(task, np.array(known))
        (label,) = task.format_labels(task.compute_decisions(pooled[None]))
        by_class = dict(zip(task.classes, pooled.tolist(), strict=True))
        yield GroupPrediction(group_id, label, by_class[label], by_class, len(known), error)
