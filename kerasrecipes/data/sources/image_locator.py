"""Resolve a table cell to the image file that it names."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from kerasrecipes.data.file_scanner import PathParts, has_image_suffix, walk_directory
from kerasrecipes.data.names import find_split_in_name, has_mask_word, normalize_unicode
from kerasrecipes.data.sources.archives import resolve_archive_path
from kerasrecipes.recipe.schema import SplitName
from kerasrecipes.system.csv_io import ROOT_COMMENT_PREFIX

STEM_TOKEN = re.compile(r"[^\W_]+")
_UPLOAD_PREFIX = re.compile(r"^[\da-f]{8}-")  # Label Studio puts this before the name of each uploaded file
_MAX_COUNTED_MATCHES = 8  # images of one name; where there are more, a missing one leaves several, which is an error


class FileIndex:
    """The images under a directory, indexed by stem."""

    def __init__(self, root: Path) -> None:
        self.root = root = resolve_archive_path(root)
        self.files = walk_directory(root) if root.is_dir() else []
        self.directories = {_normalize_name(name) for name in {name for parts in self.files for name in parts[:-1]}}
        self.by_stem: dict[str, list[PathParts]] = defaultdict(list)
        self.by_parent_and_stem: dict[tuple[str, str], list[PathParts]] = defaultdict(list)
        for parts in self.files:
            self.by_stem[stem := _get_stem(_normalize_name(parts[-1]))].append(parts)
            self.by_parent_and_stem[_normalize_name("".join(parts[-2:-1])), stem].append(parts)

    @cached_property
    def stem_tokens(self) -> set[str]:
        return {token for stem in self.by_stem for token in STEM_TOKEN.findall(stem)}


class ImageLocator:
    """Resolves cells as paths or, if none exists, as names, such as bare IDs and another machine's paths."""

    def __init__(self, table: Path, template: str | None, get_index: Callable[[Path], FileIndex] = FileIndex) -> None:
        self.table, self._template, self._get_index = table, (template or "{}").replace("\\", "/"), get_index
        self.base_directory = _read_base_directory(table)
        if archive_prefix := re.match(r"[^{]*?\.zip(?=/)", self._template, re.IGNORECASE):
            extracted = resolve_archive_path(self.base_directory / archive_prefix[0])
            self._template = extracted.as_posix() + self._template[archive_prefix.end() :]
        # Where each class has its own "1.jpg", that name is looked up once for each class.
        self._matches_by_cell: dict[str, list[PathParts]] = {}
        self._matches_by_directory: dict[tuple[str, SplitName | None], dict[str, list[PathParts]]] = {}

    def resolve_literal(self, cell: str) -> str:
        path = self._template.replace("{}", cell).replace("\\", "/").removeprefix("./")
        if not path.isascii():
            # Accents may be stored one way in the table and the other way in the names of files that came from macOS.
            spellings = (path, normalize_unicode(path), unicodedata.normalize("NFD", path))
            path = next((spelling for spelling in spellings if os.path.lexists(self.base_directory / spelling)), path)
        return os.path.join(self.base_directory, path)  # noqa: PTH118 (much faster than Path)

    def exists(self, cell: str) -> bool:
        return bool(cell) and os.path.isfile(self.resolve_literal(cell))  # noqa: PTH113 (Path's raises for a long name)

    def create_existence_check(self, cells: Iterable[str]) -> Callable[[str], bool]:
        """Return a predicate for whether a cell names an image, in a table that has `cells`."""
        return self.exists if any(map(self.exists, cells)) else lambda cell: bool(self._get_matches(cell))

    def find_by_name(self, cell: str, label: str = "", split: SplitName | None = None) -> list[str]:
        """Return the images whose paths best match the end of `cell`. Ties prefer the `label` or `split` directory."""
        return self._join_paths(self._select_matches(cell, label, split))

    def find_all_by_name(self, rows: Sequence[tuple[str, str, SplitName]]) -> list[list[str]]:
        """Call `find_by_name` for each cell, label and split, but substitute no other image for a missing one.

        Without train/5.jpg, test/5.jpg or masks/5.png is the only match. It is rejected if most rows of that label
        and split also had a match in that directory, and selected another.
        """
        matches = [self._select_matches(*row) for row in rows]
        row_counts = Counter(row[1:] for row in rows)
        rejections: Counter[tuple[PathParts, PathParts]] = Counter()
        for row, selected in zip(rows, matches, strict=True):
            if len(selected) < len(all_matches := self._get_matches(row[0])) <= _MAX_COUNTED_MATCHES:
                directories = {parts[:-1] for parts in all_matches} - {parts[:-1] for parts in selected}
                rejections.update((row[1:], directory) for directory in directories)
        return [
            self._join_paths(parts for parts in selected if 2 * rejections[row[1:], parts[:-1]] <= row_counts[row[1:]])
            for row, selected in zip(rows, matches, strict=True)
        ]

    def _join_paths(self, files: Iterable[PathParts]) -> list[str]:
        return [str(self._index.root.joinpath(*parts)) for parts in files]

    def _select_matches(self, cell: str, label: str, split: SplitName | None) -> list[PathParts]:
        if len(matches := self._get_matches(cell)) < 2:
            return matches
        if (cell, split) not in self._matches_by_directory:
            self._matches_by_directory[cell, split] = _group_by_directory(_filter_by_split(matches, split))
        by_directory, name = self._matches_by_directory[cell, split], _normalize_name(cell)
        matches = by_directory.get(_normalize_name(label), by_directory[""])
        return [parts for parts in matches if name.endswith(_normalize_name(parts[-1]))] or matches

    @cached_property
    def _index(self) -> FileIndex:
        prefix = self._template.partition("{}")[0].rpartition("/")[0]
        return self._get_index(Path(os.path.normpath(self.base_directory / prefix)))

    def _get_matches(self, cell: str) -> list[PathParts]:
        if cell not in self._matches_by_cell:
            self._matches_by_cell[cell] = self._find_matches(cell) if cell else []
        return self._matches_by_cell[cell]

    def _find_matches(self, cell: str) -> list[PathParts]:
        reference = self._template[self._template.partition("{}")[0].rfind("/") + 1 :].replace("{}", cell)
        url_path = unquote(reference.rpartition("?d=")[2].partition("?")[0])
        for spelling in dict.fromkeys((reference, url_path)):
            *directories, name = _normalize_name(spelling).replace("\\", "/").split("/")
            upload_name = _UPLOAD_PREFIX.sub("", name)
            # An upload also has its spaces turned into underscores.
            for stem in dict.fromkeys(map(_get_stem, (name, upload_name, upload_name.replace("_", " ")))):
                if matches := self._index.by_stem.get(stem):
                    if directories and directories[-1] in self._index.directories:  # no other parent can match
                        by_parent = self._index.by_parent_and_stem
                        matches = [*by_parent.get((directories[-1], stem), ()), *by_parent.get(("", stem), ())]
                    scores = [self._count_matching_parents(directories, parts[:-1]) for parts in matches]
                    best_score = max([0, *scores])
                    return [parts for parts, count in zip(matches, scores, strict=True) if count == best_score]
        return []

    def _count_matching_parents(self, referenced: list[str], directories: PathParts) -> int:
        """Count equal trailing directories. Return -1 for dog/1.jpg if the cell names a missing cat/1.jpg."""
        count = 0
        for expected, actual in zip(reversed(referenced), reversed(directories), strict=False):
            if expected != _normalize_name(actual):
                return -1 if expected in self._index.directories else count
            count += 1
        return count


def _filter_by_split(files: list[PathParts], split: SplitName | None) -> list[PathParts]:
    """Among images of one name, prefer photos to masks, and then those in a directory of `split`."""
    predicates: list[Callable[[PathParts], bool]] = [
        lambda parts: not any(has_mask_word(name) or "thumb" in name.lower() for name in parts[:-1]),
        lambda parts: split is not None and any(find_split_in_name(name)[0] == split for name in parts[:-1]),
        lambda parts: split is not None and not any(find_split_in_name(name)[0] == "test" for name in parts[:-1]),
    ]
    for predicate in predicates:
        if len(files) > 1:
            files = list(filter(predicate, files)) or files
    return files


def _group_by_directory(files: list[PathParts]) -> dict[str, list[PathParts]]:
    """Group `files` by each directory name in their paths. The key "" holds all of them."""
    matches = defaultdict(list)
    for parts in files:
        for name in {"", *map(_normalize_name, parts[:-1])}:
            matches[name].append(parts)
    return matches


def _read_base_directory(table: Path) -> Path:
    with suppress(OSError), table.open(encoding="utf-8-sig", errors="replace") as file:
        if (first_line := file.readline(4096)).startswith(ROOT_COMMENT_PREFIX):
            return Path(os.path.normpath(table.parent / first_line.removeprefix(ROOT_COMMENT_PREFIX).strip()))
    return table.parent


def _normalize_name(name: str) -> str:
    return normalize_unicode(name).casefold()


def _get_stem(name: str) -> str:
    return name.rpartition(".")[0] if has_image_suffix(name) else name
