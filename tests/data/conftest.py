import pytest

from kerasrecipes.data.loader import open_dataset
from kerasrecipes.training.recipe_loader import load_recipe


@pytest.fixture
def open_data():
    """Return a function that opens the dataset of a recipe whose `data` section is its keyword arguments."""

    def stringify_paths(value):
        if isinstance(value, dict):
            return {key: stringify_paths(inner) for key, inner in value.items()}
        return str(value) if hasattr(value, "__fspath__") else value

    return lambda **data: open_dataset(load_recipe({"data": stringify_paths(data)}))
