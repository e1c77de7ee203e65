"""Two-sample tests between new and held-out images, and the compact embeddings that a run stores for them."""

import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.errors import InputError
from kerasrecipes.system.atomic_io import write_atomically

REFERENCE_FILE = "drift_reference.npz"
MAX_SAMPLE_SIZE = 1000  # images on each side of a test
MAX_DIMENSIONS = 256
ROW_CHUNK_SIZE = 256
PERMUTATION_COUNT = 1999


@dataclass(frozen=True)
class DriftReference:
    digests: list[str]
    embeddings: np.ndarray  # from `compress_embeddings`, [images, dimensions]

    @classmethod
    def from_examples(
        cls, examples: Sequence[Example], embed: Callable[[Sequence[Example]], np.ndarray], count: int
    ) -> Self:
        sample = [examples[index] for index in sample_across_groups(examples)[:count]]
        chunks = (sample[start : start + ROW_CHUNK_SIZE] for start in range(0, len(sample), ROW_CHUNK_SIZE))
        embeddings = np.concatenate([compress_embeddings(embed(chunk)) for chunk in chunks])
        return cls([example.digest for example in sample], embeddings)

    def save(self, path: Path) -> None:
        with write_atomically(path) as partial_path:
            digests = np.array(self.digests, "S")
            np.savez_compressed(partial_path, allow_pickle=False, digests=digests, embeddings=self.embeddings)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return cls(arrays["digests"].astype(str).tolist(), arrays["embeddings"])
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"Cannot read {path}: {error}. Restore it, or delete it to test the predictions alone."
            ) from None


def sample_across_groups(examples: Sequence[Example]) -> list[int]:
    """Return the indices of up to `MAX_SAMPLE_SIZE` distinct images, taken round-robin from the groups by digest."""
    group_ids, counts, keys = compute_group_ids(examples), Counter[str](), {}
    for digest, index in sorted({example.digest: index for index, example in enumerate(examples)}.items()):
        counts[group_ids[index]] += 1
        keys[index] = counts[group_ids[index]], zlib.crc32(group_ids[index].encode(errors="replace")), digest
    return sorted(keys, key=keys.__getitem__)[:MAX_SAMPLE_SIZE]


def compress_embeddings(embeddings: np.ndarray) -> np.ndarray:
    """Reduce each row to at most `MAX_DIMENSIONS` by a count sketch, which preserves distances in expectation."""
    rows = embeddings.reshape(len(embeddings), -1).astype(np.float32)
    if rows.shape[1] <= MAX_DIMENSIONS:
        return rows
    # Stored references depend on these signs. NumPy keeps the stream of RandomState stable, but not that of Generator.
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), rows.shape[1])
    padded = np.pad(rows * signs, ((0, 0), (0, -rows.shape[1] % MAX_DIMENSIONS)))
    return padded.reshape(len(rows), -1, MAX_DIMENSIONS).sum(axis=1)


class EnergyTest(NamedTuple):
    distance: float  # the energy distance over twice the mean distance between the samples: 0 to 1
    p_value: float


def run_energy_test(
    reference: np.ndarray, reference_groups: np.ndarray, current: np.ndarray, current_groups: np.ndarray
) -> EnergyTest:
    """Test whether the rows of `reference` and `current` have one distribution, by permuting whole groups.

    Each side needs two groups, numbered from 0. Groups have equal weight, and pairs within a group are excluded, so
    the statistic is 0 in expectation even if the two sides have groups of different sizes.
    """
    group_indices = np.concatenate([reference_groups, current_groups + reference_groups.max() + 1])
    rows, sizes = np.concatenate([reference, current]), np.bincount(group_indices)
    rows, starts = rows[np.argsort(group_indices, kind="stable")], np.cumsum(sizes) - sizes
    totals = np.add.reduceat(np.add.reduceat(compute_distances(rows, rows), starts, axis=0), starts, axis=1)
    distances = totals / np.outer(sizes, sizes)
    np.fill_diagonal(distances, 0)

    reference_count, current_count = reference_groups.max() + 1, current_groups.max() + 1
    masks = np.tile(np.arange(len(sizes)) >= reference_count, (PERMUTATION_COUNT + 1, 1))
    masks[1:] = np.random.default_rng(0).permuted(masks[1:], axis=1)  # row 0 is the observed assignment
    to_current = masks @ distances
    within_current, between = (to_current * masks).sum(axis=1), (to_current * ~masks).sum(axis=1)
    within_reference = distances.sum() - within_current - 2 * between
    scale = 2 * between / (reference_count * current_count)
    statistics = (
        scale
        - within_current / (current_count * (current_count - 1))
        - within_reference / (reference_count * (reference_count - 1))
    )
    p_value = np.mean(statistics >= statistics[0] - 1e-9 * scale[0])  # the tolerance keeps ties despite rounding
    return EnergyTest(max(float(statistics[0] / (scale[0] or 1)), 0.0), float(p_value))


def compute_distances(rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Return the Euclidean distance matrix, [len(rows), len(other_rows)]."""
    origin = other_rows[0].astype(np.float64)  # a common offset would cost precision
    rows, other_rows = rows - origin, other_rows - origin
    squares = (rows**2).sum(axis=1)[:, None] + (other_rows**2).sum(axis=1) - 2 * rows @ other_rows.T
    return np.sqrt(np.maximum(squares, 0))


def compute_nearest_distances(
    reference: np.ndarray, reference_groups: np.ndarray, current: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distance to the nearest `reference` row: for `reference` outside its own group, and for `current`."""
    is_same_group = reference_groups[:, None] == reference_groups
    chunks = np.split(current, range(ROW_CHUNK_SIZE, len(current), ROW_CHUNK_SIZE))
    return (
        np.where(is_same_group, np.inf, compute_distances(reference, reference)).min(axis=1),
        np.concatenate([compute_distances(chunk, reference).min(axis=1) for chunk in chunks]),
    )
