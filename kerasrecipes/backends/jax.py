"""The JAX backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import jax
import keras
import numpy as np

from kerasrecipes.backends.backend import Backend, Tensor

_MATMUL_PRECISION_OPTION = "jax_default_matmul_precision"


def _fill_on_host(value: float, shape: Sequence[int], dtype: str | None) -> Tensor:
    return jax.device_put(np.full(shape, value, keras.backend.standardize_dtype(dtype)))


def _sample_normal_on_host(initializer: keras.Initializer, shape: Sequence[int], dtype: str | None = None) -> Tensor:
    if not isinstance(initializer.seed, int):
        return keras.random.normal(shape, initializer.mean, initializer.stddev, dtype, initializer.seed)
    values = np.random.default_rng(abs(initializer.seed)).normal(initializer.mean, initializer.stddev, shape)
    return jax.device_put(values.astype(keras.backend.standardize_dtype(dtype)))


_HOST_INITIALIZERS = {
    keras.initializers.Zeros: lambda _, shape, dtype=None: _fill_on_host(0, shape, dtype),
    keras.initializers.Ones: lambda _, shape, dtype=None: _fill_on_host(1, shape, dtype),
    keras.initializers.RandomNormal: _sample_normal_on_host,
}


class JaxBackend(Backend):
    name, version, gpu_package = "jax", jax.__version__, "JAX with CUDA"

    @contextmanager
    def disable_tf32(self) -> Iterator[None]:
        """`jax.default_matmul_precision` would apply to the calling thread only."""
        previous_precision = getattr(jax.config, _MATMUL_PRECISION_OPTION)
        jax.config.update(_MATMUL_PRECISION_OPTION, "highest")
        try:
            yield
        finally:
            jax.config.update(_MATMUL_PRECISION_OPTION, previous_precision)

    def compute_gradient(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> np.ndarray:
        return np.asarray(jax.grad(function)(inputs))

    @contextmanager
    def initialize_on_host(self) -> Iterator[None]:
        """Keras has no hook for this, and an initializer of another class would be stored in model.keras."""
        with ExitStack() as stack:
            for initializer_class, function in _HOST_INITIALIZERS.items():
                stack.callback(setattr, initializer_class, "__call__", initializer_class.__call__)
                initializer_class.__call__ = function
            yield

    def evaluate_schedule(self, schedule: Callable[[Tensor], Tensor], step: Tensor) -> Tensor:
        return jax.jit(schedule)(step)

    def predict_once(self, model: keras.Model, inputs: np.ndarray) -> Tensor:
        """An eager call would compile each operation separately."""
        return model.predict_on_batch(inputs)

    def get_compute_capability(self) -> int:
        major = getattr(jax.devices()[0], "compute_capability", "").partition(".")[0]
        return int(major) if major.isdigit() else 0


BACKEND = JaxBackend()
