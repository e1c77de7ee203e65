"""Cross-validation where a stack of heads cannot train: one model per fold, and the final model's epoch counts."""

import gc
from contextlib import suppress
from dataclasses import replace
from statistics import median_high

import numpy as np

from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.splits.assignment import create_folds
from kerasrecipes.errors import InputError
from kerasrecipes.metrics.scores import is_better_score
from kerasrecipes.models.graph import finalize_layers
from kerasrecipes.planner import Plan, make_fold_plan
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.system.progress import log_info
from kerasrecipes.training.checkpoint import restore_variables, snapshot_variables
from kerasrecipes.training.evaluation import TensorReader
from kerasrecipes.training.records import OutOfFold, TrainingOutcome
from kerasrecipes.training.trainer import Trainer

INNER_FOLD_COUNT = 5  # one of these parts of a fold's training images selects its epochs


def _split_for_selection(dataset: Dataset, fold_index: int, seed: int) -> Dataset:
    """Return `dataset` with a validation split taken from it, or unchanged if it has too few groups for one."""
    for fold_count in range(INNER_FOLD_COUNT, 1, -1):
        with suppress(InputError):
            return create_folds(dataset, fold_count, seed)[fold_index % fold_count]
    return dataset


def cross_validate(trainer: Trainer) -> OutOfFold:
    """Train each fold from the network's current weights, and restore those afterwards.

    The trainer never receives a fold's held-out images, so they select no epoch or phase and reach no callback.
    """
    recipe, network, features = trainer.recipe, trainer.network, trainer.features
    try:
        folds = create_folds(trainer.dataset, recipe.data.split.folds or 0, recipe.data.split.seed)
    except InputError as error:
        raise recipe.error("data.split.folds", str(error)) from None
    layers = [layer for phase in trainer.plan.phases for layer in phase.layers]
    weights = [weight for layer in dict.fromkeys(layers) for weight in layer.weights]
    initial_weights, examples = snapshot_variables(weights), trainer.dataset.split("train")
    fold_indices = np.full(len(examples), -1)
    logits = np.zeros((len(examples), network.logits.shape[-1]), np.float32)
    best_epochs = []
    # Callbacks can select by the validation metrics too.
    needs_validation = trainer.callbacks or not recipe.keeps_last_epoch
    for fold_index, fold in enumerate(folds):
        log_info(f"Fold {fold_index + 1} of {len(folds)}")
        dataset = replace(fold, examples=fold.split("train"))
        if needs_validation:
            dataset = _split_for_selection(dataset, fold_index, recipe.data.split.seed)
        plan = make_fold_plan(trainer.plan, len(dataset.training_examples))
        outcome = replace(trainer, dataset=dataset, plan=plan).train()
        best_epochs.append(_list_best_epochs(recipe, outcome))
        is_held_out = [example.split == "validation" for example in fold.examples]
        fold_indices[is_held_out] = fold_index
        read_logits = TensorReader(network.logits, plan.final_cut, features, sum(is_held_out))
        logits[is_held_out] = read_logits(fold.split("validation"))
        restore_variables(weights, initial_weights)
        finalize_layers(layers)
        gc.collect()  # a fold's graphs contain reference cycles
    return OutOfFold(fold_indices, logits, np.array(best_epochs))


def _list_best_epochs(recipe: ResolvedRecipe, outcome: TrainingOutcome) -> list[int]:
    """Return each phase's best epoch, or 0 for a phase that did not improve on the preceding ones."""
    best_score, epochs = None, []
    for phase in outcome.phases:
        improved = is_better_score(phase.validation, best_score, recipe.training.monitor)
        best_score = phase.validation if improved else best_score
        epochs.append(phase.best_epoch * improved)
    return epochs


def make_final_plan(plan: Plan, out_of_fold: OutOfFold) -> Plan:
    """Stop each phase at the folds' median best epoch, with the same learning-rate schedule as the folds."""
    stops = map(median_high, out_of_fold.best_epochs.T.tolist())
    phases = (replace(phase, stop=stop) for phase, stop in zip(plan.phases, stops, strict=True))
    return replace(plan, phases=tuple(phases))
