"""Everything that differs between Keras's TensorFlow, JAX and torch backends."""

import functools
import importlib

from kerasrecipes.backends.backend import Backend
from kerasrecipes.errors import InputError
from kerasrecipes.system import hardware

BACKEND_NAMES = ("tensorflow", "jax", "torch")
MIN_COMPUTE_CAPABILITY_FOR_BFLOAT16 = 8  # Ampere


@functools.cache
def get_backend() -> Backend:
    """Return the backend that Keras uses. This imports Keras."""
    import keras

    if (name := keras.backend.backend()) not in BACKEND_NAMES:
        raise InputError(f'KERAS_BACKEND: expected one of {", ".join(BACKEND_NAMES)}, got "{name}".')
    backend: Backend = importlib.import_module(f"{__name__}.{name}").BACKEND
    return backend


def get_fast_precisions() -> list[str]:
    """Return the precisions below float32 that the GPU, or without one the CPU, has instructions for."""
    if hardware.has_gpu():
        return ["bfloat16"] if get_backend().get_compute_capability() >= MIN_COMPUTE_CAPABILITY_FOR_BFLOAT16 else []
    return hardware.get_cpu_precisions()


def describe_unused_gpu() -> str | None:
    if not hardware.has_nvidia_driver() or hardware.has_gpu():
        return None
    package = get_backend().gpu_package
    return f"This machine has an NVIDIA driver, but Keras finds no GPU and uses the CPU. Install {package}."
