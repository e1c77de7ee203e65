"""A backbone from a .keras file, whose stages follow its strides."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import keras
import numpy as np

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.data.memoize import hash_file
from kerasrecipes.errors import InputError, describe_keras_error
from kerasrecipes.models.backbones.backbone import Tensor
from kerasrecipes.models.backbones.hub_config import POOLINGS, Preprocessing
from kerasrecipes.models.backbones.importer import inline_models, list_cut_positions, remove_classifier
from kerasrecipes.models.graph import GraphNode, get_custom_classes, sort_nodes_topologically
from kerasrecipes.models.saved_model import load_model
from kerasrecipes.recipe.schema import BackboneSpec
from kerasrecipes.system.progress import log_info


@dataclass(frozen=True)
class ModelFile:
    spec: BackboneSpec
    custom_classes: list[type]


def describe_model_file(path: Path) -> ModelFile:
    if not path.is_file():
        raise InputError(f"expected a model that Keras saved at {path}, found no such file.")
    return _describe_content(path, hash_file(path))


@functools.lru_cache
def _describe_content(path: Path, digest: str | None) -> ModelFile:
    """`digest` is only part of the memoization key."""
    with use_keras_defaults():
        nodes = sort_nodes_topologically(features := find_features(load_model(path)))
    first = next(node.operation for node in nodes[1:] if not _is_padding_or_augmentation(node.operation))
    if isinstance(first, keras.layers.Conv2D):
        log_info(f"{path.name} starts with a convolution, and gets RGB from 0 to 255. Any rescaling must be inside it.")
    is_map = len(features.shape) == 4
    spec = BackboneSpec(
        stages=tuple(find_stage_starts(nodes)),
        image_size=max(nodes[0].outputs[0].shape[1:3]),
        poolings=POOLINGS if is_map else ("average",),
        batch_norm=any(isinstance(node.operation, keras.layers.BatchNormalization) for node in nodes),
        published=is_map,
    )
    return ModelFile(spec, get_custom_classes(nodes))


def _is_padding_or_augmentation(layer: Any) -> bool:
    return isinstance(layer, keras.layers.ZeroPadding2D) or type(layer).__name__.startswith("Random")


def find_features(model: keras.Model) -> Tensor:
    """Return the last feature map of `model`, or its pooled tokens, on a graph without nested models."""
    shapes = [tensor.shape[1:] for tensor in getattr(model, "inputs", None) or ()]
    if len(shapes) != 1 or len(shapes[0]) != 3 or shapes[0][2] != 3:
        raise InputError(
            "expected a functional or sequential model with one input of shape (height, width, 3), "
            f"found a {type(model).__name__} with input shapes {shapes}."
        )
    pixels = keras.Input([size or Preprocessing().image_size for size in shapes[0]])
    with wrap_rebuild_errors(pixels):
        outputs = inline_models(lambda layer, *args, **kwargs: layer(*args, **kwargs), model, pixels)
    features, *others = map(remove_classifier, keras.tree.flatten(outputs))
    if len(features.shape) not in (2, 4) or any(other is not features for other in others):
        actual = [tensor.shape[1:] for tensor in (features, *others)]
        raise InputError(f"expected one feature map or vector before the classifier, found shapes {actual}.")
    if not any(node.parameter_count for node in sort_nodes_topologically(features)):
        raise InputError("expected layers with weights before the model's pooling or Flatten, found none.")
    return features


def find_stage_starts(nodes: Sequence[GraphNode]) -> dict[str, int]:
    """Return the position of each stage's first node. A block with a stride starts a stage, if both get weights."""
    starts = [0]
    for previous_cut, cut in pairwise(list_cut_positions(nodes)):
        start = previous_cut + 1
        if (
            any(np.max(getattr(node.operation, "strides", 1)) > 1 for node in nodes[start : cut + 1])
            and _has_kernel(nodes[starts[-1] : start])
            and _has_kernel(nodes[start:])
        ):
            starts.append(start)
    return {f"stage{number}": start for number, start in enumerate(starts, 1)}


def _has_kernel(nodes: Sequence[GraphNode]) -> bool:
    return any(len(weight.shape) > 1 for node in nodes for weight in getattr(node.operation, "weights", ()))


@contextmanager
def wrap_rebuild_errors(pixels: Tensor) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each backend has its own exception types
        cause = describe_keras_error(error)
        height, width = pixels.shape[1:3]
        raise InputError(f"can't rebuild the model for image_size [{height}, {width}]. Keras says: {cause}") from error
