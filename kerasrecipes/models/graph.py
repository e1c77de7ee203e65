"""Inspect a Keras functional graph. Keras has no public API for it, so its private names are confined to this file."""

import hashlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from kerasrecipes.models import layer_names
from kerasrecipes.models.saved_model import compute_probe_output
from kerasrecipes.models.source_hash import hash_source

_IGNORED_KEYS = "name", "trainable"
_MAX_VALUES_IN_REPR = 1000  # NumPy elides the middle of a larger array


@dataclass(frozen=True, eq=False)
class GraphNode:
    """One call of a layer or operation."""

    operation: Any
    inputs: tuple[keras.KerasTensor, ...]
    outputs: tuple[keras.KerasTensor, ...]
    arguments: Any

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(weight.shape) for weight in getattr(self.operation, "weights", ()))

    @property
    def mac_count(self) -> int:
        """An estimate of the multiply-adds per image: each weight is used once at each output position."""
        return self.parameter_count * math.prod(side or 1 for side in self.outputs[0].shape[1:-1])


def count_values(tensor: keras.KerasTensor) -> int:
    return math.prod(side or 1 for side in tensor.shape[1:])


def _get_keras_node(tensor: keras.KerasTensor) -> Any:
    operation, index, _ = tensor._keras_history
    return operation._inbound_nodes[index]


def get_producer(tensor: keras.KerasTensor) -> GraphNode:
    return sort_nodes_topologically(tensor)[-1]


def sort_nodes_topologically(*tensors: keras.KerasTensor) -> list[GraphNode]:
    """Return the nodes that `tensors` depend on, each after its parents. The first is the input."""
    nodes: dict[int, GraphNode] = {}
    stack = [_get_keras_node(tensor) for tensor in tensors]
    while stack:
        keras_node = stack[-1]
        if pending := [parent for parent in map(_get_keras_node, keras_node.input_tensors) if id(parent) not in nodes]:
            stack.append(pending[0])
            continue
        arguments = keras_node.arguments.args, keras_node.arguments.kwargs
        graph_node = GraphNode(
            keras_node.operation, tuple(keras_node.input_tensors), tuple(keras_node.outputs), arguments
        )
        nodes.setdefault(id(stack.pop()), graph_node)
    return list(nodes.values())


def rebuild_graph(model: keras.Model, inputs: Any, call: Callable[..., Any]) -> Any:
    """Return the outputs of the graph of `model` for `inputs`, evaluating each node as `call(layer, *arguments)`."""
    return model._run_through_graph(inputs, operation_fn=lambda layer: layer, call_fn=call)


def replay_graph(
    starts: Iterable[tuple[keras.KerasTensor, Any]],
    outputs: Sequence[keras.KerasTensor],
    call: Callable[..., Any] = lambda node, *arguments, **keywords: node.operation(*arguments, **keywords),
) -> list[Any]:
    """Return the values of `outputs`, given the value of each tensor in `starts`.

    Each node between them is evaluated as `call(node, *arguments, **keywords)`.
    """
    values = {id(tensor): value for tensor, value in starts}
    for node in sort_nodes_topologically(*outputs):
        if node.inputs and id(node.outputs[0]) not in values and all(id(tensor) in values for tensor in node.inputs):
            arguments, keywords = keras.tree.map_structure(lambda value: values.get(id(value), value), node.arguments)
            results = keras.tree.flatten(call(node, *arguments, **keywords))
            values.update(zip(map(id, node.outputs), results, strict=True))
    return [values[id(output)] for output in outputs]


@contextmanager
def discard_new_calls(*tensors: keras.KerasTensor) -> Iterator[None]:
    """Detach the nodes that the block adds to `tensors`. A layer otherwise keeps all its nodes alive."""
    operations = [node.operation for node in sort_nodes_topologically(*tensors)]
    node_lists = [nodes for operation in operations for nodes in (operation._inbound_nodes, operation._outbound_nodes)]
    lengths = [len(nodes) for nodes in node_lists]
    try:
        yield
    finally:
        for nodes, length in zip(node_lists, lengths, strict=True):
            del nodes[length:]


def get_custom_classes(nodes: Sequence[GraphNode]) -> list[type]:
    """Return the classes outside Keras that `nodes` call, including those of nested layers, in order of first use."""
    operations = (node.operation for node in nodes)
    nested = (outer._flatten_layers() if isinstance(outer, keras.Layer) else [outer] for outer in operations)
    classes = dict.fromkeys(map(type, itertools.chain.from_iterable(nested)))
    return [operation_class for operation_class in classes if not operation_class.__module__.startswith("keras.")]


class Fingerprints:
    """Hashes of how tensors are computed: the graph's topology, the layers' configs and their weights.

    The hashes are memoized, so create a new object after changing a weight or a config.
    """

    def __init__(self) -> None:
        self._hashes: dict[int, str] = {}
        self._cache_keys: dict[int, str] = {}

    def get_cache_key(self, tensor: keras.KerasTensor) -> str:
        """Return the cache key of `tensor`.

        A custom layer can depend on code and state that its source does not show, so after one the key also covers
        the tensor's value for a fixed input. That value's rounding can differ between machines.
        """
        if id(tensor) not in self._cache_keys:
            key, nodes = self.hash_definition(tensor), sort_nodes_topologically(tensor)
            if get_custom_classes(nodes):
                with discard_new_calls(tensor):
                    output = compute_probe_output(tensor, nodes[0].outputs[0])
                key = hashlib.sha256(key.encode() + output.tobytes()).hexdigest()
            self._cache_keys[id(tensor)] = key
        return self._cache_keys[id(tensor)]

    def hash_definition(self, tensor: keras.KerasTensor) -> str:
        """Return a hash of the graph, configs, weights and custom source code, which is the same on every machine."""
        for node in [] if id(tensor) in self._hashes else sort_nodes_topologically(tensor):
            if id(node.outputs[0]) not in self._hashes:
                fingerprint = self._hash_node(node)
                for output, hashes in itertools.product(node.outputs, (self._hashes, self._cache_keys)):
                    weakref.finalize(output, hashes.pop, id(output), None)  # another tensor can get the same id
                self._hashes |= {id(output): f"{fingerprint}{index}" for index, output in enumerate(node.outputs)}
        return self._hashes[id(tensor)]

    def _hash_node(self, node: GraphNode) -> str:
        items = node.operation.get_config().items()
        config = {key: value for key, value in items if key not in _IGNORED_KEYS and not key.endswith("_initializer")}
        arguments = keras.tree.map_structure(lambda value: self._hashes.get(id(value), value), node.arguments)
        digest = hashlib.sha256(repr((type(node.operation).__name__, config, arguments)).encode())
        for constant in keras.tree.flatten(arguments):
            if math.prod(getattr(constant, "shape", ())) > _MAX_VALUES_IN_REPR:
                digest.update(keras.ops.convert_to_numpy(constant).tobytes())
        for custom_class in get_custom_classes([node]):
            digest.update(hash_source(custom_class).encode())
        for weight in getattr(node.operation, "weights", ()):
            digest.update(np.ascontiguousarray(weight.numpy()).data)
        return digest.hexdigest()


@contextmanager
def use_precision(model: keras.Model, precision: str) -> Iterator[None]:
    """Compute in `precision` everywhere but the logits and their probabilities. The weights stay in float32."""
    outer_layers = [] if precision == "float32" else model.layers[1:]
    outer_layers = [layer for layer in outer_layers if not layer_names.FLOAT32_PATTERN.fullmatch(layer.name)]
    layers = [layer for outer in outer_layers for layer in outer._flatten_layers()]
    policies = [layer.dtype_policy for layer in layers]
    try:
        for layer in layers:
            layer.dtype_policy = f"mixed_{precision}"
        yield
    finally:
        for layer, policy in zip(layers, policies, strict=True):
            layer.dtype_policy = policy


def clone_layer(layer: keras.Layer) -> keras.Layer:
    """Return a layer with the config of `layer` in float32, whatever its dtype policy."""
    config = layer.get_config()
    return type(layer).from_config(config | {"dtype": "float32"} if "dtype" in config else config)


def copy_model(model: keras.Model, copy_layer: Callable[[keras.Layer], keras.Layer] = clone_layer) -> keras.Model:
    """Return a copy with separate weights, placed by the current device or strategy."""
    copy = keras.models.clone_model(keras.Model(model.input, model.output), clone_function=copy_layer)
    for layer in model.layers:
        if layer.weights:
            copy_weights(layer, copy.get_layer(layer.name))
    return copy


def copy_weights(source: keras.Layer, target: keras.Layer) -> None:
    target.set_weights(source.get_weights())
    finalize_layers([target])


def finalize_layers(layers: Sequence[keras.Layer]) -> None:
    """Call this after assigning weights, or a Normalization keeps using its previous statistics."""
    for layer in (inner for outer in layers for inner in outer._flatten_layers()):
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()


def list_seed_variables(layers: Sequence[keras.Layer]) -> list[keras.Variable]:
    """Return the random state of `layers`: their variables that are not weights."""
    weights = {id(weight) for layer in layers for weight in layer.weights}
    return [variable for layer in layers for variable in layer.variables if id(variable) not in weights]
