"""Tables as aligned text, and as CSV files that are safe from formula injection."""

import csv
import hashlib
import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from kerasrecipes.system.atomic_io import write_text

ROOT_COMMENT_PREFIX = "# Paths start at "  # the first line of a table whose paths are not relative to its file
_DATAFRAME_DIRECTORY = Path("runs", "tables")  # not the cache, as this may be the only copy
_FORMULA = re.compile(r"'*\s*([=@\t\r]|[-+](?!(\d+\.?\d*)?$))")


def escape_cell(value: object) -> object:
    """Round a float, and prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def unescape_cell(cell: str) -> str:
    return cell[1:] if cell[:1] == "'" and _FORMULA.match(cell[1:]) else cell


def format_csv_line(row: Sequence[object]) -> str:
    text = io.StringIO()
    csv.writer(text).writerow(map(escape_cell, row))  # with CRLF as the ending, a CR inside a value is quoted too
    return text.getvalue().removesuffix("\r\n") + "\n"


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, "".join(map(format_csv_line, (header, *rows))))


def read_csv(path: Path) -> list[dict[str, str]]:
    """Read a file from `write_csv`, with every value as an unescaped string."""
    with path.open(encoding="utf-8-sig", newline="") as file:  # a spreadsheet that saves it adds a byte order mark
        return [{name: unescape_cell(value) for name, value in row.items()} for row in csv.DictReader(file, restval="")]


def format_table(rows: Sequence[Sequence[str]], value_alignment: Literal["left", "right"] = "left") -> str:
    """Align `rows` in columns by display width. `value_alignment` applies to all columns but the first."""
    from tabulate import tabulate  # imported lazily, as every command imports this module

    return tabulate(rows, tablefmt="plain", disable_numparse=True, colglobalalign=value_alignment, colalign=["left"])


def save_if_dataframe(value: Any) -> Any:
    """Save a pandas DataFrame as CSV and return the path, so that a run can be resumed. Return other values as is."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame):
        return value
    has_index = any(value.index.names) or value.index.inferred_type == "string"
    # One missing label makes floats of the others, and the class 1 must not become "1.0".
    rows = value.convert_dtypes().to_csv(index=has_index, lineterminator="\n")
    (directory := _DATAFRAME_DIRECTORY.resolve()).mkdir(parents=True, exist_ok=True)
    text = f"{ROOT_COMMENT_PREFIX}{Path(os.path.relpath(Path.cwd(), directory)).as_posix()}\n{rows}"
    path = directory / f"{hashlib.sha256(text.encode()).hexdigest()[:16]}.csv"
    write_text(path, text)
    return path
