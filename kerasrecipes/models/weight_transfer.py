"""Initialize a model from the weights of an earlier run."""

from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.names import format_sample
from kerasrecipes.models import layer_names
from kerasrecipes.models.backbones.catalog import BACKBONES, is_imported
from kerasrecipes.models.graph import copy_weights, sort_nodes_topologically
from kerasrecipes.models.heads import is_in_head
from kerasrecipes.models.saved_model import load_model_without_validation
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.record import read_result
from kerasrecipes.system.progress import log_info
from kerasrecipes.tasks.task import Task


def transfer_weights(
    recipe: ResolvedRecipe, run: Path, logits: keras.KerasTensor, task: Task, train: Sequence[Example]
) -> Task:
    """Copy the weights of `run` into the layers up to `logits`, and return `task` as it continues that run's output.

    The output layer's classes are matched by name. A head of another shape is left untrained.
    """
    old_model = load_model_without_validation(run)
    (old_body, old_head), (body, head) = map(_split_body_and_head, (old_model.output, logits))
    # A publisher may have changed the config since.
    if recipe.model.backbone not in (None, *BACKBONES) and not is_imported(recipe.model):
        old = old_model.get_layer(layer_names.NORMALIZATION)
        new = next(node.operation for node in sort_nodes_topologically(logits) if node.operation.name == old.name)
        new.scale, new.offset = old.scale, old.offset
    if _list_weight_shapes(old_body) != _list_weight_shapes(body):
        raise recipe.error(
            "model.weights",
            "that run's layers have other shapes than this recipe's. Leave out what differs, such as "
            "data.image_size with a transformer, to use the run's.",
        )
    _copy_layers(old_body, body)
    result = read_result(run)
    old_indices = {name: index for index, name in enumerate(result.classes)}
    old_config, config = result.recipe["model"].get("head", {}), recipe.model.head
    same_blocks = config.pooling != "attention" or tuple(old_config.get("blocks") or ()) == (config.blocks or ())
    same_pooling = old_config.get("pooling") == config.pooling and same_blocks
    (*old_hidden, old_output), (*hidden, output) = old_head, head
    same_width = old_output.kernel.shape[0] == output.kernel.shape[0]
    if not (same_pooling and same_width and _list_weight_shapes(old_hidden) == _list_weight_shapes(hidden)):
        log_info(f"The head differs from that of {run}, so it starts afresh.")
        return task
    _copy_layers(old_hidden, hidden)
    classes = task.classes
    kept_indices = [index for index, name in enumerate(classes) if name in old_indices]
    weights = [np.zeros_like(weight) for weight in output.get_weights()]
    for weight, old in zip(weights, old_output.get_weights(), strict=True):
        # The saved layer has the temperature built in, and training continues from the uncalibrated weights.
        weight[..., kept_indices] = (
            old[..., [old_indices[classes[index]] for index in kept_indices]] * result.temperature
        )
    task, gain, offset = task.adapt_output_scale(result.target, result.limits, train)
    kernel, bias = weights
    output.set_weights([kernel * gain, bias * gain + offset])
    for names, verb in (
        (set(classes) - old_indices.keys(), "Adding"),
        (old_indices.keys() - set(classes), "Leaving out"),
    ):
        if names:
            log_info(f"The classes differ from those of {run}. {verb} {format_sample(names)}.")
    return task


def _split_body_and_head(output: keras.KerasTensor) -> tuple[list[keras.Layer], list[keras.Layer]]:
    layers = [node.operation for node in sort_nodes_topologically(output) if getattr(node.operation, "weights", None)]
    head = [layer for layer in layers if is_in_head(layer)]
    return layers[: -len(head)], head


def _list_weight_shapes(layers: list[keras.Layer]) -> list[list[tuple[int, ...]]]:
    return [[tuple(weight.shape) for weight in layer.weights] for layer in layers]


def _copy_layers(sources: list[keras.Layer], targets: list[keras.Layer]) -> None:
    for source, target in zip(sources, targets, strict=True):
        copy_weights(source, target)
