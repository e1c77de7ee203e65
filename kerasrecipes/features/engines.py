"""Run a part of a model for inference: in Keras or, where it is faster, in LiteRT."""

import math

import keras
import numpy as np

from kerasrecipes.backends import get_backend
from kerasrecipes.backends.defaults import disable_tf32
from kerasrecipes.features.litert.converter import convert_to_litert
from kerasrecipes.features.litert.lowering import can_lower_graph
from kerasrecipes.features.runtime import BatchFunction, Engine, EnginePool, concatenate_outputs, open_litert_engine
from kerasrecipes.models.bundles import connect_outputs
from kerasrecipes.models.graph import copy_model, count_values, sort_nodes_topologically, use_precision
from kerasrecipes.system.hardware import has_gpu

VALUES_PER_BATCH = 4_000_000  # in the widest tensor; on a CPU, larger batches only exceed the CPU cache
GPU_BATCH_FACTOR = 16
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 4, 2048
MIN_INPUT_COUNT = 2  # oneDNN can be hundreds of times slower on convolutions with a batch size of 1
# LiteRT reads every weight for each image. On tiny images, which use each only a few times, Keras's batches are faster.
MIN_USES_PER_WEIGHT, MIN_IMAGES_FOR_KERAS = 20, 1000


def open_engine(
    start: keras.KerasTensor, outputs: list[keras.KerasTensor], count: int, precision: str = "float32"
) -> Engine:
    """Return this machine's fastest engine from `start` to `outputs`, for about `count` images."""
    start, outputs = connect_outputs(start, outputs)
    if precision == "int8":
        return open_litert_engine(convert_to_litert(start, outputs, "int8"))
    if precision == "float32" and is_litert_faster(outputs, count):
        return open_litert_engine(convert_to_litert(start, outputs, "float32"), many=count > 1)
    engine = KerasEngine(start, outputs, count, precision)
    if len(devices := get_backend().list_local_devices()) < 2:
        return engine

    def create_replica(device: str) -> BatchFunction:
        with keras.device(device):
            copy = copy_model(engine.model)
            replica = KerasEngine(copy.inputs[0], copy.outputs, count, precision)

        def compute(inputs: np.ndarray) -> list[np.ndarray]:
            with keras.device(device):
                return replica(inputs)

        return compute

    return EnginePool(engine.name, [create_replica(device) for device in devices], engine.batch_size)


def is_litert_faster(outputs: list[keras.KerasTensor], count: int) -> bool:
    """Return whether LiteRT can compute `outputs` for `count` images, and faster than Keras in float32."""
    nodes = sort_nodes_topologically(*outputs)
    uses_per_weight = sum(node.mac_count for node in nodes) / max(sum(node.parameter_count for node in nodes), 1)
    on_gpu = has_gpu() and count > 1  # compiling for a GPU takes longer than one image takes on a CPU
    is_faster = count < MIN_IMAGES_FOR_KERAS or uses_per_weight > MIN_USES_PER_WEIGHT
    return is_faster and not on_gpu and can_lower_graph(outputs)


class KerasEngine:
    """Runs batches of one size in Keras, padding the last, so that the model is traced once."""

    name = "keras"

    def __init__(
        self, start: keras.KerasTensor, outputs: list[keras.KerasTensor], count: int, precision: str = "float32"
    ) -> None:
        """`count` is the expected number of inputs, which selects the batch size."""
        start, outputs = connect_outputs(start, outputs)
        # Keras cannot connect an output that is the model's input, if that is an intermediate tensor.
        outputs = [keras.layers.Identity(dtype="float32")(start) if output is start else output for output in outputs]
        self.model, self._untraced_precision = keras.Model(start, outputs), precision
        nodes = sort_nodes_topologically(*self.model.outputs)
        max_tensor_size = max(count_values(tensor) for node in nodes for tensor in node.outputs)
        max_values = VALUES_PER_BATCH * (GPU_BATCH_FACTOR if has_gpu() else 1)
        max_size = min(max(max_values // max_tensor_size, MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        self.batch_size = max(math.ceil(count / math.ceil(count / max_size)) if count else 0, MIN_INPUT_COUNT)

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        batches = []
        for start in range(0, len(inputs), self.batch_size):
            batch = inputs[start : start + self.batch_size]
            count = len(batch)
            if count < self.batch_size:
                batch = np.concatenate([batch, np.zeros((self.batch_size - count, *batch.shape[1:]), batch.dtype)])
            batches.append([output[:count] for output in self._predict_batch(batch)])
        return concatenate_outputs(batches)

    def _predict_batch(self, batch: np.ndarray) -> list[np.ndarray]:
        # A trace keeps the precision, so the layers need it only the first time.
        precision = self._untraced_precision
        self._untraced_precision = "float32" if get_backend().traces_models else precision
        with use_precision(self.model, precision), disable_tf32():  # `predict` streams, outside `use_keras_defaults`
            return get_backend().predict_batch(self.model, batch)
