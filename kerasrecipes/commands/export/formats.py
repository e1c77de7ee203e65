"""The export formats: ONNX, LiteRT with built-in operations only, and a SavedModel for TensorFlow Serving."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from kerasrecipes.commands.export.litert_metadata import write_classifier_metadata
from kerasrecipes.commands.export.onnx_float16 import convert_to_float16, find_float16_overflow
from kerasrecipes.commands.export.quantization import cast_litert_kernels, quantize_litert_kernels, quantize_onnx_model
from kerasrecipes.features.litert.flatbuffer import pack_model
from kerasrecipes.features.runtime import open_litert_engine
from kerasrecipes.models import layer_names

if TYPE_CHECKING:
    import keras

Predict = Callable[[np.ndarray], list[np.ndarray]]  # float32 pixels → each output
# From the model, its float32 export, the precision and batches of training pixels, to the given path.
Quantize = Callable[["keras.Model", Path, str, Iterable[np.ndarray], Path], None]


@dataclass(frozen=True)
class Format:
    suffix: str
    write: Callable[["keras.Model", Path], None]
    open: Callable[[Path, list[str]], Predict]  # in the format's own runtime, for the outputs of these names
    quantize: Quantize | None = None
    write_labels: Callable[[Path, Mapping[str, Sequence[str]]], None] | None = None  # into the file, by output name
    find_overflow: Callable[[Path, Iterable[np.ndarray]], str | None] | None = None  # if it computes in float16
    batch_size: int | None = None  # if fixed
    modules: tuple[str, ...] = ()  # optional dependencies, whose packages have the same names


OPSET = 18


def _compute_named_outputs(model: "keras.Model", pixels: Any) -> dict[str, Any]:
    outputs = model(pixels)
    return dict(zip(model.output_names, outputs if len(model.outputs) > 1 else [outputs], strict=True))


def _is_depthwise(model: "keras.Model") -> bool:
    """Depthwise networks quantize badly: they have few weights, and channels of very different ranges."""
    return any(type(layer).__name__ in ("DepthwiseConv2D", "SeparableConv2D") for layer in model._flatten_layers())


@contextmanager
def _collect_garbage_frequently() -> Iterator[None]:
    """tf2onnx copies the graph, with its weights, for each of some 40 optimizer passes, and each copy is a cycle.

    Python collects long-lived cycles only once they are a quarter of all objects, and TensorFlow has very many. With
    those frozen, full collections are frequent and quick.
    """
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.collect()  # this counts the objects again
    gc.set_threshold(1000, 1, 1)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def _write_onnx(model: "keras.Model", path: Path) -> None:
    import onnx
    import tensorflow as tf
    import tf2onnx

    for layer in model.layers:
        if type(layer).__name__ == "Normalization":  # tf2onnx would make its tensors inputs of the graph
            layer.mean, layer.variance = np.asarray(layer.mean), np.asarray(layer.variance)
    function = tf.function(lambda pixels: _compute_named_outputs(model, pixels), autograph=False)
    signature = [tf.TensorSpec(model.input.shape, name=layer_names.PIXELS)]
    with _collect_garbage_frequently():
        converted, _ = tf2onnx.convert.from_function(function, signature, opset=OPSET)
    converted.graph.output.sort(key=lambda output: model.output_names.index(output.name))  # tf2onnx sorts them by name
    onnx.save(converted, path)


def _open_onnx(path: Path, names: list[str]) -> Predict:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(names, {layer_names.PIXELS: pixels})


def _quantize_onnx(
    model: "keras.Model", float32_path: Path, precision: str, batches: Iterable[np.ndarray], path: Path
) -> None:
    import onnx
    from onnxruntime import quantization

    from kerasrecipes.models.graph import sort_nodes_topologically

    if precision == "float16":
        onnx.save(convert_to_float16(onnx.load(float32_path)), path)
        return
    nodes = sort_nodes_topologically(*model.outputs)
    convolution_mac_count = sum(node.mac_count for node in nodes if type(node.operation).__name__ == "Conv2D")
    is_convolutional = 10 * convolution_mac_count > sum(node.mac_count for node in nodes)
    # Without VNNI, x86 sums 8-bit products in 16 bits, which weights of the full range overflow.
    options = {"per_channel": True, "reduce_range": True}
    if not is_convolutional and not _is_depthwise(model):
        quantization.quantize_dynamic(float32_path, path, op_types_to_quantize=["MatMul", "Gemm"], **options)
        return
    # ONNX Runtime's convolutions are fast in int8 only with static scales, which clip activations to the calibration
    # range. That would cap a regression's values, and one scale per tensor is too coarse for a depthwise network.
    source_path, batches = float32_path, list(batches)
    if not _is_depthwise(model) and layer_names.PROBABILITIES in model.output_names:
        feeds = ({layer_names.PIXELS: batch} for batch in batches)
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantization.quantize_static(float32_path, path, reader, op_types_to_quantize=["Conv"], **options)
        source_path = path
    quantize_onnx_model(onnx_model := onnx.load(source_path), batches)  # those that are still float32
    onnx.save(onnx_model, path)


_ONNX_MODULES = "tf2onnx", "onnx", "onnxruntime"
ONNX = Format(".onnx", _write_onnx, _open_onnx, _quantize_onnx, None, find_float16_overflow, modules=_ONNX_MODULES)


def _write_litert(model: "keras.Model", path: Path) -> None:
    from kerasrecipes.features.litert.converter import convert_to_litert

    content = convert_to_litert(model.input, model.outputs, "float32")
    converted = schema.ModelT.InitFromPackedBuf(content)
    for buffer in converted.buffers:
        if buffer.offset:  # constants outside the flatbuffer would be lost on repacking, and old runtimes ignore them
            buffer.data, buffer.offset, buffer.size = np.frombuffer(content, np.uint8, buffer.size, buffer.offset), 0, 0
    (graph,) = converted.subgraphs
    endpoints = dict(zip([layer_names.PIXELS, *model.output_names], [*graph.inputs, *graph.outputs], strict=True))
    for name, index in endpoints.items():
        graph.tensors[index].name = name
    pixels, *outputs = (schema.TensorMapT(name, index) for name, index in endpoints.items())
    converted.signatureDefs = [schema.SignatureDefT([pixels], outputs, "serving_default")]
    path.write_bytes(pack_model(converted))


def _open_litert(path: Path, names: list[str]) -> Predict:
    return open_litert_engine(path.read_bytes())


def _quantize_litert(
    model: "keras.Model", float32_path: Path, precision: str, batches: Iterable[np.ndarray], path: Path
) -> None:
    litert_model = schema.ModelT.InitFromPackedBuf(float32_path.read_bytes())
    if precision == "float16":
        cast_litert_kernels(litert_model)
    else:
        quantize_litert_kernels(litert_model, list(batches) if _is_depthwise(model) else [])
    path.write_bytes(pack_model(litert_model))


LITERT = Format(
    ".tflite", _write_litert, _open_litert, _quantize_litert, write_labels=write_classifier_metadata, batch_size=1
)


def _write_saved_model(model: "keras.Model", path: Path) -> None:
    import keras
    import tensorflow as tf

    archive = keras.export.ExportArchive()
    archive.track(model)
    signature = [tf.TensorSpec(model.input.shape, name=layer_names.PIXELS)]
    archive.add_endpoint("serving_default", lambda pixels: _compute_named_outputs(model, pixels), signature)
    archive.write_out(str(path), verbose=False)


def _open_saved_model(path: Path, names: list[str]) -> Predict:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))

    def predict(pixels: np.ndarray) -> list[np.ndarray]:
        outputs = loaded.signatures["serving_default"](pixels=pixels)
        return [outputs[name].numpy() for name in names]

    return predict


SAVED_MODEL = Format("", _write_saved_model, _open_saved_model)
