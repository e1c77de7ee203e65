"""Bundles: the tensors that cross a point of the graph, concatenated so that they can be cached as one cut."""

import itertools
import math
from collections.abc import Sequence

import keras
from keras import layers

from kerasrecipes.models.graph import GraphNode, get_producer, replay_graph, sort_nodes_topologically

BUNDLE_NAME = "cut_bundle"


def find_last_bundle(
    nodes: Sequence[GraphNode], backbone_output: keras.KerasTensor, stop: int
) -> tuple[int, list[keras.KerasTensor]] | None:
    """Return the last position before `stop` that one backbone tensor and some head inputs cross, and those tensors."""
    backbone_ids = {id(tensor) for node in sort_nodes_topologically(backbone_output) for tensor in node.outputs}
    last_use = {id(tensor): position for position, node in enumerate(nodes) for tensor in node.inputs}
    live_tensors: list[keras.KerasTensor] = []
    bundle = None
    for position, node in enumerate(nodes[:stop] if id(nodes[stop].outputs[0]) in backbone_ids else ()):
        live_tensors = [tensor for tensor in (*live_tensors, *node.outputs) if last_use.get(id(tensor), 0) > position]
        backbone_tensors = [tensor for tensor in live_tensors if id(tensor) in backbone_ids]
        if len(live_tensors) > len(backbone_tensors) == 1 and backbone_tensors[0] is node.outputs[0]:
            bundle = position, live_tensors
    return bundle


def pack_bundle(parts: Sequence[keras.KerasTensor]) -> keras.KerasTensor:
    """Concatenate `parts`, which have equal widths, as (batch, rows, width). The model's own graph is unchanged."""
    return layers.Concatenate(1, name=BUNDLE_NAME)(
        [layers.Reshape((-1, part.shape[-1]), name=f"{BUNDLE_NAME}_{index}")(part) for index, part in enumerate(parts)]
    )


def create_cut_input(
    start: keras.KerasTensor,
) -> tuple[keras.KerasTensor, list[tuple[keras.KerasTensor, keras.KerasTensor]]]:
    """Return a new input for `start`, and the `starts` of `replay_graph`. These include the parts of a bundle."""
    inputs = keras.Input(batch_shape=start.shape, dtype=start.dtype, name="cut")
    parts = _list_parts(start)
    offsets = [0, *itertools.accumulate(math.prod(part.shape[1:-1]) for part in parts)]
    starts: list[tuple[keras.KerasTensor, keras.KerasTensor]] = [(start, inputs)]
    for index, part in enumerate(parts):
        rows = layers.Cropping1D((offsets[index], offsets[-1] - offsets[index + 1]), name=f"cut_rows_{index}")(inputs)
        starts.append((part, layers.Reshape(part.shape[1:], name=f"cut_part_{index}")(rows)))
    return inputs, starts


def connect_outputs(
    start: keras.KerasTensor, outputs: list[keras.KerasTensor]
) -> tuple[keras.KerasTensor, list[keras.KerasTensor]]:
    """Return equivalents of `start` and `outputs` that a graph connects. Nothing is computed from a bundle itself."""
    if not is_bundle(start):
        return start, outputs
    inputs, starts = create_cut_input(start)
    return inputs, replay_graph(starts, outputs)


def is_bundle(tensor: keras.KerasTensor) -> bool:
    return bool(get_producer(tensor).operation.name == BUNDLE_NAME)


def _list_parts(tensor: keras.KerasTensor) -> list[keras.KerasTensor]:
    return [get_producer(rows).inputs[0] for rows in get_producer(tensor).inputs] if is_bundle(tensor) else []
