"""Find and parse the columns that assign rows to splits."""

import re
from collections.abc import Callable

from kerasrecipes.data.ambiguity import Option, create_ambiguity_error
from kerasrecipes.data.names import format_sample, parse_split_name
from kerasrecipes.data.sources import cells
from kerasrecipes.data.sources.columns import Column
from kerasrecipes.recipe.schema import ResolvedRecipe, SplitName

_MAX_SPLIT_VALUES = 12
_SPLIT_FLAG_NAME = re.compile(r"(?:is|in|for) ?(\w+)(?: (?:image|img|set))?")
_SPLIT_COLUMN_NAME = re.compile(r"#|.*\b(splits?|(sub|data)?set|usage|use|partition|fold|phase|stage|mode|holdout)\b.*")
_FREE_TEXT_NAME = re.compile(r"\b(notes?|comments?|remarks?|description|caption|title)\b")
_MIN_FRACTION_FOR_SPLIT = 0.05
_UNASSIGNED = ("", "unassigned")
_PARTITIONS: dict[str, SplitName] = {"0": "train", "1": "validation", "2": "test"}  # CelebA's


def find_split_columns(recipe: ResolvedRecipe, columns: list[Column]) -> list[Column]:
    """Return the column of splits, or the flags such as is_valid. Raise if the choice is ambiguous."""
    partial = [column for column in columns if not has_split_values(column) and _marks_held_out_rows(column)]
    matches = [column for column in columns if has_split_values(column)]
    matches = matches or [column for column in partial if _SPLIT_COLUMN_NAME.fullmatch(column.normalized_name)]
    if len({tuple(map(parse_split_column(column, True).get, column.cells)) for column in matches}) == 1:
        return matches[:1]
    # Under any other name, "valid" is a review status, and an occasional "test" is a remark.
    ambiguous = matches or [
        column
        for column in partial
        if not _FREE_TEXT_NAME.search(column.normalized_name)
        and sum(count for value, count in column.values.items() if value.lower() != "valid")
        >= max(2, _MIN_FRACTION_FOR_SPLIT * len(column.cells))
    ]
    if names := [column.name for column in ambiguous]:
        raise create_ambiguity_error(
            recipe,
            "data.table",
            f"which column holds the splits? Found split names in {format_sample(names)}.",
            *(Option(f'If "{name}" does', {"data.columns.split": name}) for name in names),
            Option("If none does", {"data.columns.split": "none"}),
        )
    flags = [column for column in columns if _parse_flag_name(column.normalized_name) and column.is_binary]
    # An is_valid that is true of most rows marks correct rows, not held-out rows.
    return [
        column
        for column in flags
        if (held_out_count := sum(_get_split_parser(column)(cell) not in ("train", None) for cell in column.cells))
        and held_out_count < len(column.cells) * (1 if "train" in column.normalized_name else 0.51)
    ]


def parse_split_column(column: Column, blank_is_unassigned: bool) -> dict[str, SplitName | None]:
    """Map each distinct cell to its split. Unassigned rows map to "train"."""
    parse_split, unassigned = _get_split_parser(column), _UNASSIGNED[0 if blank_is_unassigned else 1 :]
    return {cell: "train" if cell.lower() in unassigned else parse_split(cell) for cell in set(column.cells)}


def has_split_values(column: Column) -> bool:
    """Return whether most rows name a split, with both train and a held-out split among them."""
    if len(column.values) > _MAX_SPLIT_VALUES or column.is_binary:
        return False
    parse_split = _get_split_parser(column)
    splits = set(map(parse_split, column.values)) - {None}
    split_count = sum(
        count for value, count in column.values.items() if parse_split(value) or value.lower() in _UNASSIGNED
    )
    row_count = column.values.total() if _SPLIT_COLUMN_NAME.fullmatch(column.normalized_name) else len(column.cells)
    return "train" in splits and len(splits) > 1 and 2 * split_count > row_count


def _marks_held_out_rows(column: Column) -> bool:
    """Return whether the only values are splits, and other rows are unassigned."""
    values = {value for value in column.values if value.lower() not in _UNASSIGNED}
    return bool(values) and values < set(column.cells) and all(map(parse_split_name, values))


def _parse_flag_name(normalized_name: str) -> SplitName | None:
    return parse_split_name(flag[1]) if (flag := _SPLIT_FLAG_NAME.fullmatch(normalized_name)) else None


def _get_split_parser(column: Column) -> Callable[[str], SplitName | None]:
    name = column.normalized_name
    if column.is_binary and (split := _parse_flag_name(name) or parse_split_name(name)):
        meanings: dict[bool | None, SplitName] = {True: split, False: "test" if split == "train" else "train"}
        return lambda cell: meanings.get(cells.parse_boolean(cell))
    is_numbered = name == "partition" and column.values.keys() == _PARTITIONS.keys()
    return _PARTITIONS.get if is_numbered and 2 * column.values["0"] >= len(column.cells) else parse_split_name
