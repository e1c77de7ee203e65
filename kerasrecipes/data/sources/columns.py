"""A table's columns: extraction, value statistics and lookup errors."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from kerasrecipes.data.names import format_sample, split_words
from kerasrecipes.data.sources import cells
from kerasrecipes.data.sources.table_formats import validate_table_size
from kerasrecipes.data.sources.table_parser import ParsedTable, normalize_header
from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.recipe.schema import ResolvedRecipe

_MAX_JSON_KEYS = 200
_MEASUREMENT_NAME = re.compile(
    r"\b(age|count|weight|mass|price|score|size|length|area|volume|angle|years?|[ckm]m|kg|percent)\b"
)
_CODE_NAME = re.compile(r"\b(id|code|class|category|sku|index)\b")
_MAX_INVALID_CELLS = 2
_MAX_NUMERIC_CLASSES = 12  # this few distinct numbers may be classes


@dataclass(eq=False)
class Column:
    name: str  # the header cell or, without one, the position
    position: int | None  # from 1; None for a key of the JSON objects in another column
    cells: list[str]
    has_header: bool = True

    @cached_property
    def values(self) -> Counter[str]:
        return Counter(cell for cell in self.cells if not cells.is_blank(cell))

    @cached_property
    def normalized_name(self) -> str:
        return (
            " ".join(split_words(self.name if self.position else self.name.rpartition(".")[2]))
            if self.has_header
            else "#"
        )

    @property
    def is_binary(self) -> bool:
        return bool(self.values) and all(cells.parse_boolean(value) is not None for value in self.values)

    @property
    def is_nearly_binary(self) -> bool:
        """Allow a few invalid cells, which must be reported and must not drop the column's class."""
        invalid_count = sum(
            count
            for value, count in self.values.items()
            if cells.parse_boolean(value) is None and cells.normalize_finding(value) != "-1"
        )
        invalid_count -= sum(self.values[marker] for marker in cells.find_missing_markers(self.values))
        return invalid_count <= _MAX_INVALID_CELLS and 4 * invalid_count < self.values.total()

    @property
    def is_measurement(self) -> bool:
        """Return whether the values are quantities, and not class indices."""
        present_values = self.values.keys() - cells.find_missing_markers(self.values)
        numbers = {float(value.replace(",", ".")) for value in present_values if cells.is_number(value)}
        if len(numbers) <= _MAX_NUMERIC_CLASSES or _CODE_NAME.search(self.normalized_name):
            return False
        if sum(not cells.is_number(value) for value in present_values) > _MAX_INVALID_CELLS:
            return False
        if _MEASUREMENT_NAME.search(self.normalized_name) or not all(number.is_integer() for number in numbers):
            return True
        return self.values.total() < 3 * len(numbers) and max(numbers) - min(numbers) >= len(numbers)


def extract_columns(tables: Sequence[ParsedTable]) -> list[Column]:
    """Concatenate the rows of `tables` under the union of their headers."""
    by_header: dict[tuple[str, int], Column] = {}
    row_count, offset = sum(len(parsed.rows) for parsed in tables), 0
    for parsed in tables:
        names = parsed.header[1] if parsed.header else [""] * len(parsed.rows[0][1])
        name_counts: Counter[str] = Counter()
        for index, name in enumerate(names):
            name_counts[normalize_header(name)] += 1
            if (key := (normalize_header(name), name_counts[normalize_header(name)])) not in by_header:
                validate_table_size(parsed.path, row_count=row_count, cell_count=row_count * (len(by_header) + 1))
                # Beside header names, a column without one is the index that pandas and R write.
                by_header[key] = Column(name or str(index + 1), index + 1, [""] * row_count, has_header=bool(name))
            by_header[key].cells[offset : offset + len(parsed.rows)] = [row[index] for _, row in parsed.rows]
        offset += len(parsed.rows)
    columns = []
    for column in (
        expanded for original in by_header.values() for expanded in chain([original], _expand_json_keys(original))
    ):
        columns.append(column)
        validate_table_size(tables[0].path, cell_count=row_count * len(columns))
    return columns


def _expand_json_keys(column: Column) -> Iterator[Column]:
    """Yield a column for each key if the cells are JSON objects, as in VIA's exports."""
    if not all(cell[:1] in ("{", "") for cell in column.cells):
        return
    objects = {cell: value for cell in column.values if isinstance(value := cells.parse_structure(cell), dict)}
    if all(isinstance(item, bool) for value in objects.values() for item in value.values()):
        return
    keys = list(dict.fromkeys(key for value in objects.values() for key in value))
    for key in keys if len(keys) <= _MAX_JSON_KEYS else ():
        items = {cell: value.get(key, "") for cell, value in objects.items()}
        formatted = {
            cell: item if isinstance(item, str) else json.dumps(item, default=str) for cell, item in items.items()
        }
        yield Column(f"{column.name}.{key}", None, [formatted.get(cell, "") for cell in column.cells])


def create_missing_column_error(
    recipe: ResolvedRecipe, parsed: ParsedTable, columns: list[Column], role: str, name: str, key: str, detail: str = ""
) -> InputError:
    names = [column.name for column in columns]
    return recipe.error(
        key,
        f'{parsed.path.name} has no column "{name}".{suggest_spelling(name, names)}{detail} Its columns are '
        f"{format_sample(names, 20)}. data.columns names the ones to use, as in {{{role}: NAME}}.",
    )
