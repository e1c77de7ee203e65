"""`plan`: validate and compile a recipe and estimate its cost, without training it."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.data.dataset import SPLITS, Dataset
from kerasrecipes.recipe.loader import RecipeSource
from kerasrecipes.recipe.overrides import Overrides
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.recipe.unused_keys import parse_command_overrides
from kerasrecipes.system.csv_io import format_table
from kerasrecipes.training.recipe_loader import load_recipe, open_data

if TYPE_CHECKING:
    from kerasrecipes.models.builder import Network
    from kerasrecipes.planner import PhasePlan

MAX_CLASSES_SHOWN = 20
SAVE_SECONDS = 3  # the model and the report


@dataclass(frozen=True, repr=False)
class PlanEstimate:
    counts: dict[str, int]
    seconds: float  # if no phase stops early
    cache_bytes: int
    images_to_compute: int  # cache misses
    text: str

    def __repr__(self) -> str:
        return self.text


def plan(recipe: RecipeSource, overrides: Overrides = ()) -> PlanEstimate:
    """Describe what `run` would do with the same arguments, and estimate its duration from a few timed batches."""
    start_time = time.perf_counter()
    recipe = load_recipe(recipe, parse_command_overrides("run", overrides))
    recipe, dataset = open_data(recipe)
    with use_keras_defaults():
        from kerasrecipes.training.optimizers import validate_optimizers
        from kerasrecipes.training.session import TrainingSession
        from kerasrecipes.training.time_estimator import TimeEstimator

    with use_keras_defaults(), TrainingSession(recipe, dataset) as session:
        validate_optimizers(recipe)
        network, phases = session.network, session.plan.phases
        fold_count = None if recipe.trains_ensemble else recipe.data.split.folds
        seconds = time.perf_counter() - start_time + SAVE_SECONDS
        estimator = TimeEstimator(recipe, dataset, network, session.plan, session.features, Path())
        miss_count, extraction_seconds = estimator.estimate_extraction()
        durations = [estimator.estimate_phase_seconds(phase) for phase in phases]
        # Each image is trained on in all folds but one, and then for the final model.
        seconds += extraction_seconds + sum(durations) * (fold_count or 1) + estimator.estimate_evaluation_seconds()
    lines = [*_describe_dataset(dataset), "", *_describe_layers(recipe, network)]
    for phase, phase_seconds in zip(phases, durations, strict=True):
        lines += ["", *_describe_phase(phase, phase_seconds)]
    may_stop_early = any(phase.early_stopping for phase in recipe.phases.values())
    lines += [
        "",
        *([f"The phases run for each of {fold_count} folds first."] if fold_count else []),
        f"Cache: {_format_size(session.plan.cache_bytes)}; {miss_count:,} images are not in it yet, "
        f"about {_format_duration(extraction_seconds)}.",
        f"Model: {_format_size(4 * network.model.count_params())}.",
        f"Time: about {_format_duration(seconds)}" + (", unless a phase stops early." if may_stop_early else "."),
    ]
    return PlanEstimate(dataset.counts, seconds, session.plan.cache_bytes, miss_count, "\n".join(lines))


def _describe_dataset(dataset: Dataset) -> Iterator[str]:
    counts = dataset.class_counts
    names = sorted(dataset.classes, key=lambda name: counts[name, "train"])
    rows = [(name, *(f"{counts[name, split]:,}" for split in SPLITS)) for name in names]
    if len(rows) > MAX_CLASSES_SHOWN:
        half_count = MAX_CLASSES_SHOWN // 2
        rows[half_count:-half_count] = [(f"… {len(rows) - 2 * half_count} more", "", "", "")]
    total_row = f"all {len(names)}", *(f"{dataset.counts[split]:,}" for split in SPLITS)
    yield format_table([("class", *SPLITS), *rows, total_row], value_alignment="right")
    if dataset.unlabelled:
        yield f"The teacher labels {len(dataset.unlabelled):,} more images."
    if dataset.skipped:
        skipped_file = dataset.skipped[0]
        yield f"Skipping {len(dataset.skipped):,} files, such as {skipped_file.path}, which {skipped_file.reason}."
    yield from dataset.notes


def _describe_layers(recipe: ResolvedRecipe, network: "Network") -> Iterator[str]:
    """Yield a table with one row per backbone stage and per new layer."""
    groups = {}
    if backbone := network.backbone:
        stages = backbone.stages or {"": 0}
        starts = [*stages.values(), len(backbone.units)]
        for name, start, end in zip(stages, starts, starts[1:], strict=False):
            groups[f"{recipe.model.backbone} {name}"] = [layer for unit in backbone.units[start:end] for layer in unit]
    groups |= {layer.name: [layer] for layer in network.new_layers}
    from kerasrecipes.models.graph import sort_nodes_topologically

    shapes = {id(node.operation): node.outputs[0].shape[1:] for node in sort_nodes_topologically(network.model.output)}
    rows = [("layer", "output", "parameters"), ("pixels", _format_shape(network.model.input.shape[1:]), "")]
    for name, layers in ((name, layers) for name, layers in groups.items() if layers):
        rows.append((name, _format_shape(shapes[id(layers[-1])]), f"{sum(layer.count_params() for layer in layers):,}"))
    yield format_table(rows, value_alignment="right")


def _describe_phase(phase: "PhasePlan", seconds: float) -> Iterator[str]:
    settings, cut = phase.settings, phase.training_cut
    optimizer_text = f"{settings.optimizer['name']} at {settings.learning_rate:g}, {settings.schedule}"
    yield f"Phase {phase.name}: {settings.epoch_count} epochs of {optimizer_text}, about {_format_duration(seconds)}"
    yield f"  trains {phase.trainable_parameters:,} parameters, from {phase.layers[0].name} on"
    if phase.folds:
        yield f"  as {phase.folds.count} heads, each without one fold of {len(phase.folds.examples):,} images"
    views_text = f" for each of {len(phase.views)} augmented versions" if settings.augment else ""
    cut_text = f"{cut.name}, cached at {_format_size(cut.row_type.byte_count)} an image{views_text}"
    yield f"  starts from {'the pixels' if cut.is_pixels else cut_text}: {phase.reason}"


def _format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def _format_size(byte_count: int) -> str:
    rounded = float(f"{byte_count:.3g}")
    power = min(int(math.log10(max(rounded, 1))) // 3, 3)
    return f"{rounded / 1000**power:g} {('bytes', 'KB', 'MB', 'GB')[power]}"


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
