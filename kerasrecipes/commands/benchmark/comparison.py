"""Ranks the cells that share their validation images, and tests the winner's lead."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from kerasrecipes.commands.benchmark.suite import Cell
from kerasrecipes.data.splits.inheritance import SPLITS_FILE
from kerasrecipes.inference.paired_test import ImageError, ImageKey, read_errors, run_paired_test
from kerasrecipes.inference.predictor import Run
from kerasrecipes.metrics.scores import average_scores
from kerasrecipes.metrics.statistics import compute_seed_margin
from kerasrecipes.storage.metrics import Metrics, Monitor, format_metric, get_metric_name
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.tasks import create_task


@dataclass
class Row:
    """A cell and its finished runs."""

    cell: Cell
    runs: list[Run] = field(default_factory=list)
    failure: str | None = None
    is_restricted: bool = False  # whether out-of-fold predictions count only on the validation split

    @property
    def status(self) -> str:
        return "failed" if self.failure else "done" if len(self.runs) == len(self.cell.seeds) else "not run"

    @property
    def data_name(self) -> str:
        data = self.cell.recipe.data
        source = data.folder or data.table or data.arrays
        return data.tfds or Path((source.get("train") if isinstance(source, dict) else source) or "").name

    @property
    def task_metric(self) -> Monitor:
        return create_task((), dict(self.cell.recipe.data)).metric

    @property
    def validation_metrics(self) -> list[Metrics]:
        return [run.result.validation for run in self.runs if run.result.validation]

    def read_validation_errors(self) -> list[dict[ImageKey, ImageError]]:
        return [_read_split_errors(run) if self.is_restricted else read_errors(run, "validation") for run in self.runs]


def group_comparable_rows(rows: Sequence[Row]) -> list[list[Row]]:
    """Group finished `rows` by their validation images and labels. The others join a group with their `data_name`."""
    groups: dict[object, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.status != "done"):
        if row.status == "done":
            key: object = row.task_metric, frozenset(_read_split_errors(row.runs[0])) or row.data_name
        else:
            key = next((key for key, group in groups.items() if group[0].data_name == row.data_name), row.data_name)
        groups.setdefault(key, []).append(row)
    indices = {id(row): index for index, row in enumerate(rows)}
    ordered = [sorted(group, key=lambda row: indices[id(row)]) for group in groups.values()]
    return list(map(_restrict_to_shared_images, sorted(ordered, key=lambda group: indices[id(group[0])])))


def _read_split_errors(run: Run) -> dict[ImageKey, ImageError]:
    """Return the errors on the validation split or, if the run has only folds, on all their images."""
    errors = read_errors(run, "validation")
    if not run.result.trained_on_validation:
        return errors
    digests = {row["hash"] for row in read_csv(run.folder / SPLITS_FILE) if row["split"] == "validation"}
    return {key: error for key, error in errors.items() if key[0] in digests}


def _restrict_to_shared_images(group: list[Row]) -> list[Row]:
    """Score every row on the validation split alone, unless all have out-of-fold predictions for the same images."""
    if len({frozenset(errors) for row in group for errors in row.read_validation_errors()}) < 2:
        return group

    def restrict_run(run: Run) -> Run:
        validation = run.result.validation_split or run.result.validation
        return replace(run, spec=run.result.model_copy(update={"validation": validation}))

    return [replace(row, runs=list(map(restrict_run, row.runs)), is_restricted=True) for row in group]


def rank_rows(group: Sequence[Row]) -> list[Row]:
    """Return the finished rows that have validation metrics, best first. The test split is not used."""
    rows = [row for row in group if row.status == "done" and row.validation_metrics]
    return sorted(rows, key=lambda row: _get_sort_key(row, get_ranking_metric(rows)), reverse=True)


def _get_sort_key(row: Row, metric: Monitor) -> tuple[float, float]:
    return average_scores(row.validation_metrics).rank(metric)


def get_ranking_metric(rows: Sequence[Row]) -> Monitor:
    monitors = {row.cell.recipe.training.monitor for row in rows}
    return monitors.pop() if len(monitors) == 1 else rows[0].task_metric


def format_verdict(ranked_rows: Sequence[Row]) -> str:
    """Name the winner and its lead in the ranking metric. The paired test applies only to `task_metric`."""
    winner, second = pair = ranked_rows[:2]
    metric, task_metric = get_ranking_metric(ranked_rows), winner.task_metric
    paired_test = run_paired_test(*(row.read_validation_errors() for row in pair))
    assert paired_test is not None  # the rows of a group have the same validation images
    paired_lead = _format_lead(task_metric, paired_test.lead, paired_test.margin)
    verdict = f"Winner on validation {get_metric_name(metric)}: {winner.cell.name}. Its lead over {second.cell.name} is"
    if metric == task_metric:
        return f"{verdict} {paired_lead}."
    lead = _get_sort_key(winner, metric)[0] - _get_sort_key(second, metric)[0]
    margin = _compute_auc_margin(winner, second) if metric == "auc" else None
    relation = "behind" if paired_test.lead < 0 else "ahead"
    return (
        f"{verdict} {_format_lead(metric, lead, margin)}. "
        f"In {get_metric_name(task_metric)} it is {relation} by {paired_lead}."
    )


def _compute_auc_margin(winner: Row, second: Row) -> float | None:
    """Combine the stored AUC intervals by Newcombe's method. Ignoring their correlation is conservative."""
    values = [
        [(metrics.auc, *metrics.auc_interval) for metrics in row.validation_metrics if metrics.auc_interval]
        for row in (winner, second)
    ]
    if not all(values):
        return None
    first, other = arrays = [np.array(rows) for rows in values]  # the columns are AUC, low and high
    seed_margin = compute_seed_margin([array[:, 0].tolist() for array in arrays])
    return math.hypot((first[:, 0] - first[:, 1]).mean(), (other[:, 2] - other[:, 0]).mean(), seed_margin)


def _format_lead(metric: Monitor, lead: float, margin: float | None) -> str:
    text = format_metric(metric, abs(lead)).replace("%", " points")
    if margin is None:
        return f"{text}, which is not tested for significance"
    return text + f", which is within noise (±{format_metric(metric, margin).rstrip('%')})" * (abs(lead) <= margin)
