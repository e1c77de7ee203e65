"""Import Keras without its logs, and set its global configuration for the duration of a call."""

import importlib
import logging
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType

from kerasrecipes.backends import get_backend
from kerasrecipes.system.environment import disable_logs_and_telemetry, shared_contextmanager, suppress_native_logs


def import_keras() -> ModuleType:
    if "keras" in sys.modules:
        return importlib.import_module("keras")  # this waits for another thread that is importing it
    with disable_logs_and_telemetry(), suppress_native_logs():
        return importlib.import_module("keras")


@contextmanager
def use_keras_defaults() -> Iterator[None]:
    """Set Keras to float32 and channels last. On exit, restore its configuration and the random generators' state."""
    config = import_keras().config
    policy = config.dtype_policy()  # thread-local
    config.set_dtype_policy("float32")
    try:
        with disable_logs_and_telemetry(), _use_global_defaults(), disable_tf32():
            yield
    finally:
        config.set_dtype_policy(policy)


@shared_contextmanager
def _use_global_defaults() -> Iterator[None]:
    import numpy as np

    config, logger = import_keras().config, logging.getLogger("tensorflow")
    with ExitStack() as stack:
        stack.callback(config.set_floatx, config.floatx())
        stack.callback(config.set_image_data_format, config.image_data_format())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(logger.removeFilter, _is_not_retracing_warning)
        config.set_floatx("float32")
        config.set_image_data_format("channels_last")
        stack.enter_context(get_backend().initialize_on_host())
        logger.addFilter(_is_not_retracing_warning)
        yield


@shared_contextmanager
def disable_tf32() -> Iterator[None]:
    import_keras()
    with get_backend().disable_tf32():
        yield


def _is_not_retracing_warning(record: logging.LogRecord) -> bool:
    """Every phase and trial has its own model, which TensorFlow mistakes for one function traced too often."""
    return "retracing" not in str(record.msg)
