"""Build the whole model: a backbone or a list of layers, then the head."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.errors import InputError
from kerasrecipes.models import layer_names
from kerasrecipes.models.backbones.backbone import Backbone
from kerasrecipes.models.backbones.builder import MAP_POOLINGS, build_backbone
from kerasrecipes.models.backbones.catalog import BACKBONES
from kerasrecipes.models.graph import sort_nodes_topologically
from kerasrecipes.models.heads import build_attention_pooling, build_classifier, build_tokens, standardize_features
from kerasrecipes.models.layer_list import apply_layers, wrap_keras_errors
from kerasrecipes.models.weight_transfer import transfer_weights
from kerasrecipes.recipe.schema import MAX_IMAGE_SIZE, ResolvedRecipe
from kerasrecipes.tasks import create_task
from kerasrecipes.tasks.task import Task


@dataclass(frozen=True)
class Network:
    model: keras.Model  # RGB pixels 0 to 255 → probabilities
    logits: keras.KerasTensor
    backbone: Backbone | None
    new_layers: tuple[keras.Layer, ...]  # the head and the recipe's `layers`, which train in every phase
    task: Task
    head_input: keras.KerasTensor  # what `new_layers` read
    tokens: keras.KerasTensor | None = None  # the input of an attention head on a backbone


def _seed_generators(seed: int) -> None:
    """Keras's layers take their seeds from Python's generator, which `use_keras_defaults` restores."""
    random.seed(seed)
    np.random.seed(seed)


def build_seeded_backbone(recipe: ResolvedRecipe) -> Backbone:
    _seed_generators(recipe.seed)
    try:
        return build_backbone(recipe.model, recipe.data.image_size)
    except InputError as error:
        key = "model.backbone" if recipe.model.backbone in BACKBONES or recipe.model.backbone_file else "model.weights"
        raise recipe.error(key, str(error)) from None


def build_network(
    recipe: ResolvedRecipe, classes: Sequence[str], backbone: Backbone | None = None, train: Sequence[Example] = ()
) -> Network:
    """Pass `backbone` to reuse one that is already built. A regression takes its scale from `train`."""
    if recipe.model.layers is None:
        backbone = backbone or build_seeded_backbone(recipe)
    _seed_generators(recipe.seed)
    head, tokens = recipe.model.head, None
    if backbone and head.pooling == "attention" and backbone.grid:
        sources = [
            *(_build_block_output(backbone, block) for block in (head.blocks or ())[:-1]),
            backbone.spatial_features,
        ]
        pixels = backbone.input
        start = tokens = build_tokens(sources, backbone.grid, head.grid or MAX_IMAGE_SIZE)
        features = build_attention_pooling(tokens, head)
    elif backbone:
        pixels = backbone.input
        if (pooling := head.pooling or "average") not in backbone.pooled:
            raise recipe.error("model.head.pooling", "has no effect: the backbone gives one vector for each image.")
        features = standardize_features(start := backbone.pooled[pooling], head)
    else:
        pixels = keras.Input((*recipe.data.image_size, 3), name=layer_names.PIXELS)
        start = keras.layers.Rescaling(1 / 255, name="rescaling")(pixels)
        features = _pool_features(recipe, apply_layers(recipe, start))
    with wrap_keras_errors(recipe, "model.head.activation"):
        logits = build_classifier(features, head, len(classes), recipe.model.pretrained)
    task = create_task(classes, dict(recipe.data), recipe.training.monitor).fit_output_scale(train)
    if run := recipe.model.earlier_run:
        task = transfer_weights(recipe, run, logits, task, train)
    probabilities = task.create_output_layer()(logits)
    with wrap_keras_errors(recipe, "model.backbone" if backbone else "model.layers"):
        model = keras.Model(pixels, probabilities, name="classifier")
    return Network(model, logits, backbone, list_layers_after(start, probabilities), task, start, tokens)


def list_layers_after(start: keras.KerasTensor, output: keras.KerasTensor) -> tuple[keras.Layer, ...]:
    nodes = sort_nodes_topologically(output)[len(sort_nodes_topologically(start)) :]
    return tuple(node.operation for node in nodes if isinstance(node.operation, keras.Layer))


def _build_block_output(backbone: Backbone, block: int) -> keras.KerasTensor:
    """Return the output tokens of block `block` (from 1), normalized as the final norm does the last block's."""
    tokens = backbone.units[backbone.stages[f"block{block + 1}"]][0].input
    return keras.layers.LayerNormalization(epsilon=1e-6, center=False, scale=False, name=f"block{block}_norm")(tokens)


def _pool_features(recipe: ResolvedRecipe, tensor: keras.KerasTensor) -> keras.KerasTensor:
    head, key = recipe.model.head, "model.head.pooling"
    if len(tensor.shape) == 2:
        return standardize_features(tensor, head)
    if head.pooling == "attention" and len(tensor.shape) == 4:
        return build_attention_pooling(build_tokens([tensor], tensor.shape[1:3], head.grid or MAX_IMAGE_SIZE), head)
    if (pooling := head.pooling or "average") not in MAP_POOLINGS:
        raise recipe.error(key, f'these `layers` offer {", ".join(MAP_POOLINGS)}, found "{pooling}".')
    with wrap_keras_errors(recipe, key):
        return standardize_features(MAP_POOLINGS[pooling](name=layer_names.HEAD_POOLING)(tensor), head)
