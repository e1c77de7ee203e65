"""Read text, Excel and Parquet files as text cells, within the size limits for tables."""

import json
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from kerasrecipes.errors import InputError

JSON_SUFFIXES = (".json", ".jsonl")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIXES = (".parquet", ".pq")
UNSUPPORTED_SUFFIXES = (".xls", ".xlsb", ".ods", ".numbers")
BINARY_SUFFIXES = (*WORKBOOK_SUFFIXES, *PARQUET_SUFFIXES, *UNSUPPORTED_SUFFIXES)
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".lst", *JSON_SUFFIXES, *BINARY_SUFFIXES)

MAX_TABLE_BYTES = 128_000_000  # uncompressed
MAX_ROW_COUNT = 2_000_000
MAX_CELL_COUNT = 10_000_000  # rows times columns, including empty cells
_PARQUET_BATCH_SIZE = 64  # dictionary encoding hides the decoded size, so the limits are checked between batches

Row = tuple[int, list[str]]  # the line number on which it starts, and its cells


class UnreadableTableError(InputError):
    """The file as a whole is invalid, so the message names no line."""


class TableLimitError(UnreadableTableError):
    """The table exceeds a size limit."""


def validate_table_size(table: Path, *, byte_count: int = 0, row_count: int = 0, cell_count: int = 0) -> None:
    if byte_count <= MAX_TABLE_BYTES and row_count <= MAX_ROW_COUNT and cell_count <= MAX_CELL_COUNT:
        return
    for unit, actual, limit in (
        ("uncompressed bytes", byte_count, MAX_TABLE_BYTES),
        ("rows", row_count, MAX_ROW_COUNT),
        ("cells (rows times columns or JSON keys)", cell_count, MAX_CELL_COUNT),
    ):
        if actual > limit:
            raise TableLimitError(
                f"expected a table of at most {limit:,} {unit}, but {table} has at least {actual:,}. "
                "Remove the columns or rows that the run does not need."
            )


def collect_rows(table: Path, rows: Iterable[Row]) -> list[Row]:
    """Return the non-empty `rows`, and raise as soon as they exceed a limit."""
    non_empty_rows, byte_count, column_count = [], 0, 0
    for row_count, row in enumerate(rows, 1):
        byte_count, column_count = byte_count + sum(map(len, row[1])), max(column_count, len(row[1]))
        if any(row[1]):
            non_empty_rows.append(row)
        validate_table_size(
            table, byte_count=byte_count, row_count=row_count, cell_count=len(non_empty_rows) * column_count
        )
    return non_empty_rows


def format_cell(value: object) -> str:
    """Return a typed value as CSV text. A column with nulls stores the class 1 as 1.0, which must read as "1"."""
    if isinstance(value, float):
        return "" if value != value else repr(value).removesuffix(".0")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, default=str)
    return "" if value is None else str(value).strip()


def read_text(table: Path) -> str:
    if table.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise UnreadableTableError(
            f'expected CSV, .xlsx, Parquet or JSON, found {table}. Save it as .xlsx or "CSV UTF-8".'
        )
    if table.suffix.lower() == ".zip":
        raise UnreadableTableError(
            f"expected a table, found the archive {table}. Name a member: {table.name}/labels.csv."
        )
    with _wrap_read_errors(table, "a text table"):
        validate_table_size(table, byte_count=table.stat().st_size)
        try:
            return table.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise InputError(f'{table}:{line}: the table is not UTF-8 text. Save it as "CSV UTF-8".') from None


def read_worksheets(table: Path) -> dict[str, list[Row]]:
    """Return the rows of each non-empty worksheet by its title. A formula cell returns its cached value."""
    import openpyxl

    with _wrap_read_errors(table, "an Excel workbook"), warnings.catch_warnings(action="ignore"):
        with zipfile.ZipFile(table) as archive:
            non_media_members = [member for member in archive.infolist() if "/media/" not in member.filename]
        validate_table_size(table, byte_count=sum(member.file_size for member in non_media_members))
        with closing(openpyxl.load_workbook(table, read_only=True, data_only=True, keep_links=False)) as workbook:
            worksheets, cell_count = {}, 0
            for worksheet in workbook.worksheets:
                worksheet.reset_dimensions()  # some writers store a wrong range, which would truncate the rows
                if rows := collect_rows(table, _iterate_worksheet_rows(worksheet)):
                    worksheets[worksheet.title] = rows
                    cell_count += sum(len(cells) for _, cells in rows)
                    validate_table_size(table, cell_count=cell_count)
            return worksheets


def _iterate_worksheet_rows(worksheet: Any) -> Iterator[Row]:
    for line, values in enumerate(worksheet.iter_rows(values_only=True), 1):
        # Formatting alone can extend a row to the last column of the worksheet.
        column_count = max((index for index, value in enumerate(values, 1) if value is not None), default=0)
        yield line, [format_cell(value) for value in values[:column_count]]


def read_parquet(table: Path) -> tuple[list[str], list[Row]]:
    """Return the column names and the rows, which are numbered from 1."""
    from pyarrow import parquet

    with _wrap_read_errors(table, "a Parquet file"), parquet.ParquetFile(table) as file:
        metadata = file.metadata
        if binary_columns := [column.path for column in file.schema if column.path.endswith(".bytes")]:
            raise UnreadableTableError(
                f'expected image paths in {table}, found embedded images in the column "{binary_columns[0]}". '
                "Write the images to files, and their paths to a column."
            )
        validate_table_size(
            table,
            byte_count=sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)),
            row_count=metadata.num_rows,
            cell_count=sum(
                metadata.row_group(index).column(column).num_values
                for index in range(metadata.num_row_groups)
                for column in range(metadata.num_columns)
            ),
        )
        batches = (batch.to_pydict().values() for batch in file.iter_batches(_PARQUET_BATCH_SIZE))
        rows = (list(map(format_cell, values)) for columns in batches for values in zip(*columns, strict=True))
        return file.schema_arrow.names, collect_rows(table, enumerate(rows, 1))


@contextmanager
def _wrap_read_errors(table: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise UnreadableTableError(f"expected {expected}, but {table} does not exist.") from None
    except Exception as error:  # the zip, XML and Thrift parsers raise many unrelated types for a corrupt file
        reason = str(getattr(error, "strerror", None) or error).rstrip(".")
        raise UnreadableTableError(f"expected {expected}, but {table} cannot be read: {reason}.") from None
