"""Format predictions as CSV or JSON lines, and validate the file that `predict --out` replaces."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kerasrecipes.data.sources.table_formats import BINARY_SUFFIXES
from kerasrecipes.errors import InputError
from kerasrecipes.inference.prediction import Prediction
from kerasrecipes.system.csv_io import format_csv_line
from kerasrecipes.tasks.regression import format_number
from kerasrecipes.tasks.task import Task

JSON_LINES_SUFFIXES = ".json", ".jsonl", ".ndjson"
_OUTPUT_PREFIXES = (
    b"path,label,confidence",
    b"path,value,low,high",
    b'{"path": ',
    b"group,label,confidence",
    b'{"group": ',
)


def create_error_record(task: Task, path: str, error: str, top: int, probabilities: bool) -> dict[str, Any]:
    """Return the keys of a readable image's record with None as their values, and `error`."""
    by_class, value = dict.fromkeys(task.classes, 0.0), None if task.class_names else 0.0
    record = dict.fromkeys(Prediction(path, task.classes[0], 0.0, by_class, (), value).to_record(top))
    return (
        record | ({"probabilities": dict.fromkeys(by_class)} if probabilities else {}) | {"path": path, "error": error}
    )


def format_record(record: dict[str, Any], *, with_header: bool, as_json: bool) -> str:
    """In CSV, each probability has a column, named after its class, and any `error` column is the last."""
    if as_json:
        return json.dumps(record) + "\n"
    cells = [(name, value) for name, value in record.items() if name not in ("probabilities", "error")]
    if "value" in record:  # six digits suffice for a probability, but not for every regression target
        cells = [(name, format_number(value) if isinstance(value, float) else value) for name, value in cells]
    for name, probability in record.get("probabilities", {}).items():
        cells.append((f"probability_{name}" if name in record else name, probability))
    if "error" in record:
        cells.append(("error", record["error"]))
    header, row = zip(*cells, strict=True)
    return (format_csv_line(header) if with_header else "") + format_csv_line(row)


def validate_output_path(path: Path, input_paths: Sequence[Path], as_json: bool) -> None:
    """Raise unless the suffix fits the format, and `path` is new, empty or an earlier output that is not an input."""
    if path.suffix.lower() in (*BINARY_SUFFIXES, ".tsv") or (as_json and path.suffix.lower() == ".csv"):
        raise InputError(f"--out: expected a {'.jsonl' if as_json else '.csv or .jsonl'} file, got {path}.")
    if not path.exists():
        return
    if path.is_file() and not any(map(path.samefile, input_paths)):
        with path.open("rb") as file:
            if not (prefix := file.read(64)) or prefix.startswith(_OUTPUT_PREFIXES):
                return
    raise InputError(f"--out: {path} is an input, or exists and is not an output of `predict`. Choose another path.")
