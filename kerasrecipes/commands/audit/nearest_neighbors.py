"""Nearest neighbors by cosine similarity: exact for small inputs, and through an inverted file for large ones."""

import math

import numpy as np

from kerasrecipes.system.progress import show_progress

NEIGHBOR_COUNT = 5
MAX_BLOCK_VALUES = 10_000_000
MAX_ROWS_FOR_EXACT_SEARCH = 30_000
CELL_SIZE = 250  # vectors, on average
PROBE_COUNT = 24  # the cells that each vector is compared with
EXACT_RECHECK_FRACTION = 0.02  # the rows with the lowest similarities, which are then searched exactly


def split_into_blocks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    """Split `rows` into blocks of at most `MAX_BLOCK_VALUES` values, at `width` values a row."""
    size = max(1, MAX_BLOCK_VALUES // width)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to unit length, in place."""
    vectors /= np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-12)[:, None]
    return vectors


def find_nearest_neighbors(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the neighbor indices and cosines of each row of unit-length `vectors`, in descending similarity."""
    count, neighbor_count = len(vectors), min(NEIGHBOR_COUNT, len(vectors) - 1)
    indices = np.zeros((count, neighbor_count), np.int64)
    cosines = np.full((count, neighbor_count), -np.inf, np.float32)
    all_rows = exact_rows = np.arange(count)

    def update_neighbors(rows: np.ndarray, candidates: np.ndarray, candidate_vectors: np.ndarray) -> None:
        block = vectors[rows] @ candidate_vectors.T
        positions = np.searchsorted(candidates, rows).clip(max=len(candidates) - 1)
        self_matches = np.flatnonzero(candidates[positions] == rows)
        block[self_matches, positions[self_matches]] = -np.inf
        columns, block_cosines = _pop_top_k(block, neighbor_count)
        best, cosines[rows] = _pop_top_k(np.hstack([cosines[rows], block_cosines]), neighbor_count)
        indices[rows] = np.take_along_axis(np.hstack([indices[rows], candidates[columns]]), best, axis=1)

    if count > MAX_ROWS_FOR_EXACT_SEARCH:
        cells = _build_inverted_file(vectors)
        with show_progress("Comparing images", len(cells)) as advance:
            for members, queries in cells:
                for rows in split_into_blocks(queries, max(len(members), vectors.shape[1])):
                    update_neighbors(rows, members, vectors[members])
                advance()
        # Missed neighbors lower a row's similarity, so candidate outliers are searched exactly.
        mean_cosines = cosines.mean(axis=1)
        recheck_count = max(math.ceil(EXACT_RECHECK_FRACTION * count), np.isinf(mean_cosines).sum())
        exact_rows = np.argsort(mean_cosines)[:recheck_count]
        cosines[exact_rows] = -np.inf
    title = "Comparing images" if exact_rows is all_rows else "Comparing unusual images"
    with show_progress(title, len(exact_rows)) as advance:
        for rows in split_into_blocks(exact_rows, count):
            update_neighbors(rows, all_rows, vectors)
            advance(len(rows))
    return indices, cosines


def _pop_top_k(block: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's top `count` columns and values, overwriting them. Faster than argpartition for small k."""
    rows = np.arange(len(block))
    columns, values = np.empty((len(block), count), np.int64), np.empty((len(block), count), np.float32)
    for rank in range(count):
        columns[:, rank] = best = block.argmax(axis=1)
        values[:, rank] = block[rows, best]
        block[rows, best] = -np.inf
    return columns, values


def _build_inverted_file(vectors: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each k-means cell, the indices of its member rows and of the rows that probe it."""
    from sklearn.cluster import KMeans

    count = math.ceil(len(vectors) / CELL_SIZE)
    sample = vectors[np.random.default_rng(0).permutation(len(vectors))[: 40 * count]]
    centroids = normalize_rows(KMeans(count, init=sample[:count], max_iter=8).fit(sample).cluster_centers_)
    row_blocks = split_into_blocks(np.arange(len(vectors)), max(centroids.shape))
    probes = np.vstack([_pop_top_k(vectors[rows] @ centroids.T, min(PROBE_COUNT, count))[0] for rows in row_blocks])

    def group_rows_by_cell(cells: np.ndarray) -> list[np.ndarray]:
        rows = np.argsort(cells.ravel(), kind="stable") // cells.shape[1]
        return np.split(rows, np.bincount(cells.ravel(), minlength=count).cumsum()[:-1])

    cells = zip(group_rows_by_cell(probes[:, :1]), group_rows_by_cell(probes), strict=True)
    return [(members, queries) for members, queries in cells if len(members)]
