"""Fingerprint the registered losses, metrics and augmentation layers that a recipe trains with."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.models.backbones.catalog import LAYERS
from kerasrecipes.models.source_hash import hash_source
from kerasrecipes.objectives import REGISTERED_LOSSES, REGISTERED_METRICS, format_call
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.record import CodeFingerprint
from kerasrecipes.tasks import create_task
from kerasrecipes.tasks.probes import probe_loss, probe_monitor

PROBE_TOLERANCE = 1e-4  # relative; it covers float32 rounding on other backends and hardware

TrainingCode = Mapping[str, CodeFingerprint]  # keyed by the kind and the call, as in "loss focal(gamma=2)"


def fingerprint_training_code(recipes: Sequence[ResolvedRecipe], classes: Sequence[str]) -> dict[str, CodeFingerprint]:
    fingerprints: dict[str, CodeFingerprint] = {}

    def add_fingerprint(key: str, probe: Callable[..., float | None] | None = None, *arguments: Any) -> None:
        if key not in fingerprints and (implementation := _find_registered(key)):
            with use_keras_defaults():
                value = probe(*arguments) if probe else None
            fingerprints[key] = CodeFingerprint(source=hash_source(implementation), probe=value)

    for recipe in recipes:
        task = create_task(classes, dict(recipe.data), recipe.training.monitor)
        add_fingerprint(f"metric {task.monitor}", probe_monitor, task)
        for phase in recipe.phases.values():
            if arguments := dict(phase.loss or {}):
                arguments |= {"label_smoothing": phase.label_smoothing} if phase.label_smoothing else {}
                add_fingerprint(f"loss {format_call(arguments.pop('name'), arguments)}", probe_loss, task, phase)
            for name in (name for entry in phase.augmentation_layers for name in entry):
                add_fingerprint(f"layer {name}")
    return fingerprints


def _find_registered(key: str) -> Callable[..., Any] | None:
    kind, _, call = key.partition(" ")
    name = call.partition("(")[0]
    if kind == "layer":
        return LAYERS.get(name)
    objective = (REGISTERED_LOSSES if kind == "loss" else REGISTERED_METRICS).get(name)
    return objective.implementation if objective else None


def list_edited_code(stored: TrainingCode, expected: TrainingCode) -> list[str]:
    """Return the keys whose source or probe value differs. The recipes' own difference covers a missing key."""

    def is_same(first: CodeFingerprint, second: CodeFingerprint) -> bool:
        probes = first.probe or 0.0, second.probe or 0.0
        return first.source == second.source and math.isclose(*probes, rel_tol=PROBE_TOLERANCE, abs_tol=1e-7)

    return [key for key, fingerprint in stored.items() if not is_same(fingerprint, expected.get(key, fingerprint))]


def list_unavailable_code(expected: TrainingCode) -> list[str]:
    """Return the keys that this process has not registered with the same source."""
    implementations = {key: _find_registered(key) for key in expected}
    return [key for key, actual in implementations.items() if not actual or hash_source(actual) != expected[key].source]
