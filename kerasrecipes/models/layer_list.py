"""Build a recipe's `model.layers` as Keras layers."""

from collections.abc import Iterator
from contextlib import contextmanager

import keras

from kerasrecipes.errors import describe_keras_error, suggest_spelling
from kerasrecipes.models.backbones.catalog import LAYERS
from kerasrecipes.recipe.schema import ResolvedRecipe

# These would run or load code that the recipe names.
_CODE_LAYERS = {"Lambda", "TFSMLayer", "JaxLayer", "FlaxLayer", "TorchModuleWrapper", "Layer", "InputLayer", "Wrapper"}
_CODE_CLASSES = "function", "__lambda__", *_CODE_LAYERS


def list_layer_classes() -> dict[str, type[keras.Layer]]:
    members = vars(keras.layers).items()
    layers = {name: member for name, member in members if isinstance(member, type) and issubclass(member, keras.Layer)}
    return {name: layer for name, layer in layers.items() if name not in _CODE_LAYERS} | LAYERS


def validate_keras_arguments(recipe: ResolvedRecipe, key: str, value: object) -> None:
    """Keras imports the module that a serialized object names, and a recipe is data."""
    if isinstance(value, dict) and ("module" in value or value.get("class_name") in _CODE_CLASSES):
        raise recipe.error(key, "a recipe can't name a module or function. Use class_name and config alone.")
    for nested in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        validate_keras_arguments(recipe, key, nested)


@contextmanager
def wrap_keras_errors(recipe: ResolvedRecipe, key: str) -> Iterator[None]:
    """Raise an exception from Keras as an error about the recipe's `key`."""
    try:
        yield
    except Exception as error:  # each backend has its own exception types
        raise recipe.error(key, f"Keras says: {describe_keras_error(error)}") from None


def apply_layers(recipe: ResolvedRecipe, tensor: keras.KerasTensor) -> keras.KerasTensor:
    layer_classes = list_layer_classes()
    for index, entry in enumerate(recipe.model.layers or ()):
        ((name, arguments),) = entry.items()
        key = f"model.layers.{index}"
        if name not in layer_classes:
            hint = suggest_spelling(name, layer_classes)
            raise recipe.error(key, f'"{name}" is not a Keras layer that a recipe can use.{hint}')
        if "trainable" in arguments:
            raise recipe.error(key, "`trainable` has no effect: a model made of `layers` always trains all of them.")
        is_binary = (arguments.get("units"), arguments.get("activation")) == (1, "sigmoid")
        is_output = is_binary or "softmax" in (name.lower(), arguments.get("activation"))
        if is_output and index == len(recipe.model.layers or ()) - 1:
            raise recipe.error(key, "leave the output layer out: it is added from the data, with its softmax.")
        # Keras accepts these two: the first fails only in a training step, and the second does nothing.
        if name == "Rescaling" and isinstance(arguments.get("scale"), str):
            message = f'expected a number as the scale, found "{arguments["scale"]}".'
            raise recipe.error(key, f"{message} The layers already get pixels from 0 to 1.")
        if name == "Normalization" and "mean" not in arguments:
            raise recipe.error(key, "has no effect without `mean` and `variance`. Set them, or use BatchNormalization.")
        validate_keras_arguments(recipe, key, arguments)
        with wrap_keras_errors(recipe, key):
            tensor = layer_classes[name](**{"name": f"{name.lower()}_{index + 1}"} | arguments)(tensor)
    return tensor
