"""The detector behind `decision.unknown`: cosine distance to the nearest training embedding."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from kerasrecipes.errors import InputError
from kerasrecipes.system.atomic_io import write_atomically

MAX_REFERENCE_COUNT = 4096  # training images, which bounds the size of an export and the time for each image
ROW_CHUNK_SIZE = 1024


@dataclass(frozen=True)
class OutOfDistributionDetector:
    directions: np.ndarray  # the normalized training embeddings, [images, channels]

    @classmethod
    def from_embeddings(cls, embeddings: np.ndarray) -> Self:
        return cls(_normalize_rows(embeddings))

    def compute_distances(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the cosine distance from each row of `embeddings` to the nearest of `directions`."""
        chunks = np.split(_normalize_rows(embeddings), range(ROW_CHUNK_SIZE, len(embeddings), ROW_CHUNK_SIZE))
        return np.concatenate([1 - (chunk @ self.directions.T).max(axis=1) for chunk in chunks])

    def save(self, path: Path) -> None:
        with write_atomically(path) as temporary_path:
            np.save(temporary_path, self.directions)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls(np.load(path, allow_pickle=False))
        except (OSError, ValueError, EOFError):
            raise InputError(
                f"decision.unknown needs {path}, which is missing or damaged. Run the recipe again with another --out."
            ) from None


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return (rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)).astype(np.float32)
