"""The inference latency of a stored run."""

import time
from pathlib import Path
from statistics import median

import numpy as np

from kerasrecipes.inference.predictor import load

MIN_CALLS, MAX_CALLS, TARGET_SECONDS = 3, 25, 0.5


def measure_latency(run_directory: Path) -> float:
    """Return the median seconds that `predict`'s engine takes for one decoded image, after one warm-up call."""
    run = load(run_directory)  # a new `Run`, so that its engine is freed on return
    engine = run.get_engine(1)
    pixels = np.random.default_rng(0).integers(0, 256, (1, *run.spec.model.image_size, 3), np.uint8)
    engine(pixels)
    durations: list[float] = []
    while len(durations) < MIN_CALLS or (len(durations) < MAX_CALLS and sum(durations) < TARGET_SECONDS):
        start_time = time.perf_counter()
        engine(pixels)
        durations.append(time.perf_counter() - start_time)
    return median(durations)
