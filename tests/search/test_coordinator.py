"""The tuners, driven through the coordinator with synthetic scores."""

import itertools
import math
import tarfile
from pathlib import Path

import pytest

import kerasrecipes
from kerasrecipes.commands.search.checkpoints import CheckpointStore
from kerasrecipes.commands.search.command import _create_state
from kerasrecipes.commands.search.coordinator import Coordinator
from kerasrecipes.commands.search.oracles import propose_point
from kerasrecipes.commands.search.results import write_table
from kerasrecipes.commands.search.space import read_space
from kerasrecipes.commands.search.state import Trial, TrialReport, read_state
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.storage.metrics import Score
from kerasrecipes.system.csv_io import read_csv

RATE = "training.learning_rate"
WIDE_SPACE = {RATE: {"min": 1e-6, "max": 1, "scale": "log"}}


def get_distance_to_optimum(trial):
    return abs(math.log10(trial.recipe["training"]["learning_rate"]) + 2)


def create_report(trial):
    return TrialReport(score=Score(accuracy=0.5, balanced_accuracy=0.5, loss=get_distance_to_optimum(trial)))


@pytest.fixture
def open_coordinator(tiny_recipe, tmp_path):
    def open_search(tuner, trials, space, name="search"):
        search = {"tuner": tuner, "trials": trials, "space": space}
        recipe = kerasrecipes.load_recipe(tiny_recipe | {"search": search}, {"training.epochs": 18})
        dataset, directory = open_dataset(recipe), tmp_path / name
        directory.mkdir(exist_ok=True)
        state = read_state(directory) or _create_state(recipe, dataset)
        return Coordinator(
            recipe, read_space(recipe)[0], dataset, state, directory, CheckpointStore(directory / "work", [dataset])
        )

    return open_search


def run_to_completion(coordinator):
    while trial := coordinator.assign_trial("worker"):
        coordinator.finish_trial("worker", trial.number, create_report(trial))
    assert coordinator.finished
    return coordinator.state.trials


@pytest.mark.parametrize("tuner", ["grid", "random", "bayesian"])
def test_a_small_space_is_covered_once_and_equal_recipes_share_a_trial(open_coordinator, tuner):
    space = {RATE: [0.001, 0.1, 0.3], "model.head.units": [[], [4]], "model.head.activation": ["relu", "tanh"]}
    trials = run_to_completion(open_coordinator(tuner, 30, space))
    heads = [trial.recipe["model"]["head"] for trial in trials]
    tried = [
        (trial.recipe["training"]["learning_rate"], head.get("activation", ""))
        for trial, head in zip(trials, heads, strict=True)
    ]
    assert sorted(tried) == list(itertools.product(space[RATE], ["", "relu", "tanh"]))
    assert trials[0].overrides == {}


def test_bayesian_search_converges_on_the_optimum(open_coordinator):
    trials = run_to_completion(open_coordinator("bayesian", 16, WIDE_SPACE))
    assert sum(get_distance_to_optimum(trial) < 0.5 for trial in trials[8:]) >= 5  # by chance, one in six


def test_hyperband_gives_more_epochs_to_the_best(open_coordinator):
    trials = run_to_completion(open_coordinator("hyperband", 14, WIDE_SPACE))
    assert [trial.recipe["training"]["epochs"] for trial in trials] == [18, *[2] * 9, *[6] * 3, 18]
    rates = [trial.overrides[RATE] for trial in sorted(trials[1:10], key=get_distance_to_optimum)]
    assert [trial.overrides[RATE] for trial in trials[10:]] == [*rates[:3], rates[0]]


def test_hyperband_budgets_are_fractions_of_the_dataset_dependent_default_epochs(tiny_recipe, tmp_path):
    search = {"tuner": "hyperband", "trials": 14, "space": WIDE_SPACE}
    recipe = kerasrecipes.load_recipe({"data": tiny_recipe["data"] | {"image_size": 28}, "search": search})
    dataset = open_dataset(recipe)
    checkpoints = CheckpointStore(tmp_path / "work", [dataset])
    coordinator = Coordinator(
        recipe, read_space(recipe)[0], dataset, _create_state(recipe, dataset), tmp_path, checkpoints
    )
    # One step per epoch, so the default of 20 epochs is raised to 100.
    assert [trial.recipe["training"]["epochs"] for trial in run_to_completion(coordinator)] == [
        100,
        *[12] * 9,
        *[34] * 3,
        100,
    ]


def test_hyperband_reaches_the_full_budget_in_a_small_space(open_coordinator):
    trials = run_to_completion(open_coordinator("hyperband", 30, {RATE: [0.01, 0.1]}))
    assert {RATE: 0.01} in [trial.overrides for trial in trials]


@pytest.mark.parametrize(
    ("tuner", "trial_count", "expected_sizes"), [("bayesian", 30, [15, 15]), ("hyperband", 14, [1, 9, 3, 1])]
)
def test_trials_of_an_ensemble_are_proposed_in_batches(resnet, tmp_path, tuner, trial_count, expected_sizes):
    search = {"tuner": tuner, "trials": trial_count, "space": WIDE_SPACE}
    recipe, sizes = kerasrecipes.load_recipe(resnet | {"search": search}, {"training.epochs": 18}), []
    dataset = open_dataset(recipe)
    state, checkpoints = _create_state(recipe, dataset), CheckpointStore(tmp_path / "work", [dataset])
    coordinator = Coordinator(recipe, read_space(recipe)[0], dataset, state, tmp_path, checkpoints)
    while trials := coordinator.assign_batch():
        coordinator.record_reports(trials, list(map(create_report, trials)))
        sizes.append(len(trials))
    assert sizes == expected_sizes
    assert get_distance_to_optimum(state.trials[-1]) < 1


@pytest.mark.parametrize("tuner", ["grid", "random", "bayesian", "hyperband"])
def test_resumed_search_runs_the_same_trials_as_an_uninterrupted_one(open_coordinator, tuner):
    space = WIDE_SPACE | {"model.head.dropout": {"min": 0, "max": 0.5}}
    run_to_completion(open_coordinator(tuner, 7, space))
    open_coordinator(tuner, 12, space).assign_trial("killed")
    resumed = run_to_completion(open_coordinator(tuner, 12, space))
    assert len(resumed) == 12 and resumed == run_to_completion(open_coordinator(tuner, 12, space, "uninterrupted"))


def test_trial_is_requeued_after_one_worker_death_and_fails_after_two(open_coordinator):
    coordinator = open_coordinator("random", 2, WIDE_SPACE)
    first = coordinator.assign_trial("a")
    coordinator.requeue_trial("a")
    assert coordinator.assign_trial("b") is first
    coordinator.finish_trial("a", first.number, create_report(first))
    assert first.status == "unfinished"
    coordinator.requeue_trial("b")
    assert first.status == "failed" and coordinator.assign_trial("c").number == 2


@pytest.mark.parametrize(
    ("phases", "key", "expected"),
    [
        (None, RATE, "0.0003"),
        ({"a": {}, "b": {}}, "phases.b.learning_rate", "0.0003"),
        ({"a": {}, "b": {"learning_rate": 0.5}}, RATE, "[0.0003, 0.5]"),
    ],
)
def test_the_table_shows_the_rate_that_the_first_trial_ran(tiny_recipe, tmp_path, phases, key, expected):
    config = {"data": tiny_recipe["data"] | {"image_size": 28}, "model": {"backbone": "dinov2_small"}, "phases": phases}
    recipe = kerasrecipes.load_recipe(config | {"search": {"space": {key: [0.1]}}})
    state = _create_state(recipe, open_dataset(recipe))
    state.trials.append(Trial(number=1, overrides={}, recipe=state.recipe, report=TrialReport()))
    write_table(tmp_path, recipe, state)
    assert read_csv(tmp_path / "trials.csv")[0][key] == expected


def test_format_1_search_resumes_at_a_new_point(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored" / "format1.tar.xz") as archive:
        (tmp_path / "search.json").write_bytes(archive.extractfile("./runs/tuned-search/search.json").read())
    state = read_state(tmp_path)
    recipe = {"data": {"folder": "photos"}, "search": {"space": state.search["space"]}}
    point = propose_point(read_space(kerasrecipes.load_recipe(recipe))[0], state)
    assert [proposal.point.keys() for proposal in state.proposals] == [point.keys()]
    assert point != state.proposals[0].point
