"""Infer the `data` section for a directory or table, for `init`."""

import re
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from kerasrecipes.data import layouts
from kerasrecipes.data.ambiguity import AmbiguityError, Option, create_ambiguity_error
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.layouts import IndexFactory, TableSet
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.data.names import find_split_in_name
from kerasrecipes.data.sources.archives import list_archives, resolve_archive_path, resolve_image_directory
from kerasrecipes.data.sources.column_mapping import ColumnMapping
from kerasrecipes.data.sources.directory import list_files_by_split
from kerasrecipes.data.sources.image_locator import FileIndex
from kerasrecipes.data.sources.table import open_table
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.overrides import ALTERNATIVES
from kerasrecipes.recipe.schema import ResolvedRecipe

_FILENAME_LABEL_PATTERN = r"(.+?)[._ -]*\d+"
_CLASS_LIST_NAMES = ("classes.txt", "synsets.txt", "labels.txt", "class_names.txt", "classnames.txt", "classes.names")
_MAX_CANDIDATE_COUNT = 8
_MIN_COVERAGE_WITHOUT_NOTE = 0.95

Settings = dict[str, Any]  # by dotted key
RecipeLoader = Callable[[Settings], ResolvedRecipe]  # applies the user's overrides last


@dataclass(frozen=True)
class InferredSource:
    recipe: ResolvedRecipe
    dataset: Dataset
    notes: list[str]


@dataclass(frozen=True)
class _TableCandidate:
    """Tables, with their column mapping or the error that inferring it raised."""

    tables: TableSet
    mapping: ColumnMapping | InputError

    @property
    def ambiguity(self) -> int:
        """0 if the label column is certain, 1 if it is a guess, and 2 if there is none."""
        if isinstance(self.mapping, InputError):
            return 1 if isinstance(self.mapping, AmbiguityError) else 2
        return 2 if self.mapping.is_label_guessed and not self.mapping.labels else int(self.mapping.is_label_guessed)


def infer_source(source: dict[str, Path], stated_keys: Set[str], load_recipe: RecipeLoader) -> InferredSource:
    """`stated_keys` are the keys of the `data` section that the user set."""
    if "table" in source or stated_keys & ALTERNATIVES["data"].keys():
        return _open_source({f"data.{key}": path for key, path in source.items()}, load_recipe)
    directory, get_index = resolve_image_directory(source["folder"]), cache(FileIndex)
    index = get_index(directory)
    errors: dict[Path, InputError] = {}
    if not index.files and len(archives := list_archives(directory)) == 1:
        if table_sets := layouts.find_tables(archives[0], get_index, errors, search_parent=True):
            return _open_source(_select_tables(table_sets, load_recipe, get_index).tables.settings, load_recipe)
        index = get_index(directory := resolve_archive_path(archives[0]))
    inner_directory = directory if "include" in stated_keys else layouts.find_inner_directory(index)
    if stated_keys & {*ALTERNATIVES["data"]["folder"]}:
        return _open_source({"data.folder": inner_directory}, load_recipe)

    needs_table = bool(stated_keys & {*ALTERNATIVES["data"]["table"]})
    # A flat validation split may be larger than the class directories.
    train_directories = {name for name in index.directories if find_split_in_name(name)[0] == "train"}
    train_files = [parts for parts in index.files if any(name.casefold() in train_directories for name in parts[:-2])]
    has_class_directories = not needs_table and any(
        layouts.are_in_class_directories(files, allow_numbered=True) for files in (index.files, train_files)
    )
    table_sets = layouts.find_tables(directory, get_index, errors)
    if table_sets and table_sets[0].are_class_index_lists and not needs_table:
        return _open_source({"data.folder": table_sets[0].root}, load_recipe)
    if has_class_directories:
        # The directory source applies the other tables, and reports those that it cannot read.
        table_sets = [tables for tables in table_sets if not tables.is_held_out]
        table_sets = [
            tables for tables in table_sets if 2 * tables.count >= len(index.files) or "test" in tables.splits
        ]
    # If an unreadable table were ignored, the classes would be guessed from names, or a split would be missing.
    suffixes = {tables.splits["train"].parsed.path.suffix for tables in table_sets}
    for path, table_error in errors.items():
        if path.suffix in suffixes or not (table_sets or has_class_directories):
            raise table_error
    notes = [f"{path.name} cannot be read, and is not used." for path in errors]
    if not table_sets:
        try:
            return _infer_from_directories(index, inner_directory, load_recipe, notes)
        except InputError as error:
            is_ambiguous = isinstance(error, AmbiguityError) and not _is_table_required(error)
            if has_class_directories or not index.files or is_ambiguous:
                raise
            if not (table_sets := layouts.find_tables(directory, get_index, {}, search_parent=True)):
                raise InputError(f"{error} No table in {directory.name} names its images.") from None

    candidate = _select_tables(table_sets, load_recipe, get_index)
    tables, mapping = candidate.tables, candidate.mapping
    needs_table |= candidate.ambiguity == 1 and bool(layouts.LABEL_TABLE_NAME.search(tables.name))
    if candidate.ambiguity and tables.are_in_class_directories and not needs_table:
        directory_settings = tables.settings | {"data.columns.label": "folder"}
        notes.append(
            f"The classes are the folders. To take a column of {tables.name}, give init data.columns.label=NAME."
        )
        mapping = open_table(load_recipe(directory_settings), get_index).mapping
        if mapping.has_identifiers or mapping.splits or len(tables.splits) > 1:
            return _open_source(directory_settings, load_recipe, notes)
        return _open_source({"data.folder": inner_directory}, load_recipe, notes)
    if candidate.ambiguity == 2 and isinstance(mapping, InputError) and tables.are_path_lists:
        return _infer_from_directories(index, inner_directory, load_recipe, notes)
    if has_class_directories and tables.count < _MIN_COVERAGE_WITHOUT_NOTE * len(index.files):
        notes.append(f"Only the images in {tables.name} are used: about {tables.count:,} of {len(index.files):,}.")
    return _open_source(tables.settings, load_recipe, notes)


def _is_table_required(error: InputError) -> bool:
    return isinstance(error, AmbiguityError) and all("data.table" in option.settings for option in error.options)


def _select_tables(table_sets: list[TableSet], load_recipe: RecipeLoader, get_index: IndexFactory) -> _TableCandidate:
    def evaluate_tables(tables: TableSet) -> _TableCandidate:
        try:
            return _TableCandidate(tables, open_table(load_recipe(tables.settings), get_index).mapping)
        except InputError as error:
            return _TableCandidate(tables, error)

    largest = [tables for tables in table_sets[:_MAX_CANDIDATE_COUNT] if 20 * tables.count >= table_sets[0].count]
    candidates = list(map(evaluate_tables, largest))
    best = min(candidates, key=lambda candidate: candidate.ambiguity)
    min_count = 0.8 * best.tables.count
    ties = [tie for tie in candidates if tie.ambiguity == best.ambiguity and tie.tables.count >= min_count]
    ties = [tie for tie in ties if len(tie.tables.splits) > 1] or ties
    if len(ties) > 1 and best.ambiguity < 2:
        options = (Option(f"{tie.tables.name}, about {tie.tables.count:,} images", tie.tables.settings) for tie in ties)
        recipe = load_recipe(best.tables.settings)
        raise create_ambiguity_error(recipe, "data.table", "which table holds the labels?", *options)
    return ties[0]


def _infer_from_directories(
    index: FileIndex, inner_directory: Path, load_recipe: RecipeLoader, notes: list[str]
) -> InferredSource:
    settings: Settings = {"data.folder": inner_directory}
    try:
        return _open_source(settings, load_recipe, notes)
    except InputError as error:
        if _is_table_required(error) or not layouts.may_have_filename_labels(index, inner_directory):
            raise
        try:
            inferred = _open_source(settings | {"data.label_pattern": _FILENAME_LABEL_PATTERN}, load_recipe, notes)
        except InputError:
            raise error from None
        classes = inferred.dataset.classes
        # Otherwise the names are serial numbers, or split names.
        if len(inferred.dataset.examples) < 3 * len(classes) or all(find_split_in_name(name)[0] for name in classes):
            raise
        return inferred


def _open_source(settings: Settings, load_recipe: RecipeLoader, notes: Collection[str] = ()) -> InferredSource:
    recipe = load_recipe(settings)
    if recipe.data.folder:
        list_files_by_split(recipe, [], require_level=True)
    elif recipe.data.table:
        settings = settings | _infer_label_settings(recipe)
    try:
        dataset = open_dataset(recipe := load_recipe(settings))
    except AmbiguityError as error:
        if not error.obvious:
            raise
        dataset = open_dataset(recipe := load_recipe(settings | dict(error.options[0].settings)))
    return InferredSource(recipe, dataset, list(dict.fromkeys((*notes, *dataset.notes))))


def _infer_label_settings(recipe: ResolvedRecipe) -> Settings:
    table = open_table(recipe)
    if len(table.mapping.labels) != 1:
        return {}
    (column,) = table.mapping.labels
    # Write a guess into the recipe, so that it is visible and a new column cannot change it.
    settings: Settings = {"data.columns.label": column.name} if table.mapping.is_label_guessed else {}
    phrase = next((value for value in column.values if re.fullmatch(r"[\w-]+( [\w-]+)+", value)), None)
    if column.normalized_name == "tags" and phrase and not (recipe.data.label_separator or recipe.data.relabel):
        raise create_ambiguity_error(
            recipe,
            "data.table",
            f'is "{phrase}" one label or several?',
            Option("If spaces stand between labels", {"data.label_separator": " "}),
            Option("If that is one class", {"data.relabel": {phrase: phrase}}),
        )
    if column.is_measurement and not (recipe.data.task or recipe.data.relabel or recipe.data.label_separator):
        return settings | {"data.task": "regression"}
    if recipe.data.relabel or recipe.data.task == "regression":
        return settings
    names = _read_class_names(table.parts[0].parsed.path, column.values)
    return settings | ({"data.relabel": names} if names else {})


def _read_class_names(table: Path, indices: Collection[str]) -> dict[str, str]:
    """Map class indices from 0 to the lines of a class list beside `table`."""
    if "0" in indices and all(map(str.isdecimal, indices)):
        for path in (table.parent / name for name in _CLASS_LIST_NAMES):
            if path != table and path.is_file():
                names = [line.strip() for line in path.read_text("utf-8-sig", errors="replace").strip().splitlines()]
                if len(set(names) - {""}) == len(names) == 1 + max(map(int, indices)):
                    return {index: names[int(index)] for index in sorted(indices, key=int)}
    return {}
