import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist

from kerasrecipes.data.dataset import Example
from kerasrecipes.metrics import drift


@given(st.integers(0, 1000), st.integers(2, 8), st.integers(2, 8), st.integers(1, 3))
def test_energy_distance_matches_the_definition_and_ignores_repeats_within_groups(seed, count, other_count, repeats):
    generator = np.random.default_rng(seed)
    first, second = generator.normal(0, 1, (count, 3)), generator.normal(1, 1, (other_count, 3))
    expected = 1 - (pdist(first).mean() + pdist(second).mean()) / (2 * cdist(first, second).mean())
    rows = np.tile(np.arange(other_count), repeats)
    actual = drift.run_energy_test(first, np.arange(count), second[rows], rows)
    assert actual.distance == pytest.approx(max(expected, 0), abs=1e-6)


@pytest.mark.parametrize(("reference_size", "current_size"), [(5, 5), (1, 5), (5, 1)])
def test_false_alarm_rate_holds_for_correlated_images(monkeypatch, reference_size, current_size):
    monkeypatch.setattr(drift, "PERMUTATION_COUNT", 99)
    generator = np.random.default_rng(0)

    def draw_sample(group_count, group_size, shift=0):
        group_indices = np.repeat(np.arange(group_count), group_size)
        centres = generator.normal(shift, 1, (group_count, 4))
        return centres[group_indices] + generator.normal(0, 0.5, (len(group_indices), 4)), group_indices

    def compute_alarm_rate(shift, count):
        samples = ((*draw_sample(20, reference_size), *draw_sample(12, current_size, shift)) for _ in range(count))
        return np.mean([drift.run_energy_test(*sample).p_value <= 0.05 for sample in samples])

    assert compute_alarm_rate(0, 200) < 0.1
    assert compute_alarm_rate(1, 30) > 0.8


def test_constant_features_do_not_drift():
    assert drift.run_energy_test(np.ones((9, 1)), np.arange(9), np.ones((5, 1)), np.arange(5)) == (0, 1)


def test_compression_preserves_distances():
    rows = np.random.default_rng(0).normal(3, 1, (10, 50, 41))
    compressed = drift.compress_embeddings(rows)
    assert compressed.shape == (10, drift.MAX_DIMENSIONS)
    assert pdist(compressed) == pytest.approx(pdist(rows.reshape(10, -1)), rel=0.2)


def test_a_large_group_does_not_displace_small_ones(monkeypatch):
    monkeypatch.setattr(drift, "MAX_SAMPLE_SIZE", 6)
    groups = "a" * 50 + "bcd"
    examples = [Example("", "", "test", str(index), bytes, group) for index, group in enumerate(groups)]
    assert sorted(groups[index] for index in drift.sample_across_groups(examples)) == list("aaabcd")
