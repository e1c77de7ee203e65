"""Searches over an ensemble recipe, whose trials train in stacks."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import kerasrecipes
from kerasrecipes.commands.search import runner, stack_trainer
from kerasrecipes.commands.search.command import _create_datasets
from kerasrecipes.commands.search.stacking import get_stack_key
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.recipe.serialization import serialize_recipe
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.training.recipe_loader import open_data

RATE, DROPOUT = "training.learning_rate", "model.head.dropout"

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def stacks(monkeypatch):
    """The recipe count and the folds of each stack that is trained."""
    calls = []

    def record_stack(session, recipes, folds):
        calls.append((len(recipes), folds))
        return stack_trainer.train_stack(session, recipes, folds)

    monkeypatch.setattr(runner, "train_stack", record_stack)
    return calls


@pytest.mark.parametrize(
    ("shared", "overrides", "expected"),
    [
        ({}, {RATE: 0.1, DROPOUT: 0}, True),
        ({}, {"training.batch_size": 4}, False),
        ({}, {"model.head.units": [4]}, False),
        ({}, {"phases.train.keep": "best"}, False),
        ({"training.optimizer": "adamw"}, {DROPOUT: 0}, True),
        ({"training.optimizer": "adamw"}, {RATE: 0.1}, False),
    ],
)
def test_only_rate_and_dropout_can_differ_in_a_stack(resnet, shared, overrides, expected):
    first, second = (get_stack_key(kerasrecipes.load_recipe(resnet, shared | extra)) for extra in ({}, overrides))
    assert (first == second) == expected


def test_trials_hold_out_a_fold_that_contains_the_validation_split(resnet):
    recipe = kerasrecipes.load_recipe(resnet)
    dataset = open_dataset(recipe)
    (trial_dataset,) = _create_datasets(recipe, dataset)
    assert set(dataset.split("validation")) < set(trial_dataset.split("validation"))
    assert [item.digest for item in trial_dataset.examples] == [item.digest for item in dataset.non_test_examples]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_stacked_trial_scores_as_a_separate_one_and_a_diverging_one_fails_alone(resnet, stacks, tmp_path):
    def create_values(overrides):
        return serialize_recipe(open_data(kerasrecipes.load_recipe(resnet, shared | overrides))[0])

    shared = {"model.head.pooling": "average", DROPOUT: 0}
    recipe, dataset = open_data(kerasrecipes.load_recipe(resnet, shared))
    trial_runner = runner.TrialRunner(_create_datasets(recipe, dataset), tmp_path)
    variants = [{RATE: 1e-3}, {RATE: 1e-2}, {RATE: 1e-2, "model.head.ensemble_size": 1}]
    slow, fast, separate = trial_runner.run_trials([create_values(variant) for variant in variants])
    assert [count for count, _ in stacks] == [2]
    assert fast.score.loss == pytest.approx(separate.score.loss, abs=0.01)
    assert slow.score.loss > fast.score.loss + 0.05
    finite, diverged = trial_runner.run_trials([create_values({RATE: rate}) for rate in (1e-3, 1e38)])
    assert finite.score.loss == pytest.approx(slow.score.loss, abs=1e-3)
    assert "NaN" in diverged.reason


@pytest.mark.slow
def test_finalist_wins_out_of_fold_and_best_equals_a_run_of_its_recipe(resnet, stacks):
    """A regression, since the probe of a classifier's ensemble would make up for an untrained head."""
    for index in range(60):
        pixels = np.random.default_rng(index).integers(0, 40, (32, 32, 3)) + 3 * index
        Image.fromarray(pixels.astype(np.uint8)).save(f"{index}.png")
    Path("labels.csv").write_text("path,label\n" + "".join(f"{index}.png,{index}\n" for index in range(60)))
    recipe = resnet | {
        "data": {"table": "labels.csv", "task": "regression", "image_size": 32, "split": {"groups": "stated"}},
        "training": {"epochs": 8, "learning_rate": 1e-8},
        "search": {"tuner": "grid", "space": {RATE: [1e-4, 3e-4], DROPOUT: [0, 0.1]}},
    }
    result = kerasrecipes.search(recipe)
    (trial_count, screening), (finalist_count, folds) = stacks
    assert (trial_count, screening.count, finalist_count, folds.count) == (5, 1, 4, 5)
    assert result.best.number != 1
    assert f"out of fold, on {len(folds.examples) - (screening.indices == 0).sum()} images" in repr(result)
    assert len(read_csv(result.folder / "trials.csv")) == 5
    rerun = kerasrecipes.run(result.folder / "best.yaml")
    assert rerun.spec.recipe["model"]["head"]["ensemble_size"] == 5
    for actual, expected in zip(result.run.model.get_weights(), rerun.model.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert repr(kerasrecipes.search(recipe)) == repr(result)
    assert len(stacks) == 2
