"""Linear discriminants on one embedding per image. They have a closed form, and matched logistic regression."""

from collections.abc import Iterator

import numpy as np

from kerasrecipes.models.head_stack import DenseWeights

SHRINKAGES = 0.2, 0.5, 0.8  # of the within-class covariance towards its mean variance
MIN_WITHIN_CLASS_FRACTION = 0.01  # of the total variance; a class's images may be identical


def fit_probes(embeddings: np.ndarray, targets: np.ndarray, sample_weights: np.ndarray) -> Iterator[DenseWeights]:
    """Yield a linear discriminant for each of `SHRINKAGES`. `targets` is one-hot; `sample_weights` set the priors."""
    from scipy.linalg import cho_factor, cho_solve

    image_count, class_count = targets.shape
    means = embeddings.T @ targets.astype(np.float32) / np.maximum(targets.sum(axis=0), 1).astype(np.float32)
    residuals = embeddings - means.T[targets.argmax(axis=1)]
    covariance = (residuals.T @ residuals).astype(np.float64) / max(image_count - class_count, 1)
    mean_variance = max(covariance.diagonal().mean(), MIN_WITHIN_CLASS_FRACTION * embeddings.var(axis=0).mean()) or 1
    log_priors = np.log(np.maximum(sample_weights @ targets, sample_weights.min()))
    for shrinkage in SHRINKAGES:
        shrunk = (1 - shrinkage) * covariance + shrinkage * mean_variance * np.eye(len(covariance))
        kernel = cho_solve(cho_factor(shrunk), means)
        yield kernel, log_priors - (means * kernel).sum(axis=0) / 2
