"""Heat maps of the image regions that a prediction depends on."""

import math
from collections.abc import Callable
from functools import partial

import keras
import numpy as np

from kerasrecipes.backends import get_backend
from kerasrecipes.backends.backend import Tensor
from kerasrecipes.features.engines import MIN_INPUT_COUNT, open_engine
from kerasrecipes.inference.overlays import compute_attention_heatmaps
from kerasrecipes.models import layer_names
from kerasrecipes.models.builder import Network
from kerasrecipes.models.graph import sort_nodes_topologically
from kerasrecipes.models.heads import get_named_outputs
from kerasrecipes.planner import find_cuts
from kerasrecipes.tasks.task import Task

BATCH_SIZE = 4


def compute_heatmaps(network: Network, pixels: np.ndarray, classes: np.ndarray) -> np.ndarray | None:
    """Return a map in [0, 1] for each image: an attention head's weights, or else the attribution to its class."""
    if (attention := get_named_outputs(network.model).get("attention")) is None:
        explainer = create_gradient_explainer(network.model, network.task)
        return explainer(pixels, classes) if explainer else None
    return compute_attention_heatmaps(open_engine(network.model.input, [attention], 1)(pixels)[0])


def create_gradient_explainer(model: keras.Model, task: Task) -> Callable[[np.ndarray, np.ndarray], np.ndarray] | None:
    """Return a function from pixels and class indices to heat maps, or None if `model` has no feature map.

    The attribution is gradient times activation in the last feature map. A class token does not depend on that map, so
    with one it is the gradient's norm at each patch that enters the last block.
    """
    nodes = sort_nodes_topologically(logits := model.get_layer(layer_names.LOGITS).output)
    names = [node.operation.name for node in nodes]
    block_indices = [index for index, name in enumerate(names) if name.endswith(layer_names.ATTENTION_NORM_SUFFIX)]
    end = block_indices[-1] if (uses_class_token := layer_names.POOLED_TOKEN in names) else len(nodes)
    spatial_cuts = (
        cut for cut in reversed(find_cuts(nodes)) if cut.position < end and math.prod(cut.tensor.shape[1:-1]) > 1
    )
    cut = next((cut for cut in spatial_cuts if len(cut.tensor.shape) == 4 or block_indices), None)
    if cut is None:
        return None
    lower_model = keras.Model(model.inputs[0], cut.tensor) if cut.position else keras.ops.convert_to_tensor
    return partial(_compute_attributions, lower_model, keras.Model(cut.tensor, logits), uses_class_token, task)


def _sum_selected_logits(model: keras.Model, selection: np.ndarray, inputs: Tensor) -> Tensor:
    return keras.ops.sum(keras.ops.multiply(model(inputs), selection))


def _compute_attributions(
    lower_model: keras.Model,
    upper_model: keras.Model,
    uses_class_token: bool,
    task: Task,
    pixels: np.ndarray,
    classes: np.ndarray,
) -> np.ndarray:
    attributions = []
    indices = np.arange(max(len(pixels), MIN_INPUT_COUNT)) % len(pixels)
    for batch in np.array_split(indices, math.ceil(len(indices) / BATCH_SIZE)):
        features, selection = (
            lower_model(pixels[batch].astype(np.float32)),
            task.compute_attribution_weights(classes[batch]),
        )
        gradient = get_backend().compute_gradient(partial(_sum_selected_logits, upper_model, selection), features)
        features = keras.ops.convert_to_numpy(features)
        attributions.append(
            np.linalg.norm(gradient, axis=-1) if uses_class_token else (gradient * features).sum(axis=-1)
        )
    grids = np.maximum(np.concatenate(attributions)[: len(pixels)], 0)
    if grids.ndim == 2:
        patches = grids[:, 1:] if uses_class_token else grids
        row_count = round(math.sqrt(patches.shape[1] * pixels.shape[1] / pixels.shape[2]))
        grids = patches.reshape(len(grids), row_count, -1)
    return grids / np.maximum(grids.max(axis=(1, 2), keepdims=True), 1e-30)
