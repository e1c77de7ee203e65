"""Simulate grouped data, and measure how often intervals cover the true value and decisions meet their targets.

usage: python benchmarks/interval_coverage.py [DRAW_COUNT]

An image's score is its class's mean, plus an effect of its group, plus noise, with a total variance of 1, so each true
value has a closed form. Group sizes are drawn anew each time, independently of the scores.
"""

import itertools
import sys
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from kerasrecipes.metrics import statistics
from kerasrecipes.metrics.thresholds import select_threshold
from kerasrecipes.recipe.schema import Decision

GROUP_COUNTS = 5, 10, 40
CORRELATIONS = 0.0, 0.5, 0.95
GROUP_SIZES = "1", "25", "skewed"
ACCURACIES = 0.5, 0.8, 0.95
TARGET = 0.9  # of recall and precision, and 1 - decision.unknown


class Scenario(NamedTuple):
    group_count: int  # for each of two classes
    correlation: float  # of the scores within a group
    group_size: str  # a number, or "skewed" for log-normal sizes with a median of 8
    accuracy: float


def draw_noise(generator, scenario, group_indices):
    effects = generator.normal(size=group_indices.max() + 1)[group_indices]
    noise = generator.normal(size=len(group_indices))
    return np.sqrt(scenario.correlation) * effects + np.sqrt(1 - scenario.correlation) * noise


def simulate_draw(generator, scenario):
    """Yield (statistic, measurement, value) for one held-out split."""
    count = 2 * scenario.group_count
    skewed_sizes = np.ceil(generator.lognormal(2, 1, count)).astype(int)
    groups = np.repeat(np.arange(count), skewed_sizes if scenario.group_size == "skewed" else int(scenario.group_size))
    targets, shift = groups < scenario.group_count, ndtri(scenario.accuracy)
    noise = draw_noise(generator, scenario, groups)
    scores = np.where(targets, shift, -shift) + noise
    correct, errors = (scores > 0) == targets, np.abs(noise)

    auc_interval, _ = statistics.compute_auc_intervals(scores[:, None], targets[:, None], groups)
    intervals = {
        "accuracy": (statistics.compute_proportion_interval(correct, groups), scenario.accuracy),
        "accuracy, counting images": (
            statistics.compute_proportion_interval(correct, np.arange(len(groups))),
            scenario.accuracy,
        ),
        "recall": (statistics.compute_proportion_interval(correct[targets], groups[targets]), scenario.accuracy),
        "ROC AUC": (auc_interval, ndtr(shift * np.sqrt(2))),
        "mean absolute error": (statistics.compute_error_interval(errors, groups), np.sqrt(2 / np.pi)),
    }
    for name, ((low, high), expected) in intervals.items():
        yield name, "success", low <= expected <= high
        yield name, "width", high - low

    other_correct = draw_noise(generator, scenario, groups) < shift  # of a second model with the same accuracy
    differences = correct.astype(float) - other_correct
    margin = statistics.compute_paired_margin(differences, groups)
    yield "paired test, equal models", "success", abs(differences.mean()) <= margin
    yield "paired test, equal models", "width", 2 * margin

    outcomes = {}
    for name, key, target in (
        ("decision.recall", "recall", TARGET),
        ("decision.precision", "precision", TARGET),
        ("decision.precision=0.55", "precision", 0.55),  # just out of reach at an accuracy of 0.5
    ):
        threshold = select_threshold(Decision(positive="a", **{key: target}), expit(scores), targets, groups)
        recall, false_positive_rate = ndtr(np.array([shift, -shift]) - logit(threshold.value))
        actual = recall if key == "recall" else recall / (recall + false_positive_rate)
        outcomes[name] = threshold.is_assured, actual >= target
    limit = statistics.compute_tolerance_limit(-np.exp(noise / 2), groups, TARGET)  # log-normal distances
    outcomes["decision.unknown"] = limit.is_assured, ndtr(2 * np.log(-limit.value)) >= TARGET
    # The promise of a prediction interval is about one new label, so its outcome is that label's probability.
    margin = statistics.compute_conformal_margin(errors, groups, TARGET)
    outcomes["prediction interval"] = margin is not None, 2 * ndtr(margin or 0) - 1
    for name, (is_assured, met) in outcomes.items():
        yield name, "success", met if is_assured else 1
        yield name, "refused", not is_assured
        yield name, "met", met


def simulate_scenario(scenario, draw_count, seed=0):
    """Return the mean of each (statistic, measurement) over `draw_count` draws."""
    generator, values = np.random.default_rng(seed), defaultdict(list)
    for _ in range(draw_count):
        for name, measurement, value in simulate_draw(generator, scenario):
            values[name, measurement].append(value)
    return {key: float(np.mean(draws)) for key, draws in values.items()}


def main(draw_count):
    scenarios = [
        scenario
        for scenario in itertools.starmap(
            Scenario, itertools.product(GROUP_COUNTS, CORRELATIONS, GROUP_SIZES, ACCURACIES)
        )
        if scenario.group_size != "1" or not scenario.correlation
    ]
    results = {scenario: simulate_scenario(scenario, draw_count, seed) for seed, scenario in enumerate(scenarios)}
    print(f"{len(scenarios)} scenarios of {draw_count} draws. Success is covered, or kept or refused.\n")
    print("| statistic | groups a class | lowest success | mean success | means |\n|---|---|---|---|---|")
    keys = list(results[scenarios[0]])
    for name, group_count in itertools.product(dict.fromkeys(name for name, _ in keys), GROUP_COUNTS):
        rows = [result for scenario, result in results.items() if scenario.group_count == group_count]
        successes = [row[name, "success"] for row in rows]
        others = [key for key in keys if key[0] == name and key[1] != "success"]
        means = ", ".join(f"{key[1]} {np.mean([row[key] for row in rows]):.2f}" for key in others)
        print(f"| {name} | {group_count} | {min(successes):.1%} | {np.mean(successes):.1%} | {means} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
