"""Detect where a directory's labels are: in tables, in class directories, or in file names."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from kerasrecipes.data.dataset import SPLITS
from kerasrecipes.data.file_scanner import PathParts, find_common_prefix
from kerasrecipes.data.names import (
    SPLIT_SPELLINGS,
    are_serial_numbers,
    find_split_in_name,
    format_sample,
    normalize_unicode,
    parse_split_name,
    split_words,
)
from kerasrecipes.data.sources.image_locator import STEM_TOKEN, FileIndex, ImageLocator
from kerasrecipes.data.sources.table_formats import BINARY_SUFFIXES, TABLE_SUFFIXES
from kerasrecipes.data.sources.table_parser import ParsedTable, WorksheetChoiceError, parse_table
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import SplitName
from kerasrecipes.storage.record import RESULT_FILE

LABEL_TABLE_NAME = re.compile(r"label|annotation|truth|target", re.IGNORECASE)
_IGNORED_TABLE_NAME = re.compile(r"submission|prediction|readme|licen[cs]e", re.IGNORECASE)
_OUTPUT_MARKERS = (RESULT_FILE, "search.json", "audit.json")
# Directories with these words in their names hold images of any class.
_CONTAINER_NAME = re.compile(
    r"\b(images?|imgs?|photos?|pictures?|jpe?g|png|data(set)?|files|media|uploads?|thumbnails?)\b"
)
_MAX_TABLE_COUNT = 30  # in one directory; more suggest an annotation file for each image
_MAX_SEARCH_DEPTH = 5
_SAMPLE_SIZE = 200

IndexFactory = Callable[[Path], FileIndex]


@dataclass(frozen=True)
class ImageTable:
    """A table that names images."""

    parsed: ParsedTable
    template: str | None
    sample: list[tuple[Path, list[str]]]  # some of its images, each with the other cells of its row
    count: int  # the image count, estimated from `sample`
    worksheets: Sequence[str] = ()  # if several name images; `parsed` is the first

    @property
    def settings(self) -> dict[str, Any]:
        return TableSet({"train": self}).settings


@dataclass(frozen=True)
class TableSet:
    """One table, or one for each split."""

    splits: dict[SplitName, ImageTable]

    @property
    def count(self) -> int:
        return sum(table.count for table in self.splits.values())

    @property
    def settings(self) -> dict[str, Any]:
        paths, template = (
            {split: table.parsed.path for split, table in self.splits.items()},
            self.splits["train"].template,
        )
        settings = {"data.table": paths if len(paths) > 1 else paths["train"], "data.path_template": template}
        return {key: value for key, value in settings.items() if value}

    @property
    def are_path_lists(self) -> bool:
        return _get_column_count(self.splits["train"]) == 1

    @property
    def name(self) -> str:
        return format_sample(table.parsed.path.name for table in self.splits.values())

    @property
    def are_in_class_directories(self) -> bool:
        return are_in_class_directories([image.parts for image in self.images])

    @property
    def is_held_out(self) -> bool:
        """Return whether all images lie in a validation or test directory, so that the table labels only that split."""
        splits = {find_split_in_name(name)[0] for name in self.root.parts[-2:]}
        return bool(splits & {"validation", "test"}) and not self.are_in_class_directories

    @property
    def images(self) -> list[Path]:
        return [image for table in self.splits.values() for image, _ in table.sample]

    @property
    def are_class_index_lists(self) -> bool:
        """Return whether these are headerless lists that only give each class directory an index."""
        rows = {(image.parent, tuple(cells)) for table in self.splits.values() for image, cells in table.sample}
        return (
            self.are_in_class_directories
            and not any(table.parsed.header for table in self.splits.values())
            and all(cell.isdigit() for _, cells in rows for cell in cells)
            and len(rows) == len({directory for directory, _ in rows})
            and (len(self.splits) == 1 or all(map(self._has_split_directory, self.splits)))
            and len({cells for _, cells in rows}) in (1, len({directory.name for directory, _ in rows}))
        )

    @property
    def root(self) -> Path:
        return Path(os.path.commonpath([image.parent for image in self.images]))

    def _has_split_directory(self, split: SplitName) -> bool:
        root, sample = self.root, self.splits[split].sample
        return all(find_split_in_name(image.relative_to(root).parts[0])[0] == split for image, _ in sample)


def is_container_name(name: str) -> bool:
    return _CONTAINER_NAME.search(" ".join(split_words(name))) is not None


def are_in_class_directories(files: Sequence[PathParts], allow_numbered: bool = False) -> bool:
    """Exclude split and container directories and, unless `allow_numbered`, numbered batches."""
    depth = len(find_common_prefix(parts[:-1] for parts in files))
    counts: Counter[str] = Counter()
    for directories, count in Counter(parts[depth:-1] for parts in files).items():
        names = [name for name in directories if not (find_split_in_name(name)[0] or is_container_name(name))]
        counts.update(dict.fromkeys(names[-1:], count))
    return len(counts) > 1 and 2 * counts.total() > len(files) and (allow_numbered or not are_serial_numbers(counts))


def find_tables(
    directory: Path, get_index: IndexFactory, errors: dict[Path, InputError], search_parent: bool = False
) -> list[TableSet]:
    """Return the tables that name images in `directory`, largest first. `search_parent` searches its parent.

    Unreadable tables that may name the images are added to `errors`.
    """
    paths = (
        _iterate_table_files(directory.parent, 0)
        if search_parent
        else _iterate_table_files(directory, _MAX_SEARCH_DEPTH)
    )
    return _group_tables_by_split(
        [table for path in paths if (table := read_image_table(path, directory, get_index, errors))]
    )


def list_sidecar_files(directory: Path) -> list[Path]:
    """Return the table files under `directory`, and beside it if its name is a split's or "images"."""
    last_word = "".join(split_words(directory.name)[-1:])
    is_part = parse_split_name(directory.name) or last_word in ("image", "images", "img", "imgs")
    return [
        *_iterate_table_files(directory, _MAX_SEARCH_DEPTH),
        *(_iterate_table_files(directory.parent, 0) if is_part else ()),
    ]


def read_image_table(
    path: Path, directory: Path, get_index: IndexFactory, errors: dict[Path, InputError]
) -> ImageTable | None:
    """Return the table if it names images under `directory`. One that may do so and is unreadable goes to `errors`."""
    index, is_binary, prefix = get_index(directory), path.suffix.lower() in BINARY_SUFFIXES, read_prefix(path)
    # An unrelated table may be large, and its prefix is sufficient to reject it.
    if not is_binary and index.stem_tokens.isdisjoint(STEM_TOKEN.findall(prefix)):
        return None
    try:
        return _match_table(path, directory, get_index)
    except InputError as error:
        mentioned = {*re.findall(r"[\w-]{3,}", prefix), *re.findall(r"([\w-]+)\.(?:jpe?g|png|tif|webp|bmp)", prefix)}
        if is_binary or len(mentioned & index.by_stem.keys()) >= min(5, len(index.by_stem)):
            errors[path] = error
        return None


def _iterate_table_files(directory: Path, depth: int) -> Iterator[Path]:
    try:
        with os.scandir(directory) as scanner:
            entries = [entry for entry in scanner if not re.match(r"\.|__|~\$|runs$", entry.name)]
    except OSError:
        return
    if any(entry.name in _OUTPUT_MARKERS for entry in entries):
        return
    tables = sorted(Path(entry) for entry in entries if entry.name.lower().endswith(TABLE_SUFFIXES) and entry.is_file())
    if len(tables) > _MAX_TABLE_COUNT:
        tables = [
            path for path in tables if path.suffix.lower() not in (".txt", ".json") or find_split_in_name(path.stem)[0]
        ]
    yield from (path for path in tables[:_MAX_TABLE_COUNT] if not _IGNORED_TABLE_NAME.search(path.stem))
    for subdirectory in sorted(Path(entry) for entry in entries if depth and entry.is_dir(follow_symlinks=False)):
        yield from _iterate_table_files(subdirectory, depth - 1)


def _match_table(table: Path, directory: Path, get_index: IndexFactory) -> ImageTable | None:
    """Resolve paths against the table's directory, and then against each ancestor up to `directory`."""
    bases = [base for base in table.parents if base.is_relative_to(directory)] or [directory]
    for base in bases:
        template = None if base == table.parent else f"{Path(os.path.relpath(base, table.parent)).as_posix()}/{{}}"
        locator = ImageLocator(table, template, get_index)
        worksheets: Sequence[str] = ()
        try:
            parsed = parse_table(locator, ("path", "label"))
        except WorksheetChoiceError as error:
            parsed, worksheets = parse_table(locator, ("path", "label"), worksheet=error.titles[0]), error.titles
        rows = [cells for _, cells in parsed.rows[:: max(1, len(parsed.rows) // _SAMPLE_SIZE)]]
        split = find_split_in_name(table.stem)[0] or "train"
        columns = [_match_column(locator, rows, index, split) for index in range(len(rows[0]) if rows else 0)]
        matches = max(columns, key=lambda matches: len({paths[0] for paths, _ in matches}), default=[])
        if len(matches) > 1 and 10 * len(matches) > len(rows):
            if not table.is_relative_to(directory) and any(map(ImageLocator(table, None).exists, chain(*rows))):
                template = None
            sample = [(Path(os.path.normpath(path)), cells) for paths, cells in matches for path in paths[:10]]
            return ImageTable(parsed, template, sample, len(parsed.rows) * len(matches) // len(rows), worksheets)
    return None


def read_prefix(table: Path) -> str:
    """Return the first 64 kB of a text table in lower case, or "" for a binary one."""
    if table.suffix.lower() in BINARY_SUFFIXES:
        return ""
    with suppress(OSError), table.open("rb") as file:
        return normalize_unicode(file.read(2**16).replace(b"\0", b"").decode(errors="replace")).casefold()
    return ""


def _match_column(
    locator: ImageLocator, rows: list[list[str]], column_index: int, split: SplitName
) -> list[tuple[list[str], list[str]]]:
    """Return the candidate files and the other cells of each row that names an image at `column_index`."""
    if any(locator.exists(row[column_index]) for row in rows):
        matches = [[locator.resolve_literal(row[column_index])] * locator.exists(row[column_index]) for row in rows]
    else:
        matches = [locator.find_by_name(row[column_index], split=split) for row in rows]
    return [
        (paths, row[:column_index] + row[column_index + 1 :]) for paths, row in zip(matches, rows, strict=True) if paths
    ]


def _group_tables_by_split(tables: Sequence[ImageTable]) -> list[TableSet]:
    """Group the tables whose paths differ only in a split name."""
    groups: dict[tuple[str, ...], dict[SplitName, ImageTable]] = defaultdict(dict)
    # "train" replaces "trainval", which is for sets without a validation split.
    for table in sorted(tables, key=lambda table: "trainval" not in split_words(table.parsed.path.stem)):
        *ancestors, directory, stem = table.parsed.path.with_suffix("").parts
        (stem_split, stem_rest), (directory_split, directory_rest) = (
            find_split_in_name(stem),
            find_split_in_name(directory),
        )
        if stem_split:
            stem_rest = " ".join(
                word for word in split_words(stem_rest) if word not in ("label", "labels", "list", "set")
            )
        key = (
            *ancestors,
            directory_rest,
            stem_rest,
            str(bool(stem_split or directory_split)),
            table.parsed.path.suffix,
        )
        groups[key][stem_split or directory_split or "train"] = table
    table_sets = []
    for group in groups.values():
        if "train" not in group:
            table_sets += [TableSet({"train": table}) for table in group.values()]
            continue
        test = group.get("test")
        if test and _get_column_count(test) < _get_column_count(group["train"]) and _get_column_count(test) == 1:
            del group["test"]  # a competition's, without labels
        elif test and _get_column_count(test) > 1 and len({tuple(cells) for _, cells in test.sample}) == 1:
            del group["test"]  # or with a placeholder for them
        table_sets.append(TableSet({split: group[split] for split in SPLITS if split in group}))
    return sorted(table_sets, key=lambda tables: -tables.count)


def _get_column_count(table: ImageTable) -> int:
    return len(table.parsed.rows[0][1])


def find_inner_directory(index: FileIndex) -> Path:
    """Return the directory that holds the split directories, or else the innermost wrapper directory."""
    counts = Counter(parts[:-1] for parts in index.files)
    splits: dict[PathParts, Counter[SplitName]] = defaultdict(Counter)
    for directories, count in counts.items():
        for depth, name in enumerate(directories[:-1]):
            if split := find_split_in_name(name)[0]:
                splits[directories[:depth]][split] += count
    for directories, split_counts in splits.items():
        if "train" in split_counts and len(split_counts) > 1 and 2 * split_counts.total() > len(index.files):
            return index.root.joinpath(*directories)
    # Ignore a few top-level images, such as a README's.
    subdirectories = (
        [directories for directories in counts if directories] if 10 * counts[()] < len(index.files) else [()]
    )
    return index.root.joinpath(*find_common_prefix(subdirectories))


def may_have_filename_labels(index: FileIndex, directory: Path) -> bool:
    """Return whether no subdirectory can be a class, so that names such as cat.12.jpg may hold the labels."""
    depth = len(directory.relative_to(index.root).parts)
    return all(
        any(word in name.lower() for word in SPLIT_SPELLINGS) for parts in index.files for name in parts[depth:-1]
    )
