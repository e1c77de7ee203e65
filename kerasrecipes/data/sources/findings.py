"""Interpret columns whose cells say whether a class is present: 1, 0, and the values in data.finding_values."""

from collections.abc import Collection
from dataclasses import dataclass

from kerasrecipes.data.ambiguity import Option, create_ambiguity_error
from kerasrecipes.data.names import format_sample
from kerasrecipes.data.sources import cells
from kerasrecipes.data.sources.column_mapping import ColumnMapping
from kerasrecipes.data.sources.columns import Column
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import ResolvedRecipe

_KEY = "data.finding_values"


@dataclass(frozen=True)
class Findings:
    columns: list[Column]
    meanings: dict[str, str]  # by cell: "present", "absent", "unlabelled", or "empty" if the recipe does not say

    def get_present_columns(self, row_index: int, location: str) -> tuple[str, ...] | None:
        """Return the names of the columns that are present in the row, or None if the row is unlabelled."""
        meanings = [self.meanings.get(column.cells[row_index]) for column in self.columns]
        if None in meanings:
            column = self.columns[meanings.index(None)]
            raise InputError(
                f'{location}: expected 0 or 1 in the column "{column.name}", found "{column.cells[row_index]}". '
                f"{_KEY} gives other values a meaning."
            )
        if "unlabelled" in meanings or set(meanings) == {"empty"}:
            return None
        return tuple(
            column.name for column, meaning in zip(self.columns, meanings, strict=True) if meaning == "present"
        )


def choose_separator(classes: Collection[str]) -> str:
    return next((separator for separator in ";|+" if separator not in "".join(classes)), "\t")


def parse_findings(recipe: ResolvedRecipe, mapping: ColumnMapping, notes: list[str]) -> Findings:
    """Return the meaning of each cell in the presence or one-hot columns. Raise if -1 has no stated meaning."""
    columns = [mapping.presence] if mapping.presence else mapping.labels if len(mapping.labels) > 1 else []
    if not columns and recipe.config.is_explicit(_KEY) and recipe.data.finding_values:
        raise recipe.error(_KEY, "has no effect: the labels are not a column for each class. See data.columns.label.")
    stated = {cells.normalize_finding(value): meaning for value, meaning in recipe.data.finding_values.items()}
    keys = {cell: cells.normalize_finding(cell) for column in columns for cell in set(column.cells)}
    meanings: dict[str, str] = {}
    for cell, key in keys.items():
        if key in stated:
            meanings[cell] = stated[key]
        elif key == "empty":
            meanings[cell] = "empty"
        elif (is_present := cells.parse_boolean(cell)) is not None:
            meanings[cell] = "present" if is_present else "absent"
        elif mapping.presence and cells.is_number(cell) and 0 < float(key) < 1:
            meanings[cell] = "present" if float(key) >= 0.5 else "absent"
    if "-1" in keys.values() and "-1" not in stated:
        raise _build_minus_one_error(recipe, mapping, columns, keys, meanings)
    if not mapping.presence and {"empty", "absent"} <= set(meanings.values()):
        rows = ({meanings.get(cell) for cell in row} for row in zip(*(column.cells for column in columns), strict=True))
        if row_count := sum("empty" in row and len(row) > 1 for row in rows):
            notes.append(f"Empty label cells in {row_count:,} rows are read as 0. {_KEY}.empty changes that.")
    return Findings(columns, meanings)


def _build_minus_one_error(
    recipe: ResolvedRecipe,
    mapping: ColumnMapping,
    columns: list[Column],
    keys: dict[str, str],
    meanings: dict[str, str],
) -> InputError:
    """Each option is complete, so that applying it raises no second AmbiguityError."""
    common: dict[str, str] = {}
    if "empty" in meanings.values() and not mapping.presence:
        common[f"{_KEY}.empty"] = "absent"
    # Beside 1 alone, as in CelebA, -1 is the only way to write "absent".
    is_signed = set(meanings.values()) <= {"present"}
    if len(columns) > 1 and not recipe.data.label_separator:
        positives = {
            cell for cell, key in keys.items() if meanings.get(cell) == "present" or (key == "-1" and not is_signed)
        }
        rows = zip(*(column.cells for column in columns), strict=True)
        if any(sum(cell in positives for cell in row) > 1 for row in rows):
            common["data.label_separator"] = choose_separator([column.name for column in columns])
    descriptions = {
        "absent": "If -1 counts as absent",
        "present": "If -1 counts as present",
        "unlabelled": "To leave out the images with a -1",
    }
    names = [column.name for column in columns if any(keys[cell] == "-1" for cell in column.values)]
    return create_ambiguity_error(
        recipe,
        "data.table",
        f"what does -1 mean in the column{'s' * (len(names) > 1)} {format_sample(names, 4)}?",
        *(Option(text, {f"{_KEY}.-1": meaning, **common}) for meaning, text in descriptions.items()),
        obvious=is_signed,
    )
