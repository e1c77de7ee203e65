"""Score several runs on the labelled images that none of them has seen, for `compare --on`."""

from collections.abc import Sequence
from dataclasses import dataclass

from kerasrecipes.data.dataset import Listing
from kerasrecipes.data.names import format_sample
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.data.splits.inheritance import was_trained_on
from kerasrecipes.errors import InputError
from kerasrecipes.inference.new_data import group_copies, match_stored_splits, read_labelled_source
from kerasrecipes.inference.paired_test import ImageError, ImageKey
from kerasrecipes.inference.predictor import Run
from kerasrecipes.metrics.group_pooling import pool_predictions
from kerasrecipes.metrics.scores import SplitPredictions, compute_metrics
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.storage.metrics import Metrics
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.progress import log_info


@dataclass(frozen=True)
class NewDataScores:
    source: str
    unit: str  # "groups" if every run has `decision.level: group` with the same positive class, and otherwise "images"
    count: int  # of those units
    seen_count: int  # the excluded images: those that a run trained or validated on, their copies and their subjects'
    errors: list[dict[ImageKey, ImageError]]  # for each run
    metrics: list[Metrics | None]  # None for a run that lacks one of the data's classes


def score_on_new_data(runs: Sequence[Run], source: PathLike, overrides: Overrides) -> NewDataScores:
    if len({(type(run.task), run.task.separator) for run in runs}) > 1:
        raise InputError("--on: expected runs with the same data.task and data.label_separator.")
    listing = _read_source(runs, source, overrides)
    examples = group_copies(runs[0], listing.examples)
    seen_digests = set()
    for run in runs:
        # Validation images chose the epoch and the threshold, so they count as trained on.
        splits = match_stored_splits(run, examples)
        splits = {key: "test" if split == "test" else "train" for key, split in splits.items()}
        seen_digests |= {example.digest for example in examples if was_trained_on(example, splits)}
    group_ids = compute_group_ids(examples)
    seen_ids = {group_id for group_id, item in zip(group_ids, examples, strict=True) if item.digest in seen_digests}
    if not (unseen := [item for group_id, item in zip(group_ids, examples, strict=True) if group_id not in seen_ids]):
        raise InputError(
            f"--on: the runs trained or validated on all {len(examples):,} images of {source}, or their groups."
        )

    is_pooled = all(run.task.group_pooling and run.task.positive == runs[0].task.positive for run in runs)
    if is_pooled and not (is_pooled := any(example.group for example in unseen)):
        log_info("No images share a group, so images are compared. data.columns.group names the column of group IDs.")
    errors, metrics = [], []
    for run in runs:
        if missing := {name for example in unseen for name in example.names} - set(run.classes):
            log_info(f"{run.folder} lacks the classes {format_sample(missing)}, whose images count as its errors.")
        predictions = run.apply_decision(unseen, run.predict_examples(unseen))
        predictions = pool_predictions(predictions) if is_pooled else predictions
        errors.append(_compute_errors(predictions))
        metrics.append(None if missing else compute_metrics(predictions))
    unit = "groups" if is_pooled else "images"
    return NewDataScores(str(source), unit, len(errors[0]), len(examples) - len(unseen), errors, metrics)


def _read_source(runs: Sequence[Run], source: PathLike, overrides: Overrides) -> Listing:
    """Read with the settings of the last run for which that succeeds, so that all runs get the same labels."""
    classes, errors = list(dict.fromkeys(name for run in runs for name in run.classes)), []
    for reader_run in reversed(runs):
        try:
            listing = read_labelled_source(reader_run, source, overrides, classes)
            break
        except InputError as error:
            errors.append(error)
    else:
        raise errors[0]
    for run in runs:
        if listing.labels and listing.labels.isdisjoint(run.classes):
            raise InputError(
                f"--on: {run.folder} has none of the classes of {source}: {format_sample(listing.labels)}."
            )
    for note in listing.notes:
        log_info(note)
    if listing.skipped:
        log_info(f"Skipped {len(listing.skipped):,} files, such as {listing.skipped[0][0].path}.")
    return listing


def _compute_errors(predictions: SplitPredictions) -> dict[ImageKey, ImageError]:
    task, errors = predictions.task, {}
    for example, text, group_index in zip(
        predictions.examples, predictions.texts, predictions.group_indices, strict=True
    ):
        # Several labels are compared as sets, since their order depends on the run's classes.
        is_equal = example.tags is not None and set(example.tags) == set(task.attach_label(example, text).names)
        error = 0.0 if is_equal else task.compute_error(example.label, text)
        errors[example.path, example.label] = ImageError(str(group_index), error)
    return errors
