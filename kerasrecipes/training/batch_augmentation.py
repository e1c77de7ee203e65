"""`augment.layers`, RandAugment, MixUp and CutMix on a batch of pixels with Keras's layers, seeded per batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from kerasrecipes.errors import suggest_spelling
from kerasrecipes.models.graph import list_seed_variables
from kerasrecipes.models.layer_list import list_layer_classes, validate_keras_arguments, wrap_keras_errors
from kerasrecipes.recipe.schema import Phase, ResolvedRecipe
from kerasrecipes.training.checkpoint import reseed_generators

OPERATIONS_PER_BATCH = 2
PROBE_IMAGE_COUNT = 4
_UNSUITABLE_LAYERS = {
    "MixUp": "would not mix the labels. Use training.mixup.",
    "CutMix": "would not mix the labels. Use training.cutmix.",
    **dict.fromkeys(("Rescaling", "Normalization"), "would apply only in training. The model normalizes its input."),
}


def create_rand_augment_operations(strength: float) -> list[Callable[..., Any]]:
    """Return RandAugment's operations at `strength`. The last two have no strength parameter.

    Keras's RandAugment layer is unsuitable: it computes all eleven for each one that it applies, rotates and translates
    in one direction only, and posterizes and solarizes more strongly the lower its factor is.
    """
    color_factor, solarization = 0.9 * strength, layers.Solarization()
    solarization_parameters = {"additions": 0.0, "thresholds": 256 * (1 - strength)}
    return [
        layers.RandomShear(0.3 * strength, 0.3 * strength),
        layers.RandomTranslation(0.45 * strength, 0.45 * strength),
        layers.RandomRotation(30 / 360 * strength),
        layers.RandomBrightness(color_factor / 2),
        layers.RandomColorDegeneration(color_factor),
        layers.RandomContrast(color_factor),
        layers.RandomSharpness((0.5 - color_factor / 2, 0.5 + color_factor / 2)),
        layers.RandomPosterization((8 - round(4 * strength),) * 2),
        lambda pixels, training: solarization.transform_images(pixels, solarization_parameters),
        layers.AutoContrast(),
        layers.Equalization(),
    ]


def validate_augmentation_layers(recipe: ResolvedRecipe) -> None:
    """Apply `augment.layers` to random pixels, and raise an `InputError` for one that training can't use."""
    layer_classes, shape = list_layer_classes(), (PROBE_IMAGE_COUNT, *recipe.data.image_size, 3)
    pixels = np.random.default_rng(0).uniform(0, 255, shape)
    for index, entry in enumerate(recipe.augment.layers or ()):
        ((name, arguments),) = entry.items()
        key = f"augment.layers.{index}"
        if name not in layer_classes:
            hint = suggest_spelling(name, layer_classes) or " Give --import MODULE for one of your own."
            raise recipe.error(key, f'"{name}" is not a Keras layer that a recipe can use.{hint}')
        if name in _UNSUITABLE_LAYERS:
            raise recipe.error(key, f"{name} {_UNSUITABLE_LAYERS[name]}")
        if "seed" in arguments:
            raise recipe.error(key, "`seed` has no effect: the recipe's own seed decides every batch.")
        validate_keras_arguments(recipe, key, arguments)
        with wrap_keras_errors(recipe, key):
            augment = AugmentationLayers([entry])
            pixels, repeated_pixels = [augment(pixels, np.random.default_rng(0)) for _ in range(2)]
        if augment.layers[0].weights:
            raise recipe.error(key, f"{name} has weights, which would not be trained. Put it in model.layers.")
        if not np.allclose(pixels, repeated_pixels, atol=0.01):
            message = "draws random numbers without a keras.random.SeedGenerator of its own, so no run would repeat"
            raise recipe.error(key, f"{name} {message}.")
    if pixels.shape != shape:
        message = f"expected the last layer to return images of shape {shape[1:]}, found {pixels.shape[1:]}."
        raise recipe.error(key, f"{message} End with Resizing.")


class AugmentationLayers:
    """Applies entries of `augment.layers` in order, to pixels from 0 to 255."""

    def __init__(self, entries: Sequence[Mapping[str, Mapping[str, Any]]]) -> None:
        classes = list_layer_classes()
        self.layers = [classes[name](**arguments) for entry in entries for name, arguments in entry.items()]

    def __call__(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        pixels = pixels.astype(np.float32)
        for layer in self.layers:
            if not layer.built:  # building can create seed generators
                layer(pixels, training=True)
            reseed_generators(list_seed_variables([layer]), rng)
            pixels = layer(pixels, training=True)
        return keras.ops.convert_to_numpy(pixels) if self.layers else pixels


class BatchAugmenter:
    def __init__(self, settings: Phase) -> None:
        self._layers = AugmentationLayers(settings.augmentation_layers)
        self._operations = create_rand_augment_operations(settings.rand_augment) if settings.rand_augment else []
        self._mixers = [layers.MixUp(settings.mixup)] if settings.mixup else []
        self._mixers += [layers.CutMix((settings.cutmix, settings.cutmix))] if settings.cutmix else []
        operations = self._operations + self._mixers
        self._generators = list_seed_variables([layer for layer in operations if isinstance(layer, keras.Layer)])

    def __call__(self, pixels: np.ndarray, targets: np.ndarray, seed: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the augmented `pixels` and `targets`. With both MixUp and CutMix, a batch gets one of them."""
        rng = np.random.default_rng(seed)
        reseed_generators(self._generators, rng)
        batch = {"images": self._layers(pixels, rng), "labels": targets}
        for index in rng.integers(len(self._operations), size=OPERATIONS_PER_BATCH) if self._operations else ():
            batch["images"] = self._operations[index](batch["images"], training=True)
        if self._mixers:
            batch = self._mixers[rng.integers(len(self._mixers))](batch, training=True)
        return keras.ops.convert_to_numpy(batch["images"]), keras.ops.convert_to_numpy(batch["labels"])
