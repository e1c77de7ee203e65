"""Trains the heads of several trials in one pass over the features."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.splits.assignment import Folds
from kerasrecipes.models.head_stack import HeadStack, Member
from kerasrecipes.planner import PhasePlan, make_stack_plan
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.training.checkpoint import Checkpoint
from kerasrecipes.training.ensemble import predict_members
from kerasrecipes.training.session import TrainingSession
from kerasrecipes.training.trainer import Trainer


class _UnsavedCheckpoint(Checkpoint):
    def save(self, path: Path) -> None:
        """An interrupted pass starts again."""


class _StackTrainer(Trainer):
    def fit_stack(self) -> None:
        (phase,) = self.plan.phases
        self._initialize_head(phase)
        self._fit(phase, _UnsavedCheckpoint(precision=phase.precision), self.checkpoint_directory)

    def _create_validator(self, phase: PhasePlan) -> Callable[[], None]:
        return lambda: None


def get_learning_rate(recipe: ResolvedRecipe) -> float:
    return next(iter(recipe.phases.values())).learning_rate


def infer_folds(datasets: Sequence[Dataset]) -> Folds:
    """Return the folds that `datasets` hold out as their validation splits."""
    is_held_out = np.array([[example.split == "validation" for example in item.examples] for item in datasets])
    return Folds(datasets[0].examples, np.where(is_held_out.any(axis=0), is_held_out.argmax(axis=0), -1), len(datasets))


def train_stack(
    session: TrainingSession, recipes: Sequence[ResolvedRecipe], folds: Folds
) -> tuple[np.ndarray, np.ndarray]:
    """Train a member for each recipe and fold. `session` has one of `recipes`, and the first fold's dataset.

    Return the out-of-fold logits, as (recipes, images, outputs), and the embeddings that a probe reads.
    """
    base_rate, dataset = get_learning_rate(session.recipe), session.training_dataset or session.dataset
    members = [
        Member(fold, recipe.model.head.dropout[0], get_learning_rate(recipe) / base_rate)
        for recipe in recipes
        for fold in range(folds.count)
    ]
    stack, training_folds = HeadStack(session.network, session.recipe.model.head, members), folds
    if folds.count == 1:  # no member trains on the held-out images
        training_folds = replace(folds, examples=dataset.split("train"), indices=folds.indices[folds.indices < 0])
    plan = make_stack_plan(session.plan, stack, training_folds)
    _StackTrainer(session.recipe, dataset, session.network, plan, session.features, Path()).fit_stack()
    logits, embeddings = predict_members(stack, plan.phases[0].plain_cut, session.features, folds.examples)
    by_fold = logits.reshape(len(logits), len(recipes), folds.count, -1)
    return by_fold[np.arange(len(logits)), :, folds.indices].swapaxes(0, 1), embeddings
