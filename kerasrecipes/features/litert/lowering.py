"""Lower a Keras graph directly to a LiteRT model, without TensorFlow's converter, which takes many seconds.

Each layer becomes a few nodes. Folding a layer into its predecessor creates a new node and does not modify the old one,
so the old node's other consumers are unaffected. Only the ancestors of the outputs are written.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import keras
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from keras import activations, layers

from kerasrecipes.features.litert.flatbuffer import Node, Precision, Weights, serialize_graph, sort_ancestors
from kerasrecipes.models.graph import GraphNode, sort_nodes_topologically

_MAX_RANK = 5
# In units of the scale. LiteRT accumulates products onto the bias, so a large bias rounds them away in float32.
_MAX_FOLDED_OFFSET = 8


class UnsupportedError(ValueError):
    """The graph holds a layer, or a setting of one, that cannot be lowered exactly."""


def lower_graph(start: keras.KerasTensor, outputs: list[keras.KerasTensor], precision: Precision) -> bytes:
    """Return a model for a batch size of 1. With int8 `precision`, large kernels and their inputs are quantized."""
    return serialize_graph(*_build_graph(start, outputs), precision)


def can_lower_graph(outputs: list[keras.KerasTensor]) -> bool:
    """Return whether every layer from the model's input to `outputs` is supported. It reads no large kernel."""
    try:
        _build_graph(sort_nodes_topologically(*outputs)[0].outputs[0], outputs)
    except UnsupportedError:
        return False
    return True


def _build_graph(start: keras.KerasTensor, outputs: list[keras.KerasTensor]) -> tuple[Node, list[Node]]:
    upstream = {id(call.outputs[0]) for call in sort_nodes_topologically(start)}
    calls = [call for call in sort_nodes_topologically(*outputs) if id(call.outputs[0]) not in upstream]
    consumer_counts = Counter(map(id, [*outputs, *(tensor for call in calls for tensor in call.inputs)]))
    nodes = {id(start): Node("", (), _get_shape(start))}
    computed = {id(start), *(id(tensor) for call in calls for tensor in call.outputs)}
    _require(consumer_counts.keys() <= computed, "outputs that depend on more than the start")
    for call in calls:
        try:
            _validate_call(call)
            shape = _get_shape(call.outputs[0])
            operands = call.arguments[0] if type(call.operation) in _OPERATIONS_WITH_CONSTANTS else call.inputs
            node = _LAYERS[type(call.operation)](call.operation, shape, *(nodes.get(id(x), x) for x in operands))
            _require(node.shape == shape, f"a result of shape {shape}")
        except UnsupportedError as error:
            error.add_note(f"Layer: {call.operation.name}.")
            raise
        node.is_shared |= consumer_counts[id(call.outputs[0])] > 1
        nodes[id(call.outputs[0])] = node
    # LiteRT requires a separate tensor for each output, even one that repeats another or the input.
    results = [_reshape(nodes[id(output)], _get_shape(output)) for output in outputs]
    _require(all(node.operator != "ERF" for node in sort_ancestors(results)), "erf outside a GELU")
    return nodes[id(start)], results


def _require(condition: object, description: str) -> None:
    if not condition:
        raise UnsupportedError(f"cannot lower {description} to LiteRT.")


def _validate_call(call: GraphNode) -> None:
    layer, (args, kwargs) = call.operation, call.arguments
    _require(type(layer) in _LAYERS and len(call.outputs) == 1, type(layer).__name__)
    _require(getattr(layer, "data_format", "channels_last") == "channels_last", "channels_first")
    _require(not isinstance(layer, keras.Layer) or layer.dtype_policy.name == "float32", "another dtype policy")
    has_only_tensors = all(isinstance(value, keras.KerasTensor) for value in keras.tree.flatten(args))
    has_plain_inputs = has_only_tensors and (len(args) == 1 or type(layer) is _MATMUL)
    _require(has_plain_inputs or type(layer) in _OPERATIONS_WITH_CONSTANTS, "a constant or a mask as an argument")
    _require(all(value is None or value is False for value in kwargs.values()), f"the arguments {list(kwargs)}")


def _get_shape(tensor: keras.KerasTensor) -> tuple[int, ...]:
    is_supported = 2 <= len(tensor.shape) <= _MAX_RANK and all(tensor.shape[1:]) and tensor.dtype == "float32"
    _require(is_supported, f"{tensor.dtype} of shape {tensor.shape}")
    return 1, *map(int, tensor.shape[1:])


def _to_array(value: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(value), "float32")


def _apply_unary(operator: str, x: Node, options: Any = None) -> Node:
    return Node(operator, (x,), x.shape, options)


def _apply_binary(operator: str, x: Node, y: Any) -> Node:
    return Node(operator, (x, y), np.broadcast_shapes(x.shape, getattr(y, "shape", ())))


def _reshape(x: Node, shape: tuple[int, ...]) -> Node:
    return Node("RESHAPE", (x, shape), shape)


def _transpose(x: Node, order: Sequence[int]) -> Node:
    if x.operator == "TRANSPOSE":
        x, order = x.inputs[0], [x.inputs[1][axis] for axis in order]
    if list(order) == sorted(order):
        return x
    return Node("TRANSPOSE", (x, tuple(order)), tuple(x.shape[axis] for axis in order))


def _swap_with_last_axis(x: Node, axis: int) -> Node:
    order = list(range(len(x.shape)))
    order[axis], order[-1] = order[-1], order[axis]
    return _transpose(x, order)


def _reduce(operator: str, x: Node, axes: Sequence[int]) -> Node:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return Node(operator, (x, tuple(axes)), shape, schema.ReducerOptionsT(keepDims=True))


def _apply_affine(x: Node, scale: Any = 1.0, offset: Any = 0.0) -> Node:
    """Return `x * scale + offset`, folded into the weights that produce `x` if possible."""
    scale, offset = (float(value) if np.ndim(value) == 0 else _to_array(value) for value in (scale, offset))
    _require(np.broadcast_shapes(x.shape, np.shape(scale), np.shape(offset)) == x.shape, "a scale that adds values")
    if isinstance(scale, float) and isinstance(offset, float) and abs(offset) > _MAX_FOLDED_OFFSET * abs(scale):
        return _apply_binary("ADD", _apply_affine(x, scale), offset)
    match x.inputs:
        case (source, Weights() as weights) if not x.is_shared and np.ndim(scale) <= 1 and np.ndim(offset) <= 1:
            folded = replace(weights, scale=weights.scale * scale, bias=weights.bias * scale + offset)
            return replace(x, inputs=(source, folded))
    x = _apply_binary("MUL", x, scale) if np.any(scale != 1) else x
    return _apply_binary("ADD", x, offset) if np.any(offset) else x


def _apply_softmax(x: Node, axis: int = -1) -> Node:
    _require(axis % len(x.shape), "a softmax over the batch")
    softmax = _apply_unary("SOFTMAX", _swap_with_last_axis(x, axis), schema.SoftmaxOptionsT(beta=1.0))
    return _swap_with_last_axis(softmax, axis)


def _apply_activation(layer: Any, x: Node) -> Node:
    functions = [function for key, function in _ACTIVATIONS.items() if key is layer.activation]
    _require(functions, f"the activation {layer.activation}")
    return functions[0](x)


def _lower_relu(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    _require(layer.max_value in (None, 6) and not layer.negative_slope and not layer.threshold, "this ReLU")
    return _apply_unary("RELU" if layer.max_value is None else "RELU6", x)


def _read_bias(layer: Any, channels: int) -> np.ndarray:
    return np.zeros(channels, "float32") if layer.bias is None else _to_array(layer.bias)


def _read_weights(layer: Any, channels: int) -> Weights:
    return Weights(layer.kernel, _read_bias(layer, channels))


def _apply_fully_connected(x: Node, weights: Weights) -> Node:
    match x:
        case Node("ADD", (Node("MUL", (Node("MUL", (_, Node("RSQRT"))) as normalized, gain)), np.ndarray() as shift)):
            if np.shape(gain) == shift.shape == x.shape[-1:] and isinstance(gain, np.ndarray):
                # After a layer norm. Its gains vary widely, and int8 loses least when each side takes their root.
                root = np.sqrt(np.abs(gain))
                x = _apply_binary("MUL", normalized, root)
                weights = replace(weights, gain=np.sign(gain) * root, shift=shift)
    options = schema.FullyConnectedOptionsT(keepNumDims=True, asymmetricQuantizeInputs=True)
    return Node("FULLY_CONNECTED", (x, weights), (*x.shape[:-1], len(weights.bias)), options)


def _lower_dense(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    return _apply_activation(layer, _apply_fully_connected(x, _read_weights(layer, shape[-1])))


def _lower_einsum_dense(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    _require(layer.equation == "abc,cd->abd" and layer.bias_axes in (None, "d", "bd"), "this einsum")
    x = _apply_fully_connected(x, Weights(layer.kernel, np.zeros(shape[-1], "float32")))
    return _apply_activation(layer, x if layer.bias is None else _apply_affine(x, offset=_to_array(layer.bias)))


def _get_window_options(layer: Any) -> dict[str, int]:
    _require(layer.padding in ("same", "valid"), f"{layer.padding} padding")
    padding = getattr(schema.Padding, layer.padding.upper())
    return {"padding": padding, "strideH": layer.strides[0], "strideW": layer.strides[1]}


def _lower_convolution(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    _require(max(layer.dilation_rate) == 1, "a dilated convolution")
    if type(layer) is layers.Conv2D:
        _require(layer.groups == 1, "a grouped convolution")
        options = schema.Conv2DOptionsT(**_get_window_options(layer))
        return _apply_activation(layer, Node("CONV_2D", (x, _read_weights(layer, shape[-1])), shape, options))
    if {*layer.kernel_size, *layer.strides, layer.depth_multiplier} == {1}:
        bias = 0.0 if layer.bias is None else _to_array(layer.bias)
        return _apply_activation(layer, _apply_affine(x, _to_array(layer.kernel).ravel(), bias))
    _require(type(layer) is layers.DepthwiseConv2D, "a DepthwiseConv1D that does more than scale")
    return _apply_activation(layer, _apply_depthwise(layer, shape, x, _read_weights(layer, shape[-1])))


def _lower_separable_convolution(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    _require(max(layer.dilation_rate) == 1, "a dilated convolution")
    width = x.shape[-1] * layer.depth_multiplier
    x = _apply_depthwise(layer, (*shape[:-1], width), x, Weights(layer.depthwise_kernel, np.zeros(width, "float32")))
    weights = Weights(layer.pointwise_kernel, _read_bias(layer, shape[-1]))
    options = schema.Conv2DOptionsT(padding=schema.Padding.VALID, strideH=1, strideW=1)
    return _apply_activation(layer, Node("CONV_2D", (x, weights), shape, options))


def _apply_depthwise(layer: Any, shape: tuple[int, ...], x: Node, weights: Weights) -> Node:
    """A 7x7 kernel becomes the sum of four dilated convolutions, each with every other row and column of it.

    XNNPACK's depthwise kernels have at most 25 taps, and its fallback for more is twenty times as slow.
    """
    options = schema.DepthwiseConv2DOptionsT(**_get_window_options(layer), depthMultiplier=layer.depth_multiplier)
    if layer.kernel_size != (7, 7) or (layer.padding == "same" and max(layer.strides) > 1):
        return Node("DEPTHWISE_CONV_2D", (x, weights), shape, options)
    options.dilationHFactor = options.dilationWFactor = 2
    kernel, convolutions = _to_array(weights.kernel), []
    for row, column in np.ndindex(2, 2):
        source, part = x, Weights(kernel[row::2, column::2], weights.bias / 4)
        if layer.padding == "valid" and (row or column):  # the odd taps span 5 values, so they skip the border
            size = 1, x.shape[1] - 2 * row, x.shape[2] - 2 * column, x.shape[3]
            source = Node("SLICE", (x, (0, row, column, 0), size), size)
        convolutions.append(Node("DEPTHWISE_CONV_2D", (source, part), shape, options))
    return reduce(partial(_apply_binary, "ADD"), convolutions)


def _require_last_axis(axis: Any, x: Node) -> None:
    _require([index % len(x.shape) for index in np.atleast_1d(axis)] == [len(x.shape) - 1], f"a norm over axis {axis}")


def _read_gamma_and_beta(layer: Any) -> tuple[Any, Any]:
    return _to_array(layer.gamma) if layer.scale else 1.0, _to_array(layer.beta) if layer.center else 0.0


def _lower_batch_norm(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    _require_last_axis(layer.axis, x)
    gamma, beta = _read_gamma_and_beta(layer)
    scale = gamma / np.sqrt(_to_array(layer.moving_variance) + layer.epsilon)
    return _apply_affine(x, scale, beta - _to_array(layer.moving_mean) * scale)


def _lower_layer_norm(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    _require_last_axis(layer.axis, x)
    _require(not layer.rms_scaling, "rms_scaling")
    last_axis = [len(shape) - 1]
    centered = _apply_binary("SUB", x, _reduce("MEAN", x, last_axis))
    variance = _reduce("MEAN", _apply_unary("SQUARE", centered), last_axis)
    normalized = _apply_binary("MUL", centered, _apply_unary("RSQRT", _apply_affine(variance, offset=layer.epsilon)))
    return _apply_affine(normalized, *_read_gamma_and_beta(layer))


def _lower_normalization(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    _require(not layer.invert, "an inverted Normalization")
    scale = 1 / np.maximum(np.sqrt(_to_array(layer.variance)), keras.config.epsilon())
    return _apply_affine(x, scale, -_to_array(layer.mean) * scale)


def _lower_merge(operator: str, layer: Any, shape: tuple[int, ...], *inputs: Node) -> Node:
    _require(all(len(x.shape) == len(shape) for x in inputs), "inputs of different ranks")
    match operator, inputs:
        case "MUL", (
            Node("MUL", (x, float(0.5))),
            Node("ADD", (Node("ERF", (Node("MUL", (erf_input, float(factor))),)), float(1.0))),
        ) if erf_input is x and factor == 0.5**0.5:
            return _ACTIVATIONS[activations.gelu](x)
    return reduce(partial(_apply_binary, operator), inputs)


def _lower_arithmetic(operator: str, operation: Any, shape: tuple[int, ...], *operands: Any) -> Node:
    """Lower `x + y`, `x - y`, `x * y` or `x / y`, where one operand may be a constant."""
    _require(not any(isinstance(operand, keras.Variable) for operand in operands), "a variable as an operand")
    match operator, operands:
        case _, (Node(), Node()):
            return _lower_merge(operator, operation, shape, *operands)
        case "ADD", (Node() as x, constant) | (constant, Node() as x):
            return _apply_affine(x, offset=constant)
        case "MUL", (Node() as x, constant) | (constant, Node() as x):
            return _apply_affine(x, constant)
        case "SUB", (Node() as x, constant):
            return _apply_affine(x, offset=-_to_array(constant))
        case "SUB", (constant, Node() as x):
            return _apply_affine(x, -1.0, constant)
        case "DIV", (Node() as x, constant):
            return _apply_affine(x, 1 / _to_array(constant))
    raise UnsupportedError("cannot lower a constant that is divided by a tensor to LiteRT.")


def _lower_channel_index(operation: Any, shape: tuple[int, ...], x: Node, key: Any) -> Node:
    """Lower `x[..., index]`, with which `preprocess_input` reorders RGB to BGR."""
    is_channel = isinstance(key, tuple | list) and len(key) == 2 and key[0] is Ellipsis and isinstance(key[1], int)
    _require(is_channel, f"the index {key}")
    begin = *[0] * len(shape), key[1] % x.shape[-1]
    return _reshape(Node("SLICE", (x, begin, (*shape, 1)), (*shape, 1)), shape)


def _lower_stack(operation: Any, shape: tuple[int, ...], *inputs: Node) -> Node:
    axis = operation.axis % len(shape)
    expanded = (_reshape(x, (*shape[:axis], 1, *shape[axis + 1 :])) for x in inputs)
    return _lower_concatenate(operation, shape, *expanded)


def _lower_concatenate(layer: Any, shape: tuple[int, ...], *inputs: Node) -> Node:
    _require(layer.axis % len(shape), "a concatenation along the batch")
    return Node("CONCATENATION", inputs, shape, schema.ConcatenationOptionsT(axis=layer.axis % len(shape)))


def _apply_matmul(left: Node, right: Node) -> Node:
    _require(len(left.shape) == len(right.shape) > 2, "a product over the batch")
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    # XNNPACK repacks the right side anyway, and can read it transposed.
    transposed = right.operator == "TRANSPOSE" and right.inputs[1][-2] == len(shape) - 1
    right = _swap_with_last_axis(right, -2) if transposed else right
    return Node("BATCH_MATMUL", (left, right), shape, schema.BatchMatMulOptionsT(adjY=transposed))


def _lower_dot(layer: Any, shape: tuple[int, ...], left: Node, right: Node) -> Node:
    _require(len(left.shape) == len(right.shape) == 3 and not layer.normalize, "this Dot")
    left_axis, right_axis = np.broadcast_to(layer.axes, 2) % 3
    _require(left_axis and right_axis, "a product over the batch")
    right = _swap_with_last_axis(_swap_with_last_axis(right, right_axis), 1)
    return _apply_matmul(_swap_with_last_axis(left, left_axis), right)


def _expand_padding(sides: Any) -> np.ndarray:
    """Return the padding before and after each axis, which is zero for the batch and channel axes."""
    return np.pad(np.reshape(sides, (-1, 2)), ((1, 1), (0, 0)))


def _lower_crop(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    return Node("SLICE", (x, _expand_padding(layer.cropping)[:, 0], shape), shape)


def _lower_pad(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    return Node("PAD", (x, _expand_padding(layer.padding)), shape)


def _lower_pool(operator: str, layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    height, width = layer.pool_size
    options = schema.Pool2DOptionsT(**_get_window_options(layer), filterHeight=height, filterWidth=width)
    return Node(operator, (x,), shape, options)


def _lower_global_pool(operator: str, layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    return _reshape(_reduce(operator, x, range(1, len(x.shape) - 1)), shape)


def _lower_softmax(layer: Any, shape: tuple[int, ...], x: Node) -> Node:
    _require(isinstance(layer.axis, int), "a softmax over several axes")
    return _apply_softmax(x, layer.axis)


_ACTIVATIONS: dict[Any, Callable[[Node], Node]] = {
    activations.linear: lambda x: x,
    activations.relu: partial(_apply_unary, "RELU"),
    activations.relu6: partial(_apply_unary, "RELU6"),
    activations.sigmoid: partial(_apply_unary, "LOGISTIC"),
    activations.tanh: partial(_apply_unary, "TANH"),
    activations.softmax: _apply_softmax,
    activations.silu: lambda x: _apply_binary("MUL", x, _apply_unary("LOGISTIC", x)),
    activations.hard_silu: partial(_apply_unary, "HARD_SWISH"),
    activations.hard_sigmoid: lambda x: _apply_affine(_apply_unary("RELU6", _apply_affine(x, offset=3.0)), 1 / 6),
    activations.gelu: lambda x: _apply_unary("GELU", x, schema.GeluOptionsT(approximate=False)),
    keras.ops.erf: partial(_apply_unary, "ERF"),  # LiteRT has none: it must end up inside a GELU
}


def _get_operation_class(function: Callable[[Any, Any], Any]) -> type:
    """Return the class of the operation that `function` applies to two tensors. Keras does not export it."""
    return type(sort_nodes_topologically(function(*[keras.Input((1, 1), name="matrix")] * 2))[-1].operation)


_MATMUL = _get_operation_class(keras.ops.matmul)
# These functions take the operation's arguments, with a node for each tensor.
_OPERATIONS_WITH_CONSTANTS: dict[type, Callable[..., Node]] = {
    _get_operation_class(keras.ops.add): partial(_lower_arithmetic, "ADD"),
    _get_operation_class(keras.ops.subtract): partial(_lower_arithmetic, "SUB"),
    _get_operation_class(keras.ops.multiply): partial(_lower_arithmetic, "MUL"),
    _get_operation_class(keras.ops.divide): partial(_lower_arithmetic, "DIV"),
    _get_operation_class(keras.ops.true_divide): partial(_lower_arithmetic, "DIV"),
    _get_operation_class(lambda x, y: x[..., 0]): _lower_channel_index,
}

# Each function takes the layer, its output shape and its input nodes.
_LAYERS: dict[type, Callable[..., Node]] = {
    layers.Activation: lambda layer, shape, x: _apply_activation(layer, x),
    layers.Add: partial(_lower_merge, "ADD"),
    layers.AveragePooling2D: partial(_lower_pool, "AVERAGE_POOL_2D"),
    layers.BatchNormalization: _lower_batch_norm,
    layers.Concatenate: _lower_concatenate,
    layers.Conv2D: _lower_convolution,
    layers.Cropping1D: _lower_crop,
    layers.Cropping2D: _lower_crop,
    layers.Dense: _lower_dense,
    layers.DepthwiseConv1D: _lower_convolution,
    layers.DepthwiseConv2D: _lower_convolution,
    layers.Dot: _lower_dot,
    layers.Dropout: lambda layer, shape, x: x,
    layers.EinsumDense: _lower_einsum_dense,
    layers.Flatten: lambda layer, shape, x: _reshape(x, shape),
    layers.GlobalAveragePooling1D: partial(_lower_global_pool, "MEAN"),
    layers.GlobalAveragePooling2D: partial(_lower_global_pool, "MEAN"),
    layers.GlobalMaxPooling1D: partial(_lower_global_pool, "REDUCE_MAX"),
    layers.GlobalMaxPooling2D: partial(_lower_global_pool, "REDUCE_MAX"),
    layers.Identity: lambda layer, shape, x: x,
    layers.LayerNormalization: _lower_layer_norm,
    layers.MaxPooling2D: partial(_lower_pool, "MAX_POOL_2D"),
    layers.Multiply: partial(_lower_merge, "MUL"),
    layers.Normalization: _lower_normalization,
    layers.Permute: lambda layer, shape, x: _transpose(x, (0, *layer.dims)),
    layers.ReLU: _lower_relu,
    layers.Rescaling: lambda layer, shape, x: _apply_affine(x, layer.scale, layer.offset),
    layers.Reshape: lambda layer, shape, x: _reshape(x, shape),
    layers.SeparableConv2D: _lower_separable_convolution,
    layers.Softmax: _lower_softmax,
    layers.ZeroPadding1D: _lower_pad,
    layers.ZeroPadding2D: _lower_pad,
    _MATMUL: lambda operation, shape, left, right: _apply_matmul(left, right),
    _get_operation_class(lambda x, y: keras.ops.stack([x, y], axis=1)): _lower_stack,
    **_OPERATIONS_WITH_CONSTANTS,
}
