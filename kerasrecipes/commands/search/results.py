"""A search's outputs: its summary, trials.csv, and the best trial's run and recipe."""

import json
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.commands.search.space import get_space_config
from kerasrecipes.commands.search.state import SearchState, Trial
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.inference.litert_copy import LITERT_HEAD_FILE, LITERT_MODEL_FILE
from kerasrecipes.inference.predictor import Run, is_complete, load
from kerasrecipes.pipeline import Callbacks
from kerasrecipes.recipe.document import Document, dump_yaml, format_value
from kerasrecipes.recipe.overrides import split_key
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.run_spec import create_run_spec, diff_run_specs
from kerasrecipes.storage.metrics import Monitor, format_metric, get_metric_name
from kerasrecipes.storage.output_directory import WORK_DIRECTORY
from kerasrecipes.storage.record import RESULT_FILE, Result, RunSpec, read_result, read_run_spec
from kerasrecipes.system.atomic_io import PARTIAL_PREFIX, write_atomically, write_text
from kerasrecipes.system.csv_io import write_csv
from kerasrecipes.system.progress import log_info
from kerasrecipes.training.recipe_loader import load_recipe

TRIALS_FILE = "trials.csv"
TOP_ROW_COUNT = 5


@dataclass(frozen=True, repr=False)
class SearchResult:
    folder: Path
    state: SearchState
    run: Run  # the winner, which alone was scored on the test split
    recipe_file: Path  # repeats the winner: best.yaml, unless the user has edited that

    @property
    def trials(self) -> tuple[Trial, ...]:
        return tuple(self.state.trials)

    @property
    def best(self) -> Trial:
        """The winner: trial 1, unless another beat it by more than noise."""
        return self.state.winner

    @property
    def overrides(self) -> dict[str, Any]:
        """The overrides that turn the recipe into the best trial; empty if no trial beat it."""
        return self.best.overrides

    def __repr__(self) -> str:
        failed_count = sum(trial.status == "failed" for trial in self.trials)
        trial_count = len(self.trials)
        lines = [f"{trial_count} trial{'s' * (trial_count != 1)}" + f", {failed_count} failed" * bool(failed_count)]
        header, rows = build_ranking(self.state)
        shown = {*list(rows)[:TOP_ROW_COUNT], 1, self.best.number}
        lines += [tabulate([rows[number] for number in rows if number in shown], header, disable_numparse=True), ""]
        lines += [*describe_selection(self.state), f"Report: {self.folder / 'report.html'}", ""]
        lines += [repr(self.run), f"To repeat it: kerasrecipes run {shlex.quote(str(self.recipe_file))}"]
        return "\n".join(lines)


def build_ranking(state: SearchState) -> tuple[list[str], dict[int, list[str]]]:
    """Return a table's header, and the row of each completed trial by its number, best first."""
    keys = dict.fromkeys([*state.search["space"], *(key for trial in state.trials for key in trial.overrides)])
    metrics, rows = dict.fromkeys([state.monitor, "loss"]), {}
    for rank, trial in enumerate(state.rank_trials(), 1):
        scores = (format_metric(metric, getattr(trial.score, metric, None)) for metric in metrics)
        name = str(trial.number) + " (winner)" * (trial is state.winner)
        rows[trial.number] = [str(rank), name, *scores, *(_format_setting(trial, key) for key in keys)]
    return ["rank", "trial", *map(get_metric_name, metrics), *keys], rows


def describe_selection(state: SearchState) -> list[str]:
    """Return the verdict, followed by the lines that support it."""
    selection, monitor = state.selection, state.monitor
    assert selection
    if not selection.image_count:
        if selection.winner == 1:
            return ["Kept the recipe as written (trial 1): no trial scored higher."]
        cause = "trial 1 failed" if selection.baseline_failed else "an earlier version finished this search"
        return [f"Trial {selection.winner} wins by its score alone, without a test against trial 1: {cause}."]
    verdict = f"Trial {selection.winner} wins: it beats the recipe as written (trial 1) by more than noise."
    if selection.winner == 1:
        verdict = "Kept the recipe as written (trial 1): no trial beats it by more than noise."
    method = f"Paired test on the {selection.image_count:,} images that ranked the trials, corrected for their number:"
    if selection.is_independent:
        method = f"Paired test out of fold, on {selection.image_count:,} images that did not rank the trials:"
    lines = [verdict, method]
    for number, comparison in selection.comparisons.items():
        lead, margin = (_format_difference(monitor, value) for value in (abs(comparison.lead), comparison.margin))
        direction = "worse" if comparison.lead < 0 else "better"
        lines.append(f"Trial {number}: {get_metric_name(monitor)} {lead} {direction}; the noise margin is {margin}.")
    return lines


def _format_difference(metric: Monitor, value: float | None) -> str:
    return format_metric(metric, value).replace("%", " points")


def describe_trial(trial: Trial, monitor: Monitor) -> str:
    assignments = (f"{key}={format_value(value)}" for key, value in trial.overrides.items())
    settings = " ".join(assignments) or "the recipe as written"
    if trial.score is None:
        return f"failed with {settings}. {trial.report.reason if trial.report else ''}"
    return f"validation {trial.score.describe(monitor)} with {settings}"


def write_table(directory: Path, recipe: ResolvedRecipe, state: SearchState) -> None:
    keys = dict.fromkeys([*get_space_config(recipe), *(key for trial in state.trials for key in trial.overrides)])
    metric_names = dict.fromkeys(name for trial in state.trials if trial.score for name in trial.score.measures)
    rows = []
    for trial in state.trials:
        if trial.report:
            scores = (getattr(trial.score, name, None) for name in metric_names)
            values = (_format_setting(trial, key) for key in keys)
            rows.append((trial.number, trial.status, *values, *scores, trial.report.seconds, trial.report.reason))
    metric_columns = (f"val_{name}" for name in metric_names)
    write_csv(directory / TRIALS_FILE, ("trial", "status", *keys, *metric_columns, "seconds", "reason"), rows)


def _format_setting(trial: Trial, key: str) -> str:
    """Return the value of `key` that `trial` ran with, or "" if the key was unused."""
    if key in trial.overrides:
        return format_value(trial.overrides[key])
    recipe, (section, *rest) = Document(values=trial.recipe), split_key(key)
    value = recipe.get((section, *rest))
    # A setting is stored under `training` if all phases share it, and otherwise in each phase.
    if value is None and section == "phases":
        value = recipe.get(("training", *rest[1:]))
    elif value is None and section == "training":
        by_phase = [recipe.get(("phases", name, *rest)) for name in trial.recipe.get("phases", ())]
        value = by_phase if any(phase_value is not None for phase_value in by_phase) else None
    return "" if value is None else format_value(value)


def save_winner(
    directory: Path, state: SearchState, dataset: Dataset, trial_datasets: Sequence[Dataset], callbacks: Callbacks = ()
) -> SearchResult:
    """Save the winner as a complete run in best/. Nothing else in a search reads the test split."""
    recipe = load_recipe(state.winner.recipe)
    run_spec = create_run_spec(recipe, dataset)
    best, staged = directory / "best", directory / WORK_DIRECTORY / "next"
    stored = read_run_spec(best)
    recipe_file = directory / "best.yaml"
    is_edited = _is_edited(recipe_file, [run_spec.pin_revision().recipe, *(trial.recipe for trial in state.trials)])
    if not (isinstance(stored, Result) and diff_run_specs(stored, run_spec) == [] and is_complete(best)):
        if diff_run_specs(read_run_spec(staged), run_spec) != [] or not is_complete(staged):
            # A trial equals the recipe's run only if that trains one head, on the same images.
            is_same_split = [item.examples for item in trial_datasets] == [dataset.non_test_examples]
            is_restored = is_same_split and not (recipe.trains_ensemble or state.search["folds"])
            trial = (directory / WORK_DIRECTORY, trial_datasets[0]) if is_restored else None
            _write_winner(staged, recipe, run_spec, dataset, trial, callbacks)
        _replace_run(staged, best)
    shutil.rmtree(staged, ignore_errors=True)
    if is_edited:
        log_info(f"{recipe_file} was edited, so it is kept. The winner's recipe is {best / 'recipe.yaml'}.")
        recipe_file = best / "recipe.yaml"
    else:
        write_text(recipe_file, dump_yaml(run_spec.pin_revision().recipe))
    return SearchResult(directory, state, load(best), recipe_file)


@use_keras_defaults()
def _write_winner(
    directory: Path,
    recipe: ResolvedRecipe,
    run_spec: RunSpec,
    dataset: Dataset,
    trial: tuple[Path, Dataset] | None,
    callbacks: Callbacks,
) -> None:
    """Restore the weights from `trial`, its checkpoint directory and dataset, or train as `run` does if it is None."""
    from kerasrecipes.run_writer import save_run
    from kerasrecipes.training.session import TrainingSession

    (directory / WORK_DIRECTORY).mkdir(parents=True, exist_ok=True)
    for path in filter(Path.is_file, list(directory.iterdir())):  # of an earlier winner
        path.unlink()
    checkpoint_directory, trial_dataset = trial or (directory / WORK_DIRECTORY, None)
    with TrainingSession(recipe, dataset, checkpoint_directory, trial_dataset) as session:
        session.train(callbacks)
        save_run(directory, run_spec, session, session.evaluate())


def _replace_run(staged: Path, best: Path) -> None:
    """Replace only the files that a run writes. `staged` stays complete, so this can be repeated after SIGKILL."""
    best.mkdir(exist_ok=True)
    names = {path.name for path in staged.iterdir() if path.is_file()}
    for partial_path in (path for name in names for path in best.glob(f"{PARTIAL_PREFIX}*-{name}")):
        partial_path.unlink()
    # result.json is deleted first and written last, so that a mix of two runs never loads.
    (best / RESULT_FILE).unlink(missing_ok=True)
    for name in {LITERT_MODEL_FILE, LITERT_HEAD_FILE} - names:  # the last winner's model
        (best / name).unlink(missing_ok=True)
    for name in names - {RESULT_FILE}:
        with write_atomically(best / name) as temporary_path:
            shutil.copyfile(staged / name, temporary_path)
    # A project that has moved locates its data by the relative path from this directory.
    result = read_result(staged).model_dump() | {"folder": str(best.resolve())}
    write_text(best / RESULT_FILE, json.dumps(result, indent=2) + "\n")
    if retained_names := sorted({path.name for path in best.glob("[!.]*")} - names):
        log_info(f"{best} has a new winner. These are kept from before it: {', '.join(retained_names)}.")


def _is_edited(path: Path, recipes: Sequence[dict[str, Any]]) -> bool:
    """Return whether `path` exists and differs from all the `recipes` that the search may have written to it."""
    winner_file = path.parent / "best" / "recipe.yaml"
    contents = [dump_yaml(values).encode() for values in recipes]
    contents += [winner_file.read_bytes()] if winner_file.exists() else []
    return path.exists() and path.read_bytes() not in contents
