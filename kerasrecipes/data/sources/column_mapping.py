"""Assign a table's columns to the roles of `data.columns`."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kerasrecipes.data.file_scanner import has_image_suffix
from kerasrecipes.data.names import has_mask_word
from kerasrecipes.data.sources.columns import Column, create_missing_column_error
from kerasrecipes.data.sources.image_locator import ImageLocator
from kerasrecipes.data.sources.label_columns import find_presence_column, infer_label_columns, is_presence_like
from kerasrecipes.data.sources.split_columns import find_split_columns, has_split_values
from kerasrecipes.data.sources.table_parser import ParsedTable, normalize_header
from kerasrecipes.data.splits import subjects
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import Columns, ResolvedRecipe

_SAMPLE_SIZE = 200
_PATH_NAME = re.compile(r"file|path|image|img|photo|picture|name")
_NO_COLUMN = {"label": "folder", "split": "none", "group": "none", "presence": "none"}


@dataclass(frozen=True)
class ColumnMapping:
    path: Column
    labels: list[Column]  # several are one-hot; with none, an image's directory is its label
    splits: list[Column]  # several are flags, such as is_valid and is_test
    groups: list[Column]  # named `group`, or listed in data.columns.group
    unused: list[Column]  # `subjects.assign_subjects` searches these for identifiers
    is_label_guessed: bool = False  # the label column was chosen only by elimination
    presence: Column | None = None  # with a row for each image and class, whether the image has that class

    @property
    def has_identifiers(self) -> bool:
        """Return whether any column may group the rows by subject."""
        named = [column for column in self.unused if subjects.is_subject_name(column.normalized_name)]
        return any(len(column.values) < column.values.total() for column in (*self.groups, *named))


def infer_column_mapping(
    recipe: ResolvedRecipe, parsed: ParsedTable, columns: list[Column], locator: ImageLocator
) -> ColumnMapping:
    """`parsed` and `locator` belong to the first table, whose rows come first."""
    stated = {role: _resolve_stated_columns(recipe, parsed, columns, role) for role in Columns.model_fields}
    candidates = _list_unassigned(columns, stated)
    # With `columns: {label: group}`, that column does not also serve under its usual meaning.
    mapping = {
        role: _find_by_header(parsed, candidates, role) or None if selected is None else selected
        for role, selected in stated.items()
    }
    mapping["presence"] = stated["presence"]  # a column of that name may as well be the label
    candidates = _list_unassigned(columns, mapping)

    path = mapping["path"][0] if mapping["path"] else find_path_column(candidates, len(parsed.rows), locator)
    if path is None:
        raise create_missing_column_error(
            recipe, parsed, columns, "path", "path", "data.table", " No other column names images."
        )
    candidates = [column for column in candidates if column is not path]
    splits = mapping["split"]
    if splits is None:
        splits = find_split_columns(recipe, candidates)
    candidates = [column for column in candidates if column not in splits and not has_split_values(column)]
    # Only a table with several rows for an image can say which classes the image does not have.
    is_long = mapping["presence"] is None and len(path.values) < path.values.total()
    labels, is_label_guessed = mapping["label"], False
    if labels is None:
        label_candidates = [column for column in candidates if not (is_long and is_presence_like(column))]
        labels, is_label_guessed = infer_label_columns(recipe, parsed, columns, label_candidates or candidates, path)
    presence = mapping["presence"][0] if mapping["presence"] else None
    if mapping["presence"] is None and len(labels) == 1:
        remaining = [column for column in candidates if column not in labels]
        presence = find_presence_column(recipe, remaining, path, labels[0])
    if presence and len(labels) != 1:
        raise recipe.error("data.columns.presence", f"expected one label column beside it, found {len(labels)}.")
    groups = mapping["group"] or []
    unused = [column for column in columns if column not in (path, *labels, *splits, *groups, presence)]
    return ColumnMapping(path, labels, splits, groups, unused, is_label_guessed, presence)


def _list_unassigned(columns: list[Column], mapping: dict[str, list[Column] | None]) -> list[Column]:
    return [column for column in columns if not any(column in selected for selected in mapping.values() if selected)]


def serialize_column_mapping(mapping: ColumnMapping, columns: list[Column]) -> dict[str, str | list[str]]:
    """Return the `data.columns` values that select the same columns. A role that has no such value is omitted."""
    name_counts = Counter(normalize_header(column.name) for column in columns if column.has_header)

    def get_reference(column: Column) -> str | None:
        if column.has_header and name_counts[normalize_header(column.name)] == 1:
            return column.name
        is_first = next(other for other in columns if other.position == column.position) is column
        return str(column.position) if column.position and is_first and not name_counts[str(column.position)] else None

    presence = [mapping.presence] if mapping.presence else []
    selected = {"path": [mapping.path], "label": mapping.labels, "split": mapping.splits, "presence": presence}
    if not presence and any(map(is_presence_like, mapping.unused)):
        del selected["presence"]  # it has no negative row yet, and "none" would read a later one as positive
    values: dict[str, str | list[str]] = {}
    for role, role_columns in selected.items():
        names = list(filter(None, map(get_reference, role_columns)))
        if not role_columns and not name_counts[_NO_COLUMN[role]]:
            values[role] = _NO_COLUMN[role]
        elif len(names) == len(role_columns) and (len(names) == 1 or (names and role == "label")):
            values[role] = names[0] if len(names) == 1 else names
    return values


def validate_matching_headers(recipe: ResolvedRecipe, tables: Sequence[ParsedTable], path: Column) -> None:
    """Raise if a later table lacks the path column, since all its rows would seem empty."""
    start = 0
    for parsed in tables:
        if start and parsed.rows and not any(path.cells[start : start + len(parsed.rows)]):
            raise recipe.error(
                "data.table",
                f'{tables[0].path} names its images in the column "{path.name}", and {parsed.path} has nothing in such '
                "a column. Give the tables the same header, or leave that one out of data.table.",
            )
        start += len(parsed.rows)


def find_path_column(columns: list[Column], row_count: int, locator: ImageLocator) -> Column | None:
    samples = {column: set(column.cells[: row_count : max(1, row_count // _SAMPLE_SIZE)]) for column in columns}
    exists = locator.create_existence_check(cell for sample in samples.values() for cell in sample)
    match_counts = {column: sum(map(exists, sample)) for column, sample in samples.items()}
    suffixed = {column for column, sample in samples.items() if any(map(has_image_suffix, sample))}
    # If the files are numbered, a row index or a class index can match an ID.
    preferred = [column for column in columns if 2 * match_counts[column] > max(match_counts.values())] or suffixed

    def score_column(column: Column) -> tuple[bool, bool, bool, bool, int]:
        is_mask, is_path = has_mask_word(column.normalized_name), bool(_PATH_NAME.search(column.normalized_name))
        return not is_mask, column in suffixed, is_path, column.has_header, match_counts[column]

    return max((column for column in columns if column in preferred), key=score_column, default=None)


def _find_by_header(parsed: ParsedTable, columns: list[Column], name: str) -> list[Column]:
    matches = [
        column for column in columns if column.has_header and normalize_header(column.name) == normalize_header(name)
    ]
    if len(matches) > 1 and parsed.header:
        raise InputError(f'{parsed.path}:{parsed.header[0]}: expected one column "{name}", found {len(matches)}.')
    return matches


def _resolve_stated_columns(
    recipe: ResolvedRecipe, parsed: ParsedTable, columns: list[Column], role: str
) -> list[Column] | None:
    names = getattr(recipe.data.columns or Columns(), role)
    if not names:
        return None
    selected = []
    for name in [names] if isinstance(names, str) else names:
        matches = _find_by_header(parsed, columns, name)
        matches = matches or [column for column in columns if str(column.position) == name][:1]
        if not matches and name.lower() != _NO_COLUMN.get(role):
            raise create_missing_column_error(recipe, parsed, columns, role, name, f"data.columns.{role}")
        selected += matches
    return selected
