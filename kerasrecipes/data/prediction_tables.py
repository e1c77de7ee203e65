"""Read a table that lists the images to predict. Unlike a training table, it needs no labels."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from kerasrecipes.data.dataset import MetadataColumn
from kerasrecipes.data.names import format_sample
from kerasrecipes.data.sources.column_mapping import find_path_column
from kerasrecipes.data.sources.columns import Column, extract_columns
from kerasrecipes.data.sources.image_locator import ImageLocator
from kerasrecipes.data.sources.table_formats import TABLE_SUFFIXES, WORKBOOK_SUFFIXES
from kerasrecipes.data.sources.table_parser import (
    ParsedTable,
    WorksheetChoiceError,
    normalize_header,
    parse_table,
    validate_closed_quotes,
)
from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.storage.record import RunSpec, Skipped
from kerasrecipes.system.csv_io import unescape_cell
from kerasrecipes.system.progress import log_info


class TableOptions(BaseModel, frozen=True):
    """How to find the images in a table. None is inferred."""

    path_column: str | None = None
    path_template: str | None = None
    worksheet: str | None = None


@dataclass(frozen=True)
class PathTable:
    files: list[tuple[str, str] | Skipped]  # for each row, the absolute path and the cell, or why there is no file
    metadata: tuple[MetadataColumn, ...]  # the other columns, whose `paths` are the path cells


def is_table_path(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir()


def get_training_table_options(spec: RunSpec) -> TableOptions:
    """Return the path column and template with which the run read its own table, if it had one."""
    data = spec.recipe["data"]
    path_column = (spec.source_spec.get("columns") or data.get("columns") or {}).get("path")
    is_position = str(path_column).isdecimal()  # says nothing about another table's columns
    return TableOptions(path_column=None if is_position else path_column, path_template=data.get("path_template"))


def read_path_table(table: Path, options: TableOptions, defaults: TableOptions) -> PathTable:
    """Locate the image of each row. `options` must apply to the table; `defaults` are used only where they do."""
    if options.worksheet and table.suffix.lower() not in WORKBOOK_SUFFIXES:
        raise InputError(f"--worksheet has no effect: {table} is not a workbook.")
    templates = [options.path_template] if options.path_template else dict.fromkeys([defaults.path_template, None])
    for template in templates:
        locator = ImageLocator(table.absolute(), template)
        parsed = _parse_table(locator, options, defaults)
        columns = extract_columns([parsed])
        for column in columns:
            column.cells = list(map(unescape_cell, column.cells))
        path_column = _select_path_column(columns, locator, options, defaults)
        if path_column and any(map(locator.create_existence_check(path_column.cells), path_column.cells)):
            break
    else:
        example = f', such as "{next(filter(None, path_column.cells), "")}"' if path_column else ""
        raise InputError(
            f"Found none of the images that {table} lists{example}. Its columns are "
            f"{format_sample([column.name for column in columns], 20)}; --path-column selects one. Paths are relative "
            "to the table; --path-template adds a directory or a suffix, as in '../images/{}.jpg'."
        )
    other_columns = [column for column in columns if column is not path_column]
    if not options.path_column and len(columns) > 1 and normalize_header(path_column.name) != "path":
        log_info(f'The paths come from the column "{path_column.name}". --path-column selects another.')
    metadata = tuple(
        MetadataColumn(column.name, path_column.cells, column.cells, normalize_header(column.name) == "group")
        for column in other_columns
    )
    return PathTable(list(_locate_files(locator, parsed, path_column.cells)), metadata)


def _parse_table(locator: ImageLocator, options: TableOptions, defaults: TableOptions) -> ParsedTable:
    name = options.path_column or defaults.path_column or "path"
    try:
        parsed = parse_table(locator, ["path" if name.isdecimal() else name], ["path"], options.worksheet)
    except WorksheetChoiceError as error:
        raise InputError(f"Select one with --worksheet: {error}") from None
    if not parsed.rows:
        raise InputError(f"Expected a row for each image, but {locator.table} has none.")
    validate_closed_quotes(parsed)
    return parsed


def _select_path_column(
    columns: list[Column], locator: ImageLocator, options: TableOptions, defaults: TableOptions
) -> Column | None:
    for name in filter(None, [options.path_column] if options.path_column else [defaults.path_column, "path"]):
        matches = [column for column in columns if normalize_header(column.name) == normalize_header(name)]
        if len(matches) > 1:
            raise InputError(f'{locator.table}: expected one column "{name}", found {len(matches)}.')
        if matches:
            return matches[0]
    if options.path_column:
        names = [column.name for column in columns]
        raise InputError(
            f'--path-column: {locator.table} has no column "{options.path_column}".'
            f"{suggest_spelling(options.path_column, names)} Its columns are {format_sample(names, 20)}."
        )
    return find_path_column(columns, len(columns[0].cells), locator)


def _locate_files(locator: ImageLocator, parsed: ParsedTable, cells: list[str]) -> Iterator[tuple[str, str] | Skipped]:
    is_literal = any(map(locator.exists, cells))
    all_matches = [[]] * len(cells) if is_literal else locator.find_all_by_name([(cell, "", "test") for cell in cells])
    for (line, _), cell, matches in zip(parsed.rows, cells, all_matches, strict=True):
        if not cell or "\0" in cell:
            yield Skipped(cell, f"(line {line} of {parsed.path.name}) is not a path")
        elif len(matches) > 1:
            names = format_sample(os.path.relpath(path, locator.base_directory) for path in matches)
            yield Skipped(cell, f"matches {len(matches)} images: {names}. --path-template selects a directory")
        else:
            yield matches[0] if matches else locator.resolve_literal(cell), cell
