"""An `Engine` for ONNX Runtime on the CPU."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kerasrecipes.features.runtime import concatenate_outputs
from kerasrecipes.models import layer_names
from kerasrecipes.system.environment import disable_logs_and_telemetry
from kerasrecipes.system.hardware import get_core_count

MAX_CHUNK_SIZE = 8  # images in one call, which amortizes ONNX Runtime's overhead for each operator
CHUNKS_PER_WORKER = 2
_FATAL_LOG_SEVERITY = 4  # errors are raised as exceptions too


class OnnxEngine:
    """With `many`, each core runs its own images through one shared session; otherwise all cores share an image."""

    name = "onnx"

    def __init__(self, model: bytes, *, many: bool = True) -> None:
        with disable_logs_and_telemetry():
            import onnxruntime

        self._worker_count = get_core_count() if many else 1
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = get_core_count() // self._worker_count
        options.log_severity_level = _FATAL_LOG_SEVERITY
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it would take the decoder's cores
        self._session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        # This operator has one scale for a whole batch, so an image's outputs would depend on the other images.
        self._max_chunk_size = 1 if b"DynamicQuantizeLinear" in model else MAX_CHUNK_SIZE
        self._executor = ThreadPoolExecutor(self._worker_count)
        self.batch_size = MAX_CHUNK_SIZE * CHUNKS_PER_WORKER * self._worker_count

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        chunk_size = min(self._max_chunk_size, math.ceil(len(inputs) / self._worker_count))
        chunks = np.split(inputs, range(chunk_size, len(inputs), chunk_size))
        return concatenate_outputs(list(self._executor.map(self._compute_chunk, chunks)))

    def _compute_chunk(self, pixels: np.ndarray) -> list[np.ndarray]:
        return self._session.run(None, {layer_names.PIXELS: pixels.astype(np.float32)})
