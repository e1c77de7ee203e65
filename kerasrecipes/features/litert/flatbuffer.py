"""A graph of LiteRT's built-in operators, and its serialization."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any, Literal

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

Precision = Literal["float32", "int8"]

_SCHEMA_VERSION = 3
_ALIGNMENT = 64
# GELU is the newest operator that is written. Version 5 keeps the input's rank, and version 2 has dilation.
_MIN_RUNTIME_VERSION = np.frombuffer(b"2.9.0".ljust(16, b"\0"), np.uint8)
_OPERATOR_VERSIONS = {schema.BuiltinOperator.FULLY_CONNECTED: 5, schema.BuiltinOperator.DEPTHWISE_CONV_2D: 2}
# A smaller kernel saves less time in int8 than it takes to quantize its input.
_MIN_WEIGHTS_FOR_INT8 = 2**14


@dataclass(eq=False)
class Node:
    """An operator and its float32 result. The graph's input has no operator."""

    operator: str
    inputs: tuple[Any, ...]  # nodes, constants and `Weights`
    shape: tuple[int, ...]
    options: Any = None
    is_shared: bool = field(default=False, init=False)  # several layers read it


@dataclass(frozen=True)
class Weights:
    """The constants of `((x * gain + shift) @ kernel) * scale + bias`. The kernel is read only on serialization."""

    kernel: Any  # in Keras's layout
    bias: np.ndarray
    scale: Any = 1.0
    gain: Any = 1.0
    shift: Any = None


def sort_ancestors(outputs: Sequence[Node]) -> list[Node]:
    """Return `outputs` and their ancestors, each node after its inputs."""
    parents: dict[Node, list[Node]] = {}
    pending = list(outputs)
    while pending:
        if (node := pending.pop()) not in parents:
            parents[node] = [source for source in node.inputs if isinstance(source, Node)]
            pending += parents[node]
    return list(TopologicalSorter(parents).static_order())


def serialize_graph(start: Node, outputs: Sequence[Node], precision: Precision) -> bytes:
    builder = _ModelBuilder()
    indices = {start: builder.add_tensor(start.shape)}
    for node in sort_ancestors(outputs):
        if node is start:
            continue
        inputs = []
        for source in node.inputs:
            if isinstance(source, Node):
                inputs.append(indices[source])
            elif isinstance(source, Weights):
                inputs += builder.add_weights(source, node.operator, precision)
            else:
                inputs.append(builder.add_constant(np.asarray(source)))
        indices[node] = builder.add_tensor(node.shape)
        builder.add_operator(node, inputs, indices[node])
    return builder.serialize(indices[start], [indices[output] for output in outputs])


class _ModelBuilder:
    def __init__(self) -> None:
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._codes: dict[int, int] = {}
        self._arrays: list[np.ndarray] = []

    def add_tensor(self, shape: Sequence[int], **fields: Any) -> int:
        self._tensors.append(schema.TensorT(shape=list(shape), name=str(len(self._tensors)), **fields))
        return len(self._tensors) - 1

    def add_constant(self, array: np.ndarray, quantization: Any = None) -> int:
        dtype = "int8" if quantization else "int32" if array.dtype.kind == "i" else "float32"
        self._arrays.append(np.ascontiguousarray(array, dtype))
        tensor_type = getattr(schema.TensorType, dtype.upper())
        return self.add_tensor(array.shape, type=tensor_type, buffer=len(self._arrays), quantization=quantization)

    def add_weights(self, weights: Weights, operator: str, precision: Precision) -> list[int]:
        """Add the kernel, in LiteRT's layout, and the bias. Return their tensor indices."""
        kernel, bias = np.asarray(weights.kernel), weights.bias
        if operator == "DEPTHWISE_CONV_2D":
            kernel = kernel.reshape(1, *kernel.shape[:2], -1)
            return [self.add_constant(kernel * weights.scale), self.add_constant(bias)]
        if weights.shift is not None:
            bias = bias + np.einsum("i,io->o", weights.shift, kernel) * weights.scale
            kernel = kernel * weights.gain[:, None]
        kernel, quantization = kernel * weights.scale, None
        if precision == "int8" and kernel.size >= _MIN_WEIGHTS_FOR_INT8:
            kernel, scales = round_to_int8(kernel)
            quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=np.zeros(len(scales), "int64"))
        return [self.add_constant(np.moveaxis(kernel, -1, 0), quantization), self.add_constant(bias)]

    def add_operator(self, node: Node, inputs: list[int], output: int) -> None:
        code = self._codes.setdefault(getattr(schema.BuiltinOperator, node.operator), len(self._codes))
        options_name = type(node.options).__name__.removesuffix("T") if node.options else "NONE"
        options_type = getattr(schema.BuiltinOptions, options_name)
        self._operators.append(
            schema.OperatorT(code, inputs, [output], builtinOptionsType=options_type, builtinOptions=node.options)
        )

    def serialize(self, start: int, outputs: list[int]) -> bytes:
        """Return the flatbuffer, then the constants, whose offsets it holds: they are copied once, and aligned."""
        buffers = [schema.BufferT(offset=1, size=array.nbytes) for array in self._arrays]
        placeholder_code = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
        model = schema.ModelT(
            version=_SCHEMA_VERSION,
            operatorCodes=[
                schema.OperatorCodeT(min(code, placeholder_code), None, _OPERATOR_VERSIONS.get(code, 1), code)
                for code in self._codes
            ],
            subgraphs=[schema.SubGraphT(self._tensors, [start], outputs, self._operators)],
            buffers=[schema.BufferT(), *buffers, schema.BufferT(_MIN_RUNTIME_VERSION)],  # 0 is the empty sentinel
            metadata=[schema.MetadataT("min_runtime_version", 1 + len(buffers))],
        )
        end = len(pack_model(model))  # every nonzero offset has the same encoded size
        parts: list[Any] = []
        for buffer, array in zip(buffers, self._arrays, strict=True):
            buffer.offset = end + -end % _ALIGNMENT
            parts += [bytes(buffer.offset - end), array]
            end = buffer.offset + array.nbytes
        return b"".join([pack_model(model), *parts, bytes(_ALIGNMENT)])  # XNNPACK may read a little past a constant


def round_to_int8(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest int8 values of `kernel`, and the scale of each output channel."""
    max_magnitudes = np.abs(kernel).reshape(-1, kernel.shape[-1]).max(axis=0)
    scales = np.maximum(max_magnitudes / 127, 1e-20)  # XNNPACK rejects a scale of zero
    return np.rint(kernel / scales).astype("int8"), scales


def pack_model(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
