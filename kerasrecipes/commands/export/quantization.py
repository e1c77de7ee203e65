"""Quantize the kernels of a float32 export with the least change to its outputs.

The formats' own quantizers round every weight of every layer to the nearest step, which costs a MobileNet accuracy.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerasrecipes.commands.export.litert_metadata import bump_min_runtime_version
from kerasrecipes.features.litert.flatbuffer import pack_model, round_to_int8
from kerasrecipes.features.runtime import open_litert_engine
from kerasrecipes.models import layer_names

MIN_WEIGHTS_FOR_INT8 = 2**14
MAX_FLOAT32_FRACTION = 0.05  # of all weights, so that a model of small kernels alone still shrinks
MAX_INPUTS_FOR_GPTQ = 2048  # its cost is cubic in a kernel's input count
DAMPING = 0.01  # of the inputs' mean square, because a few images give a singular Gram matrix
FLOAT16_RANGE = 2**-10, 65504  # of a kernel's largest magnitude; below it, most weights would be subnormal


def select_kernels[Key](sizes: Mapping[Key, int]) -> list[Key]:
    """Return the keys of all kernels but the smallest, whose quantization saves little and costs the most accuracy."""
    keys, float32_budget = sorted(sizes, key=sizes.__getitem__), MAX_FLOAT32_FRACTION * sum(sizes.values())
    totals = zip(keys, accumulate(sizes[key] for key in keys), strict=True)
    return [key for key, total in totals if sizes[key] >= MIN_WEIGHTS_FOR_INT8 or total > float32_budget]


def quantize_kernel(kernel: np.ndarray, gram: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the int8 values of a `kernel` of shape [inputs, outputs], and the scale of each output.

    Given `gram`, the Gram matrix of its inputs, later rows compensate each rounding error (GPTQ, arXiv 2210.17323).
    """
    values, scales = round_to_int8(kernel)
    if gram is None or not gram.any():
        return values, scales
    order = np.argsort(-gram.diagonal(), kind="stable")
    damped = gram[np.ix_(order, order)] + DAMPING * gram.diagonal().mean() * np.eye(len(order))
    cholesky = np.linalg.cholesky(np.linalg.inv(damped))
    targets, errors = (kernel / scales)[order], np.zeros(kernel.shape)
    for index, row in enumerate(order):
        target = targets[index] - cholesky[index, :index] @ errors[:index]
        values[row] = np.clip(np.rint(target), -127, 127)
        errors[index] = (target - values[row]) / cholesky[index, index]
    return values, scales


def _compute_gram_matrices[Key](
    keys: Sequence[Key], read_inputs: Callable[[np.ndarray], list[np.ndarray]], batches: Iterable[np.ndarray]
) -> dict[Key, np.ndarray]:
    """Return the Gram matrix of each kernel's input channels, which `read_inputs` gives as the last axis."""
    sums: dict[Key, Any] = dict.fromkeys(keys, 0)
    for batch in batches:
        for key, values in zip(keys, read_inputs(batch), strict=True):
            rows = values.reshape(-1, values.shape[-1]).astype(np.float64)
            sums[key] += rows.T @ rows
    return sums


def quantize_litert_kernels(model: Any, batches: Sequence[np.ndarray]) -> None:
    """Modify `model` in place. LiteRT then quantizes these operators' inputs dynamically, and multiplies in int8."""
    # The first operator version that takes float32 inputs and per-channel scales, and the first runtime that has it.
    versions = {schema.BuiltinOperator.CONV_2D: (5, "2.4.0"), schema.BuiltinOperator.FULLY_CONNECTED: (12, "2.17.0")}
    (graph,) = model.subgraphs
    consumers: dict[int, list[Any]] = {}
    for operator in graph.operators:
        for index in operator.inputs[operator.inputs >= 0].tolist():
            consumers.setdefault(index, []).append(operator)
    kernels = {
        index: data.view(np.float32).reshape(graph.tensors[index].shape[0], -1).T
        for index, operators in consumers.items()
        if (data := model.buffers[graph.tensors[index].buffer].data) is not None
        and all(model.operatorCodes[operator.opcodeIndex].builtinCode in versions for operator in operators)
        and all(operator.inputs[1] == index for operator in operators)
    }
    selected = select_kernels({index: kernel.size for index, kernel in kernels.items()})
    inputs = {index: consumers[index][0].inputs[0] for index in selected}
    pointwise = [
        index
        for index in selected
        if len(kernels[index]) == graph.tensors[inputs[index]].shape[-1] <= MAX_INPUTS_FOR_GPTQ
    ]
    grams = {}
    if batches and pointwise:
        instrumented = copy.copy(model)
        instrumented.subgraphs, instrumented.signatureDefs = [copy.copy(graph)], None
        outputs = instrumented.subgraphs[0].outputs = sorted({inputs[index] for index in pointwise})
        grams = _compute_gram_matrices(outputs, open_litert_engine(pack_model(instrumented)), batches)
    for index in selected:
        tensor = graph.tensors[index]
        values, scales = quantize_kernel(kernels[index], grams.get(inputs[index]) if index in pointwise else None)
        model.buffers.append(schema.BufferT(values.T.ravel().view(np.uint8)))
        tensor.type, tensor.buffer = schema.TensorType.INT8, len(model.buffers) - 1
        tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=np.zeros(len(scales), "int64"))
        for operator in consumers[index]:
            code = model.operatorCodes[operator.opcodeIndex]
            operator_version, runtime_version = versions[code.builtinCode]
            code.version = max(code.version, operator_version)
            bump_min_runtime_version(model, runtime_version)
            if isinstance(operator.builtinOptions, schema.FullyConnectedOptionsT):
                operator.builtinOptions.asymmetricQuantizeInputs = True
    _clear_unused_buffers(model)


def cast_litert_kernels(model: Any) -> None:
    """Store the kernels of `model` in float16. Biases and offsets, such as a regression's centre, stay in float32."""
    (graph,), codes = model.subgraphs, schema.BuiltinOperator
    kernel_codes = codes.CONV_2D, codes.DEPTHWISE_CONV_2D, codes.FULLY_CONNECTED
    operators = [op for op in graph.operators if model.operatorCodes[op.opcodeIndex].builtinCode in kernel_codes]
    model.operatorCodes.append(schema.OperatorCodeT(codes.DEQUANTIZE, None, 3, codes.DEQUANTIZE))  # 3 reads float16
    bump_min_runtime_version(model, "1.15.0")
    for index in sorted({operator.inputs[1] for operator in operators}):
        tensor = graph.tensors[index]
        data = model.buffers[tensor.buffer].data
        if data is not None and FLOAT16_RANGE[0] < np.abs(data.view(np.float32)).max() < FLOAT16_RANGE[1]:
            graph.operators.insert(0, schema.OperatorT(len(model.operatorCodes) - 1, [len(graph.tensors)], [index]))
            graph.tensors.append(schema.TensorT(tensor.shape, schema.TensorType.FLOAT16, len(model.buffers)))
            model.buffers.append(schema.BufferT(data.view(np.float32).astype(np.float16).view(np.uint8)))
            tensor.buffer = 0
    _clear_unused_buffers(model)


def _clear_unused_buffers(model: Any) -> None:
    """Equal tensors can share a buffer, so a buffer is emptied only when nothing refers to it."""
    used = {owner.buffer for owner in (*model.subgraphs[0].tensors, *(model.metadata or ()))}
    model.buffers = [buffer if index in used else schema.BufferT() for index, buffer in enumerate(model.buffers)]


def quantize_onnx_model(model: Any, batches: Sequence[np.ndarray]) -> None:
    """Modify `model` in place, for storage only: a runtime folds the two new nodes, and computes in float32."""
    from onnx import TensorProto, helper, numpy_helper

    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT}
    axes, consumers = {}, {}  # for each kernel, the axis of its output channels and a node that reads it
    for node in graph.node:
        options = {attribute.name: attribute.i for attribute in node.attribute}
        if node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in constants and options.get("group", 1) == 1:
            axes[node.input[1]] = 0 if node.op_type == "Conv" or options.get("transB") else -1
            consumers[node.input[1]] = node
    selected = select_kernels({name: int(np.prod(constants[name].dims)) for name in axes})
    kernels = {name: np.moveaxis(numpy_helper.to_array(constants[name]), axes[name], -1) for name in selected}
    pointwise = [name for name, kernel in kernels.items() if kernel[..., 0].size == len(kernel) <= MAX_INPUTS_FOR_GPTQ]
    grams = {}
    if pointwise:
        read_inputs = _create_input_reader(model, [consumers[name] for name in pointwise])
        grams = _compute_gram_matrices(pointwise, read_inputs, batches)
    for name, kernel in kernels.items():
        values, scales = quantize_kernel(kernel.reshape(-1, kernel.shape[-1]), grams.get(name))
        arrays = (
            np.moveaxis(array, -1, axes[name])
            for array in (values.reshape(kernel.shape), np.array(scales, ndmin=kernel.ndim))
        )
        graph.initializer.remove(constants[name])
        graph.initializer.extend(map(numpy_helper.from_array, arrays, (f"{name}/int8", f"{name}/scales")))
        graph.node.insert(0, helper.make_node("Mul", [f"{name}/float32", f"{name}/scales"], [name]))
        graph.node.insert(0, helper.make_node("Cast", [f"{name}/int8"], [f"{name}/float32"], to=TensorProto.FLOAT))


def _create_input_reader(model: Any, nodes: Sequence[Any]) -> Callable[[np.ndarray], list[np.ndarray]]:
    """Return a function from pixels to the first input of each of `nodes`, with channels last."""
    import onnx
    import onnxruntime

    instrumented, names = copy.deepcopy(model), list(dict.fromkeys(node.input[0] for node in nodes))
    instrumented.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(instrumented.SerializeToString(), providers=["CPUExecutionProvider"])

    def read_inputs(pixels: np.ndarray) -> list[np.ndarray]:
        values = dict(zip(names, session.run(names, {layer_names.PIXELS: pixels}), strict=True))
        return [np.moveaxis(values[node.input[0]], 1 if node.op_type == "Conv" else -1, -1) for node in nodes]

    return read_inputs
