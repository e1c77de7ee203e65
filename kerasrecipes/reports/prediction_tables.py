"""A run's predictions.csv and group_predictions.csv."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from kerasrecipes.metrics.group_pooling import get_subject_ids, pool_predictions
from kerasrecipes.metrics.scores import SplitPredictions
from kerasrecipes.recipe.schema import SplitName
from kerasrecipes.system.csv_io import write_csv

_COMMON_COLUMNS = "split", "label", "predicted", "confidence"


def write_prediction_tables(directory: Path, predictions: Mapping[SplitName, SplitPredictions]) -> None:
    image_rows, group_rows = [], []
    for split, scored in predictions.items():
        subject_ids = get_subject_ids(scored.examples)
        groups = ["" if key == item.digest else key for key, item in zip(subject_ids, scored.examples, strict=True)]
        image_rows += _build_rows(split, scored, groups)
        if scored.task.group_pooling:
            group_rows += _build_rows(split, pool_predictions(scored), list(Counter(subject_ids).values()))
    extra_columns = ["positive_probability"] * any(scored.task.positive is not None for scored in predictions.values())
    write_csv(directory / "predictions.csv", ("path", *_COMMON_COLUMNS, "group", *extra_columns), image_rows)
    if group_rows:
        header = "group", *_COMMON_COLUMNS, "image_count", *extra_columns
        write_csv(directory / "group_predictions.csv", header, group_rows)


def _build_rows(split: SplitName, scored: SplitPredictions, column: Sequence[object]) -> list[tuple[object, ...]]:
    """`column` follows the confidence, and precedes the positive class's probability, if there is such a class."""
    columns = [scored.texts, scored.confidence.tolist(), column]
    if scored.task.positive is not None:
        columns.append(scored.probabilities[:, list(scored.task.classes).index(scored.task.positive)].tolist())
    return [(item.path, split, item.label, *cells) for item, *cells in zip(scored.examples, *columns, strict=True)]
