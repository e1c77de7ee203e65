"""The datasets that trials train and are scored on. The validation split of each is held out; none has test images."""

from dataclasses import replace

from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.splits.assignment import assign_folds, create_folds, hold_out_folds
from kerasrecipes.recipe.resolver import ENSEMBLE_SIZE
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.training.ensemble import assign_ensemble_folds


def create_trial_datasets(recipe: ResolvedRecipe, dataset: Dataset, fold_count: int | None, seed: int) -> list[Dataset]:
    """Hold out each of `fold_count` folds, or an ensemble's first fold, or else the validation split."""
    if fold_count:
        return create_folds(dataset, fold_count, seed)
    if recipe.trains_ensemble and recipe.keeps_last_epoch:
        folds = assign_ensemble_folds(recipe, dataset)
        if len(folds.examples) == len(dataset.non_test_examples):
            return hold_out_folds(dataset, folds)[:1]
    return [replace(dataset, examples=dataset.non_test_examples)]


def create_finalist_datasets(recipe: ResolvedRecipe, dataset: Dataset) -> list[Dataset]:
    """Hold out each fold of the images that `recipe` trains on. Return no dataset if a fold would be empty."""
    if recipe.trains_ensemble:
        folds = assign_ensemble_folds(recipe, dataset)
    else:
        inherited = dict(dataset.inherited_splits)
        folds = assign_folds(dataset.split("train"), ENSEMBLE_SIZE, recipe.data.split.seed, inherited)
    return hold_out_folds(dataset, folds) if folds.filled_count == folds.count else []
