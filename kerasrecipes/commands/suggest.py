"""The `suggest` command: active learning by uncertainty and diversity."""

import heapq
from collections.abc import Iterator

import numpy as np

from kerasrecipes.data.prediction_inputs import Images
from kerasrecipes.data.splits.inheritance import SPLITS_FILE
from kerasrecipes.errors import InputError
from kerasrecipes.inference.prediction import Prediction
from kerasrecipes.inference.predictor import Run, load
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.system.progress import log_info

KERNEL_WIDTH = 0.25  # the cosine distance over which the similarity decays by a factor of e
MAX_CANDIDATES, SELECTION_CHUNK_SIZE = 4000, 1000  # the similarities of the candidates take 64 MB


def suggest(run: Run | PathLike, images: Images, count: int = 50, *, cache: bool = True) -> list[Prediction]:
    """Return the predictions for the `count` most informative of `images`, in descending priority.

    Images that `run` has labels for, duplicates and unreadable files are excluded.
    """
    if count < 1:
        raise InputError(f"count: expected at least 1, found {count}.")
    run = run if isinstance(run, Run) else load(run)
    inputs = run.create_examples(images)
    labelled_digests = {row["hash"] for row in read_csv(run.folder / SPLITS_FILE)} if run.finished else set()
    unlabelled = {item.digest or item.path: item for item in reversed(inputs) if item.digest not in labelled_digests}
    if labelled_count := sum(item.digest in labelled_digests for item in inputs):
        log_info(f"The run already has {labelled_count:,} of these {len(inputs):,} images.")
    pool, examples = [], [unlabelled[key] for key in sorted(unlabelled)]  # makes the selection order-independent
    for example, outputs in zip(examples, run.try_predict_examples(examples, cache=cache), strict=True):
        if isinstance(outputs, InputError):
            log_info(f"Skipped: {outputs}")
        else:
            pool.append((example, {name: outputs[name] for name in ("probabilities", "embedding")}))
    if not pool:
        raise InputError("There is nothing to label: found no readable image that the run does not already have.")
    probabilities = np.stack([outputs["probabilities"] for _, outputs in pool])
    embeddings = np.stack([outputs["embedding"].ravel() for _, outputs in pool])
    indices = select_indices(embeddings, run.task.compute_uncertainties(probabilities), count)
    return [run.create_prediction(*pool[index]) for index in indices]


def select_indices(embeddings: np.ndarray, uncertainties: np.ndarray, count: int) -> list[int]:
    """Select `count` row indices by greedy facility location on `embeddings`, weighted by `uncertainties`."""
    # By rank, since a run with few labels is badly calibrated.
    ranks = np.searchsorted(np.sort(uncertainties), uncertainties, side="right")
    weights = ((ranks / len(ranks)) ** 2).astype(np.float32)
    centre, remaining, selected = embeddings.mean(axis=0), np.argsort(-uncertainties, kind="stable"), list[int]()
    while len(selected) < count and len(remaining):
        candidates = remaining[:MAX_CANDIDATES]
        chunk_size = min(count - len(selected), SELECTION_CHUNK_SIZE)
        chunk = list(_iter_facilities(embeddings[candidates] - centre, weights[candidates], chunk_size))
        selected += candidates[chunk].tolist()
        remaining = np.delete(remaining, chunk)
    return selected


def _iter_facilities(embeddings: np.ndarray, weights: np.ndarray, count: int) -> Iterator[int]:
    """Lazy greedy selection: a row's gain never increases, so it is recomputed only at the top of the heap."""
    embeddings = embeddings / np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-30)
    similarities = np.exp((embeddings @ embeddings.T - 1) / KERNEL_WIDTH)
    coverage = np.zeros_like(weights)
    heap = sorted(zip((-similarities @ weights).tolist(), range(len(weights)), strict=True))
    while heap and count:
        _, index = heapq.heappop(heap)
        entry = -float(np.maximum(similarities[index] - coverage, 0) @ weights), index
        if heap and entry > heap[0]:
            heapq.heappush(heap, entry)
        else:
            coverage, count = np.maximum(coverage, similarities[index]), count - 1
            yield index
