"""A run's report.html."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from kerasrecipes.data.dataset import SPLITS, Dataset
from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.data.splits.assignment import sample_examples
from kerasrecipes.images.augmentation import augment_images
from kerasrecipes.inference.heatmaps import compute_heatmaps
from kerasrecipes.inference.overlays import overlay_heatmap
from kerasrecipes.metrics.group_pooling import pool_predictions
from kerasrecipes.metrics.scores import SplitPredictions
from kerasrecipes.models.builder import Network
from kerasrecipes.recipe.document import dump_yaml
from kerasrecipes.recipe.schema import ResolvedRecipe, SplitName
from kerasrecipes.reports import charts, summary
from kerasrecipes.reports.html import Curve, encode_thumbnails, find_path_prefix, get_color, plot_curves, write_page
from kerasrecipes.storage.metrics import Score
from kerasrecipes.storage.record import ImageFormat, Result
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.tasks import restore_task
from kerasrecipes.training.batch_augmentation import AugmentationLayers

# These bound the page's size for any dataset. The page states each truncation.
MAX_SAMPLES, MAX_MISTAKES, MAX_PAIRS, MAX_MATRIX_CLASSES, MAX_CLASS_ROWS, MAX_SKIPPED_FILES = 12, 8, 15, 12, 500, 50
REFERENCE_THRESHOLDS = 0.02, 0.1, 0.25, 0.5, 0.75, 0.9


def write_run_report(
    run_directory: Path,
    recipe: ResolvedRecipe,
    dataset: Dataset,
    network: Network,
    result: Result,
    predictions_by_split: Mapping[SplitName, SplitPredictions],
) -> None:
    split: SplitName = "test" if result.test else "validation"
    history = read_csv(run_directory / "history.csv")
    curves, task, metrics = [Curve(get_color(0), history)], restore_task(result), result.test or result.validation
    chart_metrics = dict.fromkeys((task.metric, recipe.training.monitor, "loss"))
    context = {
        "result": result,
        "split": split,
        "metrics": metrics,
        "path_prefix": find_path_prefix(dataset),
        "predictions": (predictions := predictions_by_split[split] if metrics else None),
        "group_predictions": pool_predictions(predictions) if predictions and task.group_pooling else None,
        "summary": summary,
        "skipped": result.skipped[:MAX_SKIPPED_FILES],
        "curves": {metric: plot_curves(curves, metric, label_phases=True) for metric in chart_metrics},
        "phases": list(_build_phase_rows(recipe, result, history)),
        "samples": _build_sample_grids(recipe, dataset, result.model.format),
        "recipe": dump_yaml(result.recipe),
        # `task.report_template` calls those that apply to its task.
        "charts": charts,
        "build_class_rows": partial(_build_class_rows, dataset, result),
        "build_confusion": _build_confusion,
        "build_threshold_rows": _build_threshold_rows,
    }
    if predictions:
        context |= _build_mistakes(result.model.format, network, predictions)
    write_page(run_directory / "report.html", task.report_template, title=recipe.name, **context)


def _build_phase_rows(
    recipe: ResolvedRecipe, result: Result, history: list[dict[str, str]]
) -> Iterator[dict[str, Any]]:
    for phase in result.phases:
        rows = [row for row in history if row["phase"] == phase.name]
        epoch_seconds = [float(row["seconds"]) for row in rows]
        best_epoch = phase.best_epoch if phase.validation else None  # the record holds the kept epoch
        if phase.validation and recipe.phases[phase.name].keep == "last":
            best_epoch = int(max(rows, key=lambda row: _parse_score(row).rank(recipe.training.monitor))["epoch"])
        yield {
            "phase": phase,
            "best_epoch": best_epoch,
            "setup_seconds": max(0, phase.seconds - sum(epoch_seconds)),
            "training_seconds": sum(epoch_seconds),
            "step_seconds": median(epoch_seconds) / (phase.steps or 1),
        }


def _parse_score(history_row: Mapping[str, str]) -> Score:
    return Score.model_validate({name[4:]: value or None for name, value in history_row.items() if name[:4] == "val_"})


def _build_class_rows(dataset: Dataset, result: Result) -> list[dict[str, Any]]:
    """Return at most `MAX_CLASS_ROWS` rows, in ascending order of recall."""
    counts = dataset.class_counts
    metrics = result.test or result.validation
    max_count = max(counts[name, "train"] for name in dataset.classes)
    rows: list[dict[str, Any]] = [
        {
            "name": name,
            "counts": [counts[name, split] for split in SPLITS],
            "fraction": counts[name, "train"] / max_count,
            "metrics": metrics and metrics.per_class[name],
            "recall": metrics and metrics.per_class[name].recall,
        }
        for name in dataset.classes
    ]
    return sorted(rows, key=lambda row: 2 if row["recall"] is None else row["recall"])[:MAX_CLASS_ROWS]


def _build_sample_grids(
    recipe: ResolvedRecipe, dataset: Dataset, image_format: ImageFormat
) -> dict[str, list[tuple[str, str]]]:
    examples = sample_examples(dataset.split("train"), MAX_SAMPLES, recipe.seed, every_class=False)
    grids = {"As the model sees them": (pixels := load_pixels(examples, image_format))}
    if any(phase.augment for phase in recipe.phases.values()):
        digests = [example.digest for example in examples]
        pixels = augment_images(pixels, digests, recipe.augment, recipe.seed, 0)
        pixels = AugmentationLayers(recipe.augment.layers or ())(pixels, np.random.default_rng(recipe.seed))
        grids["Augmented"] = pixels.clip(0, 255).astype(np.uint8)
    labels = [example.label for example in examples]
    return {title: list(zip(encode_thumbnails(grid), labels, strict=True)) for title, grid in grids.items()}


def _build_threshold_rows(predictions: SplitPredictions) -> list[tuple[float, int, int, int]]:
    """Count the positive class's outcomes at the run's threshold and at `REFERENCE_THRESHOLDS`."""
    task = predictions.task
    if task.positive is None or task.threshold is None:
        return []
    column = list(task.classes).index(task.positive)
    targets, rows = predictions.targets[:, column], []
    for threshold in sorted({task.threshold, *REFERENCE_THRESHOLDS}):
        predicted = (predictions.probabilities[:, column] >= threshold) & ~predictions.unknown
        true_positives, false_positives = int((predicted & targets).sum()), int((predicted & ~targets).sum())
        rows.append((threshold, true_positives, int(targets.sum()) - true_positives, false_positives))
    return rows


def _build_confusion(predictions: SplitPredictions) -> dict[str, Any]:
    """Return the confusion matrix or the most frequent confused pairs. The prediction None means "unknown"."""
    class_names, labels = predictions.task.classes, [example.label for example in predictions.examples]
    predicted = [
        None if unknown else text for text, unknown in zip(predictions.texts, predictions.unknown, strict=True)
    ]
    counts, totals = Counter(zip(labels, predicted, strict=True)), Counter(labels)
    if len(class_names) > MAX_MATRIX_CLASSES or not predictions.task.has_confusion_matrix:
        pairs = [(*pair, count, totals[pair[0]]) for pair, count in counts.most_common() if pair[0] != pair[1]]
        return {"matrix": None, "pairs": pairs[:MAX_PAIRS], "pair_count": len(pairs)}
    columns = [*class_names, *([None] if predictions.unknown.any() else [])]
    matrix = {
        label: [(column, counts[label, column], counts[label, column] / max(totals[label], 1)) for column in columns]
        for label in class_names
    }
    return {"matrix": matrix, "columns": columns}


def _build_mistakes(image_format: ImageFormat, network: Network, predictions: SplitPredictions) -> dict[str, Any]:
    """Select the `MAX_MISTAKES` largest errors, breaking ties by confidence. "Unknown" predictions are only counted."""
    incorrect = np.flatnonzero(~predictions.is_correct & ~predictions.unknown)
    errors = np.abs(predictions.decisions.astype(float) - predictions.targets).max(axis=1)  # 1 for any incorrect class
    indices = incorrect[np.lexsort((-predictions.confidence[incorrect], -errors[incorrect]))[:MAX_MISTAKES]]
    context = {"mistakes": [], "mistake_count": len(incorrect), "unknown_count": int(predictions.unknown.sum())}
    if not len(indices):
        return context
    pixels = load_pixels([predictions.examples[index] for index in indices], image_format)
    mismatches = predictions.decisions[indices] != predictions.targets[indices]
    class_indices = np.where(mismatches, predictions.probabilities[indices], -1).argmax(axis=1)
    heatmaps = compute_heatmaps(network, pixels, class_indices) if predictions.folds is None else None
    overlays = [] if heatmaps is None else list(map(overlay_heatmap, pixels, heatmaps))
    mistakes = [
        {
            "example": predictions.examples[index],
            "predicted": predictions.texts[index],
            "confidence": predictions.confidence[index],
            "thumbnails": encode_thumbnails([pixels[row], *overlays[row : row + 1]]),
        }
        for row, index in enumerate(indices)
    ]
    return context | {"mistakes": mistakes}
