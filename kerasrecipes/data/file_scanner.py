"""Find the image files under directories."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.integrity import RAW_SUFFIXES, Candidate, scan_images
from kerasrecipes.data.names import get_natural_sort_key
from kerasrecipes.errors import InputError
from kerasrecipes.images import decoder
from kerasrecipes.storage.record import Skipped

# The last line lists unsupported formats, which are reported as skipped and not silently ignored.
_IMAGE_SUFFIXES = frozenset({
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".heic",
    ".heif", ".hif", ".jp2", ".pbm", ".pgm", ".ppm", ".pnm",
    ".dcm", ".eps", ".jxl", ".psd", ".svg", ".tga",
})  # fmt: skip
_SYSTEM_NAMES = frozenset({
    "__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "#recycle", "$recycle.bin", "lost+found",
    "system volume information",
})  # fmt: skip
# These mark a search's output directory, which the scan excludes so that its plot does not become a class.
_SEARCH_MARKER_FILES = frozenset({"search.json", "trials.csv"})

PathParts = tuple[str, ...]  # of a path, relative to the scanned directory


def find_images(paths: Sequence[Path]) -> tuple[list[Example], list[Skipped]]:
    """Return unlabelled examples and skipped files, in the order, multiplicity and spelling of `paths`."""
    validate_path_exists(paths)
    files = scan_paths(paths)
    if not (examples := [file for file in files if isinstance(file, Example)]):
        raise create_no_images_error(
            paths, [f"{file.path} {file.reason}." for file in files if isinstance(file, Skipped)]
        )
    return examples, [file for file in files if isinstance(file, Skipped)]


def validate_path_exists(paths: Iterable[Path]) -> None:
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist. Expected an image or a folder of images.")


def create_no_images_error(paths: Sequence[object], errors: Sequence[str] = ()) -> InputError:
    return InputError(" ".join([f"Found no readable image in {', '.join(map(str, paths[:5]))}.", *errors[:1]]))


def iterate_files(paths: Iterable[Path]) -> Iterator[str]:
    """Yield each path that is not a directory, and the images under those that are, as `paths` spells them."""
    for path in paths:
        is_directory = os.path.isdir(path)  # noqa: PTH112 (Path's method raises for a name that is too long)
        yield from map(str, (path.joinpath(*parts) for parts in walk_directory(path)) if is_directory else [path])


def scan_paths(paths: Sequence[Path]) -> list[Example | Skipped]:
    """Like `find_images`, with unreadable and missing files kept in sequence."""
    return scan_files([(str(Path(name).absolute()), name) for name in iterate_files(paths)])


def scan_files(files: Sequence[tuple[str, str]]) -> list[Example | Skipped]:
    """Hash and check `files`, which are pairs of an absolute path and the name to give the result."""
    listing = scan_images([Candidate(path, "", "test") for path in dict(files)])
    by_path: dict[str, Example | Skipped] = {example.path: example for example in listing.examples}
    by_path |= {file.path: file for file, _ in listing.skipped}
    return [replace(by_path[path], path=given_path) for path, given_path in files]


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name.lower())[1] in _IMAGE_SUFFIXES  # noqa: PTH122 (much faster than Path)


def find_common_prefix(paths: Iterable[PathParts]) -> PathParts:
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*set(paths), strict=False)))


def walk_directory(directory: Path) -> list[PathParts]:
    """Return the relative path parts of each image under `directory`, in natural order. Links are followed."""
    return list(_iterate_images(directory, (), ()))


def _iterate_images(directory: Path, parts: PathParts, ancestors: tuple[Path, ...]) -> Iterator[PathParts]:
    real_path = directory.resolve()
    if any(ancestor.is_relative_to(real_path) for ancestor in ancestors):
        return  # a link to a directory that contains the link
    try:
        with os.scandir(directory) as scanner:
            entries = [entry for entry in scanner if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_NAMES]
    except OSError as error:
        raise InputError(f"The folder {directory} cannot be read: {error.strerror}.") from None
    if parts and _SEARCH_MARKER_FILES.issubset(entry.name for entry in entries):
        return
    entries.sort(key=lambda entry: get_natural_sort_key(entry.name))
    names = [os.path.splitext(entry.name.lower()) for entry in entries]  # noqa: PTH122 (much faster than Path)
    image_stems = {stem for stem, suffix in names if suffix in _IMAGE_SUFFIXES}
    for entry, (stem, suffix) in zip(entries, names, strict=True):
        # Unlike the entry's own method, Path's is false for a link that leads to itself.
        if Path(entry).is_dir() if entry.is_symlink() else entry.is_dir():
            yield from _iterate_images(Path(entry), (*parts, entry.name), (*ancestors, real_path))
        elif suffix in RAW_SUFFIXES:
            if stem not in image_stems:  # cameras write a raw file beside the JPEG of the same shot
                yield (*parts, entry.name)
        elif suffix in _IMAGE_SUFFIXES or _has_image_signature(Path(entry)):
            yield (*parts, entry.name)


def _has_image_signature(path: Path) -> bool:
    """Downloaded images often have no suffix, or one such as ".jpg_large"."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return decoder.has_image_signature(file.read(decoder.SIGNATURE_BYTES))
    except OSError:
        return False
