"""Select the images on which an export is calibrated and checked."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.file_scanner import find_images
from kerasrecipes.data.loader import read_source
from kerasrecipes.data.splits.inheritance import SPLITS_FILE
from kerasrecipes.errors import InputError
from kerasrecipes.inference.predictor import Run
from kerasrecipes.models.backbones.catalog import describe_backbone
from kerasrecipes.recipe.loader import read_recipe
from kerasrecipes.recipe.overrides import relocate_paths
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.tasks.task import Task

FLOAT32_SAMPLE_SIZE, QUANTIZED_SAMPLE_SIZE, CALIBRATION_SIZE = 32, 2000, 64


@dataclass(frozen=True)
class ExportExamples:
    sample: list[Example]  # in hash order, so any prefix is a random sample
    is_scored: bool  # whether validation metrics are computed on `sample`
    edge_cases: list[Example]  # training images of rare classes or extreme values, which a random sample can miss
    calibration: list[Example]


def select_examples(run: Run, directory: PathLike | None, *, quantize: bool) -> ExportExamples:
    """Find the run's images by hash, in `directory` if it is given. Other images serve only to compare outputs."""
    available = find_images([Path(directory)])[0] if directory is not None else _read_run_examples(run)
    by_digest = {example.digest: example for example in sorted(available, key=lambda example: example.digest)}
    by_split: dict[str, list[Example]] = {"train": [], "validation": [], "test": []}
    for row in sorted(read_csv(run.folder / SPLITS_FILE), key=lambda row: row["hash"]):
        if row["hash"] in by_digest:
            by_split[row["split"]].append(run.task.attach_label(by_digest[row["hash"]], row["label"]))
    train, validation, test = by_split.values()
    test_digests = {example.digest for example in test}
    fallback = [example for example in by_digest.values() if example.digest not in test_digests] or test
    if not quantize:
        return ExportExamples((validation or fallback)[:FLOAT32_SAMPLE_SIZE], False, [], [])
    sample = (validation or fallback)[:QUANTIZED_SAMPLE_SIZE]
    edge_cases = _select_edge_cases(run.task, train, sample if validation else []) if train else []
    calibration = _interleave_labels(train or fallback)[:CALIBRATION_SIZE]
    is_scored = bool(validation) and not run.result.trained_on_validation
    return ExportExamples(sample, is_scored, edge_cases, calibration)


def _select_edge_cases(task: Task, train: list[Example], sample: list[Example]) -> list[Example]:
    indices = task.select_edge_cases(task.compute_targets(train), task.compute_targets(sample))
    return [train[index] for index in np.unique(np.concatenate(indices))]


def _interleave_labels(examples: list[Example]) -> list[Example]:
    """Order `examples` round-robin by label, so that a prefix includes the rare classes."""
    counters: dict[object, Iterator[int]] = defaultdict(count)
    return sorted(examples, key=lambda example: next(counters[example.label]))


def _read_run_examples(run: Run) -> list[Example]:
    stored = relocate_paths(run.spec.recipe, run.result.folder, run.folder)
    data = {"data": stored["data"] | {"unlabelled": None}}
    try:
        recipe = read_recipe(data, {"model.layers": ["Flatten"]}, describe_backbone)
        return read_source(recipe, allow_unreadable=True).examples
    except InputError as error:
        raise InputError(
            f"An export is checked on real images, and the run's own can't be read. {error}\n"
            "Name a directory of such images with --images."
        ) from None
