import gc
import shlex
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import kerasrecipes
from kerasrecipes import InputError, KerasRecipesError
from kerasrecipes.commands.search import checkpoints, runner
from kerasrecipes.inference.litert_copy import compute_checksums
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.training import trainer

RATE = "training.learning_rate"


@pytest.fixture
def fit_calls(monkeypatch):
    """The name and dataset of each phase that is trained, not restored from a checkpoint."""
    calls, fit = [], trainer.Trainer._fit

    def record_fit(self, phase, *options):
        calls.append((phase.name, self.dataset))
        fit(self, phase, *options)

    monkeypatch.setattr(trainer.Trainer, "_fit", record_fit)
    return calls


def with_grid_search(recipe, space, **options):
    return recipe | {"search": {"tuner": "grid", "space": space, **options}}


def test_best_trial_is_trained_once_without_test_images_and_best_yaml_reproduces_it(tiny_recipe, fit_calls, capsys):
    result = kerasrecipes.search(tiny_recipe, {"model.head.dropout": 0.2, RATE: 1e-6, "training.epochs": 10})
    assert [dataset.counts["test"] for _, dataset in fit_calls] == [0, 0, 0]
    assert capsys.readouterr().out == ""
    assert result.folder == Path("runs/recipe-search") and (result.folder / "scores.png").is_file()
    rows = read_csv(result.folder / "trials.csv")
    assert rows[0][RATE] == "1e-06"
    best_row = max(rows, key=lambda row: (float(row["val_accuracy"]), -float(row["val_loss"])))
    assert result.overrides == {RATE: float(best_row[RATE])}
    rerun = kerasrecipes.run(result.folder / "best.yaml")
    for actual, expected in zip(rerun.model.get_weights(), result.run.model.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert rerun.result.test == result.run.result.test
    assert rerun.result.phases[0].validation == result.best.score


def test_interrupted_search_resumes_and_more_trials_replace_the_winner(tiny_recipe, fit_calls, monkeypatch):
    recipe = with_grid_search(tiny_recipe, {RATE: [0.00101, 0.03]}, trials=2)
    run = runner.TrialRunner.run_trials

    def raise_interrupt(self, values):
        if fit_calls:
            raise KeyboardInterrupt
        return run(self, values)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runner.TrialRunner, "run_trials", raise_interrupt)
        kerasrecipes.search(recipe)
    assert kerasrecipes.search(recipe).overrides == {}
    extended = kerasrecipes.search(recipe, {"search.trials": 3})
    assert len(fit_calls) == len(extended.trials) == 3
    assert kerasrecipes.load(extended.folder / "best").result.recipe["training"]["learning_rate"] == 0.03


def test_output_directory_of_a_different_search_is_rejected(tiny_recipe, photos, write_photos):
    tiny_recipe["search"]["trials"] = 1
    kerasrecipes.search(tiny_recipe, out="out")
    for overrides in ({f"search.space.{RATE}": [0.5]}, {"search.tuner": "grid"}, {"search.folds": 2}, {"seed": 1}):
        with pytest.raises(InputError, match=f"holds work with other settings or data:\n.*{next(iter(overrides))} was"):
            kerasrecipes.search(tiny_recipe, overrides, out="out")
    write_photos(photos, count=1, start=50)
    with pytest.raises(InputError, match="the images, their labels or their splits changed"):
        kerasrecipes.search(tiny_recipe, out="out")


def test_failed_trials_are_recorded_and_never_win(tiny_recipe):
    space = {"model.layers": [["Flatten"], [{"Conv2D": {"filters": 2, "kernel_size": 9, "name": "$^$"}}]], RATE: [1e38]}
    result = kerasrecipes.search(with_grid_search(tiny_recipe, space))
    rows = read_csv(result.folder / "trials.csv")
    assert [row["status"] for row in rows] == ["completed", "failed", "failed"]
    assert "NaN" in rows[1]["reason"] and "Keras says" in rows[2]["reason"]
    assert result.overrides == {}
    with pytest.raises(KerasRecipesError, match=r"Every trial failed.*NaN") as failure:
        kerasrecipes.search(tiny_recipe, {RATE: 1e38, "search.trials": 1}, out="failed")
    assert not isinstance(failure.value, InputError) and not Path("failed/best").exists()


def test_insignificant_lead_keeps_trial_1_and_the_report_escapes_user_text(tiny_recipe, capsys):
    space = {"model.layers": [["Flatten"], [{"Flatten": {"name": "<b>bold", "data_format": "<b>"}}]]}
    result = kerasrecipes.search(with_grid_search(tiny_recipe, space | {RATE: [0.00101, 0.00102]}))
    assert result.trials[2].score.loss < result.trials[0].score.loss
    assert result.overrides == {}
    assert result.run.spec.recipe["training"]["learning_rate"] == 0.001
    assert "Kept the recipe as written (trial 1): no trial beats it by more than noise." in repr(result)
    assert capsys.readouterr().err.count("left in the search") == 4
    page = (result.folder / "report.html").read_text()
    assert "&lt;b&gt;bold" in page
    assert "<b>" not in page
    expected_mean = (result.trials[1].score.accuracy + result.trials[2].score.accuracy) / 2
    assert f"<td>2</td><td>{expected_mean:.1%}</td>" in page


def test_keras_validation_errors_are_raised_before_the_first_trial(tiny_recipe, fit_calls):
    with pytest.raises(InputError, match="rellu"):
        kerasrecipes.search(
            with_grid_search(tiny_recipe, {"model.head.units": [[4]], "model.head.activation": ["rellu"]})
        )
    assert not fit_calls and not list(Path("runs").iterdir())


def test_folds_validate_on_each_image_once(tiny_recipe, fit_calls):
    with pytest.raises(InputError, match="expected validation images"):
        kerasrecipes.search(tiny_recipe, {"data.split.validation": 0})
    result = kerasrecipes.search(tiny_recipe, {"search.folds": 3, "search.trials": 1})
    *folds, (_, final_dataset) = fit_calls
    validated = sorted(example.digest for _, fold in folds for example in fold.split("validation"))
    assert len(folds) == 3
    assert validated == sorted(example.digest for example in final_dataset.examples if example.split != "test")
    assert result.run.result.test


@pytest.mark.slow
def test_shared_first_phase_is_trained_once_and_checkpoints_are_pruned(tiny_recipe, fit_calls, monkeypatch):
    monkeypatch.setattr(checkpoints, "MAX_PREFIXES", 2)
    space = {"phases.late.epochs": [1, 2], "phases.early.epochs": [2, 1, 3]}
    result = kerasrecipes.search(with_grid_search(tiny_recipe | {"phases": {"early": {}, "late": {}}}, space))
    assert len(result.trials) == 6 and [name for name, _ in fit_calls].count("early") == 3
    assert len(list(result.folder.glob(".work/*.npz"))) <= 5  # of 9 in total


@pytest.mark.slow
def test_reused_backbone_retains_no_state_from_earlier_trials(tiny_recipe, resnet, monkeypatch):
    head_counts, run = [], runner.TrialRunner.run_trials

    def count_heads(self, values):
        report = run(self, values)
        head_counts.append(sum(type(item) is keras.layers.Dense for item in gc.get_objects()))
        return report

    monkeypatch.setattr(runner.TrialRunner, "run_trials", count_heads)
    recipe = tiny_recipe | {"model": resnet["model"] | {"head": {"ensemble_size": 1}}, "phases": {"only": {}}}
    space = {"phases.only.unfreeze": ["none", "5%", "0%"], RATE: [0.01]}
    result = kerasrecipes.search(with_grid_search(recipe, space), {"data.image_size": 32})
    assert head_counts[1] <= head_counts[0]
    _, frozen, unfrozen, frozen_again = (trial.score for trial in result.trials)
    assert frozen == frozen_again != unfrozen


@pytest.mark.parametrize("killed", [False, True])
def test_a_new_winner_keeps_the_users_files(tiny_recipe, monkeypatch, killed):
    recipe = with_grid_search(tiny_recipe, {RATE: [0.03]}, trials=1) | {
        "training": tiny_recipe["training"] | {"learning_rate": 1e-6}
    }
    best = kerasrecipes.search(recipe).folder / "best"
    (best / "exports").mkdir()
    user_files = [best / "notes.txt", best / "exports" / "model.onnx"]
    for path in user_files:
        path.write_text("mine")
    copyfile = shutil.copyfile

    def raise_interrupt(source, target):
        if Path(source).name == "model.keras":
            raise KeyboardInterrupt
        return copyfile(source, target)

    if killed:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(shutil, "copyfile", raise_interrupt)
            kerasrecipes.search(recipe, {"search.trials": 2})
        with pytest.raises(InputError, match="not a run"):
            kerasrecipes.load(best)
    result = kerasrecipes.search(recipe, {"search.trials": 2})
    assert [path.read_text() for path in user_files] == ["mine", "mine"]
    assert kerasrecipes.load(best).result.recipe["training"]["learning_rate"] == 0.03
    assert kerasrecipes.load_recipe(result.folder / "best.yaml").phases["train"].learning_rate == 0.03


def test_an_edited_best_yaml_is_kept_and_the_winners_recipe_is_named(tiny_recipe):
    recipe = with_grid_search(tiny_recipe, {RATE: [0.03]}, trials=1) | {
        "training": tiny_recipe["training"] | {"learning_rate": 1e-6}
    }
    path = kerasrecipes.search(recipe).folder / "best.yaml"
    path.write_text(edited := path.read_text() + "# mine\n")
    for trials in (1, 2):
        result = kerasrecipes.search(recipe, {"search.trials": trials})
        assert path.read_text() == edited
    assert repr(result).endswith(str(result.recipe_file))
    assert kerasrecipes.load_recipe(result.recipe_file).phases["train"].learning_rate == 0.03


def test_winner_resolves_its_data_path_and_prints_a_quoted_command(tiny_recipe, photos):
    project_photos = shutil.copytree(
        photos, Path("my project/photos")
    ).resolve()  # ../photos, beside the project, is a different dataset
    result = kerasrecipes.search(
        tiny_recipe, {"data.folder": project_photos, "search.trials": 1}, out="my project/search"
    )
    assert kerasrecipes.load_recipe(result.run.folder / "recipe.yaml").data.folder == project_photos
    assert shlex.split(repr(result).splitlines()[-1])[-1] == str(result.recipe_file)


def test_new_winner_removes_the_previous_model_files(tiny_recipe):
    recipe = with_grid_search(tiny_recipe, {RATE: [0.03]}, trials=1) | {
        "training": tiny_recipe["training"] | {"learning_rate": 1e-6}
    }
    best = kerasrecipes.search(recipe).folder / "best"
    (best / "head.tflite").write_text("written by a winner with frozen layers")
    assert kerasrecipes.search(recipe, {"search.trials": 2}).run.result.litert == compute_checksums(best)


@pytest.mark.parametrize("use_run", [lambda run, photos: run.predict(photos), lambda run, _: run.model])
def test_a_loaded_run_rejects_the_files_of_a_later_winner(tiny_recipe, photos, use_run):
    search = {"tuner": "grid", "trials": 1, "space": {"training.learning_rate": [0.05]}}
    recipe = tiny_recipe | {"training": tiny_recipe["training"] | {"learning_rate": 1e-9}, "search": search}
    first_winner = kerasrecipes.search(recipe).run
    assert kerasrecipes.search(recipe, {"search.trials": 2}).best.number == 2
    with pytest.raises(kerasrecipes.InputError, match="replaced or removed after it was loaded"):
        use_run(first_winner, photos)


def test_a_loaded_run_rejects_the_head_of_a_later_winner(resnet, photos, in_tmp_path):
    search = {"tuner": "grid", "trials": 1, "space": {"training.learning_rate": [0.0003]}}
    training = {"epochs": 2, "batch_size": 4, "learning_rate": 1e-9, "monitor": "loss"}
    recipe = resnet | {"training": training, "search": search}
    recipe["model"]["head"], recipe["data"]["split"] = {"ensemble_size": 1}, {"validation": 0.4}
    first_winner = kerasrecipes.search(recipe).run
    expected = first_winner.predict(photos, cache=False)  # opens predict.tflite, but not head.tflite
    assert kerasrecipes.search(recipe, {"search.trials": 2}).best.number == 2
    assert first_winner.predict(photos, cache=False) == expected
    with pytest.raises(kerasrecipes.InputError, match="replaced or removed after it was loaded"):
        first_winner.predict(photos)
