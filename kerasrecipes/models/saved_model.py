"""Load a saved model, and probe whether its custom layers still compute the same values."""

import math
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kerasrecipes.backends import get_backend
from kerasrecipes.backends.defaults import import_keras, use_keras_defaults
from kerasrecipes.errors import InputError
from kerasrecipes.models import layer_names
from kerasrecipes.storage.record import MODEL_FILE, OUT_OF_FOLD_FILE, read_result

if TYPE_CHECKING:
    import keras


def load_model(path: Path) -> "keras.Model":
    keras = import_keras()
    try:
        with use_keras_defaults():
            return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # a damaged archive fails in zipfile, json, h5py or Keras
        is_unregistered = "Could not locate class" in str(error)
        hint = " A custom layer needs `register_layer` first. Give --import MODULE." if is_unregistered else ""
        raise InputError(f"Can't load {path}: {str(error).splitlines()[0][:300]}{hint}") from None


def load_model_without_validation(run_directory: Path) -> "keras.Model":
    """Load a run's model for another run that validates on the same images, with a head that did not train on them."""
    model, result = load_model(run_directory / MODEL_FILE), read_result(run_directory)
    if result.trained_on_validation:
        try:
            with np.load(path := run_directory / OUT_OF_FOLD_FILE, allow_pickle=False) as file:
                weights = file["holdout_head"] / result.temperature
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path} is missing or damaged, so that run cannot be continued or distilled.") from None
        model.get_layer(layer_names.LOGITS).set_weights([weights[:-1], weights[-1]])
        head = result.recipe["model"]["head"]
        for layer in model.layers:
            if layer_names.QUERIES_PATTERN.fullmatch(layer.name):  # the other members' queries become the first's
                (kernel,) = layer.get_weights()
                by_member = kernel.reshape(len(kernel), -1, head["ensemble_size"], head["queries"])
                layer.set_weights([np.broadcast_to(by_member[:, :, :1], by_member.shape).reshape(kernel.shape)])
    return model


def predict_eagerly(model: "keras.Model", pixels: np.ndarray) -> np.ndarray:
    """Predict a few images, once. A batch of 1 is padded: oneDNN can be hundreds of times slower on it."""
    batch = pixels[np.arange(max(len(pixels), 2)) % len(pixels)].astype(np.float32)
    with use_keras_defaults():
        return import_keras().ops.convert_to_numpy(get_backend().predict_once(model, batch))[: len(pixels)]


def compute_probe_output(tensor: "keras.KerasTensor", pixels: "keras.KerasTensor") -> np.ndarray:
    """Return the value of `tensor` for one fixed pattern at the input `pixels`."""
    shape = 1, *pixels.shape[1:]
    pattern = (np.arange(math.prod(shape)) ** 2 % 251).reshape(shape)
    return predict_eagerly(import_keras().Model(pixels, tensor), pattern)[0]


def compute_probe_logits(model: "keras.Model") -> list[float]:
    return compute_probe_output(model.get_layer(layer_names.LOGITS).output, model.inputs[0]).tolist()
