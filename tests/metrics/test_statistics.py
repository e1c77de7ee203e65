import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from kerasrecipes.metrics import statistics

SIMULATION = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "interval_coverage.py"))
counts = st.integers(0, 40)


@given(counts, counts.filter(bool), st.integers(1, 5), st.booleans())
def test_interval_for_uniform_groups_is_clopper_pearson_on_the_groups(success_count, failure_count, group_size, flip):
    successes = (np.arange(success_count + failure_count) < success_count) ^ flip
    interval = statistics.compute_proportion_interval(
        successes.repeat(group_size), np.arange(len(successes)).repeat(group_size)
    )
    assert interval == pytest.approx(tuple(stats.binomtest(successes.sum(), len(successes)).proportion_ci()), abs=1e-8)


def test_interval_is_narrower_if_errors_are_spread_over_the_groups():
    indices = np.arange(1000)
    spread, clustered = (
        statistics.compute_proportion_interval(indices % 5 > 0, groups) for groups in (indices // 25, indices % 40)
    )
    assert np.ptp(spread) < np.ptp(clustered) / 2


@given(st.integers(1, 2000), st.floats(0.51, 0.999), st.integers(1, 3))
def test_tolerance_limit_for_uniform_groups_is_wilks_order_statistic(group_count, fraction, group_size):
    indices = np.arange(group_count).repeat(group_size)
    limit = statistics.compute_tolerance_limit(indices + 1.0, indices, fraction)
    assert (limit.value if limit.is_assured else 0) == stats.binom.ppf(0.1, group_count, 1 - fraction)


def test_extrapolated_limit_uses_the_tabulated_normal_tolerance_factor():
    values = np.random.default_rng(0).normal(size=10)
    limit = statistics.compute_tolerance_limit(values.repeat(25), np.arange(10).repeat(25), 0.95)
    assert limit.value == pytest.approx(values.mean() - 2.568 * values.std(ddof=1), abs=1e-3)


@given(counts, counts, st.integers(1, 3))
def test_paired_test_is_significant_only_if_mcnemars_exact_test_is(win_count, loss_count, group_size):
    differences = np.repeat([1.0, -1.0, 0.0], [win_count + 1, loss_count, 50])
    margin = statistics.compute_paired_margin(
        differences.repeat(group_size), np.arange(len(differences)).repeat(group_size)
    )
    expected = stats.binomtest(win_count + 1, win_count + 1 + loss_count).pvalue < 0.05
    assert (abs(differences.mean()) > margin) == expected


def test_paired_margin_of_four_groups_is_at_least_students():
    differences = np.array([0.3, 0.1, 0.25, 0.05])
    margin = statistics.compute_paired_margin(differences.repeat(25), np.arange(4).repeat(25))
    assert margin >= stats.t.ppf(0.975, 3) * stats.sem(differences) - 1e-12


def test_paired_margin_includes_the_variance_between_seeds():
    seed_scores = [0.80, 0.82, 0.87], [0.79, 0.85, 0.83]
    margin = statistics.compute_paired_margin(np.zeros(100), np.arange(100), seed_scores)
    assert margin == pytest.approx(np.ptp(stats.ttest_ind(*seed_scores).confidence_interval()) / 2)


def test_auc_interval_of_a_large_sample_matches_the_bootstrap():
    generator, targets = np.random.default_rng(0), np.arange(600) < 300
    scores = generator.normal(targets)
    interval, (class_interval, _) = statistics.compute_auc_intervals(
        np.stack([scores, -scores], axis=1), np.stack([targets, ~targets], axis=1), np.arange(600)
    )
    resamples = generator.choice(scores[targets], (1000, 300)), generator.choice(scores[~targets], (1000, 300))
    aucs = stats.mannwhitneyu(*resamples, axis=1).statistic / 300**2
    assert interval == pytest.approx(np.quantile(aucs, [0.025, 0.975]), abs=0.005)
    assert interval == pytest.approx(class_interval)


def test_conformal_margin_needs_nine_groups():
    errors = np.arange(225.0)
    assert statistics.compute_conformal_margin(errors[:200], np.arange(200) // 25, 0.9) is None
    assert statistics.compute_conformal_margin(errors, np.arange(225) // 25, 0.9) == errors.max()


@pytest.mark.parametrize(
    ("scenario", "max_width"),
    [((5, 0.95, "25", 0.8), 0.55), ((10, 0.5, "skewed", 0.5), 0.5), ((40, 0.5, "25", 0.95), 0.1)],
)
def test_simulated_intervals_cover_and_decisions_meet_their_targets(scenario, max_width):
    result = SIMULATION["simulate_scenario"](SIMULATION["Scenario"](*scenario), draw_count=100)
    for name in ("accuracy", "recall", "ROC AUC", "mean absolute error", "paired test, equal models"):
        assert result[name, "success"] >= 0.92, name
    for name in ("decision.recall", "decision.precision", "decision.unknown", "prediction interval"):
        assert result[name, "success"] >= 0.88, name
    assert result["accuracy", "width"] < max_width
    assert result["accuracy, counting images", "success"] < 0.8
