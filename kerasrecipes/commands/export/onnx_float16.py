"""Convert an ONNX model to float16, and detect overflows that a CPU runtime hides by computing in float32."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from kerasrecipes.models import layer_names

_KERNEL_OPERATORS = ("Conv", "MatMul", "Gemm", "Einsum")
_MEAN_OPERATORS = ("ReduceMean", "GlobalAveragePool")  # their intermediate sums can exceed float16's 65,504


def convert_to_float16(model: Any) -> Any:
    """Return `model` with float16 weights and arithmetic, except for the nodes that need float32's range."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    mean_nodes = [node.name for node in model.graph.node if node.op_type in _MEAN_OPERATORS]
    float32_nodes = [*mean_nodes, *_find_normalization_nodes(model.graph), *_find_output_nodes(model.graph)]
    converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True, node_block_list=float32_nodes))
    converted.remove_cascaded_cast_nodes()  # otherwise values pass through float16 between two float32 nodes
    converted.topological_sort()
    return converted.model


def _find_normalization_nodes(graph: Any) -> list[str]:
    """Return the names of the nodes from each square to the product that applies its inverse root to the activations.

    tf2onnx splits layer, group and unit normalization into such nodes. In float16 the square of 256 overflows, and so
    does the inverse root of an epsilon of 1e-12.
    """
    constants = {initializer.name for initializer in graph.initializer}
    statistics: set[str] = set()
    node_names = []
    for node in graph.node:
        is_square = node.op_type == "Pow" or (node.op_type == "Mul" and node.input[0] == node.input[1])
        if is_square or (statistics.intersection(node.input) and node.op_type not in _KERNEL_OPERATORS):
            node_names.append(node.name)
            reads_activations = any(name not in statistics and name not in constants for name in node.input)
            if is_square or not (reads_activations and node.op_type in ("Mul", "Div")):
                statistics.update(node.output)
    return node_names


def _find_output_nodes(graph: Any) -> list[str]:
    """Return the names of the nodes after the last kernels: a regression's scaling, the activation and thresholds."""
    tensor_names, node_names = {output.name for output in graph.output}, []
    for node in reversed(graph.node):
        if tensor_names.intersection(node.output) and node.op_type not in _KERNEL_OPERATORS:
            tensor_names.update(node.input)
            node_names.append(node.name)
    return node_names


def find_float16_overflow(path: Path, batches: Iterable[np.ndarray]) -> str | None:
    """Return the name of the first float16 tensor that is not finite for an image of `batches`, if there is one.

    ONNX Runtime's CPU provider keeps intermediate tensors in float32. Here the largest magnitude of each becomes a
    graph output, which does have to fit in float16.
    """
    import onnx
    import onnxruntime
    from onnx import TensorProto, helper

    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    graph = model.graph
    dtypes = {tensor.name: tensor.type.tensor_type.elem_type for tensor in graph.value_info}
    tensor_names = [name for node in graph.node for name in node.output if dtypes.get(name) == TensorProto.FLOAT16]
    for name in tensor_names:
        graph.node.append(helper.make_node("Abs", [name], [f"{name}/abs"]))
        graph.node.append(helper.make_node("ReduceMax", [f"{name}/abs"], [f"{name}/peak"], keepdims=0))
        graph.output.append(helper.make_tensor_value_info(f"{name}/peak", TensorProto.FLOAT16, []))
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    # One image at a time, because the runtime may keep every tensor until it computes the peaks.
    for pixels in (image[None] for batch in batches for image in batch):
        peaks = session.run([f"{name}/peak" for name in tensor_names], {layer_names.PIXELS: pixels})
        for name, peak in zip(tensor_names, peaks, strict=False):
            if not peak < np.inf:
                return name
    return None
