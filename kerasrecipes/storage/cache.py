"""A content-addressed disk cache of arrays, shared by runs, searches and scans.

A table holds the rows of one computation, in immutable shards: an index in NumPy's format, then raw bytes. Each client
holds a lock on a pin file and touches the shards that it needs. A shard is in use if it was touched since the oldest
locked pin was created, so a killed process prevents no eviction.
"""

import math
import os
import re
import secrets
import shutil
import tempfile
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from kerasrecipes.errors import InputError
from kerasrecipes.system.atomic_io import PARTIAL_PREFIX, is_locked, write_atomically
from kerasrecipes.system.environment import get_cache_directory
from kerasrecipes.system.progress import log_info

_SHARD_NAME = re.compile(r"[0-9a-f]{16}\.shard")
_INDEX_DTYPE = np.dtype([("key", "S64"), ("checksum", "<u4")])


@dataclass(frozen=True)
class RowType:
    shape: tuple[int, ...]
    dtype: str

    @property
    def byte_count(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def allocate(self, count: int) -> np.ndarray:
        return np.empty((count, *self.shape), self.dtype)


@dataclass(frozen=True, eq=False)
class Shard:
    path: Path
    row_type: RowType
    keys: list[str]
    checksums: list[int]
    data_offset: int

    @classmethod
    def write(cls, directory: Path, row_type: RowType, rows: Mapping[str, np.ndarray]) -> "Shard":
        contents = [np.ascontiguousarray(row, row_type.dtype) for row in rows.values()]
        index = np.array(
            [(key, _compute_checksum(key, row)) for key, row in zip(rows, contents, strict=True)], _INDEX_DTYPE
        )
        path = directory / f"{secrets.token_hex(8)}.shard"
        directory.mkdir(exist_ok=True)
        with write_atomically(path, durable=False) as partial_path, partial_path.open("wb") as file:
            np.save(file, index)
            data_offset = file.tell()
            file.writelines(map(_view_bytes, contents))
        return cls(path, row_type, list(rows), index["checksum"].tolist(), data_offset)

    @classmethod
    def open(cls, path: Path, row_type: RowType) -> "Shard | None":
        """Read the shard's index. Return None if it is damaged."""
        try:
            with path.open("rb") as file:
                index = np.lib.format.read_array(file, allow_pickle=False)
                keys = [key.decode() for key in index["key"].tolist()]
                return cls(path, row_type, keys, index["checksum"].tolist(), file.tell())
        except Exception:  # NumPy's header parser fails in many ways on arbitrary bytes
            return None

    def read_into(self, targets: Iterable[tuple[int, np.ndarray]]) -> None:
        """Read the row at each index into its target array."""
        size = self.row_type.byte_count
        with self.path.open("rb", buffering=0) as file:
            for row, target in targets:
                file.seek(self.data_offset + row * size)
                if file.readinto(_view_bytes(target)) != size:
                    raise OSError(f"{self.path} is truncated: its index lists more rows than it has")

    def select_intact_rows(self, rows: list[int]) -> list[int]:
        values = self.row_type.allocate(len(rows))
        try:
            self.read_into(zip(rows, values, strict=True))
        except OSError:
            return []
        pairs = zip(rows, values, strict=True)
        return [row for row, value in pairs if _compute_checksum(self.keys[row], value) == self.checksums[row]]


def _view_bytes(row: np.ndarray) -> memoryview:
    return row.reshape(-1).view(np.uint8).data  # Python has no buffer of bfloat16


def _compute_checksum(key: str, row: np.ndarray) -> int:
    return zlib.crc32(_view_bytes(row), zlib.crc32(key.encode()))


MAX_SHARD_BYTES = 32_000_000
FLUSH_INTERVAL_SECONDS = 10  # bounds the computation that is lost if the process is killed


class Table:
    def __init__(self, directory: Path, row_type: RowType, touch_shard: Callable[[Path], bool]) -> None:
        """`touch_shard` protects a shard from eviction. It returns False if that is deleted or another user's."""
        self.directory, self.row_type, self._touch_shard = directory, row_type, touch_shard
        self.hit_count = 0  # cache hits
        self._verified_rows: dict[str, tuple[Shard, int]] = {}
        self._pending: dict[str, np.ndarray] = {}
        self._last_flush_time = time.monotonic()

    def __contains__(self, key: str) -> bool:
        return key in self._verified_rows

    @property
    def used_bytes(self) -> int:
        return len(self._verified_rows) * self.row_type.byte_count

    def find_missing(self, keys: Iterable[str]) -> set[str]:
        """Return the `keys` without an intact row, and make the others readable."""
        missing_keys = set(keys) - self._verified_rows.keys()
        for path in sorted(self.directory.glob("*.shard")):
            if not missing_keys:
                break
            if not _SHARD_NAME.fullmatch(path.name) or not (shard := Shard.open(path, self.row_type)):
                continue
            rows = [row for row, key in enumerate(shard.keys) if key in missing_keys]
            # A damaged shard is left to eviction, as this run or another may be reading its good rows.
            for row in shard.select_intact_rows(rows) if rows and self._touch_shard(path) else ():
                self._verified_rows[shard.keys[row]] = shard, row
                missing_keys.discard(shard.keys[row])
                self.hit_count += 1
        return missing_keys

    def add(self, key: str, row: np.ndarray) -> None:
        """Buffer the row. It is readable after the next `flush`."""
        self._pending[key] = np.array(row, self.row_type.dtype)
        is_full = len(self._pending) * self.row_type.byte_count >= MAX_SHARD_BYTES
        if is_full or time.monotonic() - self._last_flush_time > FLUSH_INTERVAL_SECONDS:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, {}
        if pending:
            try:
                shard = Shard.write(self.directory, self.row_type, pending)
            except OSError as error:
                error.add_note("This is the cache. KERASRECIPES_CACHE moves it, and KERASRECIPES_CACHE_GB limits it.")
                raise
            self._verified_rows |= {key: (shard, row) for row, key in enumerate(shard.keys)}
        self._last_flush_time = time.monotonic()

    def read(self, keys: Sequence[str]) -> np.ndarray:
        values = self.row_type.allocate(len(keys))
        by_shard = defaultdict(list)
        for key, target in zip(keys, values, strict=True):
            shard, row = self._verified_rows[key]
            by_shard[shard].append((row, target))
        for shard, targets in by_shard.items():
            shard.read_into(targets)
        return values


DEFAULT_MAX_SIZE_GB = 20
RESERVED_DISK_FRACTION = 0.2  # of the free disk space, which the cache never uses

_TABLE_NAME = re.compile(r"[0-9a-f]{32}")
_PIN_NAME = re.compile(r"\d+-[0-9a-f]{16}\.pin")


def get_max_cache_bytes() -> int:
    text = os.environ.get("KERASRECIPES_CACHE_GB") or str(DEFAULT_MAX_SIZE_GB)
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise InputError(f'KERASRECIPES_CACHE_GB: expected a number of gigabytes, got "{text}".')
    return int(float(text) * 1e9)


class Store:
    def __init__(self, directory: Path) -> None:
        self.directory, self.max_bytes = directory, get_max_cache_bytes()
        self._lock = FileLock(directory / "store.lock")
        self._tables: dict[str, Table] = {}

    def get_table(self, key: str, row_type: RowType) -> Table:
        """Return the table for the hex digest `key`, which must cover every input of the rows but their own keys."""
        if key not in self._tables:
            self._tables[key] = Table(self.directory / key[:32], row_type, self._touch_shard)
        return self._tables[key]

    def stat_shards(self) -> dict[Path, os.stat_result]:
        """Return the stat result of each complete or partial shard, ignoring foreign files."""
        stats = {}
        for path in self.directory.glob("*/*.shard"):
            name = path.name.rpartition("-")[2] if path.name.startswith(PARTIAL_PREFIX) else path.name
            if _TABLE_NAME.fullmatch(path.parent.name) and _SHARD_NAME.fullmatch(name):
                with suppress(FileNotFoundError):
                    stats[path] = path.stat()
        return stats

    def get_size_bytes(self) -> int:
        return sum(stat.st_size for stat in self.stat_shards().values())

    def get_capacity_bytes(self) -> int:
        disk_bytes = self.get_size_bytes() + shutil.disk_usage(self.directory).free
        return min(self.max_bytes, int(disk_bytes * (1 - RESERVED_DISK_FRACTION)))

    def get_available_bytes(self) -> int:
        """Return the capacity that is left beside the rows that this process uses."""
        return max(self.get_capacity_bytes() - sum(table.used_bytes for table in self._tables.values()), 0)

    def reserve_bytes(self, byte_count: int) -> None:
        self.shrink_to(self.get_capacity_bytes() - byte_count)

    def shrink_to(self, max_bytes: int) -> None:
        """Evict the least recently used shards until `max_bytes` remain, or only shards in use."""
        with self._lock:
            stats, in_use_since = self.stat_shards(), self._get_oldest_pin_time()
            excess_bytes = sum(stat.st_size for stat in stats.values()) - max_bytes
            for path in sorted(stats, key=lambda path: stats[path].st_mtime_ns):
                is_partial = path.name.startswith(PARTIAL_PREFIX)
                if (excess_bytes > 0 or is_partial) and stats[path].st_mtime_ns < in_use_since:
                    with suppress(PermissionError):  # another user's
                        path.unlink(missing_ok=True)
                        excess_bytes -= stats[path].st_size
            if in_use_since == math.inf:
                for directory in self.directory.iterdir():
                    if _TABLE_NAME.fullmatch(directory.name):
                        with suppress(OSError):  # not empty
                            directory.rmdir()

    @contextmanager
    def pin(self) -> Iterator["Store"]:
        self.directory.mkdir(parents=True, exist_ok=True)
        with self._lock:
            # The name carries the time, by the file system's clock, since trying a lock can touch its file.
            lock_path = Path(self._lock.lock_file)
            lock_path.touch()
            pin = FileLock(self.directory / f"{lock_path.stat().st_mtime_ns}-{secrets.token_hex(8)}.pin")
            pin.acquire()
        try:
            yield self
        finally:
            with self._lock:
                pin.release()
            self.shrink_to(self.max_bytes)

    def _touch_shard(self, path: Path) -> bool:
        with self._lock, suppress(FileNotFoundError, PermissionError):
            os.utime(path)
            return True
        return False

    def _get_oldest_pin_time(self) -> float:
        pins = [path for path in self.directory.glob("*.pin") if _PIN_NAME.fullmatch(path.name)]
        return min((int(pin.name.split("-")[0]) for pin in pins if not _delete_stale_pin(pin)), default=math.inf)


def _delete_stale_pin(path: Path) -> bool:
    """Delete the pin file unless a live process holds its lock, and return whether it was stale."""
    if is_stale := not is_locked(path):
        path.unlink(missing_ok=True)
    return is_stale


def get_shared_store() -> Store:
    return Store(get_cache_directory() / "features")


@contextmanager
def open_store(*, keep: bool = True) -> Iterator[Store]:
    """Yield the shared store, or a temporary one if `keep` is False or the shared one is not writable."""
    with ExitStack() as stack:
        try:
            store = stack.enter_context(get_shared_store().pin()) if keep else None
        except OSError as error:
            store = None
            log_info(f"Can't write to the cache in {get_cache_directory()} ({error.strerror}); using a temporary one.")
        if store is None:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="kerasrecipes-"))
            store = stack.enter_context(Store(Path(directory)).pin())
        yield store


_archive_pins: dict[Path, FileLock] = {}


def pin_archive_directory(digest: str) -> Path:
    """Return the extraction directory for an archive. `clear_cache` keeps it until this process exits."""
    directory = get_cache_directory().resolve() / "archives" / digest[:32]
    if directory not in _archive_pins:
        directory.parent.mkdir(parents=True, exist_ok=True)
        _archive_pins[directory] = FileLock(f"{directory}-{secrets.token_hex(8)}.pin", thread_local=False)
        _archive_pins[directory].acquire()
    return directory


def _list_archive_directories() -> list[Path]:
    paths = (get_cache_directory() / "archives").glob("*")
    return [path for path in paths if _TABLE_NAME.fullmatch(path.name.removeprefix(PARTIAL_PREFIX))]


def _delete_unpinned_archives() -> None:
    for directory in _list_archive_directories():
        name = directory.name.removeprefix(PARTIAL_PREFIX)
        if all(map(_delete_stale_pin, directory.parent.glob(f"{name}-*.pin"))):
            # An interrupted deletion must not leave a directory that passes for a complete extraction.
            shutil.rmtree(directory.rename(directory.with_name(PARTIAL_PREFIX + name)))


@dataclass(frozen=True)
class CacheUsage:
    folder: Path
    bytes: int
    cap: int


def cache_usage() -> CacheUsage:
    store = get_shared_store()
    extracted = (path for directory in _list_archive_directories() for path in directory.rglob("*") if path.is_file())
    return CacheUsage(
        get_cache_directory(), store.get_size_bytes() + sum(path.stat().st_size for path in extracted), store.max_bytes
    )


def clear_cache() -> int:
    """Delete the cached features and archives that are not in use, and return the number of bytes freed."""
    initial_bytes, store = cache_usage().bytes, get_shared_store()
    if store.get_size_bytes():
        store.shrink_to(0)
    _delete_unpinned_archives()
    return initial_bytes - cache_usage().bytes
