"""The paired test of `compare` and `benchmark`, on runs' stored predictions for the same images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kerasrecipes.data.splits.inheritance import SPLITS_FILE
from kerasrecipes.inference.predictor import Run
from kerasrecipes.metrics.statistics import compute_paired_margin, count_groups, encode_groups
from kerasrecipes.storage.metrics import Monitor, format_quantity
from kerasrecipes.system.csv_io import read_csv

ImageKey = tuple[str, str]  # an image's digest and its label


class ImageError(NamedTuple):
    group_id: str
    error: float


class PairedTest(NamedTuple):
    image_count: int
    lead: float  # by how much the first model's mean error is lower
    margin: float  # which `abs(lead)` must exceed to be significant


def read_errors(run: Run, split: str) -> dict[ImageKey, ImageError]:
    """Return the run's error on each distinct image of `split`."""
    images = {row["path"]: row for row in read_csv(run.folder / SPLITS_FILE)}
    errors, task = {}, run.task
    for row in read_csv(run.folder / "predictions.csv"):
        if row["split"] == split:
            image = images[row["path"]]
            error = task.compute_error(row["label"], row["predicted"])
            errors[image["hash"], row["label"]] = ImageError(image.get("group") or image["hash"], error)
    return errors


def run_paired_test(
    first: Sequence[dict[ImageKey, ImageError]], second: Sequence[dict[ImageKey, ImageError]]
) -> PairedTest | None:
    """Compare two models, each given as `read_errors` for each of its seeds. None if they share no image."""
    runs = [*first, *second]
    if not (keys := [key for key in runs[0] if all(key in errors for errors in runs)]):
        return None
    # Runs can group the same images differently. The coarsest grouping claims the least independence.
    group_indices = min((encode_groups(errors[key].group_id for key in keys) for errors in runs), key=count_groups)
    matrices = [np.array([[errors[key].error for key in keys] for errors in seeds]) for seeds in (first, second)]
    differences = matrices[1].mean(axis=0) - matrices[0].mean(axis=0)
    margin = compute_paired_margin(differences, group_indices, [matrix.mean(axis=1).tolist() for matrix in matrices])
    return PairedTest(len(keys), float(differences.mean()), margin)


def format_difference(metric: Monitor, value: float) -> str:
    return f"{value * 100:.1f}" if metric == "accuracy" else format_quantity(value)
