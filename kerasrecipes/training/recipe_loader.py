"""Load a recipe, and resolve it for its data."""

from collections.abc import Callable

from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.models.backbones.catalog import describe_backbone
from kerasrecipes.recipe.loader import RecipeSource, read_recipe
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.recipe.resolver import resolve_for_counts
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.training.objective_validation import validate_objectives


def load_recipe(source: RecipeSource, overrides: Overrides = ()) -> ResolvedRecipe:
    """Load and validate a path, a bundled name or a mapping. Values that depend on the data stay None."""
    return read_recipe(source, overrides, describe_backbone)


def open_data(
    recipe: ResolvedRecipe, open_with: Callable[[ResolvedRecipe], Dataset] = open_dataset
) -> tuple[ResolvedRecipe, Dataset]:
    """Return the recipe with all its final values, and its dataset."""
    dataset = open_with(recipe)
    validate_objectives(recipe, dataset.classes)
    return resolve_for_counts(recipe, dataset.counts), dataset
