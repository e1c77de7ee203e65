"""Cache results by file, so that an unchanged file is not read again."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from kerasrecipes.storage.cache import RowType, Table, get_shared_store
from kerasrecipes.system import progress
from kerasrecipes.system.hardware import map_in_threads

# File systems round times, to two seconds at worst, so a younger file could change again and keep its mtime.
_MIN_AGE_NANOSECONDS = 2 * 10**9
_RESULT_ROW_TYPE = RowType((64,), "uint8")  # holds a digest; a longer result is recomputed each time
_MAX_UNCACHED_FILES, _MAX_UNCACHED_BYTES = 8, 20_000_000  # reading these is faster than searching a large cache


def memoize_by_file(
    namespace: str, compute: Callable[[str], str], paths: Sequence[str], title: str
) -> dict[str, str | OSError]:
    """Return `compute(path)` for each absolute path, or the OSError that it raised, which is never cached.

    `namespace` identifies `compute` and its version. A cache failure only costs time.
    """

    def try_compute(path: str) -> str | OSError:
        try:
            return compute(path)
        except OSError as error:
            return error.with_traceback(None)

    keys, results = _compute_file_keys(paths), dict[str, str | OSError]()
    with open_table(namespace, _RESULT_ROW_TYPE) if keys else nullcontext() as table:
        if table:
            with suppress(OSError):
                missing = table.find_missing(keys.values())
                cached = [path for path, key in keys.items() if key not in missing]
                rows = table.read([keys[path] for path in cached]).view("S64").ravel().tolist()
                results.update(zip(cached, map(os.fsdecode, rows), strict=True))
        uncached = [path for path in dict.fromkeys(paths) if path not in results]
        with progress.show_progress(title, len(uncached)) as advance:
            for path, result in zip(uncached, map_in_threads(try_compute, uncached), strict=True):
                results[path] = result
                row = os.fsencode(result).ljust(_RESULT_ROW_TYPE.byte_count, b"\0") if isinstance(result, str) else b""
                if table and path in keys and len(row) == _RESULT_ROW_TYPE.byte_count:
                    with suppress(OSError):
                        table.add(keys[path], np.frombuffer(row, np.uint8))
                advance()
    return results


@contextmanager
def open_table(namespace: str, row_type: RowType) -> Iterator[Table | None]:
    """Yield the cache table for `namespace`, or None if the cache cannot be used."""
    stack, table = ExitStack(), None
    try:
        with suppress(OSError):
            store = stack.enter_context(get_shared_store().pin())
            table = store.get_table(hashlib.sha256(namespace.encode()).hexdigest(), row_type)
            stack.callback(table.flush)  # also after Ctrl-C, so that a long scan resumes
        yield table
    finally:
        with suppress(OSError):
            stack.close()


def _compute_file_keys(paths: Sequence[str]) -> dict[str, str]:
    """Map each cacheable file to a key that changes when the file does."""
    keys, total_bytes = {}, 0
    max_mtime = time.time_ns() - _MIN_AGE_NANOSECONDS
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)  # noqa: PTH116 (a Path for each file would triple the time)
            if status.st_mtime_ns < max_mtime:
                # Unpacking an archive restores size and modification time, but not the change time.
                metadata = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path}"
                keys[path] = hashlib.sha256(os.fsencode(metadata)).hexdigest()
                total_bytes += status.st_size
    return keys if len(keys) > _MAX_UNCACHED_FILES or total_bytes > _MAX_UNCACHED_BYTES else {}


def hash_file(path: Path) -> str | None:
    """Return the file's SHA-256, or None if it cannot be read."""
    name = str(path.absolute())
    return hash_files([name], f"Reading {path.name}").get(name)


def hash_files(paths: Sequence[str], title: str) -> dict[str, str]:
    """Map each readable file in the absolute `paths` to its SHA-256. `title` labels the progress bar."""
    results = memoize_by_file("sha256", _compute_sha256, paths, title)
    return {path: digest for path, digest in results.items() if isinstance(digest, str)}


def _compute_sha256(path: str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
