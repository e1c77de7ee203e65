"""Confidence intervals, tolerance limits and paired tests, with the group as the independent unit.

`group_indices` gives each image's group (a subject, or the copies of one image) as a non-negative integer.

A cluster-robust variance alone is too small with few groups, since a sample often lacks the rare group on which the
model fails. So each bound adds one worst-case pseudo-group to the sample, and is a quantile of the beta distribution
with the resulting mean and variance. For groups of one image this equals the Clopper-Pearson bound, Wilks's tolerance
limit and McNemar's exact test. benchmarks/interval_coverage.py measures the coverage for larger groups.

SciPy is imported on use, because `predict` imports this module and computes no statistic.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kerasrecipes.storage.metrics import Interval

TAIL_PROBABILITY = 0.025  # on each side of a 95% interval
DECISION_ERROR_RATE = 0.1  # the probability that a threshold misses its target
MAX_SEQUENCE_COUNT = 4  # of the test sequences for a precision target, which share DECISION_ERROR_RATE


def encode_groups(group_ids: Iterable[Hashable]) -> np.ndarray:
    """Return the `group_indices` for `group_ids`, numbered from 0 in order of appearance."""
    indices: dict[Hashable, int] = {}
    return np.array([indices.setdefault(group_id, len(indices)) for group_id in group_ids], np.intp)


def count_groups(group_indices: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(group_indices)))


def count_effective_groups(group_indices: np.ndarray) -> float:
    """Return Kish's effective count, which is below `count_groups` if the groups differ in size."""
    sizes = np.bincount(group_indices)
    return float(len(group_indices) ** 2 / (sizes @ sizes))


@dataclass(frozen=True)
class Estimate:
    """The estimate of a quantity in [0, 1]. The fields are floats, or arrays with an element for each estimate."""

    value: Any
    variance: Any  # cluster-robust
    effective_count: Any  # of groups; the pseudo-group's weight is its reciprocal

    @classmethod
    def from_totals(cls, totals: np.ndarray, sizes: np.ndarray) -> Self:
        """Estimate `totals.sum() / sizes.sum()` from each group's total and size."""
        weights, value = sizes / sizes.sum(), totals.sum() / sizes.sum()
        residuals = totals / sizes.sum() - value * weights
        return cls(value, residuals @ residuals, 1 / (weights @ weights))

    def _fit_beta(self) -> tuple[Any, Any]:
        """Return the beta distribution's parameters after adding a pseudo-group with the value 0."""
        weight = 1 / self.effective_count
        mean = np.clip(self.value, 1e-12, 1) / (1 + weight)
        variance = (self.variance + (mean * weight) ** 2 * (1 + weight)) / (1 + weight) ** 2
        concentration = mean * (1 - mean) / variance
        return mean * concentration, (1 - mean) * concentration

    def compute_lower_bound(self, error_rate: float) -> Any:
        from scipy.special import betaincinv

        return np.where(self.value > 1e-12, betaincinv(*self._fit_beta(), error_rate), 0.0)

    def compute_p_value(self, target: float) -> Any:
        """Test the null hypothesis that the quantity is below `target`."""
        from scipy.special import betainc

        return betainc(*self._fit_beta(), target)

    def compute_interval(self) -> Interval:
        complement = Estimate(1 - self.value, self.variance, self.effective_count)
        low, complement_low = (float(side.compute_lower_bound(TAIL_PROBABILITY)) for side in (self, complement))
        return low, 1 - complement_low


def compute_proportion_interval(successes: np.ndarray, group_indices: np.ndarray) -> Interval | None:
    """Return the 95% interval for the mean of `successes`, or None if it is empty."""
    if not len(successes):
        return None
    return Estimate.from_totals(np.bincount(group_indices, successes), np.bincount(group_indices)).compute_interval()


def compute_error_interval(errors: np.ndarray, group_indices: np.ndarray) -> Interval | None:
    """Return the 95% interval for the mean of non-negative `errors`, or None for a single group.

    Errors have no maximum, so the worst-case pseudo-group gets twice the largest mean error of any group.
    """
    totals, sizes = np.bincount(group_indices, errors), np.bincount(group_indices)
    if np.count_nonzero(sizes) < 2:
        return None
    scale = 2 * float((totals / np.maximum(sizes, 1)).max())
    low, high = Estimate.from_totals(totals / (scale or 1), sizes).compute_interval()
    return low * scale, high * scale


def compute_auc_intervals(
    scores: np.ndarray, targets: np.ndarray, group_indices: np.ndarray
) -> tuple[Interval | None, list[Interval | None]]:
    """Return the 95% intervals for the mean one-vs-rest ROC AUC and for each column's.

    The variance is DeLong's, with the placement values summed within each group.
    """
    estimates: dict[int, Estimate] = {}
    residual_sum = np.zeros(group_indices.max() + 1)
    for column in np.flatnonzero(targets.any(axis=0) & ~targets.all(axis=0)).tolist():
        positive, column_scores = targets[:, column], scores[:, column]
        placements = np.empty(len(positive))
        placements[positive] = _compute_placements(column_scores[positive], column_scores[~positive])
        placements[~positive] = 1 - _compute_placements(column_scores[~positive], column_scores[positive])
        auc = placements[positive].mean()
        side_counts = np.where(positive, positive.sum(), (~positive).sum())
        residuals = np.bincount(group_indices, (placements - auc) / side_counts)
        # The worst-case group is ranked at random, which loses half of its pairs, so its weight is halved.
        effective_count = 2 * min(count_effective_groups(group_indices[side]) for side in (positive, ~positive))
        estimates[column] = Estimate(auc, residuals @ residuals, effective_count)
        residual_sum += residuals
    intervals = [
        estimates[index].compute_interval() if index in estimates else None for index in range(scores.shape[1])
    ]
    if not estimates:
        return None, intervals
    # A misclassified group lowers two classes' AUC: that of its label and that of its prediction.
    class_count = len(estimates)
    min_count = min(estimate.effective_count for estimate in estimates.values())
    macro_estimate = Estimate(
        np.mean([estimate.value for estimate in estimates.values()]),
        residual_sum @ residual_sum / class_count**2,
        max(min_count, min(min_count * class_count / 2, count_effective_groups(group_indices))),
    )
    return macro_estimate.compute_interval(), intervals


def _compute_placements(scores: np.ndarray, other_scores: np.ndarray) -> np.ndarray:
    """Return the fraction of `other_scores` below each of `scores`. A tie counts as one half."""
    ordered = np.sort(other_scores)
    return (np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")) / (2 * len(ordered))


def compute_paired_margin(
    differences: np.ndarray,
    group_indices: np.ndarray,
    seed_scores: Sequence[Sequence[float]] = (),
    comparison_count: int = 1,
) -> float:
    """Return the value that `abs(differences.mean())` must exceed to be significant at the 5% level.

    It is the larger of the margins of a cluster-robust t-test and of a sign test weighted by each group's net
    difference. `seed_scores` holds each model's score for each training seed, whose variance is added.
    The level of the two tests is Bonferroni-corrected for `comparison_count`.
    """
    from scipy.special import stdtrit

    if (group_count := count_groups(group_indices)) < 2:
        return math.inf
    residuals = np.bincount(group_indices, differences - differences.mean()) / len(differences)
    standard_error = math.sqrt(residuals @ residuals * group_count / (group_count - 1))
    margin = stdtrit(group_count - 1, 1 - TAIL_PROBABILITY / comparison_count) * standard_error
    totals = np.bincount(group_indices, differences) * math.copysign(1 / len(differences), differences.sum())
    if totals.any():
        win_fraction = Estimate.from_totals(np.maximum(totals, 0), np.abs(totals))
        shortfall = win_fraction.value - win_fraction.compute_lower_bound(TAIL_PROBABILITY / comparison_count)
        margin = max(margin, 2 * shortfall * np.abs(totals).sum())
    return math.hypot(margin, compute_seed_margin(seed_scores))


def compute_seed_margin(seed_scores: Sequence[Sequence[float]]) -> float:
    """Return the t-test's margin on the difference between two models' means over seeds, or 0 for one seed each."""
    from scipy.special import stdtrit

    if not (replicated := [scores for scores in seed_scores if len(scores) > 1]):
        return 0.0
    standard_error = math.sqrt(sum(np.var(scores, ddof=1) / len(scores) for scores in replicated))
    return stdtrit(sum(len(scores) - 1 for scores in replicated), 1 - TAIL_PROBABILITY) * standard_error


def compute_conformal_margin(errors: np.ndarray, group_indices: np.ndarray, coverage: float) -> float | None:
    """Return the split conformal quantile of `errors`, with a pseudo-group at infinity. None if that is infinite."""
    if not len(errors):
        return None
    rank = math.ceil(len(errors) * (1 + 1 / count_effective_groups(group_indices)) * coverage - 1e-9)
    return float(np.sort(errors)[rank - 1]) if rank <= len(errors) else None


def count_required_groups(fraction: float) -> int:
    """Return the smallest number of equal groups for which `compute_tolerance_limit` is assured."""
    return math.ceil(math.log(DECISION_ERROR_RATE) / math.log(fraction))


@dataclass(frozen=True)
class Limit:
    value: float
    is_assured: bool  # whether it meets its target with a confidence of 1 - DECISION_ERROR_RATE


def compute_tolerance_limit(values: np.ndarray, group_indices: np.ndarray, fraction: float) -> Limit:
    """Return a lower limit that `fraction` of future values reach.

    With too few groups for a distribution-free limit, it is extrapolated below all `values` from a normal distribution.
    """
    from scipy.special import nctdtrit, ndtri

    order, count = np.argsort(-values), len(values)
    sizes = np.bincount(group_indices)
    # Element i is for the limit values[order[i]], which i + 1 values reach.
    reached = np.arange(1, count + 1) / count
    squared_totals = _accumulate_products(np.ones(count), np.ones(count), group_indices[order])
    variances = squared_totals - 2 * reached * np.cumsum(sizes[group_indices[order]]) + reached**2 * (sizes @ sizes)
    effective_count = count_effective_groups(group_indices)
    p_values = Estimate(reached, np.maximum(variances, 0) / count**2, effective_count).compute_p_value(fraction)
    if rank := _count_leading(p_values[::-1] <= DECISION_ERROR_RATE):
        return Limit(float(values[order[-rank]]), True)
    degrees_of_freedom = max(effective_count - 1, 1)
    root = math.sqrt(degrees_of_freedom + 1)
    factor = nctdtrit(degrees_of_freedom, ndtri(fraction) * root, 1 - DECISION_ERROR_RATE) / root
    deviation = values.std() * root / math.sqrt(degrees_of_freedom)
    return Limit(float(min(values.min(), values.mean() - factor * deviation)), False)


def compute_precision_limit(
    scores: np.ndarray, targets: np.ndarray, group_indices: np.ndarray, precision: float
) -> Limit:
    """Return the lowest score from which the predictions have `precision`, or else the one that comes nearest.

    Taking any threshold whose own bound suffices would be multiple testing. Instead, thresholds are tested in
    descending order up to the first failure, in a few sequences with a Bonferroni correction. Where a sequence starts
    depends on the number of positives, and not on which images they are.
    """
    order, ones = np.argsort(-scores), np.ones(len(scores))
    scores, true_positives, group_indices = scores[order], targets[order].astype(np.float64), group_indices[order]
    ends = np.flatnonzero(np.diff(scores, append=-np.inf))  # the last index of each distinct score
    squared_totals, products, squared_sizes = (
        _accumulate_products(*pair, group_indices)[ends]
        for pair in ((true_positives, true_positives), (true_positives, ones), (ones, ones))
    )
    counts = ends + 1
    values = np.cumsum(true_positives)[ends] / counts
    variances = np.maximum(squared_totals - 2 * values * products + values**2 * squared_sizes, 0) / counts**2
    estimate = Estimate(values, variances, counts**2 / squared_sizes)
    p_values, best_p_values = estimate.compute_p_value(precision), precision**estimate.effective_count

    candidates = np.searchsorted(counts, 0.8 * true_positives.sum() / 2 ** np.arange(MAX_SEQUENCE_COUNT))
    sequence_count = max(1, int(np.count_nonzero(best_p_values[np.unique(candidates)] <= DECISION_ERROR_RATE)))
    error_rate = DECISION_ERROR_RATE / sequence_count
    starts = np.maximum(np.unique(candidates)[-sequence_count:], np.argmax(best_p_values <= error_rate))
    stops = [start + length for start in starts if (length := _count_leading(p_values[start:] <= error_rate))]
    if stops:
        return Limit(float(scores[ends[max(stops) - 1]]), True)
    bounds = estimate.compute_lower_bound(DECISION_ERROR_RATE)
    return Limit(float(scores[ends[np.flatnonzero(bounds >= min(precision, bounds.max()))[-1]]]), False)


def _count_leading(mask: np.ndarray) -> int:
    return int(np.logical_and.accumulate(mask).sum())


def _accumulate_products(first: np.ndarray, second: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    """For each prefix of the arrays, return the sum over groups of (total of `first`) * (total of `second`)."""
    order = np.argsort(group_indices, kind="stable")
    group_starts = np.searchsorted(group_indices[order], group_indices[order])
    prefix_totals = np.empty((2, len(order)))  # the totals of the earlier elements of the same group
    for row, values in enumerate((first, second)):
        exclusive_sums = np.cumsum(values[order]) - values[order]
        prefix_totals[row, order] = exclusive_sums - exclusive_sums[group_starts]
    return np.cumsum(prefix_totals[0] * second + prefix_totals[1] * first + first * second)
