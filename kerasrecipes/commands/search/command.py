"""`search` and `join_search`: run the trials of a recipe's search space, and save the best one."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kerasrecipes.backends.defaults import import_keras
from kerasrecipes.commands.search.coordinator import Coordinator
from kerasrecipes.commands.search.protocol import SECRET_VARIABLE, parse_address
from kerasrecipes.commands.search.results import TRIALS_FILE, SearchResult, describe_trial, save_winner, write_table
from kerasrecipes.commands.search.space import create_trial_recipe, get_space_config, read_space
from kerasrecipes.commands.search.state import SearchState, Selection, Trial, diff_searches, read_state
from kerasrecipes.commands.search.tracking import track_search
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.errors import InputError, KerasRecipesError
from kerasrecipes.inference.predictor import is_complete
from kerasrecipes.models.training_code import fingerprint_training_code
from kerasrecipes.pipeline import Callbacks, adapt_schedule
from kerasrecipes.recipe.document import parse_scalars
from kerasrecipes.recipe.loader import RecipeSource, get_stored_directory
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.run_spec import create_run_spec
from kerasrecipes.storage.output_directory import WORK_DIRECTORY, lock_output_directory
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.hardware import validate_single_worker
from kerasrecipes.system.progress import log_info, suppress_progress
from kerasrecipes.tracking import open_tracker
from kerasrecipes.training.objective_validation import validate_objectives
from kerasrecipes.training.recipe_loader import load_recipe, open_data

if TYPE_CHECKING:
    from kerasrecipes.commands.search.runner import TrialRunner


def search(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    workers: int = 1,
    listen: str | None = None,
    callbacks: Callbacks = (),
    tracker: str | None = None,
) -> SearchResult:
    """Search the recipe's `search.space` and save the winner. A repeated call resumes; more `trials` extend it.

    The winner is the recipe as written, unless a trial beats it by more than noise.
    `out` defaults to runs/<the recipe's name>-search. `workers` is the number of concurrent trials on this machine.
    `listen`, as "HOST:PORT", accepts remote workers from `join_search`, with the secret that this prints.
    `callbacks` are passed to `fit` in every trial. `tracker="mlflow"` logs the search, with each trial as a nested run.
    """
    validate_single_worker("search")
    if listen is not None:
        parse_address("listen", listen)
    if workers < (0 if listen else 1):
        raise InputError(f"workers: expected at least 1, or 0 with an address to listen on, got {workers}.")
    if callbacks and (workers != 1 or listen):
        raise InputError("callbacks run only in this process: expected workers=1 and no address to listen on.")
    out = out or get_stored_directory(recipe)
    recipe = adapt_schedule(load_recipe(recipe, overrides), callbacks)
    read_space(recipe)  # validates before the slow dataset scan
    store = open_tracker(tracker)
    name = f"{recipe.name}-search"
    recipe, dataset = open_data(recipe, _open_dataset)
    (space, samples), datasets = read_space(recipe), _create_datasets(recipe, dataset)
    for sample in samples:
        validate_objectives(sample, dataset.classes)
    new_state = _create_state(recipe, dataset)
    new_state.training_code |= fingerprint_training_code(samples, dataset.classes)
    with lock_output_directory(out, name, lambda path: diff_searches(read_state(path), new_state)) as directory:
        state = read_state(directory) or new_state
        state.update_paths(new_state)
        from kerasrecipes.commands.search.checkpoints import CheckpointStore
        from kerasrecipes.commands.search.report import write_report
        from kerasrecipes.commands.search.runner import TrialRunner
        from kerasrecipes.commands.search.selection import select_winner

        if not state.selection and is_complete(directory / "best"):  # formats 1 and 2 saved the best score
            finished_count = sum(bool(trial.report) for trial in state.trials)
            state.selection = Selection(trial_count=finished_count, winner=state.rank_trials()[0].number)
        checkpoints = CheckpointStore(directory / WORK_DIRECTORY, datasets)
        runner = TrialRunner(datasets, checkpoints.directory, callbacks)
        with track_search(store, directory, state) as logger:
            coordinator = Coordinator(recipe, space, dataset, state, directory, checkpoints, logger.log_trial)
            _run_trials(coordinator, runner, samples, workers, listen)
            write_table(directory, recipe, state)
            if not state.rank_trials():
                failure = describe_trial(state.trials[0], state.monitor)
                raise KerasRecipesError(f"Every trial failed; see {directory / TRIALS_FILE}. The first {failure}")
            if not state.selection or state.selection.trial_count != len(state.trials):
                state.selection = select_winner(recipe, dataset, state, runner)
                state.save(directory)
                coordinator.prune_checkpoints()
            result = save_winner(directory, state, dataset, datasets, callbacks)
            write_report(result, space, state)
            logger.log_result(result)
        return result


def join_search(
    recipe: RecipeSource, overrides: Overrides = (), *, address: str, secret: str | None = None
) -> list[Trial]:
    """Run and return trials for the search that listens at `address`. `recipe` locates the images on this machine.

    `secret` is the one that the search printed, and defaults to the environment variable KERASRECIPES_SECRET.
    """
    from kerasrecipes.commands.search.worker import join_coordinator

    parse_address("join", address)
    if not (secret := secret or os.environ.get(SECRET_VARIABLE)):
        raise InputError(f"Expected the secret that the search printed, got none. Set {SECRET_VARIABLE} to it.")
    return join_coordinator(open_dataset(load_recipe(recipe, overrides)), address, secret)


def _open_dataset(recipe: ResolvedRecipe) -> Dataset:
    # Folds can be the only use of data.split.seed, which best.yaml then must not state.
    return open_dataset(create_trial_recipe(recipe, {}) if recipe.search.folds else recipe)


def _create_datasets(recipe: ResolvedRecipe, dataset: Dataset) -> list[Dataset]:
    import_keras()
    from kerasrecipes.commands.search.datasets import create_trial_datasets

    try:
        datasets = create_trial_datasets(recipe, dataset, recipe.trial_folds, recipe.data.split.seed)
    except InputError as error:
        raise recipe.error("search.folds" if recipe.search.folds else "data.split.folds", str(error)) from None
    if not datasets[0].counts["validation"]:
        message = "expected validation images to compare trials on, got none. Set this above 0, or set search.folds."
        raise recipe.error("data.split.validation", message)
    return datasets


def _create_state(recipe: ResolvedRecipe, dataset: Dataset) -> SearchState:
    fold_count = recipe.trial_folds
    settings = {"tuner": recipe.search.tuner, "folds": fold_count, "space": parse_scalars(get_space_config(recipe))}
    settings |= {"seed_of_folds": recipe.data.split.seed} if fold_count else {}
    return SearchState(**dict(create_run_spec(recipe, dataset)), search=settings)


def _run_trials(
    coordinator: Coordinator, runner: "TrialRunner", samples: Sequence[ResolvedRecipe], workers: int, listen: str | None
) -> None:
    from kerasrecipes.commands.search.server import serve_trials

    if finished_count := sum(bool(trial.report) for trial in coordinator.state.trials):
        log_info(f"{coordinator.directory} already holds {finished_count} finished trials.")
    if coordinator.finished:
        return
    if workers == 1 and not listen:
        runner.validate_recipes(coordinator.recipe, samples)
        while trials := coordinator.assign_batch(can_stack=not runner.callbacks):
            # Trial 1 shows the progress of feature extraction, and a stack that of its pass.
            with suppress_progress(len(trials) == 1 and trials[0].number > 1):
                reports = runner.run_trials([trial.recipe for trial in trials])
            coordinator.record_reports(trials, reports)
    else:
        with import_keras().device("cpu"):  # leaves the GPU's memory to the workers
            runner.validate_recipes(coordinator.recipe, samples)
        serve_trials(coordinator, workers, listen)
