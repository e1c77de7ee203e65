"""The `benchmark` command."""

import gc
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kerasrecipes.backends.defaults import import_keras
from kerasrecipes.commands.benchmark.comparison import Row
from kerasrecipes.commands.benchmark.latency import measure_latency
from kerasrecipes.commands.benchmark.suite import Cell, read_suite
from kerasrecipes.errors import InputError, KerasRecipesError
from kerasrecipes.metrics.scores import average_scores
from kerasrecipes.pipeline import Callbacks, adapt_schedule, run
from kerasrecipes.recipe.library import locate_recipe
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.recipe.serialization import serialize_recipe
from kerasrecipes.run_spec import create_run_spec, diff_run_specs
from kerasrecipes.storage.migrations import FORMAT
from kerasrecipes.storage.output_directory import lock_output_directory
from kerasrecipes.storage.record import read_run_spec
from kerasrecipes.system.atomic_io import PathLike, write_text
from kerasrecipes.system.hardware import validate_single_worker
from kerasrecipes.system.progress import log_info
from kerasrecipes.tracking import open_tracker
from kerasrecipes.tracking.tracker import Tracker, flatten_score
from kerasrecipes.training.recipe_loader import load_recipe, open_data

MARKER_FILE = "benchmark.json"


@dataclass(frozen=True, repr=False)
class Benchmark:
    folder: Path
    rows: tuple[Row, ...]
    table: str  # Markdown

    def __repr__(self) -> str:
        return self.table


def benchmark(
    suite: PathLike,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    callbacks: Callbacks = (),
    tracker: str | None = None,
) -> Benchmark:
    """Run each cell of a suite with each seed, and write table.md, table.csv and report.html.

    Finished runs are kept, so the same call resumes, tries failed cells again, and adds new cells and seeds.
    `callbacks` are passed to `fit` in every run. `tracker="mlflow"` logs the suite, with each cell as a nested run.
    """
    validate_single_worker("benchmark")
    path = locate_recipe(str(suite), subdirectory="suites")
    cells = [replace(cell, recipe=adapt_schedule(cell.recipe, callbacks)) for cell in read_suite(path, overrides)]
    store = open_tracker(tracker)
    rows = tuple(Row(cell) for cell in cells)
    latencies: dict[str, float] = {}  # not stored, so that a table's latencies are all from one machine
    from kerasrecipes.commands.benchmark.tables import write_outputs  # matplotlib is slow to import

    with (
        lock_output_directory(out, path.stem, lambda directory: _find_changes(directory, cells)) as directory,
        store.start_run(directory.resolve().name, directory, {}, resume=(directory / MARKER_FILE).exists()) as tracked,
    ):
        write_text(directory / MARKER_FILE, json.dumps({"format": FORMAT}))
        import_keras()  # outside the first cell's time
        try:
            for index, row in enumerate(rows, 1):
                log_info(f"[{index}/{len(rows)}] {row.cell.name}")
                with tracked.start_run(row.cell.name, directory, serialize_recipe(row.cell.recipe)) as tracked_cell:
                    _run_cell(row, directory, latencies, callbacks, tracked_cell)
        finally:
            table = write_outputs(directory, path.stem, rows, latencies)
            tracked.log_files(directory, "table.md", "table.csv", "report.html")
    return Benchmark(directory, rows, table)


def _run_cell(
    row: Row, output_directory: Path, latencies: dict[str, float], callbacks: Callbacks, tracker: Tracker
) -> None:
    try:
        for seed in row.cell.seeds:
            run_directory = output_directory / row.cell.get_run_directory(seed)
            row.runs.append(
                run(row.cell.recipe, {"seed": seed}, out=run_directory, callbacks=callbacks, tracker=tracker)
            )
            gc.collect()  # a run's graphs have reference cycles
        latencies[row.cell.name] = measure_latency(row.runs[0].folder)
    except Exception as error:  # one cell's failure must not stop the others
        row.failure = str(error) if isinstance(error, KerasRecipesError) else f"{type(error).__name__}: {error}"
        log_info(f"Failed. {row.failure}")
        tracker.mark_failed(row.failure)
    else:
        tracker.log_metrics({len(row.runs): _compute_mean_metrics(row)})  # more seeds give a new step


def _compute_mean_metrics(row: Row) -> dict[str, float]:
    test_metrics = [run.result.test for run in row.runs if run.result.test]
    means: dict[str, float] = {}
    for prefix, scores in (("validation_", row.validation_metrics), ("test_", test_metrics)):
        means |= flatten_score(average_scores(scores), prefix) if scores else {}
    return means


def _find_changes(output_directory: Path, cells: Sequence[Cell]) -> list[str] | None:
    """List how the runs in `output_directory` differ from `cells`, or return None if it holds no benchmark."""
    if not (output_directory / MARKER_FILE).is_file():
        return None
    changes: list[str] = []
    for cell in cells:
        stored_specs = {seed: read_run_spec(output_directory / cell.get_run_directory(seed)) for seed in cell.seeds}
        if not any(stored_specs.values()):
            continue
        try:
            _, dataset = open_data(cell.recipe)
        except InputError:
            continue  # `_run_cell` reports the error
        for seed, stored_spec in stored_specs.items():
            spec = create_run_spec(load_recipe(cell.recipe, {"seed": seed}), dataset)
            directory = cell.get_run_directory(seed).parent
            changes += (f"{directory}: {change}" for change in diff_run_specs(stored_spec, spec) or ())
    return list(dict.fromkeys(changes))
