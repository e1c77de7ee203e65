"""Find the columns that hold the labels, and the column that marks a label as absent."""

import re
from pathlib import Path

from kerasrecipes.data.ambiguity import Option, create_ambiguity_error, describe_classes
from kerasrecipes.data.file_scanner import has_image_suffix
from kerasrecipes.data.names import format_sample
from kerasrecipes.data.sources import cells
from kerasrecipes.data.sources.columns import Column, create_missing_column_error
from kerasrecipes.data.sources.table_parser import ParsedTable
from kerasrecipes.data.splits import subjects
from kerasrecipes.recipe.schema import ResolvedRecipe

_MAX_OPTION_COUNT = 12
_LABEL_NAME = re.compile(
    r"(image |true )?(labels?|class(es)?|category|categories|target|choices?|tags?|y|diagnosis|species|breed)"
    r"( ?(name|id|index))?"
)
# Metadata that tools record about an image or its annotation.
_METADATA_NAME = re.compile(
    r"|id|index|idx|unnamed \d+|annotat(or|ion id)|(created|updated) (at|by)|lead time|agreement|confidence"
    r"|(image |img )?(width|height)|file size|region (count|id)|date|time(stamp)?|url|licen[cs]e|k? ?fold"
    r"|[xy] ?(min|max)|unlabell?ed|notes?|comments?|index level \d+"
)
_PRESENCE_NAME = re.compile(r"(is )?(confidence|present|presence|positive|exists|applies|value)")


def infer_label_columns(
    recipe: ResolvedRecipe, parsed: ParsedTable, columns: list[Column], candidates: list[Column], path: Column
) -> tuple[list[Column], bool]:
    """Return the label column or the one-hot columns, and whether they are a guess."""
    expanded = {column.name.rpartition(".")[0] for column in candidates if column.position is None}
    informative = [
        column
        for column in candidates
        if column.name not in expanded and not _METADATA_NAME.fullmatch(column.normalized_name)
        if column.has_header or not parsed.header
    ]
    eligible = [column for column in informative if _can_hold_labels(column)]
    # A subject column may hold the classes, but is never guessed to.
    non_subject = [column for column in eligible if not subjects.is_subject_name(column.normalized_name)]
    preferred = non_subject or eligible
    stated_values = set(map(cells.normalize_finding, recipe.data.finding_values))

    def is_finding(value: str) -> bool:
        return cells.parse_boolean(value) is not None or cells.normalize_finding(value) in stated_values

    binary = [
        column
        for column in informative
        if column.is_nearly_binary or (column.values and all(map(is_finding, column.values)))
    ]
    one_hot = binary if sum(len(set(column.cells)) > 1 for column in binary) > 1 else []

    named = [column for column in preferred if is_label_name(column.normalized_name)]
    named = [column for column in named if column not in one_hot] or ([] if _is_one_hot(one_hot) else named)
    parent_columns = [column for column in preferred if all(map(_matches_parent_name, path.cells, column.cells))]
    for certain in (named, parent_columns):
        if certain and _are_equivalent(certain):
            return [min(certain, key=_is_numeric)], False
    if one_hot and not named and (set(preferred) <= set(one_hot) or (len(one_hot) > 2 and _is_one_hot(one_hot))):
        return one_hot, False
    if non_subject and _are_equivalent(preferred):
        return [min(preferred, key=_is_numeric)], True
    if not any(len(column.values) > 1 for column in informative) and len(set(map(get_parent_name, path.cells))) > 1:
        return [], True
    if not preferred:
        raise create_missing_column_error(
            recipe, parsed, columns, "label", "label", "data.table", " No other column holds classes."
        )
    single_columns = sorted(preferred, key=lambda column: (column not in named, column in one_hot))[:_MAX_OPTION_COUNT]
    options = [Option(_describe_values(column), {"data.columns.label": column.name}) for column in single_columns]
    if one_hot:
        names = [column.name for column in one_hot]
        options.insert(0, Option(f"A column for each of {describe_classes(names)}", {"data.columns.label": names}))
    raise create_ambiguity_error(
        recipe, "data.table", f"which column of {parsed.path.name} holds the labels?", *options
    )


def find_presence_column(recipe: ResolvedRecipe, columns: list[Column], path: Column, label: Column) -> Column | None:
    """Return the column that marks rows as negative for their label. Raise if a column only may do so."""
    pairs = set(zip(path.cells, label.cells, strict=True))
    is_long = len(pairs) > len(set(path.cells))
    ambiguous = []
    for column in columns:
        is_named = _PRESENCE_NAME.fullmatch(column.normalized_name)
        if is_named and column.is_nearly_binary:
            if all(map(cells.parse_boolean, column.values)):
                continue
            if is_long:
                return column
            ambiguous.append(column)
        elif is_long and is_named:  # machine-generated labels have fractional confidences
            ambiguous += [column] * any(cells.parse_boolean(value) is False for value in column.values)
        elif is_long and len(pairs) == len(path.cells) and column.is_nearly_binary:
            varies_within_image = len(set(zip(path.cells, column.cells, strict=True))) > len(set(path.cells))
            ambiguous += [column] * varies_within_image
    if not ambiguous:
        return None
    names = [column.name for column in ambiguous]
    raise create_ambiguity_error(
        recipe,
        "data.table",
        f'does the column {format_sample(names)} mark rows whose "{label.name}" is absent?',
        *(Option(f'If 0 in "{name}" means absent', {"data.columns.presence": name}) for name in names),
        Option("If every row gives a class that is present", {"data.columns.presence": "none"}),
    )


def is_presence_like(column: Column) -> bool:
    return bool(_PRESENCE_NAME.fullmatch(column.normalized_name)) and column.is_nearly_binary


def is_label_name(normalized_name: str) -> bool:
    return _LABEL_NAME.fullmatch(normalized_name) is not None


def get_parent_name(cell: str) -> str:
    return Path(cell.replace("\\", "/")).parent.name


def _can_hold_labels(column: Column) -> bool:
    values = column.values
    if len(values) < 2 or any(has_image_suffix(value) or cells.parse_labels(value) is None for value in values):
        return False
    repeats = len(values) < max(3, 0.9 * values.total())
    return repeats or column.is_measurement or is_label_name(column.normalized_name)


def _is_numeric(column: Column) -> bool:
    return all(map(cells.is_number, column.values))


def _matches_parent_name(path: str, label: str) -> bool:
    return not label or label == get_parent_name(path)


def _is_one_hot(columns: list[Column]) -> bool:
    rows = {row for row in zip(*(column.cells for column in columns), strict=True) if any(row)}
    return bool(rows) and all(sum(bool(cells.parse_boolean(cell)) for cell in row) == 1 for row in rows)


def _are_equivalent(columns: list[Column]) -> bool:
    """Return whether the columns partition the rows identically, as a class name and its index do."""
    distinct_rows = set(zip(*(column.cells for column in columns), strict=True))
    return all(len(set(column.cells)) == len(distinct_rows) for column in columns)


def _describe_values(column: Column) -> str:
    if column.is_measurement:
        return f"{len(column.values):,} numbers, such as {next(iter(column.values))}"
    return describe_classes({label for value in column.values for label in cells.parse_labels(value) or ()})
