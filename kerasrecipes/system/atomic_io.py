"""Atomic file writes and renames, and file locks."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"


@contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds.

    `durable=False` skips the flush to disk, for files that carry a checksum and can be regenerated.
    """
    partial_path = path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(4)}-{path.name}")
    try:
        yield partial_path
        if durable:
            with partial_path.open("r+b") as file:
                os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(partial_path)):  # a full disk names no file
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def rename_exclusively(source: Path, target: Path) -> None:
    """Rename the file or directory `source` on its file system. Raise FileExistsError if `target` exists."""
    if os.name != "nt":  # POSIX's rename overwrites, so reserve the name first; not every file system has hard links
        if source.is_dir():
            target.mkdir()
        else:
            target.touch(exist_ok=False)
    source.rename(target)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def is_locked(path: Path) -> bool:
    from filelock import FileLock, Timeout  # imported lazily, as every command imports this module

    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True
