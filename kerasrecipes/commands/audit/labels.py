"""Labels that are likely wrong, and classes that are too small."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.sparse import csr_array
from scipy.special import log_softmax, softmax

from kerasrecipes.commands.audit.findings import Finding
from kerasrecipes.commands.audit.nearest_neighbors import split_into_blocks
from kerasrecipes.data.dataset import IMBALANCE_RATIO, Dataset, Example
from kerasrecipes.data.splits.assignment import create_folds
from kerasrecipes.errors import InputError
from kerasrecipes.system.progress import log_info, show_progress

FOLD_COUNT = 5
MIN_ODDS_RATIO = 3  # of the predicted class's probability to the label's
SHRINKAGE = 0.3  # added to each variance, in units of their mean
MAX_CALIBRATION_ROWS = 1000  # per fold


class Moments(NamedTuple):
    """The sufficient statistics of linear discriminant analysis."""

    counts: np.ndarray  # by class
    sums: np.ndarray  # by class
    products: np.ndarray


def find_wrong_labels(
    dataset: Dataset, vectors: np.ndarray, get_row_indices: Callable[[Sequence[Example]], np.ndarray]
) -> Iterator[Finding]:
    """Score each training image with a classifier fitted without it, its copies and its group.

    Discriminant analysis takes one pass over the data, where logistic regression takes hundreds, and finds as much.
    """
    if dataset.examples[0].tags is not None:
        log_info("The labels were not checked: that needs one class for each image.")
        return
    try:
        folds = create_folds(dataset, FOLD_COUNT, seed=0)
        fold_splits = [(fold.split("validation"), fold.labels("validation")) for fold in folds]
    except InputError as error:
        log_info(f"The labels were not checked. {error}")
        return
    class_count = len(dataset.classes)
    with show_progress("Checking labels", 1 + 2 * FOLD_COUNT) as advance:
        totals = compute_moments(vectors, get_row_indices(dataset.examples), dataset.labels("train"), class_count)
        advance()
        classifiers, scores, targets = [], [], []
        for held_out, labels in fold_splits:
            rows = get_row_indices(held_out)
            held_out_moments = compute_moments(vectors, rows, labels, class_count)
            classifiers.append(fit_discriminant(Moments(*map(np.subtract, totals, held_out_moments))))
            scores.append(classifiers[-1](vectors[rows[:MAX_CALIBRATION_ROWS]]))  # digest order is effectively random
            targets.append(labels[:MAX_CALIBRATION_ROWS])
            advance()
        scale = _fit_logit_scale(np.vstack(scores), np.hstack(targets))
        for (held_out, labels), classifier in zip(fold_splits, classifiers, strict=True):
            rows = get_row_indices(held_out)
            for block in split_into_blocks(np.arange(len(held_out)), max(class_count, vectors.shape[1])):
                probabilities = softmax(scale * classifier(vectors[rows[block]]), axis=1)
                top_probability = probabilities.max(axis=1)
                label_probability = probabilities[np.arange(len(block)), labels[block]]
                for index in np.flatnonzero(top_probability > np.maximum(0.5, MIN_ODDS_RATIO * label_probability)):
                    example, predicted = held_out[block[index]], dataset.classes[probabilities[index].argmax()]
                    detail = f"labelled {example.label}, looks like {predicted} ({top_probability[index]:.0%})"
                    priority = float(top_probability[index] - label_probability[index])
                    yield Finding(example.path, "wrong_label", detail, priority, (example,), predicted)
            advance()


def compute_moments(vectors: np.ndarray, rows: np.ndarray, labels: np.ndarray, class_count: int) -> Moments:
    members = csr_array((np.ones(len(rows), np.float32), (labels, rows)), shape=(class_count, len(vectors)))
    products = np.zeros((vectors.shape[1],) * 2)
    for block in split_into_blocks(rows, vectors.shape[1]):
        products += (block_vectors := vectors[block]).T @ block_vectors
    return Moments(np.bincount(labels, minlength=class_count), (members @ vectors).astype(np.float64), products)


def fit_discriminant(moments: Moments) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from vectors to logits. Priors are uniform, so that rare classes are not flagged more."""
    means = moments.sums / moments.counts[:, None]
    covariance = (moments.products - moments.sums.T @ means) / moments.counts.sum()
    covariance += max(SHRINKAGE * covariance.diagonal().mean(), 1e-6) * np.eye(len(covariance))
    weights = np.linalg.solve(covariance, means.T).astype(np.float32)
    bias = -0.5 * (means * weights.T).sum(axis=1, dtype=np.float32)
    return lambda vectors: vectors @ weights + bias


def _fit_logit_scale(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the inverse temperature that minimizes the cross-entropy of the overconfident `scores`."""

    def compute_loss(log_scale: float) -> float:
        return -float(log_softmax(math.exp(log_scale) * scores, axis=1)[np.arange(len(labels)), labels].mean())

    return math.exp(minimize_scalar(compute_loss, bounds=(-16, 2), method="bounded", options={"xatol": 0.02}).x)


def find_small_classes(dataset: Dataset) -> Iterator[Finding]:
    counts = Counter(name for example in dataset.split("train") for name in example.names)
    ((largest_class, max_count),) = counts.most_common(1)
    example_by_class = {name: example for example in dataset.split("train") for name in example.names}
    for name, count in counts.items():
        if count * IMBALANCE_RATIO <= max_count:
            detail = f"{count:,} training images, against {max_count:,} of {largest_class}"
            yield Finding(name, "imbalance", detail, -count, (example_by_class[name],))
