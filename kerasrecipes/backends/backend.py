"""The interface of a backend, with the implementations that most backends share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import keras
    import numpy as np

Tensor = Any  # of the backend


class Backend(ABC):
    name: str
    version: str
    gpu_package: str  # the package to suggest if the backend finds no GPU
    supports_tensorflow_tools = False  # tf.distribute, tf2onnx and SavedModel
    traces_models = True  # if not, every call runs the layers' Python code
    max_bytes_per_execution: float = 100_000_000  # of the batches that one call of the train function holds at once

    @abstractmethod
    def disable_tf32(self) -> AbstractContextManager[None]:
        """On NVIDIA GPUs, float32 products otherwise use a 10-bit mantissa."""

    @abstractmethod
    def compute_gradient(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> np.ndarray:
        """Return the gradient of the scalar `function(inputs)` with respect to `inputs`."""

    @abstractmethod
    def get_compute_capability(self) -> int:
        """Return the major CUDA compute capability of the first GPU, or 0 if it is not NVIDIA's."""

    def list_local_devices(self) -> list[str]:
        """Return the devices to distribute work over, or nothing if the backend uses only its first."""
        return []

    def seed_epochs(self, seed: Sequence[int]) -> AbstractContextManager[list[keras.callbacks.Callback]]:
        """Provide callbacks that make any randomness outside Keras's seed generators follow `seed` and the epoch."""
        return nullcontext([])

    def create_fit_input(self, batches: keras.utils.PyDataset) -> Any:
        return batches

    def convert_batch(self, arrays: Sequence[np.ndarray]) -> tuple[Any, ...]:
        """Prepare a training batch for `fit`. This may run in a loader thread."""
        return tuple(arrays)

    def initialize_on_host(self) -> AbstractContextManager[None]:
        """Create initial weights without compiling a program for each shape, on a backend that would."""
        return nullcontext()

    def evaluate_schedule(self, schedule: Callable[[Tensor], Tensor], step: Tensor) -> Tensor:
        return schedule(step)

    def predict_once(self, model: keras.Model, inputs: np.ndarray) -> Tensor:
        """Return the output of a `model` that runs only once, so that tracing it would not pay off."""
        return model(inputs)

    def predict_batch(self, model: keras.Model, inputs: np.ndarray) -> list[np.ndarray]:
        """Return each output in the dtype that it was computed in."""
        import keras

        return list(keras.tree.flatten(model.predict_on_batch(inputs)))
