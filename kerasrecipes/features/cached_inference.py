"""Compute a trained model's outputs for many images, and cache the features of its frozen layers."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.pixel_loader import DECODER_VERSION, stream_pixels
from kerasrecipes.errors import InputError
from kerasrecipes.features.runtime import Engine
from kerasrecipes.storage.cache import RowType, Store, Table, get_shared_store
from kerasrecipes.storage.record import ImageFormat

MIN_IMAGES_FOR_CACHE = 9  # computing fewer is faster than a look-up in a large cache, and writes no tiny shards
MAX_CACHE_FRACTION = 0.5  # of the capacity, for the images of one call
_INDEX_BYTES = 300  # at most, for each row of a shard

Row = tuple[np.ndarray, ...] | InputError  # an image's outputs, or its decoding error


def open_feature_table(store: Store, format: ImageFormat, row_type: RowType, fingerprint: str, precision: str) -> Table:
    """Return the table that training and prediction share for these features."""
    key_parts = DECODER_VERSION, format.model_dump_json(), row_type, fingerprint, precision
    return store.get_table(hashlib.sha256(repr(key_parts).encode()).hexdigest(), row_type)


@dataclass(frozen=True)
class CachedHead:
    """The layers after a model's frozen ones."""

    fingerprint: str  # of its input features
    shape: tuple[int, ...]
    engine: Callable[[], Engine]


@dataclass(frozen=True)
class CachedModel:
    format: ImageFormat
    engine: Engine  # with a head, its last output is the head's input
    head: CachedHead | None = None

    def iter_rows(self, examples: Sequence[Example], cache: bool) -> Iterator[Row]:
        """Yield a row for each of `examples`, in order. If the cache cannot be written, the rows are computed."""
        with ExitStack() as stack:
            store = None
            if cache and self.head and len(examples) >= MIN_IMAGES_FOR_CACHE:
                with suppress(OSError):  # a temporary cache would never be read again
                    store = stack.enter_context(get_shared_store().pin())
            if not (self.head and store):
                yield from self._compute_rows(examples)
                return
            row_type = RowType(self.head.shape, "float32")
            table = open_feature_table(store, self.format, row_type, self.head.fingerprint, "float32")
            missing = table.find_missing(digests := {example.digest for example in examples})
            store_count = _reserve_rows(store, row_type.byte_count, len(digests), len(missing))
            computed = self._compute_rows(
                [example for example in examples if example.digest in missing], table, store_count
            )
            cached_digests = [example.digest for example in examples if example.digest not in missing]
            reused = _predict_cached_rows(self.head, table, cached_digests)
            try:
                for example in examples:
                    yield next(computed if example.digest in missing else reused)
            finally:
                with suppress(OSError):
                    table.flush()

    def _compute_rows(
        self, examples: Sequence[Example], table: Table | None = None, store_count: int = 0
    ) -> Iterator[Row]:
        """Yield the rows of `examples`, and add the features of the first `store_count` readable ones to `table`."""
        failures: dict[Example, InputError] = {}
        for batch, pixels in stream_pixels(examples, self.format, self.engine.batch_size, failures):
            errors = [failures.get(example) for example in batch]
            readable = pixels[[error is None for error in errors]]
            starts = range(0, len(readable), self.engine.batch_size)
            chunks = (self.engine(readable[start : start + self.engine.batch_size]) for start in starts)
            rows = (row for chunk in chunks for row in zip(*chunk, strict=True))
            for example, error in zip(batch, errors, strict=True):
                if error:
                    yield error
                    continue
                row = next(rows)
                if table and store_count > 0:
                    store_count -= 1
                    try:
                        table.add(example.digest, row[-1])
                    except OSError:
                        store_count = 0
                yield row[:-1] if self.head else row


def _predict_cached_rows(head: CachedHead, table: Table, digests: Sequence[str]) -> Iterator[Row]:
    engine = head.engine()
    for start in range(0, len(digests), engine.batch_size):
        yield from zip(*engine(table.read(digests[start : start + engine.batch_size])), strict=True)


def _reserve_rows(store: Store, row_bytes: int, row_count: int, missing_count: int) -> int:
    """Return how many missing rows to store. Above `MAX_CACHE_FRACTION`, rows use free space and evict nothing."""
    capacity_bytes = store.get_capacity_bytes()
    if row_count * row_bytes <= capacity_bytes * MAX_CACHE_FRACTION:
        store.reserve_bytes(missing_count * row_bytes)
        return missing_count
    free_bytes = min(
        capacity_bytes - store.get_size_bytes(),
        capacity_bytes * MAX_CACHE_FRACTION - (row_count - missing_count) * row_bytes,
    )
    return int(free_bytes // (row_bytes + _INDEX_BYTES))
