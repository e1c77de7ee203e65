"""Parse a table cell as a boolean, a number, labels or a nested structure."""

import ast
import json
import re
import unicodedata
from collections.abc import Collection
from typing import Any

_BOOLEANS = {
    **dict.fromkeys(("1", "1,0", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "0,0", "false", "f", "no", "n"), False),
}
# As NumPy and spreadsheets may write 0 and 1.
_FLOAT_BOOLEAN = re.compile(r"0(\.0*)?([eE][-+]?\d+)?|1(\.0*)?([eE][-+]?0+)?")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|REF!|VALUE!|NAME\?|DIV/0!|NUM!|NULL!)")
_NULL_SPELLINGS = ("NA", "<NA>", "NULL", "null", "NaN", "nan", "\\N")
_MISSING_LABEL = re.compile("|".join((*map(re.escape, _NULL_SPELLINGS), "(?i:n/a|unlabell?ed)")))
# In lower case. The additional spellings can be class names, but never identify a subject.
MISSING_IDENTIFIERS = frozenset(
    {*map(str.lower, _NULL_SPELLINGS), "", "n/a", "#n/a", "none", "unknown", "-", "-1", "-1.0", "?"}
)
_STRUCTURE = re.compile(r"""[\[{]\s*([\[{"']|[\]}]$)|\[[-+\de.,\s]+\]$|\{.*:.*\}$|\(['"].*\)$""", re.DOTALL)


def parse_boolean(cell: str) -> bool | None:
    return {0.0: False, 1.0: True}.get(float(cell)) if _FLOAT_BOOLEAN.fullmatch(cell) else _BOOLEANS.get(cell.lower())


def normalize_finding(cell: str) -> str:
    """Return the key of `cell` in data.finding_values: "empty" for a blank, and "-1" for -1.0."""
    if is_blank(cell):
        return "empty"
    cell = unicodedata.normalize("NFKC", cell).casefold().replace("\u2212", "-")
    return f"{float(cell.replace(',', '.')) + 0.0:g}" if is_number(cell) else cell


def is_number(cell: str) -> bool:
    return re.fullmatch(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?", cell) is not None


def is_blank(cell: str) -> bool:
    return not cell or _SPREADSHEET_ERROR.fullmatch(cell) is not None


def find_missing_markers(values: Collection[str]) -> set[str]:
    """Return the `values` that mark a missing label, as R, pandas and databases write it."""
    markers = {value for value in values if _MISSING_LABEL.fullmatch(value)}
    # NA is also a region beside EU, and a bottle can be labelled or unlabelled.
    if any(re.fullmatch(r"[A-Z]{2}", value) for value in values if value != "NA"):
        markers.discard("NA")
    if any(re.fullmatch(r"labell?ed", value.lower()) for value in values):
        markers = {marker for marker in markers if not marker.lower().startswith("un")}
    return markers


def is_structure(cell: str) -> bool:
    return _STRUCTURE.match(cell) is not None


def parse_structure(cell: str) -> Any:
    """Parse JSON or a Python literal. Return None if `cell` is neither."""
    cell = re.sub(r"(?<=[^\s,:\[]')\s+(?=')", ", ", cell)  # NumPy writes ['a' 'b'], which Python would read as 'ab'
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return None


def parse_labels(cell: str) -> tuple[str, ...] | None:
    """Parse `cat`, `["cat", "dog"]` or `{"choices": ["cat"]}`. Return None for boxes and vectors."""
    if not is_structure(cell):
        return () if is_blank(cell) else (cell,)
    return _extract_labels(parse_structure(cell))


def _extract_labels(value: Any) -> tuple[str, ...] | None:
    if isinstance(value, dict):
        if all(isinstance(is_checked, bool) for is_checked in value.values()):  # VIA's check boxes
            return tuple(str(name) for name, is_checked in value.items() if is_checked)
        return _extract_labels(*value.values()) if len(value) == 1 else None
    items = list(value) if isinstance(value, list | tuple | set) else [value]
    if not all(type(item) in (str, int) and not is_structure(str(item)) for item in items):
        return None
    if items == [1, 0] or (len(set(items)) < len(items) and not isinstance(items[0], str)):
        return None  # a one-hot vector
    return tuple(filter(None, (str(item).strip() for item in items)))
