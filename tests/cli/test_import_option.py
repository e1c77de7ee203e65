"""A registered loss, metric and layer, through `--import`, `run`, resuming and `search`."""

import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from run_helpers import Interrupt, assert_same_weights, read_history

import kerasrecipes
from kerasrecipes import InputError, objectives
from kerasrecipes.cli import main
from kerasrecipes.models.training_code import list_unavailable_code
from kerasrecipes.system.csv_io import read_csv

pytestmark = pytest.mark.usefixtures("in_tmp_path")

MODULE = """
import keras
import kerasrecipes

@kerasrecipes.register_loss
def focal(targets, outputs, gamma=2):
    likelihoods = keras.ops.sum(targets * outputs, axis=1)
    return -((1 - likelihoods) ** gamma) * keras.ops.log(likelihoods + 1e-7)

@kerasrecipes.register_metric(greater_is_better=False)
def brier(targets, outputs):
    return ((targets - outputs) ** 2).sum(axis=1).mean()
"""
RECIPE = """
data: {folder: photos, image_size: 8}
augment: {layers: [{RandomBrightness: {factor: 0.1}}]}
model: {layers: [Flatten]}
training: {epochs: 3, loss: {name: focal, gamma: 1}, monitor: brier, class_weights: {red: 2}}
search: {tuner: grid, space: {training.loss: [categorical_focal_crossentropy]}}
"""


@pytest.fixture(autouse=True)
def project(photos, in_tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("user_parts.py").write_text(MODULE)
    Path("recipe.yaml").write_text(RECIPE)
    yield
    sys.modules.pop("user_parts", None)


def invoke_cli(*arguments):
    return CliRunner().invoke(main, arguments)


def edit_module(old, new):
    Path("user_parts.py").write_text(MODULE.replace(old, new))
    del sys.modules["user_parts"]
    kerasrecipes.import_module("user_parts")


@pytest.mark.parametrize("command", main.commands)
def test_every_command_takes_the_option(command):
    result = invoke_cli(command, "--import", "missing_parts")
    assert (result.exit_code, "No module named 'missing_parts'" in result.output) == (2, True)


def test_an_error_in_the_module_has_its_line():
    Path("broken_parts.py").write_text("\n1 / 0")
    assert "broken_parts.py:2: ZeroDivisionError" in invoke_cli("list", "--import", "broken_parts.py").output


def test_a_file_with_the_name_of_a_library_is_an_error():
    Path("json.py").touch()
    assert "Rename the file" in invoke_cli("list", "--import", "json.py").output


def test_a_recipe_imports_nothing():
    assert 'recipe.yaml:5: training.loss: there is no loss "focal"' in invoke_cli("run", "recipe.yaml").output
    assert "user_parts" not in sys.modules


def test_a_wrong_argument_in_the_search_space_stops_before_any_trial():
    result = invoke_cli("search", "recipe.yaml", "search.space.training.loss.gama=[1, 2]", "--import", "user_parts")
    assert 'has no argument "gama"' in result.output
    assert not Path("runs").exists()


@pytest.mark.slow
def test_resumed_run_equals_an_unbroken_one_and_an_edit_makes_another_run():
    result = invoke_cli("run", "recipe.yaml", "--out", "unbroken", "--import", "user_parts.py")
    assert result.exit_code == 0, result.output
    unbroken = kerasrecipes.load("unbroken")
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run("recipe.yaml", out="resumed", callbacks=[Interrupt(after=1)])
    resumed = kerasrecipes.run("resumed")
    assert_same_weights(unbroken, resumed)
    scores = [float(row["val_brier"]) for row in read_history(resumed)]
    assert resumed.result.phases[0].best_epoch == np.argmin(scores) + 1

    rows = [row for row in read_csv(unbroken.folder / "predictions.csv") if row["split"] == "test"]
    errors = [
        sum((probability - (name == row["label"])) ** 2 for name, probability in prediction.probabilities.items())
        for row, prediction in zip(rows, unbroken.predict([row["path"] for row in rows]), strict=True)
    ]
    assert unbroken.result.test.brier == pytest.approx(np.mean(errors), abs=1e-4)
    assert f"brier {unbroken.result.test.brier:.4g}" in result.output

    for old, new, key in [("1e-7", "1e-12", "loss focal(gamma=1)"), ("** 2)", "** 2.0)", "metric brier")]:
        edit_module(old, new)
        assert list_unavailable_code(unbroken.spec.training_code) == [key]
        with pytest.raises(InputError) as error:
            kerasrecipes.run("recipe.yaml", out="unbroken")
        assert f"the code of {key} changed" in str(error.value)

    objectives.REGISTERED_METRICS.clear()
    assert "brier" in repr(kerasrecipes.load("unbroken"))
    assert "brier" not in kerasrecipes.evaluate("unbroken", "photos").measures


@pytest.mark.slow
def test_a_search_worker_imports_the_module():
    # With --listen, a single worker runs in a process of its own.
    result = invoke_cli("search", "recipe.yaml", "--out", "search", "--listen", "127.0.0.1:0", "--import", "user_parts")
    assert result.exit_code == 0, result.output
    trials = read_csv(Path("search/trials.csv"))
    assert [trial["status"] for trial in trials] == ["completed"] * 2
    assert len({trial["val_brier"] for trial in trials}) == 2
    best = min(trials, key=lambda trial: float(trial["val_brier"]))["trial"]
    assert ["1", best] in [line.split()[:2] for line in result.output.splitlines()]  # the rank and the trial
