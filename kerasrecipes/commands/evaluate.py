"""A stored run on new images: its metrics if they are labelled, and otherwise their drift."""

from pathlib import Path
from typing import TYPE_CHECKING

from kerasrecipes.data.dataset import Listing
from kerasrecipes.data.file_scanner import walk_directory
from kerasrecipes.data.prediction_tables import is_table_path
from kerasrecipes.data.sources.archives import resolve_image_directory
from kerasrecipes.data.sources.label_columns import is_label_name
from kerasrecipes.data.sources.table_parser import normalize_header
from kerasrecipes.errors import InputError
from kerasrecipes.inference.drift_report import DriftReport, report_drift
from kerasrecipes.inference.new_data import group_copies, match_stored_splits, read_labelled_source
from kerasrecipes.inference.predictor import Run, load
from kerasrecipes.metrics.group_pooling import pool_predictions
from kerasrecipes.metrics.scores import compute_metrics
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.recipe.unused_keys import parse_command_overrides
from kerasrecipes.storage.metrics import Metrics
from kerasrecipes.storage.record import Skipped
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.csv_io import save_if_dataframe
from kerasrecipes.system.progress import log_info

if TYPE_CHECKING:
    from pandas import DataFrame


class Evaluation(Metrics):
    groups: Metrics | None = None  # with `decision.level: group`, of the pooled predictions
    seen_in_training: int  # images that the run trained on, and copies of those
    skipped: list[Skipped]


def evaluate(
    run: Run | PathLike,
    source: "PathLike | DataFrame",
    overrides: Overrides = (),
    *,
    unlabelled: bool = False,
    group_by: str | None = None,
) -> Evaluation | DriftReport:
    """Score all the images of a folder or table, whatever their split. Classes are matched by name.

    `overrides` are `data` keys that say how to read the labels. If `source` has none, or with `unlabelled`, the result
    is a drift report, for which `group_by` names the subjects' column, or is "directory" or "none".
    """
    run = run if isinstance(run, Run) else load(run)
    path, overrides = Path(save_if_dataframe(source)), parse_command_overrides("evaluate", overrides)
    if unlabelled and overrides:
        raise InputError(f"{next(iter(overrides))}: has no effect with --unlabelled.")
    if not unlabelled:
        try:
            listing = read_labelled_source(run, path, overrides, run.classes)
        except InputError as error:
            if overrides or not path.exists():
                raise
            if _may_have_labels(run, path):
                raise InputError(f"{error} To ignore the labels and test for drift, add --unlabelled.") from None
            log_info(f"Found no labels in {path}, so its images are tested for drift.")
        else:
            if group_by:
                raise InputError("--group-by is for unlabelled images. Set data.columns.group, or add --unlabelled.")
            return _score_listing(run, listing)
    return report_drift(run, run.read_inputs(path if is_table_path(path) else resolve_image_directory(path)), group_by)


def _may_have_labels(run: Run, path: Path) -> bool:
    """Return False only for a flat directory without a table, or a table without a column that resembles labels."""
    if not is_table_path(path):
        directory = resolve_image_directory(path)
        if not directory.is_dir() or any(map(is_table_path, directory.iterdir())):
            return True
        return {len(parts) for parts in walk_directory(directory)} != {1}
    try:
        columns = run.read_inputs(path).metadata
    except InputError:
        return True
    stored = (run.spec.source_spec.get("columns") or {}).get("label") or []
    names = set(map(normalize_header, [stored] if isinstance(stored, str) else stored))
    return any(
        is_label_name(name := normalize_header(column.name)) or name in names or set(column.cells) <= set(run.classes)
        for column in columns
        if any(column.cells)
    )


def _score_listing(run: Run, listing: Listing) -> Evaluation:
    splits, count = match_stored_splits(run, listing.examples), len(listing.examples)
    if seen_count := sum(splits.get(example.digest) == "train" for example in listing.examples):
        log_info(f"The run trained on {seen_count:,} of these {count:,} images, so the metrics are optimistic.")
    for note in listing.notes:
        log_info(note)
    examples = group_copies(run, listing.examples)
    predictions = run.apply_decision(examples, run.predict_examples(examples))
    has_groups = run.task.group_pooling and any(example.group for example in examples)
    if run.task.group_pooling and not has_groups:
        log_info("No images share a group, so `groups` is null. data.columns.group names the column of group IDs.")
    return Evaluation(
        **dict(compute_metrics(predictions)),
        groups=compute_metrics(pool_predictions(predictions)) if has_groups else None,
        seen_in_training=seen_count,
        skipped=[file for file, _ in listing.skipped],
    )
