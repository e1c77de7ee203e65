"""Parse a table into a header and rows, as spreadsheets and labelling tools save it."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from kerasrecipes.data.file_scanner import has_image_suffix
from kerasrecipes.data.names import find_split_in_name, format_sample, mask_serial_numbers, normalize_unicode
from kerasrecipes.data.sources.image_locator import ImageLocator
from kerasrecipes.data.sources.table_formats import (
    BINARY_SUFFIXES,
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Row,
    TableLimitError,
    UnreadableTableError,
    collect_rows,
    read_parquet,
    read_text,
    read_worksheets,
    validate_table_size,
)
from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.system.csv_io import ROOT_COMMENT_PREFIX

_DELIMITERS = (",", ";", "\t", "|")
_SPACES, _SPACES_AFTER_PATH = " ", "  "  # the second lets a path hold spaces
_PATH_FIRST = re.compile(r"(.+?\.[A-Za-z]\w{1,3})\s+(.*)")
_MAX_ROWS_ABOVE_HEADER = 50
_SAMPLE_SIZE = 200
_MAX_LINE_LENGTH = 1_000_000


@dataclass(frozen=True)
class ParsedTable:
    path: Path
    header: Row | None
    rows: list[Row]  # all as wide as the header, if there is one
    worksheet: str | None = None  # its title, if exactly one was read


class WorksheetChoiceError(UnreadableTableError):
    """Several worksheets of a workbook name images."""

    def __init__(self, message: str, titles: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.titles = titles


def normalize_header(cell: str) -> str:
    return re.sub(r"[\s_-]+", " ", normalize_unicode(cell).casefold())


def parse_table(
    locator: ImageLocator, required: Collection[str], optional: Collection[str] = (), worksheet: str | None = None
) -> ParsedTable:
    """Parse `locator.table` by its suffix. `required` and `optional` are column names that identify the header."""
    table = locator.table
    suffix = table.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        return _parse_workbook(locator, required, optional, worksheet)
    if suffix in PARQUET_SUFFIXES:
        names, rows = read_parquet(table)
        return ParsedTable(table, (1, names), rows)
    text = read_text(table)
    if suffix in JSON_SUFFIXES:
        return _parse_json(table, text)
    if text.startswith(ROOT_COMMENT_PREFIX):
        text = "\n" + text.partition("\n")[2]
    samples = {
        delimiter: list(islice(_iterate_rows(table, text, delimiter, strict=False), _SAMPLE_SIZE))
        for delimiter in (*_DELIMITERS, _SPACES, _SPACES_AFTER_PATH)
    }
    return _parse_rows(locator, samples, lambda delimiter: _iterate_rows(table, text, delimiter), required, optional)


def _parse_workbook(
    locator: ImageLocator, required: Collection[str], optional: Collection[str], title: str | None
) -> ParsedTable:
    """Parse the worksheet `title` or the one that names images. Worksheets named for splits are concatenated."""
    table, worksheets = locator.table, read_worksheets(locator.table)
    if title is not None and title not in worksheets:
        hint = suggest_spelling(title, worksheets)
        raise UnreadableTableError(
            f'data.worksheet: expected one of {format_sample(worksheets)} in {table}, found "{title}".{hint}'
        )

    def parse_worksheet(rows: list[Row]) -> ParsedTable:
        rows = _pad_rows(rows)
        return _parse_rows(locator, {",": rows[:_SAMPLE_SIZE]}, lambda _: rows, required, optional)

    def count_image_rows(rows: list[Row]) -> int:
        exists = locator.create_existence_check(cell for _, cells in rows[:_SAMPLE_SIZE] for cell in cells)
        return sum(any(map(exists, cells)) for _, cells in rows[:_SAMPLE_SIZE])

    titles = [title] if title else [name for name, rows in worksheets.items() if count_image_rows(rows) > 1]
    if len(titles) < 2:
        title = next(iter(titles or worksheets), None)
        return replace(parse_worksheet(worksheets.get(title or "", [])), worksheet=title)
    if all(splits := [find_split_in_name(name)[0] for name in titles]):
        tables = [parse_worksheet(worksheets[name]) for name in titles]
        headers = {tuple(map(normalize_header, parsed.header[1])) if parsed.header else None for parsed in tables}
        if (header := tables[0].header) and len(headers) == 1 and "split" not in map(normalize_header, header[1]):
            rows = [
                (line, [*cells, str(split)])
                for parsed, split in zip(tables, splits, strict=True)
                for line, cells in parsed.rows
            ]
            return ParsedTable(table, (header[0], [*header[1], "split"]), rows)
    raise WorksheetChoiceError(f"the worksheets {format_sample(titles)} of {table.name} all name images.", titles)


def _parse_rows(
    locator: ImageLocator,
    samples: dict[str, list[Row]],
    iterate_rows: Callable[[str], Iterable[Row]],
    required: Collection[str],
    optional: Collection[str],
) -> ParsedTable:
    """Choose the delimiter and the header: the row with the `required` names, or else the row above the first image.

    `samples` has the first rows for each candidate delimiter, and `iterate_rows` yields all rows for one of them.
    """
    table = locator.table
    expected_names = {normalize_header(name) for name in (*required, *optional)}
    candidates = [
        (delimiter, row)
        for delimiter in _DELIMITERS
        for row in samples.get(delimiter, [])[: _MAX_ROWS_ABOVE_HEADER + 1]
    ]
    if not candidates:
        raise UnreadableTableError(f"expected a header and a row for each image, but {table} is empty.")

    def score_header(candidate: tuple[str, Row]) -> tuple[int, int]:
        _, (_, cells) = candidate
        return len(expected_names & set(map(normalize_header, cells))), min(2, sum(map(bool, cells)))

    delimiter, header = max(candidates, key=score_header)
    has_required_names = set(map(normalize_header, required)) <= set(map(normalize_header, header[1]))
    is_header = has_required_names and not any(map(has_image_suffix, header[1]))
    if not is_header and (layout := _detect_layout(locator, samples)):
        delimiter, detected_header, first_line = layout
        if detected_header is None:
            rows = (row for row in iterate_rows(delimiter) if row[0] >= first_line and row[1][0][:1] != "#")
            return ParsedTable(table, None, _align_rows(collect_rows(table, rows), delimiter not in _DELIMITERS))
        header = detected_header
    body = _iterate_body_rows(table, iterate_rows(delimiter), delimiter, header)
    return ParsedTable(table, header, collect_rows(table, body))


def validate_closed_quotes(parsed: ParsedTable) -> None:
    """Detect an unclosed quote, which merges the following rows into one cell."""
    if parsed.path.suffix.lower() in (*JSON_SUFFIXES, *BINARY_SUFFIXES):
        return
    for line, cells in parsed.rows:
        for text in (text for cell in cells if "\n" in cell for text in cell.split("\n")[1:]):
            pairs = list(zip(cells, re.split(r"[,;\t|]", text), strict=False))
            if len(pairs) == len(cells) and any(all(map(has_image_suffix, pair)) for pair in pairs):
                raise InputError(f'{parsed.path}:{line}: a cell runs on into the row "{text}". Is a quote missing?')


def _detect_layout(locator: ImageLocator, samples: dict[str, list[Row]]) -> tuple[str, Row | None, int] | None:
    """Return the delimiter that best isolates image names, the header if any, and the first row's line number."""
    exists = locator.create_existence_check(cell for rows in samples.values() for _, cells in rows for cell in cells)

    def score_delimiter(delimiter: str) -> tuple[int, int, bool]:
        rows = [cells for _, cells in samples[delimiter]]
        names = {next((cell for cell in cells if exists(cell) and has_image_suffix(cell)), None) for cells in rows}
        image_row_count = sum(any(map(exists, cells)) or any(map(has_image_suffix, cells)) for cells in rows)
        return len(names - {None}), image_row_count, 2 * sum(len(cells) > 1 for cells in rows) > len(rows)

    delimiter = max(samples, key=score_delimiter)
    rows = samples[delimiter]
    # A header name such as "0" can match an ID, so full file names take precedence in locating the first row.
    predicates: list[Callable[[str], bool]] = [has_image_suffix, exists]
    for names_image in predicates:
        image_rows = [index for index, (_, cells) in enumerate(rows) if any(map(names_image, cells))]
        if image_rows and (names_image is exists or 2 * len(image_rows) >= len(rows)):
            break
    else:
        return None
    line, first_row = rows[image_rows[0]]
    column = next(index for index, cell in enumerate(first_row) if names_image(cell))
    preceding_rows = [
        row for row in rows[: image_rows[0]] if len(row[1]) > column and not re.match(r"sep=|#[\s#]|#$", row[1][0])
    ]
    if delimiter not in _DELIMITERS:
        preceding_rows = [row for row in preceding_rows if len(row[1]) == len(first_row) and row[1][0][0] != "#"]
    header = max(preceding_rows, key=lambda row: min(sum(map(bool, row[1])), len(first_row)), default=None)
    if header and len({mask_serial_numbers(row[column].rpartition("/")[2]) for row in (header[1], first_row)}) == 1:
        return delimiter, None, header[0]  # a row whose image is missing
    is_title = header and any(first_row[1:]) and not any(header[1][1:])
    return delimiter, None if is_title else header, line


def _iterate_body_rows(table: Path, rows: Iterable[Row], delimiter: str, header: Row) -> Iterator[Row]:
    # In a spreadsheet, a table may start in any column, and the empty cells to its left do not mark its header.
    first_column = next(index for index, cell in enumerate(header[1]) if cell)
    leading_cells = slice(max(2, first_column + 1))
    width, leading_names = len(header[1]), [normalize_header(cell) for cell in header[1][leading_cells]]
    for line, cells in rows:
        if line <= header[0] or [normalize_header(cell) for cell in cells[leading_cells]] == leading_names:
            continue  # tables that were joined repeat the header
        if any(cells[width:]):
            raise InputError(
                f"{table}:{line}: expected {width} cells, found {len(cells)}. "
                f"A value that contains {delimiter!r} needs double quotes around it."
            )
        yield line, (cells + [""] * width)[:width]


def _align_rows(rows: list[Row], is_space_delimited: bool) -> list[Row]:
    """Pad `rows` to one width. A headerless row may end in several labels, or in one multi-word label."""
    path_indices = [
        next((index for index, cell in enumerate(cells) if has_image_suffix(cell)), None) for _, cells in rows
    ]
    if {0, 1} <= set(path_indices):  # Vertex leaves out the split before some paths
        rows = [(line, [""] * (index == 0) + cells) for (line, cells), index in zip(rows, path_indices, strict=True)]
    start = 1 + max(index or 0 for index in path_indices)
    tails = [[cell for cell in cells[start:] if cell] for _, cells in rows]
    if len({len(tail) for tail in tails if tail}) > 1:
        first_labels, later_labels = {tail[0] for tail in tails if tail}, {cell for tail in tails for cell in tail[1:]}
        has_words = is_space_delimited and not all(map(str.isdigit, first_labels | later_labels))
        if has_words or (
            2 * len(first_labels & later_labels) >= len(later_labels) and any(len(tail) == 1 for tail in tails)
        ):
            joined = (" ".join(tail) if has_words or len(tail) < 2 else json.dumps(tail) for tail in tails)
            rows = [(line, [*cells[:start], tail]) for (line, cells), tail in zip(rows, joined, strict=True)]
    return _pad_rows(rows)


def _pad_rows(rows: list[Row]) -> list[Row]:
    width = max((len(cells) for _, cells in rows), default=0)
    return [(line, cells + [""] * (width - len(cells))) for line, cells in rows]


def _iterate_lines(table: Path, text: str) -> Iterator[str]:
    """Unlike io.StringIO, this does not copy `text` at four bytes a character."""
    for match in re.finditer(r".*\n|.+", text):
        if (length := match.end() - match.start()) > _MAX_LINE_LENGTH:
            raise TableLimitError(
                f"expected lines of at most {_MAX_LINE_LENGTH:,} characters in {table}, found {length:,}."
            )
        yield match[0]


def _iterate_rows(table: Path, text: str, delimiter: str, strict: bool = True) -> Iterator[Row]:
    lines = _iterate_lines(table, text)
    if delimiter == _SPACES_AFTER_PATH:
        for line, row in enumerate(map(_strip_list_line, lines), 1):
            if row:
                match = _PATH_FIRST.fullmatch(row)
                yield line, [match[1], *match[2].split()] if match else row.split()
        return
    lines = (_strip_list_line(row).expandtabs(1) if delimiter == _SPACES else row for row in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            stripped = [cell.strip().strip("\ufeff\u200b") for cell in cells]
            if any(stripped):
                yield line, stripped
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise InputError(f"{table}:{line}: the row cannot be read ({error}). Is a quote missing?") from None


def _strip_list_line(row: str) -> str:
    """Strip the quotes and delimiters that a spreadsheet adds when it saves a list as one column."""
    row = row.strip().rstrip(",;")
    return row[1:-1] if re.fullmatch(r'"[^"]*"', row) else row


def _parse_json(table: Path, text: str) -> ParsedTable:
    """Parse a list of objects, or JSON Lines. An object's index from 1 serves as its line number."""
    is_json_lines = table.suffix.lower() == ".jsonl"
    # These counts bound the parser's allocations.
    value_count = sum(map(text.count, ",[{"))
    validate_table_size(table, row_count=text.count("\n") * is_json_lines, cell_count=value_count)
    try:
        items = (json.loads(row.strip() or "{}") for row in text.split("\n")) if is_json_lines else json.loads(text)
        records = {line: _flatten_label_studio_task({**item}) for line, item in enumerate(items, 1) if item}
    except (ValueError, TypeError, LookupError, RecursionError):
        raise UnreadableTableError(
            f"expected a JSON object for each image in {table}, in a list or a line each."
        ) from None
    if not records:
        raise UnreadableTableError(f"expected a JSON object for each image, but {table} is empty.")
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    validate_table_size(table, row_count=len(records), cell_count=len(records) * len(names))

    def format_value(value: object) -> str:
        return "" if value is None else value.strip() if isinstance(value, str) else json.dumps(value)

    rows = [(line, [format_value(record.get(name)) for name in names]) for line, record in records.items()]
    return ParsedTable(table, (1, names), rows)


def _flatten_label_studio_task(record: dict[str, Any]) -> dict[str, Any]:
    """Convert a task of Label Studio's full export to the short form: its data and last annotation's choices."""
    if not {"data", "annotations"} <= record.keys():
        return record
    results = [item["result"] for item in record["annotations"] if item["result"]]
    return {**record["data"], **{item["from_name"]: item["value"] for item in (results[-1] if results else ())}}
