"""Process-wide settings: the library changes them temporarily, and the command line permanently."""

import ctypes
import gc
import logging
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from kerasrecipes.system.hardware import get_core_count, has_nvidia_driver

_LOG_AND_TELEMETRY_SETTINGS = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    "NO_GCE_CHECK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "ORT_DISABLE_TELEMETRY": "1",
}
# Otherwise the first process takes all, or three quarters, of a GPU's memory.
GPU_MEMORY_GROWTH = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h


def shared_contextmanager(generator: Callable[[], Iterator[None]]) -> Callable[[], Any]:
    """Like `contextmanager`, but reference-counted across threads: the first entry sets up, the last exit undoes."""
    lock, stack, entry_count = threading.RLock(), ExitStack(), 0

    @contextmanager
    def manager() -> Iterator[None]:
        nonlocal entry_count
        with lock:
            if not entry_count:
                stack.enter_context(contextmanager(generator)())
            entry_count += 1
        try:
            yield
        finally:
            with lock:
                entry_count -= 1
                if not entry_count:
                    stack.close()

    return manager


@shared_contextmanager
def disable_logs_and_telemetry() -> Iterator[None]:
    """Set the environment variables that disable logs and telemetry in libraries first imported in the block."""
    unset_names = _LOG_AND_TELEMETRY_SETTINGS.keys() - os.environ.keys()
    os.environ.update({name: _LOG_AND_TELEMETRY_SETTINGS[name] for name in unset_names})
    yield
    for name in unset_names:
        os.environ.pop(name, None)


@shared_contextmanager
def suppress_native_logs() -> Iterator[None]:
    """TensorFlow and LiteRT write notices from C++, whatever their log level is set to."""
    stderr_descriptor, level = os.dup(2), logging.root.manager.disable
    logging.disable(logging.WARNING)
    with Path(os.devnull).open("w") as null_device:
        os.dup2(null_device.fileno(), 2)
    yield
    os.dup2(stderr_descriptor, 2)
    os.close(stderr_descriptor)
    logging.disable(level)


def tune_process() -> None:
    """Configure a dedicated process. Call this before TensorFlow is imported."""
    settings = _LOG_AND_TELEMETRY_SETTINGS | GPU_MEMORY_GROWTH
    if platform.machine() in ("x86_64", "AMD64"):
        # TensorFlow leaves this off without AVX-512, though it trains small convolutions much faster there too.
        settings["TF_ENABLE_ONEDNN_OPTS"] = "1"
    if get_core_count() < (os.cpu_count() or 1):  # TensorFlow does not read a container's quota
        settings |= dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "OMP_NUM_THREADS"), str(get_core_count()))
    if has_nvidia_driver() and "triton_gemm" not in (flags := os.environ.get("XLA_FLAGS", "")):
        # XLA would spend longer than a short run on compiling and timing matrix kernels, where cuBLAS has them ready.
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_enable_triton_gemm=false".strip()
    for name, value in settings.items():
        os.environ.setdefault(name, value)
    gc.set_threshold(100_000)  # importing TensorFlow creates many long-lived objects that each collection scans
    if platform.libc_ver()[0] == "glibc":
        # glibc unmaps each freed large tensor, and the page faults of remapping it can cost as much as the computation.
        mallopt = ctypes.CDLL(None).mallopt
        if not mallopt(_M_MMAP_THRESHOLD, 2**30):
            mallopt(_M_MMAP_THRESHOLD, 2**25)  # the maximum before glibc 2.35
        mallopt(_M_TRIM_THRESHOLD, 2**30)
        mallopt(_M_ARENA_MAX, 1)


def get_cache_directory() -> Path:
    return Path(os.environ.get("KERASRECIPES_CACHE") or platformdirs.user_cache_dir("kerasrecipes")).expanduser()
