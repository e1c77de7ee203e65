"""Evaluate a loss or a monitor on fixed synthetic data, to validate it and to detect a change in its behaviour."""

import numpy as np

from kerasrecipes.recipe.schema import Phase
from kerasrecipes.tasks.task import Task

MIN_PROBE_COUNT, MAX_PROBE_COUNT, PROBES_PER_CLASS = 64, 1024, 16


def create_probe(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 targets, and outputs that are independent of them."""
    class_count = len(task.classes)
    row_count = max(np.clip(PROBES_PER_CLASS * class_count, MIN_PROBE_COUNT, MAX_PROBE_COUNT), class_count)
    # RandomState's stream is the same in all NumPy versions.
    target_logits, logits = np.random.RandomState(0).uniform(-2, 2, (2, row_count, class_count)) + task.probe_offset
    target_logits[:class_count] += 5 * np.eye(class_count)  # every class occurs
    targets = task.compute_decisions(task.compute_probabilities(target_logits))
    return targets.astype(np.float32), task.compute_probabilities(logits).astype(np.float32)


def probe_loss(task: Task, phase: Phase) -> float:
    import keras

    return float(keras.ops.convert_to_numpy(task.create_keras_loss(phase)(*create_probe(task))))


def probe_monitor(task: Task) -> float | None:
    targets, outputs = create_probe(task)
    return task.compute_monitor_fields(outputs, targets)[task.monitor]
