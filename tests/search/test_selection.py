"""The choice of the winner, on synthetic predictions."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

import kerasrecipes
from kerasrecipes.commands.search.command import _create_datasets, _create_state
from kerasrecipes.commands.search.selection import compare_predictions, select_winner
from kerasrecipes.commands.search.state import Trial, TrialReport
from kerasrecipes.data.dataset import Dataset, Example
from kerasrecipes.metrics.scores import SplitPredictions, compute_score
from kerasrecipes.tasks import create_task
from kerasrecipes.training.recipe_loader import open_data

TASK = create_task(("0", "1"), {}, "accuracy")


def create_examples(labels, group_size=1):
    return [
        Example(str(index), str(label), "train", f"{index:064x}", bytes, str(index // group_size))
        for index, label in enumerate(labels)
    ]


def create_predictions(examples, logits):
    return SplitPredictions(TASK, examples, TASK.compute_probabilities(np.outer(logits, [0, 1])))


@pytest.mark.parametrize("comparison_count", [1, 3, 49])
@pytest.mark.parametrize("win_count", [8, 11, 15, 20])
def test_accuracy_is_tested_as_by_mcnemar_with_a_bonferroni_correction(win_count, comparison_count):
    examples, indices = create_examples([1] * 200), np.arange(200)
    candidate = create_predictions(examples, np.where(indices < 2, -1, 1))
    baseline = create_predictions(examples, np.where(indices >= 200 - win_count, -1, 1))
    comparison = compare_predictions(candidate, baseline, "accuracy", comparison_count)
    assert comparison.lead == pytest.approx((win_count - 2) / 200)
    assert comparison.is_significant == (binomtest(2, win_count + 2).pvalue < 0.05 / comparison_count)


@pytest.mark.parametrize(("group_size", "expected"), [(1, True), (100, False), (200, False)])
def test_lead_in_auc_is_tested_over_groups_although_the_decisions_are_equal(group_size, expected):
    labels, noise = np.arange(200) % 2, np.random.default_rng(0).random(200)
    examples, logits = create_examples(labels, group_size), (noise + 0.8 * labels, noise)
    comparison = compare_predictions(*(create_predictions(examples, item) for item in logits), "auc", 1)
    assert comparison.lead == pytest.approx(roc_auc_score(labels, logits[0]) - roc_auc_score(labels, logits[1]))
    assert comparison.is_significant == expected


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["last", "best"])
def test_trial_1_is_kept_on_random_labels_and_replaced_by_a_better_trial(resnet, keep):
    """Each trial's predictions are fixed, so the images that ranked it favour it in every later test."""
    recipe, real_dataset = open_data(kerasrecipes.load_recipe(resnet, {"phases.train.keep": keep}))
    state, rng = _create_state(recipe, real_dataset), np.random.default_rng(0)
    labels = rng.permutation(200) % 2
    examples = create_examples(labels)
    examples[:40] = [Example(item.path, item.label, "validation", item.digest, bytes) for item in examples[:40]]
    dataset = Dataset(("0", "1"), tuple(examples))
    datasets = _create_datasets(recipe, dataset)

    def select_from(all_logits):
        def predict(index, held_out):
            rows = [example for item in held_out for example in item.split("validation")]
            return create_predictions(rows, all_logits[index, [int(example.path) for example in rows]])

        state.trials = []
        for index in range(len(all_logits)):
            predictions = predict(index, datasets)
            report = TrialReport(score=compute_score(TASK, predictions.probabilities, predictions.targets))
            state.trials.append(
                Trial(number=index + 1, overrides={}, recipe=state.recipe | {"seed": index}, report=report)
            )
        runner = SimpleNamespace(
            datasets=datasets,
            callbacks=(),
            predict_held_out=lambda recipes, held_out: [predict(values["seed"], held_out) for values in recipes],
        )
        return select_winner(recipe, dataset, state, runner)

    selections = [select_from(rng.normal(size=(12, 200))) for _ in range(30)]
    assert sum(bool(selection.comparisons) for selection in selections) >= 24  # the best score is rarely trial 1's
    assert sum(selection.winner != 1 for selection in selections) <= 2
    all_logits = rng.normal(size=(12, 200))
    all_logits[7] += 6 * labels - 3
    selection = select_from(all_logits)
    assert selection.winner == 8
    assert selection.is_independent == (keep == "last")
