"""The values of a model's cuts for each image: read from the cache or, beyond its capacity, computed on demand."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import keras
import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.pixel_loader import load_pixels, stream_pixels
from kerasrecipes.errors import InputError
from kerasrecipes.features.cached_inference import open_feature_table
from kerasrecipes.features.engines import open_engine
from kerasrecipes.features.runtime import Engine
from kerasrecipes.images.augmentation import AUGMENTER_VERSION, augment_images
from kerasrecipes.models.graph import Fingerprints, copy_model
from kerasrecipes.planner import Cut, Plan
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.cache import Store, Table
from kerasrecipes.storage.record import ImageFormat
from kerasrecipes.system.progress import log_info, show_progress

MAX_IN_MEMORY_BYTES = 400_000_000  # rows up to this size in all are held in memory; more are read a batch at a time

View = int | None  # the index of an augmented view, or None for the plain image


class RowReader(Protocol):
    def __call__(self, indices: np.ndarray, tokens: np.ndarray | None = None) -> np.ndarray:
        """Return the rows at `indices`. `tokens` has the token indices to keep, by image and block."""


def gather_rows(values: np.ndarray, indices: np.ndarray, tokens: np.ndarray | None = None) -> np.ndarray:
    """A `RowReader` for `values` in memory, which copies only the selected `tokens`."""
    if tokens is None:
        return values[indices]
    _, block_count, token_count, width = values.shape
    starts = token_count * (block_count * indices[:, None] + np.arange(block_count))
    return values.reshape(-1, width).take(starts[..., None] + tokens, axis=0)


def create_row_reader(read: Callable[[np.ndarray], np.ndarray]) -> RowReader:
    def read_rows(indices: np.ndarray, tokens: np.ndarray | None = None) -> np.ndarray:
        return read(indices) if tokens is None else gather_rows(read(indices), np.arange(len(indices)), tokens)

    return read_rows


class FeatureRequest(NamedTuple):
    cut: Cut
    examples: Sequence[Example]
    view: View = None


class ExtractionJob(NamedTuple):
    """The cache misses of one compute precision."""

    examples: dict[str, Example]  # by digest
    misses: dict[View, dict[Cut, set[str]]]  # the digests

    @property
    def cuts(self) -> list[Cut]:
        return list({cut: None for cuts in self.misses.values() for cut in cuts})

    @property
    def outputs(self) -> list[Cut]:
        """The cuts that an engine has to compute, each once however it is stored."""
        return list({replace(cut, precision=cut.compute_precision): None for cut in self.cuts if not cut.is_pixels})

    @property
    def forward_count(self) -> int:
        """The number of forward passes through frozen layers: one for each image and view."""
        by_view = ([digests for cut, digests in cuts.items() if not cut.is_pixels] for cuts in self.misses.values())
        return sum(len(set().union(*misses)) for misses in by_view)


class FeatureExtractor:
    def __init__(
        self,
        recipe: ResolvedRecipe,
        format: ImageFormat,
        plan: Plan,
        store: Store,
        fingerprints: Fingerprints | None = None,
        title: str = "Computing features",
    ) -> None:
        """Pass `fingerprints` to reuse the hashes of a backbone whose weights have not changed."""
        self._augment, self._seed, self.format = recipe.augment, recipe.seed, format
        self._plan, self.store, self._fingerprints = plan, store, fingerprints or Fingerprints()
        self._engine: tuple[object, Engine] | None = None  # the last one, as each holds copies of the weights
        self._title = title
        self._tables: set[Table] = set()
        # The keys that exceed the cache's capacity, each with the size of its job, which selects the engine.
        self._uncached: defaultdict[Table, dict[str, int]] = defaultdict(dict)
        self._on_demand_lock = threading.Lock()
        self.computed_count = 0  # forward passes through frozen layers: one for each image and view
        self.runtimes: set[str] = set()

    @property
    def reused_count(self) -> int:
        """The number of rows that were cached before this extractor was created."""
        return sum(table.hit_count for table in self._tables if table.row_type.dtype != "uint8")

    @property
    def frozen_cut(self) -> tuple[Cut, str] | None:
        """The last cached cut before everything that trains, and its fingerprint."""
        cut = self._plan.final_cut
        return None if cut.is_pixels else (cut, self._get_fingerprint(cut))

    def open_rows(
        self, cut: Cut, examples: Sequence[Example], view: View = None, *, reader_count: float = 1
    ) -> RowReader:
        """Return a thread-safe reader of the rows. It may hold 1 / `reader_count` of `MAX_IN_MEMORY_BYTES`."""
        self.prepare([FeatureRequest(cut, examples, view)])
        table, keys = self._open_table(cut), self._compute_keys(examples, view)
        job_size = next((self._uncached[table][key] for key in keys if key not in table), 0)
        engine = self.get_engine([cut], job_size, isolated=True) if job_size and not cut.is_pixels else None

        def read(indices: np.ndarray) -> np.ndarray:
            is_cached = np.array([keys[index] in table for index in indices], bool)
            cached = table.read([keys[index] for index in indices[is_cached]])
            if is_cached.all():
                return cached
            values = cut.row_type.allocate(len(indices))
            values[is_cached] = cached
            uncached = [examples[index] for index in indices[~is_cached]]
            values[~is_cached] = self._compute_on_demand(cut, engine, uncached, view)
            return values

        if len(keys) * cut.row_type.byte_count * reader_count <= MAX_IN_MEMORY_BYTES:
            return partial(gather_rows, read(np.arange(len(keys))))
        return create_row_reader(read)

    def prepare(self, requests: Iterable[FeatureRequest]) -> None:
        """Compute the cache misses ahead of `open_rows`, decoding each image once for all its cuts and views."""
        for job in self.list_jobs(requests):
            if (admitted := self._admit_rows(job)).examples:
                self._run_job(admitted, job.forward_count)

    def list_missing(self, request: FeatureRequest) -> list[Example]:
        """Return the examples that are neither in the cache nor known to exceed its capacity."""
        table = self._open_table(request.cut)
        by_key = dict(zip(self._compute_keys(request.examples, request.view), request.examples, strict=True))
        keys = table.find_missing(by_key.keys() - self._uncached[table].keys())
        return [example for key, example in by_key.items() if key in keys]

    def add(self, request: FeatureRequest, rows: np.ndarray) -> None:
        """Store values that were computed elsewhere, up to the cache's capacity."""
        table, row_count = (
            self._open_table(request.cut),
            self.store.get_available_bytes() // request.cut.row_type.byte_count,
        )
        for key, row in zip(self._compute_keys(request.examples[:row_count], request.view), rows, strict=False):
            table.add(key, row)
        table.flush()

    def list_jobs(self, requests: Iterable[FeatureRequest]) -> list[ExtractionJob]:
        jobs: dict[str, ExtractionJob] = {}
        for request in requests:
            if examples_by_digest := {example.digest: example for example in self.list_missing(request)}:
                examples, misses = jobs.setdefault(request.cut.compute_precision, ExtractionJob({}, {}))
                examples |= examples_by_digest
                for cut in self._plan.list_cuts_computed_with(request.cut):
                    misses.setdefault(request.view, {}).setdefault(cut, set()).update(examples_by_digest)
        return list(jobs.values())

    def get_engine(self, cuts: Sequence[Cut], count: int, *, isolated: bool = False) -> Engine:
        """An `isolated` engine has its own layers, so it can run while `fit` changes the network's dtype policy."""
        precision = cuts[0].compute_precision
        key = [self._get_fingerprint(cut) for cut in cuts], precision, isolated
        if not self._engine or self._engine[0] != key:
            self._engine = None
            pixels, outputs = self._plan.pixels.tensor, [cut.tensor for cut in cuts]
            if isolated:
                copy = copy_model(keras.Model(pixels, outputs))
                pixels, outputs = copy.inputs[0], copy.outputs
            self._engine = key, open_engine(pixels, outputs, count, precision)
        self.runtimes.add(f"{self._engine[1].name} {precision}")
        return self._engine[1]

    def augment(self, pixels: np.ndarray, examples: Sequence[Example], view: View) -> np.ndarray:
        if view is None:
            return pixels
        return augment_images(pixels, [example.digest for example in examples], self._augment, self._seed, view)

    def _admit_rows(self, requested: ExtractionJob) -> ExtractionJob:
        """Return the part of `requested` that fits the cache, and mark the rest for computation on demand."""
        available_bytes, job_size = self.store.get_available_bytes(), max(requested.forward_count, 1)
        admitted, was_full = ExtractionJob({}, {}), any(self._uncached.values())
        # Pooled vectors come first, as they are small, then the cuts in the phases' order, then the pixels.
        for cut in sorted(requested.cuts, key=lambda cut: (cut.is_pixels, len(cut.row_type.shape) > 1)):
            for view, misses in requested.misses.items():
                digests = sorted(misses.get(cut, ()))
                row_count = min(len(digests), available_bytes // cut.row_type.byte_count)
                available_bytes -= row_count * cut.row_type.byte_count
                if row_count:
                    admitted.misses.setdefault(view, {})[cut] = set(digests[:row_count])
                if excess := [requested.examples[digest] for digest in digests[row_count:]]:
                    self._uncached[self._open_table(cut)] |= dict.fromkeys(self._compute_keys(excess, view), job_size)
        if not was_full and any(self._uncached.values()):
            log_info("The cache is full, so the remaining images are computed on demand. Raise KERASRECIPES_CACHE_GB.")
        stored = set().union(*(digests for misses in admitted.misses.values() for digests in misses.values()))
        admitted.examples.update(item for item in requested.examples.items() if item[0] in stored)
        return admitted

    def _compute_on_demand(
        self, cut: Cut, engine: Engine | None, examples: Sequence[Example], view: View
    ) -> np.ndarray:
        """Return the values that the cache would hold. `engine` is None if `cut` is the pixels."""
        if engine is None:
            return self.augment(load_pixels(examples, self.format), examples, view)
        batches = []
        with self._on_demand_lock:
            for batch, pixels in stream_pixels(examples, self.format, engine.batch_size):
                batches.append(_round_for_storage(engine(self.augment(pixels, batch, view))[0], cut))
            self.computed_count += len(examples)
        return np.concatenate(batches)

    def _run_job(self, job: ExtractionJob, job_size: int) -> None:
        examples, misses = job
        miss_bytes = sum(
            cut.row_type.byte_count * len(digests) for cuts in misses.values() for cut, digests in cuts.items()
        )
        self.store.reserve_bytes(miss_bytes)
        tables, output_cuts = {cut: self._open_table(cut) for cut in job.cuts}, job.outputs
        engine = self.get_engine(output_cuts, job_size) if output_cuts else None
        batches = stream_pixels(list(examples.values()), self.format, engine.batch_size if engine else 64)

        def write_batch(batch: Sequence[Example], view: View, values: dict[Cut, np.ndarray]) -> None:
            for cut, digests in misses[view].items():
                for index, (example, key) in enumerate(zip(batch, self._compute_keys(batch, view), strict=True)):
                    if example.digest in digests:
                        tables[cut].add(key, _round_for_storage(values[cut.in_float32][index], cut))

        try:
            title = self._title if output_cuts else "Decoding images"
            with ThreadPoolExecutor(1) as writer, show_progress(title, len(examples)) as advance:
                write_future = writer.submit(lambda: None)  # a batch is written while the next is computed
                for batch, pixels in batches:
                    batch_digests = {example.digest for example in batch}
                    for view, cuts in misses.items():
                        pending_cuts = [cut for cut, digests in cuts.items() if digests & batch_digests]
                        values = {self._plan.pixels: self.augment(pixels, batch, view)} if pending_cuts else {}
                        if engine and any(not cut.is_pixels for cut in pending_cuts):
                            outputs = engine(values[self._plan.pixels])
                            values |= zip([cut.in_float32 for cut in output_cuts], outputs, strict=True)
                            self.computed_count += len(batch)
                        write_future.result()
                        write_future = writer.submit(write_batch, batch, view, values)
                    advance(len(batch))
                write_future.result()
        finally:
            for table in tables.values():
                table.flush()

    def _get_fingerprint(self, cut: Cut) -> str:
        """Only the fingerprints of layers that no phase trains are memoized."""
        return (self._fingerprints if cut.position < self._plan.first_trained else Fingerprints()).get_cache_key(
            cut.tensor
        )

    def _open_table(self, cut: Cut) -> Table:
        table = open_feature_table(self.store, self.format, cut.row_type, self._get_fingerprint(cut), cut.precision)
        self._tables.add(table)
        return table

    def _compute_keys(self, examples: Sequence[Example], view: View) -> list[str]:
        if view is None:
            return [example.digest for example in examples]
        view_key = repr((AUGMENTER_VERSION, self._augment.model_dump(exclude={"views"}), self._seed, view))
        return [hashlib.sha256((view_key + example.digest).encode()).hexdigest() for example in examples]


def _round_for_storage(values: np.ndarray, cut: Cut) -> np.ndarray:
    try:
        with np.errstate(over="raise"):
            return values.astype(cut.row_type.dtype, copy=False)
    except FloatingPointError:
        raise InputError(
            f"The output of {cut.name} reaches {np.abs(values).max():.3g}, which overflows {cut.row_type.dtype}. "
            "Set training.precision to float32."
        ) from None
