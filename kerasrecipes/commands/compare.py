"""The `compare` command: the metrics of runs, the differences in their recipes, and paired tests."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from kerasrecipes.errors import InputError
from kerasrecipes.inference.new_data_scores import NewDataScores, score_on_new_data
from kerasrecipes.inference.paired_test import format_difference, read_errors, run_paired_test
from kerasrecipes.inference.predictor import Run, load
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.recipe.unused_keys import parse_command_overrides
from kerasrecipes.storage.metrics import format_metric, get_metric_name
from kerasrecipes.storage.record import RESULT_FILE
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.csv_io import format_table, save_if_dataframe
from kerasrecipes.system.progress import log_info

if TYPE_CHECKING:
    from pandas import DataFrame

SPLITS = "validation", "test"
NEW_SPLIT = "new"  # the data of `compare(on=)`


@dataclass(frozen=True)
class Lead:
    """The lead of `Comparison.leader` over the run `over`, on the `images` of `split` that have one label in both."""

    over: Run
    split: str
    images: int
    lead: float  # in accuracy, or by how much the mean absolute error is lower; negative if it is behind
    noise: float  # the margin that `abs(lead)` must exceed to be significant at the 5% level

    @property
    def is_clear(self) -> bool:
        return abs(self.lead) > self.noise


@dataclass(frozen=True, repr=False)
class Comparison:
    runs: list[Run]
    differences: dict[str, list[Any]]  # for each key whose value is not the same in all recipes, its values
    leader: Run  # the best on `new_data`, or else on the validation images that all share, or else the first run
    shared_image_count: int
    leads: list[Lead]
    new_data: NewDataScores | None = None

    def __repr__(self) -> str:
        names = [str(run.folder) for run in self.runs]
        run_rows = [("run", "date", "training images", *SPLITS, "seconds"), *map(_format_run_row, self.runs)]
        key_rows = [("key", *names), *((key, *map(_format_value, values)) for key, values in self.differences.items())]
        parts = [format_table(run_rows)]
        if len(self.runs) > 1:
            parts.append(format_table(key_rows) if self.differences else "The recipes are the same.")
        if self.new_data:
            parts.append(_format_new_data(self.runs, self.new_data))
        if len(self.runs) > 1:
            parts.append("\n".join(self._format_verdicts()))
        return "\n\n".join(parts)

    def _format_verdicts(self) -> Iterator[str]:
        metric = self.leader.task.metric
        unit = self.new_data.unit if self.new_data else "images"
        if self.new_data:
            yield f"{self.leader.folder} has the best {get_metric_name(metric)} on {self.new_data.source}."
        elif self.shared_image_count:
            images = f"the {self.shared_image_count:,} validation images that all share"
            yield f"{self.leader.folder} has the best {get_metric_name(metric)} on {images}."
        else:
            yield f"No validation image is in all the runs, so each is compared with the first, {self.leader.folder}."
        for run in (run for run in self.runs if run is not self.leader):
            if not (leads := [lead for lead in self.leads if lead.over is run]):
                yield f"It shares no validation or test image with {run.folder}. Use --on with other images."
            for lead in leads:
                size = format_difference(metric, abs(lead.lead)) + " points" * (metric == "accuracy")
                margin = format_difference(metric, lead.noise)
                verdict = f"{'more than' if lead.is_clear else 'within'} noise (±{margin})"
                relation = f"{size} {'ahead of' if lead.lead > 0 else 'behind'}" if lead.lead else "level with"
                yield f"On {lead.images:,} {lead.split} {unit} it is {relation} {run.folder}: {verdict}."


def compare(
    *runs: Run | PathLike | Iterable[Run | PathLike],
    on: "PathLike | DataFrame | None" = None,
    overrides: Overrides = (),
) -> Comparison:
    """Compare finished `runs`, given as arguments or in a list, from their stored predictions.

    With `on`, a labelled folder or table, the runs are instead scored on those of its images that none has seen.
    `overrides` are `data` keys that say how to read it.
    """
    if (overrides := parse_command_overrides("evaluate", overrides)) and on is None:
        raise InputError(f"{next(iter(overrides))}: has no effect without --on.")
    sources = [run for item in runs for run in ([item] if isinstance(item, Run | str | os.PathLike) else item)]
    loaded = _load_finished_runs(sources)
    if new_data := None if on is None else score_on_new_data(loaded, save_if_dataframe(on), overrides):
        errors, selection_split = [{NEW_SPLIT: run_errors} for run_errors in new_data.errors], NEW_SPLIT
    else:
        errors, selection_split = [{split: read_errors(run, split) for split in SPLITS} for run in loaded], "validation"
    is_one_metric = len({run.task.metric for run in loaded}) == 1
    selection_keys = [set(run_errors[selection_split]) for run_errors in errors]
    shared = sorted(set.intersection(*selection_keys)) if is_one_metric else []
    total_errors = [sum(run_errors[selection_split][image].error for image in shared) for run_errors in errors]
    leader_index = total_errors.index(min(total_errors))
    leads = [
        Lead(run, split, *paired_test)
        for run, run_errors in zip(loaded, errors, strict=True)
        for split in run_errors
        if run is not loaded[leader_index] and run.task.metric == loaded[leader_index].task.metric
        if (paired_test := run_paired_test([errors[leader_index][split]], [run_errors[split]]))
    ]
    recipes = [dict(_flatten_keys(run.spec.recipe)) for run in loaded]
    values = {key: [other.get(key) for other in recipes] for recipe in recipes for key in recipe}
    differences = {key: row for key, row in sorted(values.items()) if any(value != row[0] for value in row)}
    return Comparison(loaded, differences, loaded[leader_index], len(shared), leads, new_data)


def _load_finished_runs(sources: Sequence[Run | PathLike]) -> list[Run]:
    """Skip searches, audits and unfinished runs, which a pattern such as `runs/*` also matches."""
    runs = []
    for directory, source in {item.folder if isinstance(item, Run) else Path(item): item for item in sources}.items():
        if directory.exists() and not (directory / RESULT_FILE).is_file():
            log_info(f"Left out {directory}, which is not a finished run.")
        else:
            runs.append(source if isinstance(source, Run) else load(source))
    if not runs:
        raise InputError("Expected the directories of finished runs, found none.")
    return runs


def _flatten_keys(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flatten_keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def _format_run_row(run: Run) -> tuple[str, ...]:
    result = run.result
    scores = (metrics.headline if metrics else "-" for metrics in (result.validation, result.test))
    date = result.date[:16].replace("T", " ") if result.date else "-"
    training_count = result.counts["train"] + (result.counts["validation"] if result.trained_on_validation else 0)
    return str(run.folder), date, f"{training_count:,}", *scores, f"{result.seconds:.0f}"


def _format_new_data(runs: Sequence[Run], new_data: NewDataScores) -> str:
    metric = runs[0].task.metric
    positives = list(dict.fromkeys(run.task.positive for run in runs if run.task.positive is not None))
    columns = [(name, field) for name in positives for field in ("recall", "specificity")]
    rows = [["run", get_metric_name(metric), *(f'{field} for "{name}"' for name, field in columns)]]
    for run, errors, metrics in zip(runs, new_data.errors, new_data.metrics, strict=True):
        mean_error, per_class = fmean(item.error for item in errors.values()), metrics.per_class if metrics else {}
        cells = [format_metric(field, getattr(per_class.get(name), field, None)) for name, field in columns]
        rows.append(
            [str(run.folder), format_metric(metric, 1 - mean_error if metric == "accuracy" else mean_error), *cells]
        )
    return (
        f"On {new_data.count:,} {new_data.unit} of {new_data.source}, without {new_data.seen_count:,} images that "
        f"a run trained or validated on, or whose group it did:\n{format_table(rows)}"
    )


def _format_value(value: Any) -> str:
    return "-" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
