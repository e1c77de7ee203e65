"""`build`: compile a recipe to a Keras model and a plan, for a custom training loop."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.data.dataset import Dataset, Example
from kerasrecipes.data.pixel_loader import get_image_format, load_pixels
from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.inference.predictor import Run, diff_stored_run, is_complete, load
from kerasrecipes.recipe.loader import RecipeSource
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.recipe.schema import Decision, ResolvedRecipe, SplitName
from kerasrecipes.run_spec import create_run_spec
from kerasrecipes.storage.output_directory import lock_output_directory
from kerasrecipes.storage.record import Precision
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.hardware import validate_single_worker
from kerasrecipes.training.recipe_loader import load_recipe, open_data

if TYPE_CHECKING:
    import keras

    from kerasrecipes.models.builder import Network
    from kerasrecipes.planner import Plan

CUSTOM_TRAINING_NOTE = (
    "This model was trained outside kerasrecipes, so the recipe does not reproduce it. "
    "Its metrics are valid only if that training used no validation or test image."
)
_NO_VALIDATION_MESSAGE = (
    "`save_run` fits it on validation images, and data.split.folds leaves none. Remove data.split.folds and train "
    "again, or pass this model to the `save_run` of a recipe without a decision."
)


@dataclass(frozen=True, repr=False)
class Built:
    recipe: ResolvedRecipe
    dataset: Dataset
    network: "Network"
    plan: "Plan"

    @property
    def model(self) -> "keras.Model":
        """The untrained model: RGB pixels from 0 to 255 in, probabilities in the order of `dataset.classes` out."""
        return self.network.model

    def compile(self, phase: str) -> "keras.Model":
        """Compile and return `model` with the frozen layers, optimizer, schedule and loss of `phase`."""
        from kerasrecipes.training.optimizers import compile_phase

        phases = {phase_plan.name: phase_plan for phase_plan in self.plan.phases}
        if phase not in phases:
            raise InputError(
                f'The recipe has no phase "{phase}".{suggest_spelling(phase, phases)} It has {", ".join(phases)}.'
            )
        for key in ("lora_rank", "drop_path"):
            if getattr(phases[phase].settings, key):
                raise self.recipe.error(f"phases.{phase}.{key}", "has no effect on `Built.compile`. Set it to 0.")
        float32_phase = replace(phases[phase], precision=Precision())
        with use_keras_defaults():
            compile_phase(self.model, self.recipe, float32_phase, self.network.task)
        return self.model

    def arrays(self, split: SplitName) -> tuple[np.ndarray, np.ndarray]:
        """Load `split` into memory: its pixels, and one row of targets per image (one-hot or multi-hot for classes)."""
        examples, image_format = self.dataset.split(split), get_image_format(self.recipe, self.dataset)
        return load_pixels(examples, image_format), self.network.task.compute_targets(examples).astype(np.float32)

    def save_run(self, model: "keras.Model", *, out: PathLike | None = None) -> Run:
        """Calibrate and evaluate a copy of `model`, which the caller trained, and save it as a run.

        `model` is `self.model` or a copy of it, such as a reloaded checkpoint. `out` defaults to runs/<the recipe's
        name>-custom. The same weights again return the stored run.
        """
        from kerasrecipes.models.custom_weights import copy_custom_weights
        from kerasrecipes.planner import make_plan
        from kerasrecipes.run_writer import mark_unfinished, save_run
        from kerasrecipes.training.session import TrainingSession

        validate_single_worker("save_run")
        recipe, dataset, notes = self.recipe, self.dataset, [CUSTOM_TRAINING_NOTE]
        if not dataset.counts["validation"]:
            if recipe.decision != Decision():
                raise recipe.error("decision", _NO_VALIDATION_MESSAGE)
            notes.append("There are no validation images, so the model is not calibrated.")
        with use_keras_defaults(), TrainingSession(recipe, dataset) as session:
            spec = create_run_spec(recipe, dataset)
            pixels = load_pixels(dataset.split("train")[:2], spec.model.format)
            spec.custom_weights_digest = copy_custom_weights(model, session.network, pixels)
            # Any layer may have been trained, and reduced precision is validated only for published weights.
            session.plan = make_plan(recipe, session.network, dataset.counts, "float32")
            with lock_output_directory(out, f"{recipe.name}-custom", partial(diff_stored_run, spec)) as directory:
                if not is_complete(directory):
                    with mark_unfinished(directory, spec, session):
                        evaluation = session.evaluate()
                    save_run(directory, spec, session, replace(evaluation, notes=[*notes, *evaluation.notes]))
                return load(directory)


def build(recipe: RecipeSource, overrides: Overrides = ()) -> Built:
    """Return the recipe's dataset, model and plan, without training or writing anything."""
    recipe = load_recipe(recipe, overrides)
    if recipe.model.teacher:
        raise recipe.error("model.teacher", "has no effect on `build`, which gives only the labels. Set it to null.")
    if recipe.trains_ensemble and not recipe.config.model.head.ensemble_size:  # a custom loop has no folds
        recipe = load_recipe(recipe, {"model.head.ensemble_size": 1})
    recipe, dataset = open_data(recipe)
    with use_keras_defaults():
        from kerasrecipes.training.data_loader import ReadRows
        from kerasrecipes.training.head_initialization import initialize_head
        from kerasrecipes.training.session import TrainingSession

        session = TrainingSession(recipe, dataset)
        network, plan = session.network, session.single_head_plan
        image_format = get_image_format(recipe, dataset)

        def create_reader(examples: Sequence[Example]) -> ReadRows:
            return lambda indices: load_pixels([examples[index] for index in indices], image_format)

        initialize_head(network, dataset.split("train"), plan.phases[0].settings, network.model.input, create_reader)
    return Built(recipe, dataset, network, plan)
