"""The TensorFlow backend."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import keras
import numpy as np
import tensorflow as tf

from kerasrecipes.backends.backend import Backend, Tensor

PREFETCH_BATCH_COUNT = 4


class TensorFlowBackend(Backend):
    name, version, gpu_package = "tensorflow", tf.__version__, "the `gpu` extra"
    supports_tensorflow_tools = True
    max_bytes_per_execution = math.inf  # it reads the batches of one execution one at a time

    @contextmanager
    def disable_tf32(self) -> Iterator[None]:
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)

    def compute_gradient(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> np.ndarray:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            output = function(inputs)
        return np.asarray(tape.gradient(output, inputs, unconnected_gradients="zero"))

    def get_compute_capability(self) -> int:
        details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
        return int(details.get("compute_capability", (0,))[0])

    def list_local_devices(self) -> list[str]:
        """Return the GPUs or, without any, the logical CPUs."""
        device_type = "gpu" if tf.config.list_logical_devices("GPU") else "cpu"
        return [f"{device_type}:{index}" for index in range(len(tf.config.list_logical_devices(device_type.upper())))]

    def create_fit_input(self, batches: keras.utils.PyDataset) -> tf.data.Dataset:
        """Keras would enable tf.data's autotuner, whose thread can delay the end of `fit` by a minute."""
        signature = tuple(tf.TensorSpec((None, *array.shape[1:]), array.dtype) for array in batches[0])
        dataset = tf.data.Dataset.from_generator(
            lambda: map(batches.__getitem__, range(len(batches))), output_signature=signature
        )
        options = tf.data.Options()
        options.autotune.enabled = False
        return dataset.prefetch(PREFETCH_BATCH_COUNT).with_options(options)


BACKEND = TensorFlowBackend()
