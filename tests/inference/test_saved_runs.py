"""The saved model equals the scored model, and a project can be moved."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from run_helpers import read_history

import kerasrecipes
from kerasrecipes.system.csv_io import read_csv

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def assert_saved_model_matches_report(run, photos):
    confidence = {
        prediction.path: prediction.confidence for prediction in kerasrecipes.load(run.folder).predict(photos)
    }
    for row in read_csv(run.folder / "predictions.csv"):
        assert confidence[row["path"]] == pytest.approx(float(row["confidence"]), abs=1e-4)


def test_adapted_normalization_is_saved_as_scored(photos):
    def build(shape):
        pixels, normalization = keras.Input(shape), keras.layers.Normalization()
        normalization.adapt(np.random.default_rng(0).uniform(0, 255, (4, *shape)))
        return keras.Model(pixels, keras.layers.Conv2D(8, 3)(normalization(pixels)))

    kerasrecipes.register_backbone("adapted", build, image_size=8)
    model = {"backbone": "adapted", "head": {"ensemble_size": 1}}  # so that every reported row is the saved model's
    run = kerasrecipes.run({"data": {"folder": photos}, "model": model, "training": {"epochs": 2}})
    assert_saved_model_matches_report(run, photos)


def test_layer_with_unserialized_state_fails_the_run(scratch):
    @kerasrecipes.register_layer
    class UnserializedState(keras.Layer):
        instance_count = 0

        def __init__(self, **options):
            super().__init__(**options)
            type(self).instance_count += 1
            self.factor = (-1) ** self.instance_count * self.instance_count

        def call(self, values):
            return self.factor * values

    with pytest.raises(kerasrecipes.KerasRecipesError, match="differs from the one that was scored"):
        kerasrecipes.run(scratch, {"model.layers": ["UnserializedState", "Flatten"]}, out="run")
    assert not Path("run/result.json").exists()


def test_changing_the_model_in_memory_changes_no_prediction(scratch, photos):
    run = kerasrecipes.run(scratch)
    output = run.model.get_layer("logits")
    output.set_weights([-weight for weight in output.get_weights()])
    assert [prediction.probabilities for prediction in run.predict(photos)] == [
        prediction.probabilities for prediction in kerasrecipes.load(run.folder).predict(photos)
    ]
    assert_saved_model_matches_report(run, photos)


def test_edited_layer_retrains_and_invalidates_the_old_run(scratch, photos):
    def register(factor):
        @kerasrecipes.register_layer
        class Scaled(keras.Layer):
            def call(self, values):
                return factor * values

    overrides = {"model.layers": ["Scaled", "Flatten"]}
    register(2)
    first = kerasrecipes.run(scratch, overrides)
    assert kerasrecipes.run(scratch, overrides).folder == first.folder
    register(-2)
    assert kerasrecipes.run(scratch, overrides).folder != first.folder
    with pytest.raises(kerasrecipes.InputError, match="other logits than when it was trained"):
        kerasrecipes.load(first.folder).predict(photos)


def test_history_records_the_learning_rate_from_a_callback(scratch):
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.5**epoch / 100)
    run = kerasrecipes.run(scratch, {"training.schedule": "constant"}, callbacks=[scheduler])
    assert [float(row["learning_rate"]) for row in read_history(run)] == pytest.approx([0.01, 0.005, 0.0025])


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:2000])])
def test_run_with_a_missing_or_truncated_model_is_retrained(scratch, photos, damage):
    run = kerasrecipes.run(scratch)
    damage(run.folder / "model.keras")
    with pytest.raises(kerasrecipes.InputError, match="retrain it"):
        kerasrecipes.load(run.folder)
    assert_saved_model_matches_report(kerasrecipes.run(scratch, out=run.folder), photos)


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_moved_or_copied_project_keeps_its_runs_and_relocates_its_paths(write_photos, tmp_path, monkeypatch, transfer):
    write_photos(tmp_path / "old/photos")
    Path("old/mine.yaml").write_text("data: {folder: photos, image_size: 4}\nmodel: {layers: [Flatten]}")
    monkeypatch.chdir("old")
    seconds = kerasrecipes.run("mine.yaml", {"training.epochs": 1}).result.seconds
    transfer(tmp_path / "old", tmp_path / "new")
    monkeypatch.chdir(tmp_path / "new")
    run = kerasrecipes.run("mine.yaml", {"training.epochs": 1})
    assert (run.folder, run.result.seconds) == (Path("runs/mine"), seconds)
    assert kerasrecipes.load_recipe("runs/mine/recipe.yaml").data.folder == tmp_path.resolve() / "new/photos"


@pytest.mark.parametrize("key", ["data.limit", "training.epochs"])
def test_evaluate_rejects_overrides_without_effect(scratch, photos, key):
    run = kerasrecipes.run(scratch, {"training.epochs": 1})
    with pytest.raises(kerasrecipes.InputError, match=f"{key}: has no effect"):
        kerasrecipes.evaluate(run, photos, {key: 2})
