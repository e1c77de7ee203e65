"""Read the images that a table lists, or a table for each split."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from kerasrecipes.data.ambiguity import Option, create_ambiguity_error
from kerasrecipes.data.dataset import SPLITS, Listing, MetadataColumn
from kerasrecipes.data.file_scanner import find_common_prefix
from kerasrecipes.data.integrity import Candidate, scan_images
from kerasrecipes.data.names import find_split_in_name, format_sample, normalize_unicode
from kerasrecipes.data.sources import cells
from kerasrecipes.data.sources.archives import resolve_archive_path
from kerasrecipes.data.sources.column_mapping import (
    ColumnMapping,
    infer_column_mapping,
    serialize_column_mapping,
    validate_matching_headers,
)
from kerasrecipes.data.sources.columns import Column, extract_columns
from kerasrecipes.data.sources.findings import Findings, choose_separator, parse_findings
from kerasrecipes.data.sources.image_locator import FileIndex, ImageLocator
from kerasrecipes.data.sources.label_columns import get_parent_name
from kerasrecipes.data.sources.split_columns import parse_split_column
from kerasrecipes.data.sources.table_formats import WORKBOOK_SUFFIXES, UnreadableTableError
from kerasrecipes.data.sources.table_parser import (
    ParsedTable,
    WorksheetChoiceError,
    normalize_header,
    parse_table,
    validate_closed_quotes,
)
from kerasrecipes.data.validation import MAX_SKIPPED_FRACTION, MIN_SKIPPED_LIMIT, NO_LABEL
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import Columns, ResolvedRecipe, SplitName
from kerasrecipes.storage.record import Skipped
from kerasrecipes.system.csv_io import unescape_cell

_NO_CLASS = "none"  # the label of a row whose one-hot columns are all 0


class TableFile(NamedTuple):
    split: SplitName
    parsed: ParsedTable
    locator: ImageLocator


@dataclass(frozen=True)
class Table:
    parts: list[TableFile]
    mapping: ColumnMapping  # its columns have the cells of all the parts, in order
    spec: dict[str, Any]  # see `Listing.source_spec`


class TableRow(NamedTuple):
    part: TableFile
    line: int
    cell: str
    labels: tuple[str, ...] | None  # None if it is unlabelled, and empty if it has none of the classes
    split: SplitName
    row_index: int  # into `Column.cells`

    @property
    def location(self) -> str:
        return f"line {self.line} of {self.part.parsed.path.name}"


def open_table(recipe: ResolvedRecipe, get_index: Callable[[Path], FileIndex] = FileIndex) -> Table:
    """Parse the recipe's tables and infer their column mapping, without reading any image."""
    source, stated_columns = recipe.data.table, recipe.data.columns or Columns()
    assert source is not None
    files: dict[SplitName, Path] = source if isinstance(source, dict) else {"train": source}
    if "train" not in files:
        raise recipe.error("data.table", f"expected a train table, found only {format_sample(files)}.")
    labels = stated_columns.label if isinstance(stated_columns.label, tuple) else [stated_columns.label or "label"]
    groups = stated_columns.group if isinstance(stated_columns.group, tuple) else [stated_columns.group or "group"]
    required, optional = [stated_columns.path or "path", *labels], [stated_columns.split or "split", *groups]
    if all(map(str.isdecimal, required)):  # column numbers, which a row of IDs and class indices could match
        required = ["path", "label"]
    has_workbook = any(path.suffix.lower() in WORKBOOK_SUFFIXES for path in files.values())
    if recipe.config.is_explicit("data.worksheet") and not has_workbook:
        raise recipe.error("data.worksheet", f"has no effect: {files['train'].name} is not a workbook.")
    parts = []
    for split in sorted(files, key=SPLITS.index):
        locator = ImageLocator(resolve_archive_path(files[split]), recipe.data.path_template, get_index)
        try:
            parts.append(TableFile(split, parse_table(locator, required, optional, recipe.data.worksheet), locator))
        except WorksheetChoiceError as error:
            options = (Option(f'To read "{title}"', {"data.worksheet": title}) for title in error.titles)
            raise create_ambiguity_error(recipe, "data.table", str(error), *options) from None
        except UnreadableTableError as error:
            raise recipe.error("data.table", str(error)) from None
    columns = extract_columns([part.parsed for part in parts])
    for column in columns:
        column.cells = list(map(unescape_cell, column.cells))
    mapping = infer_column_mapping(recipe, parts[0].parsed, columns, parts[0].locator)
    validate_matching_headers(recipe, [part.parsed for part in parts], mapping.path)
    for part in parts:
        validate_closed_quotes(part.parsed)
    worksheet, *other_worksheets = {part.parsed.worksheet for part in parts}
    spec = {"worksheet": worksheet} if worksheet and not other_worksheets else {}
    return Table(parts, mapping, {"columns": serialize_column_mapping(mapping, columns), **spec})


def read_table(recipe: ResolvedRecipe) -> Listing:
    table = open_table(recipe)
    notes = [*_describe_inferred_columns(recipe, table.mapping), *_clear_missing_labels(recipe, table.mapping)]
    rows = list(_iterate_rows(recipe, table, notes))
    rows = _resolve_all_zero_rows(recipe, _merge_rows_by_image(rows) if table.mapping.presence else rows)
    labelled = [row for row in rows if row.labels is not None]
    name = table.parts[0].parsed.path
    if not labelled:
        raise recipe.error("data.table", f"expected a row for each image, found no labelled rows in {name}.")
    located = [pair for part in table.parts for pair in _locate_images(recipe, part, labelled)]
    candidates = []
    for row, path in located:
        label = _join_labels(recipe, row) if table.mapping.labels else normalize_unicode(get_parent_name(path))
        candidates.append(Candidate(path, label, row.split))
    if len(table.parts) == 1 and not (table.mapping.splits or getattr(recipe.data.columns, "split", None)):
        candidates = _split_by_directory(candidates, notes)
        if any(candidate.split != "train" for candidate in candidates):
            table.spec["columns"].pop("split", None)  # "none" would disable the split directories
    unlabelled = _list_unlabelled_rows(rows, notes)
    # A duplicate row would count its image twice.
    listing = scan_images(list(dict.fromkeys(candidates)))
    if not listing.examples:
        first, _ = listing.skipped[0]
        raise recipe.error(
            "data.table",
            f"none of the images in {name.name} can be read: {first.path} {first.reason}. Paths are relative to the "
            "table; data.path_template adds a folder or a suffix, as in '../images/{}.jpg'.",
        )
    skipped = (*listing.skipped, *((file, None) for file in unlabelled))
    metadata = _collect_metadata(table.mapping, located)
    return replace(listing, skipped=skipped, notes=tuple(notes), metadata=metadata, source_spec=table.spec)


def _collect_metadata(mapping: ColumnMapping, located: list[tuple[TableRow, str]]) -> tuple[MetadataColumn, ...]:
    """Return the group columns and the unused columns, restricted to the `located` rows."""
    paths, row_indices = [path for _, path in located], [row.row_index for row, _ in located]
    return tuple(
        MetadataColumn(column.name, paths, [column.cells[index] for index in row_indices], column in mapping.groups)
        for column in (*mapping.groups, *mapping.unused)
    )


def _split_by_directory(candidates: list[Candidate], notes: list[str]) -> list[Candidate]:
    """Take the splits from paths such as train/1.jpg and test/2.jpg."""
    parents = [os.path.dirname(candidate.path) for candidate in candidates]  # noqa: PTH120 (much faster than Path)
    directories = {parent: Path(os.path.abspath(parent)) for parent in set(parents)}  # noqa: PTH100 (follows no link)
    depth = len(find_common_prefix(directory.parts for directory in directories.values()))
    top_names = {parent: "".join(directory.parts[depth : depth + 1]) for parent, directory in directories.items()}
    splits = {parent: split for parent, top_name in top_names.items() if (split := find_split_in_name(top_name)[0])}
    split_names, names = set(splits.values()), set(top_names.values())
    are_classes = any(candidate.label in names for candidate in candidates)
    if are_classes or len(splits) < len(top_names) or not split_names > {"train"}:
        return candidates
    notes.append(f"The splits come from the folders {format_sample(names)}. data.columns.split=none turns that off.")
    return [replace(candidate, split=splits[parent]) for candidate, parent in zip(candidates, parents, strict=True)]


def _describe_inferred_columns(recipe: ResolvedRecipe, mapping: ColumnMapping) -> Iterator[str]:
    """Yield a note for each role whose column is neither stated nor named after the role."""
    stated = (recipe.config.data.columns or Columns()).model_dump(exclude_none=True)

    def format_columns(role: str, columns: list[Column]) -> str:
        names = [column.name for column in columns if role not in stated and normalize_header(column.name) != role]
        return f"column{'s' * (len(names) > 1)} {format_sample(names, 4)}" if names else ""

    if names := format_columns("label", mapping.labels):
        yield f"The labels come from the {names}. data.columns.label names another."
    if mapping.presence and "presence" not in stated:
        yield f'Rows with 0 in "{mapping.presence.name}" are negative. data.columns.presence=none turns that off.'
    if names := format_columns("split", mapping.splits):
        yield f"The splits come from the {names}. data.columns.split=none turns that off."
    if "split" not in stated and "split" in (normalize_header(column.name) for column in mapping.unused):
        yield 'The column "split" is not used, as in the stored run. data.columns.split=split uses it.'


def _clear_missing_labels(recipe: ResolvedRecipe, mapping: ColumnMapping) -> Iterator[str]:
    """Blank the cells with a missing marker such as NA, unless the recipe names it as a label."""
    all_markers = set()
    for column in mapping.labels:
        markers = cells.find_missing_markers(column.values) - {
            *recipe.data.drop,
            *recipe.data.relabel,
            *recipe.data.finding_values,
        }
        if markers:
            column.cells = ["" if cell in markers else cell for cell in column.cells]
        all_markers |= markers
    for marker in sorted(all_markers):
        yield f'"{marker}" is read as a missing label. If it is a class, give it a name in data.relabel.'


def _iterate_rows(recipe: ResolvedRecipe, table: Table, notes: list[str]) -> Iterator[TableRow]:
    mapping = table.mapping
    findings = parse_findings(recipe, mapping, notes)
    used = [mapping.path, *mapping.labels, *mapping.splits, *mapping.groups]
    splits = {column: parse_split_column(column, normalize_header(column.name) != "split") for column in mapping.splits}
    row_locations = ((part, line) for part in table.parts for line, _ in part.parsed.rows)
    for row_index, (part, line) in enumerate(row_locations):
        location, row_cells = f"{part.parsed.path}:{line}", [column.cells[row_index] for column in used]
        if not any(row_cells):
            continue
        if any(re.search(r"[\0\r\n]", cell) and not cells.is_structure(cell) for cell in row_cells):
            raise InputError(f"{location}: a cell holds a line break or a null character. Is a quote missing?")
        if not row_cells[0]:
            raise InputError(f"{location}: expected an image's path, found an empty cell.")
        labels, split = _parse_row_labels(recipe, mapping, findings, row_index, location), part.split
        if mapping.splits and split == "train":
            row_splits = [meaning[column.cells[row_index]] for column, meaning in splits.items()]
            if None in row_splits and labels is not None:
                raise InputError(
                    f"{location}: expected the split train, validation or test, "
                    f'found "{mapping.splits[0].cells[row_index]}". data.columns.split=none ignores the column.'
                )
            split = "validation" if "validation" in row_splits else "test" if "test" in row_splits else "train"
        yield TableRow(part, line, row_cells[0], labels, split, row_index)


def _parse_row_labels(
    recipe: ResolvedRecipe, mapping: ColumnMapping, findings: Findings, row_index: int, location: str
) -> tuple[str, ...] | None:
    if not mapping.labels:
        return (get_parent_name(mapping.path.cells[row_index]),)
    if findings.columns:
        present = findings.get_present_columns(row_index, location)
        if not (mapping.presence and present):
            return present
    cell = mapping.labels[0].cells[row_index]
    if cell in recipe.data.relabel:
        return None if cells.is_blank(cell) else (cell,)
    if (labels := cells.parse_labels(cell)) is None:
        raise InputError(
            f'{location}: expected a class or a list of classes in the column "{mapping.labels[0].name}", found the '
            f"structure {cell[:60]}{'…' * (len(cell) > 60)}. Labels have to be of whole images; data.columns.label "
            "names their column."
        )
    return labels or None


def _merge_rows_by_image(rows: list[TableRow]) -> list[TableRow]:
    """Return one row for each image, with the labels of all its positive rows."""
    merged: dict[tuple[int, str, SplitName], TableRow] = {}
    for row in rows:
        first = merged.setdefault(key := (id(row.part), row.cell, row.split), row)
        if row.labels is not None:
            merged[key] = first._replace(labels=tuple(dict.fromkeys((*(first.labels or ()), *row.labels))))
    return list(merged.values())


def _resolve_all_zero_rows(recipe: ResolvedRecipe, rows: list[TableRow]) -> list[TableRow]:
    """Decide whether a one-hot row of zeros is an image of no class, or is unlabelled."""
    if not any(row.labels and row.split == "test" for row in rows):
        rows = [row._replace(labels=None) if row.split == "test" else row for row in rows]
    if recipe.data.label_separator:
        return rows
    if multi_label_row := next((row for row in rows if len(row.labels or ()) > 1), None):
        separator = choose_separator({name for row in rows for name in row.labels or ()})
        question = f"{multi_label_row.location} has the labels {format_sample(multi_label_row.labels or ())}."
        option = Option("To give an image several labels", {"data.label_separator": separator})
        raise create_ambiguity_error(recipe, "data.table", question, option, obvious=True)
    zero_row_count = sum(row.labels == () for row in rows)
    has_no_class_rule = _NO_CLASS in (*recipe.data.relabel, *recipe.data.drop)
    if not has_no_class_rule and zero_row_count > max(MIN_SKIPPED_LIMIT, MAX_SKIPPED_FRACTION * len(rows)):
        raise create_ambiguity_error(
            recipe,
            "data.table",
            f"{zero_row_count:,} of {len(rows):,} rows have 0 in the column of every class.",
            Option("If they are a class of their own", {f"data.relabel.{_NO_CLASS}": _NO_CLASS}),
            Option("If they are unlabelled", {"data.drop": [*recipe.data.drop, _NO_CLASS]}),
        )
    labels = (_NO_CLASS,) if has_no_class_rule else None
    return [row._replace(labels=labels) if row.labels == () else row for row in rows]


def _join_labels(recipe: ResolvedRecipe, row: TableRow) -> str:
    return normalize_unicode((recipe.data.label_separator or "").join(row.labels or ()))


def _locate_images(recipe: ResolvedRecipe, part: TableFile, rows: list[TableRow]) -> Iterator[tuple[TableRow, str]]:
    locator, table, rows = part.locator, part.parsed.path, [row for row in rows if row.part is part]
    if any(locator.exists(row.cell) for row in rows):
        yield from ((row, locator.resolve_literal(row.cell)) for row in rows)
        return
    file_split = find_split_in_name(table.stem)[0] or "train"
    queries = [(row.cell, _join_labels(recipe, row), file_split if row.split == "train" else row.split) for row in rows]
    for row, matches in zip(rows, locator.find_all_by_name(queries), strict=True):
        if len(matches) > 1:
            question = f'"{row.cell}" on {row.location} could be any of {len(matches)} images.'
            options = (_create_template_option(locator, row, path) for path in matches[:8])
            raise create_ambiguity_error(recipe, "data.table", question, *options)
        yield row, matches[0] if matches else locator.resolve_literal(row.cell)


def _create_template_option(locator: ImageLocator, row: TableRow, path: str) -> Option:
    relative = Path(os.path.relpath(path, locator.base_directory))
    start, cell, end = relative.as_posix().rpartition(row.cell)
    template = f"{start}{{}}{end}" if cell else f"{relative.parent.as_posix()}/{{}}"
    return Option(f"If it is {path}", {"data.path_template": template})


def _list_unlabelled_rows(rows: list[TableRow], notes: list[str]) -> list[Skipped]:
    """A few unlabelled rows may be errors, so each is listed. Many indicate partial labelling, and are counted."""
    unlabelled = [row for row in rows if row.labels is None]
    test_rows = [row for row in unlabelled if row.split == "test"]
    if test_rows and len(test_rows) == sum(row.split == "test" for row in rows):
        name = test_rows[0].part.parsed.path.name
        notes.append(f"The {len(test_rows)} test rows of {name} have no labels and are left out.")
        unlabelled = [row for row in unlabelled if row.split != "test"]
    if len(unlabelled) > MIN_SKIPPED_LIMIT:
        first = unlabelled[0].location
        notes.append(f"{len(unlabelled):,} of {len(rows):,} rows have no label and are left out, such as {first}.")
        return []
    return [Skipped(row.part.locator.resolve_literal(row.cell), f"{NO_LABEL} on {row.location}") for row in unlabelled]
