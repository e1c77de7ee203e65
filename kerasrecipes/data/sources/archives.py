"""Treat a zip archive as a directory, by extracting it once into the cache."""

import shutil
import zipfile
from functools import cache
from pathlib import Path

from filelock import FileLock

from kerasrecipes.data.memoize import hash_file
from kerasrecipes.errors import InputError
from kerasrecipes.storage.cache import pin_archive_directory
from kerasrecipes.system import progress
from kerasrecipes.system.atomic_io import PARTIAL_PREFIX

MAX_EXTRACTED_BYTES = 100_000_000_000
MAX_MEMBER_COUNT = 2_000_000
MAX_COMPRESSION_RATIO = 100
_MIN_BYTES_FOR_RATIO_CHECK = 1_000_000_000  # uncompressed masks and drawings can exceed the ratio
_UTF8_NAME_FLAG = 0x800
_DOCUMENT_NAMES = ("readme", "license", "licence")
_archive_by_directory: dict[Path, Path] = {}


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def find_archive(path: Path) -> Path | None:
    """Return the archive that `path` is or lies in, as photos.zip/train does."""
    return next(filter(is_archive, (path, *path.parents)), None)


def list_archives(directory: Path) -> list[Path]:
    return sorted(path for path in directory.glob("[!.]*") if is_archive(path))


def resolve_archive_path(path: Path) -> Path:
    """Return the extracted location of `path`, or `path` itself if it is in no archive."""
    archive = find_archive(path)
    return extract_archive(archive) / path.relative_to(archive) if archive else path


def restore_archive_path(path: Path) -> Path:
    """Invert `resolve_archive_path`, so that a recipe names the archive and not the cache."""
    for directory, archive in _archive_by_directory.items():
        if path.is_relative_to(directory):
            return archive / path.relative_to(directory)
    return path


def resolve_image_directory(path: Path) -> Path:
    """Like `resolve_archive_path`. A directory that holds nothing but one archive stands for that archive."""
    archives = list_archives(path)
    if len(archives) == 1 and all(
        entry in archives or (entry.is_file() and entry.stem.lower() in _DOCUMENT_NAMES) or entry.suffix == ".yaml"
        for entry in path.glob("[!.]*")
        if entry.name != "runs"
    ):
        path = archives[0]
    return resolve_archive_path(path)


def extract_archive(archive: Path) -> Path:
    """Return the directory with the members of `archive`. It is keyed by content and appears atomically."""
    status = archive.stat()
    if (digest := _compute_digest(archive, status.st_size, status.st_ctime_ns)) is None:
        raise InputError(f"Expected a zip archive, but {archive} cannot be read.")
    directory = pin_archive_directory(digest)
    _archive_by_directory[directory] = archive
    if not directory.is_dir():
        partial = directory.with_name(PARTIAL_PREFIX + directory.name)
        with FileLock(directory.with_suffix(".lock")):
            if not directory.is_dir():
                shutil.rmtree(partial, ignore_errors=True)  # left by a killed process
                try:
                    partial.mkdir()
                    _extract_members(archive, partial)
                    partial.rename(directory)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    return directory


@cache
def _compute_digest(archive: Path, byte_count: int, change_time_ns: int) -> str | None:
    """Memoized, since one command resolves the same archive several times."""
    return hash_file(archive)


def _extract_members(archive: Path, directory: Path) -> None:
    """zipfile creates no links, and stops at each member's declared size."""
    try:
        with zipfile.ZipFile(archive) as file:
            members = file.infolist()
            _validate_size(archive, members, shutil.disk_usage(directory).free)
            with progress.show_progress(f"Extracting {archive.name}", len(members)) as advance:
                for member in members:
                    member.filename = _normalize_member_name(archive, member)
                    if not member.is_dir() and (directory / member.filename).exists():
                        raise InputError(f'{archive}: expected unique member names, found "{member.filename}" twice.')
                    file.extract(member, directory)
                    advance()
    except InputError:
        raise
    except Exception as error:  # each decompressor has its own error type; encryption is a RuntimeError
        raise InputError(f"{archive} cannot be extracted to {directory.parent}: {error}.") from None


def _normalize_member_name(archive: Path, member: zipfile.ZipInfo) -> str:
    name = member.filename.replace("\\", "/")
    if not member.flag_bits & _UTF8_NAME_FLAG:
        # macOS and Info-ZIP write UTF-8 without the flag, which zipfile decodes as code page 437.
        decoded = name.encode("cp437", errors="replace").decode(errors="replace")
        name = name if "\ufffd" in decoded or decoded.count("?") != name.count("?") else decoded
    if ".." in name.split("/"):
        raise InputError(f'{archive}: expected member paths inside the archive, found "{name}".')
    return name.lstrip("/") or "./"


def _validate_size(archive: Path, members: list[zipfile.ZipInfo], free_bytes: int) -> None:
    byte_count = sum(member.file_size for member in members)
    ratio_limit = max(_MIN_BYTES_FOR_RATIO_CHECK, MAX_COMPRESSION_RATIO * archive.stat().st_size)
    for unit, actual, limit in (
        ("members", len(members), MAX_MEMBER_COUNT),
        ("extracted bytes", byte_count, MAX_EXTRACTED_BYTES),
        (f"extracted bytes (the limit for a compression ratio over {MAX_COMPRESSION_RATIO})", byte_count, ratio_limit),
        ("extracted bytes (the free space at KERASRECIPES_CACHE)", byte_count, free_bytes),
    ):
        if actual > limit:
            raise InputError(
                f"{archive}: expected at most {limit:,} {unit}, found {actual:,}. "
                "Extract it yourself, and name the directory."
            )
