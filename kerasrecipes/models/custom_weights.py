"""Take the weights of a model that the caller trained."""

import hashlib

import keras
import numpy as np

from kerasrecipes.errors import InputError
from kerasrecipes.models.builder import Network
from kerasrecipes.models.graph import copy_weights
from kerasrecipes.models.saved_model import predict_eagerly

OUTPUT_TOLERANCE = 2e-3
_ADVICE = "Pass `built.model`, or a reloaded copy of it. Other architectures go in model.layers or model.backbone."


def copy_custom_weights(model: keras.Model, network: Network, pixels: np.ndarray) -> str:
    """Copy the weights of `model` into `network`, check that both agree on `pixels`, and return the weights' digest."""
    if not isinstance(model, keras.Model):
        raise InputError(f"model: expected a keras.Model, got {type(model).__name__}. {_ADVICE}")
    expected, actual = ([tuple(weight.shape) for weight in item.weights] for item in (network.model, model))
    if len(expected) != len(actual):
        raise InputError(f"model: expected the recipe's {len(expected)} weights, got {len(actual)}. {_ADVICE}")
    digest = hashlib.sha256()
    for weight, shape in zip(model.weights, expected, strict=True):
        if tuple(weight.shape) != shape:
            raise InputError(f"model: expected the shape {shape} for {weight.path}, got {weight.shape}. {_ADVICE}")
        if not np.isfinite(values := weight.numpy()).all():
            raise InputError(f"model: expected finite weights, got NaN or infinity in {weight.path}.")
        digest.update(values.tobytes())
    copy_weights(model, network.model)
    outputs = [predict_eagerly(item, pixels) for item in (model, network.model)]
    if not (difference := network.task.compute_max_difference(*outputs)) <= OUTPUT_TOLERANCE:
        raise InputError(
            f"model: expected the outputs of the recipe's model with the same weights, got a difference of "
            f"{difference:.2g}. {_ADVICE}"
        )
    return digest.hexdigest()
