"""Turn a `keras.Model` into a backbone's flat graph: inline nested models, remove the classifier, copy the layers."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import keras
from keras import layers

from kerasrecipes.errors import InputError
from kerasrecipes.models import layer_names
from kerasrecipes.models.backbones.backbone import GraphBuilder, Tensor
from kerasrecipes.models.graph import GraphNode, copy_weights, rebuild_graph, sort_nodes_topologically

_DEFAULT_MOMENTUM = 0.99
_GLOBAL_POOLINGS = layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D
_KERNEL_INITIALIZERS = "kernel_initializer", "depthwise_initializer", "pointwise_initializer"


def inline_models(call: Callable[..., Any], layer: Any, *inputs: Any, **arguments: Any) -> Any:
    """Evaluate `layer` with `call(layer, *inputs, **arguments)` for each layer of its nested models."""
    if isinstance(layer, keras.Sequential):
        (tensor,) = inputs
        for inner in layer.layers:
            tensor = inline_models(call, inner, tensor)
        return tensor
    if isinstance(layer, keras.Function):
        return rebuild_graph(layer, inputs[0], partial(inline_models, call))
    return call(layer, *inputs, **arguments)


def call_without_noise(layer: Any, *inputs: Any, **arguments: Any) -> Any:
    """Call `layer`, unless it holds a seed. Frozen layers must give the same values with the cache and without it."""
    outputs = layer(*inputs, **arguments)
    if len(getattr(layer, "variables", ())) == len(getattr(layer, "weights", ())):
        return outputs
    if layer.weights or outputs.shape != inputs[0].shape:
        raise InputError(f'the layer "{layer.name}" is random in training. Set its dropout to 0, or leave it out.')
    return inputs[0]


def list_cut_positions(nodes: Sequence[GraphNode]) -> list[int]:
    """Return the positions of the `nodes` whose output is the only tensor that later nodes read."""
    last_use = {id(tensor): position for position, node in enumerate(nodes) for tensor in node.inputs}
    positions, live_until = [], 0
    for position, node in enumerate(nodes):
        if live_until <= position and len(node.outputs) == 1:
            positions.append(position)
        live_until = max(live_until, *(last_use.get(id(tensor), 0) for tensor in node.outputs))
    return positions


def remove_classifier(output: Tensor) -> Tensor:
    """Return the feature map that is pooled or flattened on the way to `output`, or the vector that tokens become."""
    nodes = sort_nodes_topologically(output)
    features = nodes[0].outputs[0]
    for node in (nodes[position] for position in list_cut_positions(nodes)):
        is_attention_head = node.operation.name == layer_names.TOKENS and len(node.outputs[0].shape) == 4
        if is_attention_head and len(features.shape) != 4:
            raise InputError("this is a run's transformer. Set model.weights to the run's directory instead.")
        if is_attention_head or isinstance(node.operation, _GLOBAL_POOLINGS) or len(node.outputs[0].shape) == 2:
            return features if len(features.shape) == 4 else node.outputs[0]
        features = node.outputs[0]
    return features


def group_units(
    nodes: Sequence[GraphNode], stage_starts: Mapping[str, int]
) -> tuple[list[list[keras.Layer]], dict[str, int]]:
    """Return the units, and each stage's first unit. `stage_starts` has the position of each stage's first node."""
    units: list[list[keras.Layer]] = []
    first_units, visited, is_unit_open = [], set(), False
    for position, layer in enumerate(node.operation for node in nodes):
        first_units.append(len(units))
        is_unit_open &= position not in stage_starts.values()
        if id(layer) in visited or not getattr(layer, "weights", None):
            continue
        if not (is_unit_open and isinstance(layer, layers.BatchNormalization)):
            units.append([])
        units[-1].append(layer)
        visited.add(id(layer))
        is_unit_open = True
    return units, {stage: first_units[position] for stage, position in stage_starts.items()}


def copy_graph(features: Tensor, inputs: Tensor) -> Tensor:
    """Apply float32 copies of the layers before `features` to `inputs`, which may have another image size."""
    input_node, *nodes = sort_nodes_topologically(features)
    tensors, copier = {id(input_node.outputs[0]): inputs}, _LayerCopier()
    for node in nodes:
        args, kwargs = keras.tree.map_structure(lambda value: tensors.get(id(value), value), node.arguments)
        kwargs.pop("training", None)  # each phase decides it
        outputs = keras.tree.flatten(copier.apply(node.operation, *args, **kwargs))
        tensors.update(zip(map(id, node.outputs), outputs, strict=True))
    return tensors[id(features)]


class _LayerCopier:
    """Replaces the layers that are private to `keras.applications`, slow on a CPU or missing from an export format."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self._name_counts: Counter[str] = Counter()

    def apply(self, source: Any, *args: Any, **kwargs: Any) -> Any:
        match type(source).__module__.removeprefix("keras.src.applications."), type(source).__name__:
            case "convnext", "StochasticDepth":
                return args[0]
            case "inception_resnet_v2", "CustomScaleLayer":
                (shortcut, residual), name = args[0], self._create_name(source)
                residual = layers.Rescaling(source.scale, name=f"{name}_scale")(residual)
                return layers.Add(name=name)([shortcut, residual])
        is_new = id(source) not in self._copies
        if is_new:
            self._copies[id(source)] = self._create_layer(source, args)
        layer = self._copies[id(source)]
        outputs = call_without_noise(layer, *args, **kwargs)
        if is_new and getattr(source, "weights", None):
            _copy_reshaped_weights(source, layer)
        return (
            GraphBuilder(None).add_gelu(outputs, self._create_name(source, "_gelu")) if _has_gelu(source) else outputs
        )

    def _create_layer(self, source: Any, args: Sequence[Any]) -> Any:
        config, name = source.get_config(), self._create_name(source)
        if not isinstance(source, keras.Layer):
            operation = type(source).from_config(config)
            operation.name = name
            return operation
        if (type(source).__module__, type(source).__name__) == ("keras.src.applications.convnext", "LayerScale"):
            return layers.DepthwiseConv2D(1, use_bias=False, depthwise_initializer="zeros", name=name)
        config |= {"name": name}
        config |= {key: value for key, value in (("dtype", "float32"), ("trainable", True)) if key in config}
        config |= {"activation": None} if _has_gelu(source) else {}
        if type(source).__module__.startswith("keras."):
            config |= {key: "zeros" for key in _KERNEL_INITIALIZERS if key in config}  # random initialization is slow
            config |= {"dropout": 0.0} if "dropout" in config else {}
        if isinstance(source, layers.BatchNormalization):
            # The trainer adapts the default to short epochs. With MobileNet's 0.999, the statistics would lag.
            config["momentum"] = min(source.momentum, _DEFAULT_MOMENTUM)
        if type(source) is layers.Conv2D and 1 < source.groups == args[0].shape[-1]:
            config["depth_multiplier"] = config.pop("filters") // config.pop("groups")
            config = {re.sub("kernel_(?!size)", "depthwise_", key): value for key, value in config.items()}
            return layers.DepthwiseConv2D.from_config(config)
        return type(source).from_config(config)

    def _create_name(self, source: Any, suffix: str = "") -> str:
        """Return a unique name. An automatic one depends on the process, and can collide with a later layer's."""
        base = re.sub(r"_\d+$", "", source.name)
        is_automatic = base.replace("_", "") == type(source).__name__.lower()
        name = (f"backbone_{base}" if is_automatic else source.name) + suffix
        self._name_counts[name] += 1
        return name if self._name_counts[name] == 1 else f"{name}_{self._name_counts[name]}"


def _has_gelu(layer: Any) -> bool:
    has_output_activation = type(layer) in (layers.Activation, layers.Dense, layers.Conv2D, layers.DepthwiseConv2D)
    return has_output_activation and layer.activation is keras.activations.gelu


def _copy_reshaped_weights(source: keras.Layer, target: keras.Layer) -> None:
    if type(source) is type(target):
        copy_weights(source, target)
        return
    pairs = zip(source.get_weights(), target.weights, strict=True)
    target.set_weights([values.reshape(weight.shape) for values, weight in pairs])
