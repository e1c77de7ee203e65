"""CPU and GPU detection, and a parallel `map`."""

import functools
import json
import os
import platform
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kerasrecipes.errors import InputError

_CPU_FLAGS_BY_PRECISION = {
    "int8": {"avx_vnni", "avx512_vnni", "amx_int8", "asimddp"},
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
}


@functools.cache
def _read_cpuinfo() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = (line.partition(":") for line in (path.read_text().splitlines() if path.exists() else []))
    return {name.strip(): value.strip() for name, _, value in lines}


def get_cpu_name() -> str:
    return _read_cpuinfo().get("model name") or platform.processor()


def get_cpu_flags() -> set[str]:
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return {"asimddp"}  # all Apple silicon has the dot-product extension
    return set((_read_cpuinfo().get("flags") or _read_cpuinfo().get("Features", "")).split())


def get_cpu_precisions() -> list[str]:
    """Return the precisions below float32 that the CPU has instructions for."""
    return [name for name, flags in _CPU_FLAGS_BY_PRECISION.items() if flags & get_cpu_flags()]


def has_gpu() -> bool:
    import keras

    return any("gpu" in device for device in keras.distribution.list_devices())


def has_nvidia_driver() -> bool:
    """Detect the driver without importing a backend."""
    return bool(shutil.which("nvidia-smi")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def get_worker_count() -> int:
    try:
        cluster = json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
        return max(1, sum(len(cluster.get(job, ())) for job in ("chief", "worker")))
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f'TF_CONFIG: expected JSON with a "cluster" and a "task" ({error}).') from None


def validate_single_worker(command: str) -> None:
    if get_worker_count() > 1:
        raise InputError(f"TF_CONFIG lists several workers, and only `run` can use them. Unset it for `{command}`.")


MAX_THREADS = 16
MAX_CHUNK_SIZE = 64


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """`map` in a thread pool, in chunks because scheduling a task costs as much as decoding a small image."""
    thread_count = min(get_core_count(), MAX_THREADS, len(items))
    if thread_count < 2:
        yield from map(function, items)
        return
    chunk_size = max(1, min(MAX_CHUNK_SIZE, len(items) // (4 * thread_count)))
    with ThreadPoolExecutor(thread_count) as pool:
        chunks = (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))
        for results in pool.map(lambda chunk: [function(item) for item in chunk], chunks):
            yield from results


@functools.cache
def get_core_count() -> int:
    """Return the number of cores within the process's affinity and its container's quota."""
    import joblib

    return int(joblib.cpu_count())
