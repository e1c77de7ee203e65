"""The `Engine` protocol and the LiteRT engine, which needs neither Keras nor TensorFlow."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from typing import Protocol

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.pixel_loader import stream_pixels
from kerasrecipes.storage.record import ImageFormat
from kerasrecipes.system.environment import suppress_native_logs
from kerasrecipes.system.hardware import get_core_count
from kerasrecipes.system.progress import show_progress

MAX_REPLICA_BYTES = 10**9  # of the weights of all interpreters

BatchFunction = Callable[[np.ndarray], list[np.ndarray]]


class Engine(Protocol):
    name: str
    batch_size: int  # preferred; any size above zero is accepted

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        """Return each output for `inputs`, in float32."""


def concatenate_outputs(batches: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(outputs).astype(np.float32, copy=False) for outputs in zip(*batches, strict=True)]


class EnginePool:
    """A pool of replicas of one computation, each on its own cores or device. An idle one takes the next chunk."""

    BATCHES_PER_CHUNK = 8

    def __init__(self, name: str, replicas: Sequence[BatchFunction], replica_batch_size: int) -> None:
        self.name, self.replica_batch_size = name, replica_batch_size
        self.batch_size = replica_batch_size * len(replicas) * self.BATCHES_PER_CHUNK
        self._executor = ThreadPoolExecutor(len(replicas))
        self._idle_replicas: SimpleQueue[BatchFunction] = SimpleQueue()
        for replica in replicas:
            self._idle_replicas.put(replica)

    def __call__(self, inputs: np.ndarray) -> list[np.ndarray]:
        chunk_size = self.replica_batch_size * math.ceil(len(inputs) / self.batch_size)
        chunks = (inputs[start : start + chunk_size] for start in range(0, len(inputs), chunk_size))
        return concatenate_outputs(list(chain.from_iterable(self._executor.map(self._compute_chunk, chunks))))

    def _compute_chunk(self, inputs: np.ndarray) -> list[list[np.ndarray]]:
        replica, batch_size = self._idle_replicas.get(), self.replica_batch_size
        try:
            return [replica(inputs[start : start + batch_size]) for start in range(0, len(inputs), batch_size)]
        finally:
            self._idle_replicas.put(replica)


def predict_images(
    engine: Engine, examples: Sequence[Example], format: ImageFormat, title: str
) -> Iterator[np.ndarray]:
    """Yield the first output for each image, while the next images are decoded."""
    with show_progress(title, len(examples)) as advance:
        for batch, pixels in stream_pixels(examples, format, engine.batch_size):
            yield from engine(pixels)[0]
            advance(len(batch))


def predict_rows(engine: Engine, read_rows: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """Return the first output for `count` inputs, which `read_rows` gives by their indices, a batch at a time."""
    batches = np.split(np.arange(count), range(engine.batch_size, count, engine.batch_size))
    return np.concatenate([engine(read_rows(indices))[0] for indices in batches])


def open_litert_engine(model: bytes | Path, *, many: bool = True) -> Engine:
    """With `many`, run an interpreter per core: that has more throughput than threads, but each holds the weights."""
    if isinstance(model, Path) and not str(model).isascii():
        # LiteRT maps a file by a UTF-8 name, which fails for a Latin-1 name and, on Windows, for any but ASCII.
        model = model.read_bytes()
    size = model.stat().st_size if isinstance(model, Path) else len(model)
    replica_count = max(1, min(get_core_count(), MAX_REPLICA_BYTES // size)) if many else 1
    thread_count = get_core_count() // replica_count
    with suppress_native_logs():
        return EnginePool("litert", [_create_interpreter(model, thread_count) for _ in range(replica_count)], 1)


def _create_interpreter(model: bytes | Path, thread_count: int) -> BatchFunction:
    from ai_edge_litert.interpreter import Interpreter

    source = {"model_path": str(model)} if isinstance(model, Path) else {"model_content": model}
    interpreter = Interpreter(**source, num_threads=thread_count)
    interpreter.allocate_tensors()
    (pixels,), outputs = interpreter.get_input_details(), interpreter.get_output_details()

    def compute(image: np.ndarray) -> list[np.ndarray]:
        interpreter.set_tensor(pixels["index"], image.astype(np.float32))
        interpreter.invoke()
        return [interpreter.get_tensor(output["index"]) for output in outputs]

    return compute
