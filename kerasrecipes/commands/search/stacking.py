"""Which trials can train in one pass, as the members of a `HeadStack`."""

from collections.abc import Sequence

from kerasrecipes.data.dataset import Dataset
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.recipe.serialization import serialize_recipe

MAX_MEMBER_COUNT = 24
MAX_OUTPUT_COUNT = 5000  # of all members; it bounds the memory of their kernels


def get_stack_key(recipe: ResolvedRecipe) -> str | None:
    """Return a key that is equal for recipes that can share a stack, or None if `recipe` cannot train in one."""
    if not (recipe.trains_ensemble and recipe.keeps_last_epoch):
        return None
    values, (phase,) = serialize_recipe(recipe), recipe.phases.values()
    del values["model"]["head"]["dropout"]
    # A member's rate factor does not scale weight decay, and does scale the gradient that `clipvalue` limits.
    if phase.optimizer["name"] != "adamw" and not phase.optimizer.keys() & {"weight_decay", "clipvalue"}:
        del values["training"]["learning_rate"]
    return repr(values)


def get_stack_capacity(datasets: Sequence[Dataset]) -> int:
    """Return the maximum number of trials in a stack, where each has a member for each of `datasets`."""
    return max(1, min(MAX_MEMBER_COUNT, MAX_OUTPUT_COUNT // len(datasets[0].classes)) // len(datasets))


def with_single_head(recipe: ResolvedRecipe) -> ResolvedRecipe:
    """Return `recipe` as a trial trains it: with one head in place of an ensemble."""
    if not recipe.trains_ensemble:
        return recipe
    head = recipe.model.head.model_copy(update={"ensemble_size": 1})
    return recipe.model_copy(update={"model": recipe.model.model_copy(update={"head": head})})
