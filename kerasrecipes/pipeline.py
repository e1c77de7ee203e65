"""The whole job: recipe → data → model → plan → training → evaluation → run directory."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kerasrecipes.backends import describe_unused_gpu
from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.inference.predictor import Run, diff_stored_run, is_complete, run_on_all_machines
from kerasrecipes.recipe.loader import RecipeSource, get_constant_schedule_overrides, get_stored_directory
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.recipe.unused_keys import parse_command_overrides
from kerasrecipes.run_spec import create_run_spec
from kerasrecipes.storage.output_directory import TENSORBOARD_DIRECTORY, WORK_DIRECTORY, lock_output_directory
from kerasrecipes.storage.record import RunSpec, read_run_spec
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.progress import log_info
from kerasrecipes.tracking import Tracker, open_tracker
from kerasrecipes.training.recipe_loader import load_recipe, open_data

if TYPE_CHECKING:
    import keras

Callbacks = Sequence["keras.callbacks.Callback"]
_LEARNING_RATE_CALLBACKS = ("LearningRateScheduler", "ReduceLROnPlateau")  # these need a constant schedule


def run(
    recipe: RecipeSource,
    overrides: Overrides = (),
    *,
    out: PathLike | None = None,
    callbacks: Callbacks = (),
    tensorboard: bool = False,
    tracker: str | Tracker | None = None,
) -> Run:
    """Train, evaluate and save. The same call again resumes an unfinished run, and returns a finished one as it is.

    `overrides` are dotted keys, as a mapping or as "KEY=VALUE" strings. `out` defaults to runs/<the recipe's name>.
    `callbacks` are passed to `fit` in every phase. `tensorboard` adds its logs to the run directory.
    `tracker="mlflow"` logs the parameters, curves, metrics and report to MLflow.
    """
    out = out or get_stored_directory(recipe)
    recipe = adapt_schedule(load_recipe(recipe, parse_command_overrides("run", overrides)), callbacks)

    def run_job(output_directory: PathLike | None) -> Run:
        is_chief = output_directory is out  # the other workers get a temporary directory
        return _run_job(recipe, callbacks, tensorboard, open_tracker(tracker if is_chief else None), output_directory)

    return run_on_all_machines(run_job, out)


def adapt_schedule(recipe: ResolvedRecipe, callbacks: Callbacks) -> ResolvedRecipe:
    """Return `recipe` with a constant schedule by default if one of `callbacks` sets the learning rate."""
    if any(cls.__name__ in _LEARNING_RATE_CALLBACKS for callback in callbacks for cls in type(callback).__mro__):
        return load_recipe(recipe, get_constant_schedule_overrides(recipe.config))
    return recipe


def _run_job(
    recipe: ResolvedRecipe, callbacks: Callbacks, tensorboard: bool, tracker: Tracker, output_directory: PathLike | None
) -> Run:
    start_time = time.perf_counter()
    recipe, dataset = open_data(recipe)
    spec = create_run_spec(recipe, dataset)
    with (
        lock_output_directory(output_directory, recipe.name, partial(diff_stored_run, spec)) as directory,
        tracker.start_run(
            directory.resolve().name, directory, spec.recipe, resume=bool(read_run_spec(directory))
        ) as tracked,
    ):
        if is_complete(directory):
            log_info(f"{directory} already holds this run, finished.")
        else:
            _train_and_save_run(recipe, dataset, spec, directory, callbacks, tensorboard, tracked, start_time)
        finished_run = Run(directory, read_run_spec(directory) or spec)
        tracked.log_run(finished_run)
        return finished_run


@use_keras_defaults()
def _train_and_save_run(
    recipe: ResolvedRecipe,
    dataset: Dataset,
    spec: RunSpec,
    directory: Path,
    callbacks: Callbacks,
    tensorboard: bool,
    tracker: Tracker,
    start_time: float,
) -> None:
    # These import Keras, which is not needed for a finished run or an invalid recipe.
    from kerasrecipes.inference.weight_reuse import find_run_with_same_weights, restore_training
    from kerasrecipes.run_writer import mark_unfinished, save_run
    from kerasrecipes.training.callbacks import TensorBoardLogs
    from kerasrecipes.training.session import TrainingSession

    if notice := describe_unused_gpu():
        log_info(notice)
    loggers = [TensorBoardLogs(directory / TENSORBOARD_DIRECTORY)] if tensorboard else []
    # Callbacks can change the weights, and are not part of the spec.
    source_run = None if callbacks or loggers else find_run_with_same_weights(spec, directory, recipe.name)
    # The session builds the model, plans the phases and extracts the features.
    session = TrainingSession(recipe, dataset, directory / WORK_DIRECTORY, start_time=start_time)
    with session, mark_unfinished(directory, spec, session):
        if source_run:
            restore_training(source_run, session)
        else:
            session.train(callbacks, [*loggers, *tracker.create_callbacks()])
        evaluation = session.evaluate()
    save_run(directory, spec, session, evaluation, source_run.folder if source_run else None)
