"""Apply the tables that lie beside class directories: labels for flat splits, splits, and subject identifiers.

A table that contradicts the directories or another table raises an error with the keys that decide.
"""

import glob
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from kerasrecipes.data import layouts
from kerasrecipes.data.ambiguity import AmbiguityError, Option, create_ambiguity_error
from kerasrecipes.data.dataset import MetadataColumn
from kerasrecipes.data.file_scanner import has_image_suffix
from kerasrecipes.data.integrity import Candidate
from kerasrecipes.data.names import find_split_in_name, format_sample, normalize_unicode, split_words
from kerasrecipes.data.sources import cells
from kerasrecipes.data.sources.column_mapping import find_path_column
from kerasrecipes.data.sources.columns import Column, extract_columns
from kerasrecipes.data.sources.image_locator import FileIndex, ImageLocator
from kerasrecipes.data.sources.label_columns import is_label_name
from kerasrecipes.data.sources.split_columns import find_split_columns, parse_split_column
from kerasrecipes.data.splits import subjects
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import ResolvedRecipe, SplitName


@dataclass(frozen=True)
class _Sidecar:
    table: layouts.ImageTable
    paths: dict[int, str]  # the image of each row that names exactly one
    label_columns: list[Column]  # alternatives, such as a class name and a class index
    split_columns: list[Column]
    other_columns: list[Column]

    @property
    def name(self) -> str:
        return self.table.parsed.path.name

    def describe_row(self, row_index: int) -> str:
        return f"line {self.table.parsed.rows[row_index][0]} of {self.name}"


def apply_sidecar_tables(
    recipe: ResolvedRecipe, candidates: list[Candidate], directories: Sequence[Path], notes: list[str]
) -> tuple[list[Candidate], tuple[MetadataColumn, ...]]:
    """Return `candidates` with the tables' labels and splits, and the columns to search for identifiers.

    A candidate without a class directory has the label "".
    """
    by_path = {os.path.normpath(candidate.path): candidate for candidate in candidates}
    get_index, labelled = cache(FileIndex), dict(by_path)
    assigned_splits: dict[str, tuple[SplitName, str]] = {}
    metadata: list[MetadataColumn] = []
    paths, unused_names = [candidate.path for candidate in by_path.values()], []
    for table in _find_tables(recipe, directories, get_index, notes):
        if (sidecar := _read_sidecar(recipe, table, by_path, get_index)) is None:
            continue
        label_count = _apply_labels(recipe, sidecar, by_path, labelled)
        if label_count:
            notes.append(f"The labels of {label_count:,} images come from {sidecar.name}.")
        has_splits = _collect_splits(recipe, sidecar, assigned_splits)
        if not (label_count or has_splits):
            unused_names.append(sidecar.name)
        row_by_path = {path: row for row, path in sidecar.paths.items()}
        for column in sidecar.other_columns:
            values = [column.cells[row_by_path[path]] if path in row_by_path else "" for path in by_path]
            metadata.append(MetadataColumn(column.name, paths, values, column.normalized_name == "group"))
    if unused_names:
        notes.append(
            f"No labels or splits are taken from {format_sample(unused_names, 3)}. data.table reads a table's labels."
        )
    return _apply_splits(recipe, labelled, assigned_splits, notes), tuple(metadata)


def _find_tables(
    recipe: ResolvedRecipe, directories: Sequence[Path], get_index: layouts.IndexFactory, notes: list[str]
) -> Iterator[layouts.ImageTable]:
    files = [(path, directory) for directory in directories for path in layouts.list_sidecar_files(directory)]
    for pattern in recipe.data.ignore_tables:
        if recipe.config.is_explicit("data.ignore_tables") and not any(
            fnmatchcase(path.name, pattern) for path, _ in files
        ):
            names = format_sample({path.name for path, _ in files}) or "none"
            raise recipe.error("data.ignore_tables", f'"{pattern}" matches no table. The tables are: {names}.')
    for path, directory in files:
        if any(fnmatchcase(path.name, pattern) for pattern in recipe.data.ignore_tables):
            continue
        errors: dict[Path, InputError] = {}
        if table := layouts.read_image_table(path, directory, get_index, errors):
            if table.worksheets:
                question = f"the worksheets {format_sample(table.worksheets)} of {path.name} all name these images."
                raise _build_conflict_error(recipe, question, path, table.settings)
            yield table
        elif errors:
            header_words = split_words(f"{path.stem} {layouts.read_prefix(path).partition(chr(10))[0][:1000]}")
            if layouts.LABEL_TABLE_NAME.search(path.stem) or any(
                word == "split" or is_label_name(word) or find_split_in_name(word)[0] or subjects.is_subject_name(word)
                for word in header_words
            ):
                question = f"{path.name} may hold labels, splits or subjects, and cannot be read: {errors[path]}"
                raise _build_conflict_error(recipe, question, path)
            notes.append(f"{path.name} cannot be read, and is not used.")


def _build_conflict_error(
    recipe: ResolvedRecipe, question: str, table: Path, table_settings: Mapping[str, Any] | None = None
) -> InputError:
    ignored = [*recipe.data.ignore_tables, glob.escape(table.name)]
    options = [Option(f"To read the images that {table.name} lists", table_settings)] if table_settings else []
    return create_ambiguity_error(
        recipe, "data.folder", question, *options, Option("To ignore the table", {"data.ignore_tables": ignored})
    )


def _read_sidecar(
    recipe: ResolvedRecipe, table: layouts.ImageTable, by_path: Mapping[str, Candidate], get_index: layouts.IndexFactory
) -> _Sidecar | None:
    """Return None if the table names none of the images in `by_path`."""
    parsed, locator = table.parsed, ImageLocator(table.parsed.path, table.template, get_index)
    columns = extract_columns([parsed])
    if (path_column := find_path_column(columns, len(parsed.rows), locator)) is None:
        return None
    columns.remove(path_column)
    split_columns = [column for column in columns if column.normalized_name == "split"][:1]
    split_columns = _find_split_columns(recipe, table, columns) or split_columns
    columns = [column for column in columns if column not in split_columns]
    classes = {candidate.label for candidate in by_path.values() if candidate.split == "train"} - {""}
    label_columns = _find_label_columns(table, columns, set(map(_normalize_label, classes)))

    is_literal, table_split = any(map(locator.exists, path_column.cells)), find_split_in_name(parsed.path.stem)[0]
    paths, ambiguous_cells = {}, []
    for row, cell in enumerate(path_column.cells):
        label = label_columns[0].cells[row] if label_columns else ""
        matches = [locator.resolve_literal(cell)] if is_literal else locator.find_by_name(cell, label, table_split)
        matches = [path for path in map(os.path.normpath, matches) if path in by_path]
        if len(matches) == 1:
            paths[row] = matches[0]
        elif matches:
            ambiguous_cells.append(cell)
    # The class indices of a lookup table also match files such as 1.jpg.
    is_numeric = all(map(str.isdigit, path_column.values))
    if is_numeric and len(path_column.values) <= len(classes) + 1:
        return None
    if not (paths or ambiguous_cells):
        return None
    if columns and not recipe.data.label_pattern and all(map(layouts.is_container_name, classes)):
        question = f"found no class directories, and {parsed.path.name} names the images."
        raise create_ambiguity_error(
            recipe, "data.folder", question, Option("To read the labels from it", table.settings)
        )
    other_columns = [column for column in columns if column not in label_columns]
    has_subjects = any(subjects.is_subject_name(column.normalized_name) for column in other_columns)
    if ambiguous_cells and (split_columns or table_split not in (None, "train") or has_subjects or label_columns):
        question = f'"{ambiguous_cells[0]}" in {parsed.path.name} matches several images. Write its directory too.'
        raise _build_conflict_error(recipe, question, parsed.path)
    return _Sidecar(table, paths, label_columns, split_columns, other_columns)


def _find_split_columns(recipe: ResolvedRecipe, table: layouts.ImageTable, columns: list[Column]) -> list[Column]:
    try:
        return find_split_columns(recipe, columns)
    except AmbiguityError as error:
        raise _build_conflict_error(recipe, error.question, table.parsed.path, table.settings) from None


def _normalize_label(label: str) -> str:
    return " ".join(split_words(normalize_unicode(label))) or label


def _find_label_columns(table: layouts.ImageTable, columns: list[Column], classes: set[str]) -> list[Column]:
    """Return the columns that hold class names, or else those whose name or position says that they hold labels."""
    one_hot = [column for column in columns if _normalize_label(column.name) in classes and column.has_header]
    if len(one_hot) > 1 and all(column.is_nearly_binary for column in one_hot):
        labels = [
            ";".join(column.name for column in one_hot if cells.parse_boolean(column.cells[row]))
            for row in range(len(table.parsed.rows))
        ]
        return [Column("label", None, labels)]
    columns = [column for column in columns if column.values and not any(map(has_image_suffix, column.values))]
    with_class_names = [
        column
        for column in columns
        if is_label_name(column.normalized_name) or not (column.is_binary or all(map(cells.is_number, column.values)))
        if 2 * sum(count for value, count in column.values.items() if _normalize_label(value) in classes)
        > column.values.total()
    ]
    if named := with_class_names or [column for column in columns if is_label_name(column.normalized_name)]:
        return named
    columns = [column for column in columns if not subjects.is_subject_name(column.normalized_name)]
    is_implied = not table.parsed.header or layouts.LABEL_TABLE_NAME.search(table.parsed.path.stem)
    return columns if is_implied and len(columns) == 1 else []


def _apply_labels(
    recipe: ResolvedRecipe, sidecar: _Sidecar, by_path: Mapping[str, Candidate], labelled: dict[str, Candidate]
) -> int:
    """Check the table's labels against `labelled`, add those that it lacks, and return how many were added."""
    classes = {_normalize_label(candidate.label): candidate.label for candidate in by_path.values() if candidate.label}
    for column in sidecar.label_columns:
        missing = cells.find_missing_markers(column.values)
        values = {
            row: ";".join(labels)
            for row in sidecar.paths
            if column.cells[row] not in missing and (labels := cells.parse_labels(column.cells[row]))
        }
        known = {row: label for row in values if (label := labelled[sidecar.paths[row]].label)}
        if conflicts := _find_conflicting_rows(values, known, classes):
            row = conflicts[0]
            question = (
                f"{sidecar.name} contradicts the class directories in {len(conflicts):,} rows: {sidecar.paths[row]} is "
                f'"{known[row]}", and "{values[row]}" on {sidecar.describe_row(row)}.'
            )
            settings = sidecar.table.settings | ({"data.columns.label": column.name} if column.position else {})
            raise _build_conflict_error(recipe, question, sidecar.table.parsed.path, settings)
        if len(set(values.values())) < 2 and not known:
            continue  # a competition's test table may have one placeholder for all labels
        translations = {values[row]: label for row, label in known.items()}
        if len(translations) < len({(values[row], label) for row, label in known.items()}):
            continue  # coarser than the classes
        added = {sidecar.paths[row]: row for row in values if row not in known}
        for row in values.keys() - known.keys():
            if values[other_row := added[sidecar.paths[row]]] != values[row]:
                question = (
                    f'{sidecar.name} gives {sidecar.paths[row]} two labels, "{values[row]}" and "{values[other_row]}".'
                )
                raise _build_conflict_error(recipe, question, sidecar.table.parsed.path, sidecar.table.settings)
        for path, row in added.items():
            fallback = translations.get(values[row], normalize_unicode(values[row]))
            labelled[path] = replace(labelled[path], label=classes.get(_normalize_label(values[row])) or fallback)
        if added:
            return len(added)
    return 0


def _find_conflicting_rows(
    values: Mapping[int, str], known: Mapping[int, str], classes: Mapping[str, str]
) -> list[int]:
    """Return the rows whose value contradicts their `known` label. Renamed, coarser or finer classes do not."""
    normalized = {value: _normalize_label(value) for value in {*values.values(), *known.values()}}
    named_count = sum(normalized[values[row]] in classes for row in known)
    is_numeric = all(cells.is_number(values[row]) for row in known)  # indices from 0 beside directories from 1
    if 2 * named_count > len(known) and not is_numeric:
        return [row for row, label in known.items() if normalized[values[row]] != normalized[label]]
    pair_counts = Counter((values[row], label) for row, label in known.items())
    if len(pair_counts) in (len({value for value, _ in pair_counts}), len({label for _, label in pair_counts})):
        return []
    most_common = {label: value for (value, label), _ in reversed(pair_counts.most_common())}
    return [row for row, label in known.items() if values[row] != most_common[label]]


def _collect_splits(recipe: ResolvedRecipe, sidecar: _Sidecar, assigned: dict[str, tuple[SplitName, str]]) -> bool:
    """Add each image's split and its source to `assigned`. Return whether the table gives any."""
    table = sidecar.table.parsed.path
    file_split = None if "trainval" in split_words(table.stem) else find_split_in_name(table.stem)[0]
    meanings = [parse_split_column(column, blank_is_unassigned=True) for column in sidecar.split_columns]
    if not (meanings or file_split):
        return False
    for row, path in sidecar.paths.items():
        row_splits = [
            meaning[column.cells[row]] for column, meaning in zip(sidecar.split_columns, meanings, strict=True)
        ]
        if None in row_splits:
            cell = sidecar.split_columns[row_splits.index(None)].cells[row]
            question = f'expected the split train, validation or test on {sidecar.describe_row(row)}, found "{cell}".'
            raise _build_conflict_error(recipe, question, table)
        split: SplitName = next((name for name in (*row_splits, file_split) if name and name != "train"), "train")
        previous_split, previous_name = assigned.setdefault(path, (split, sidecar.name))
        if previous_split != split:
            question = f"{path} is in the {previous_split} split in {previous_name}, and {split} in {sidecar.name}."
            raise _build_conflict_error(recipe, question, table)
    return True


def _apply_splits(
    recipe: ResolvedRecipe,
    labelled: dict[str, Candidate],
    assigned: Mapping[str, tuple[SplitName, str]],
    notes: list[str],
) -> list[Candidate]:
    """A table may move training images to a split that has no directory. Any other difference is a conflict."""
    directory_splits = {candidate.split for candidate in labelled.values() if candidate.label}
    moved = {}
    for path, (split, name) in assigned.items():
        candidate = labelled[path]
        # A competition's train.csv lists all labelled images, including those that its user has held out since.
        if (
            split == candidate.split
            or not candidate.label
            or split == "train" == find_split_in_name(Path(name).stem)[0]
        ):
            continue
        if (candidate.split != "train" or split in directory_splits) and not recipe.data.split.pooled:
            question = f"{path} is in the {candidate.split} directory, and in the {split} split in {name}."
            settings = {"data.split.pooled": True}
            ignored = {"data.ignore_tables": [*recipe.data.ignore_tables, glob.escape(name)]}
            options = Option("To ignore the table", ignored), Option("To make new splits", settings)
            raise create_ambiguity_error(recipe, "data.folder", question, *options)
        moved[path] = replace(candidate, split=split)
    candidates = list((labelled | moved).values())
    if not moved or all(candidate.split != "train" for candidate in candidates):
        return list(labelled.values())
    names = format_sample({assigned[path][1] for path in moved}, 3)
    notes.append(f"{len(moved):,} images are held out as {names} says. data.ignore_tables turns that off.")
    return candidates
