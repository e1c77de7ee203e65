from pathlib import Path
from statistics import mean, median, stdev

import keras
import numpy as np
import pytest
from PIL import Image

import kerasrecipes
from kerasrecipes.data.loader import open_dataset
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def recipe():
    """Groups of two near-duplicate images, with arbitrary labels that a model can only memorize."""
    rng, lines = np.random.default_rng(0), ["path,label,group"]
    for group in range(45):
        pattern = rng.integers(0, 250, (6, 6, 3))
        for copy in range(2):
            Image.fromarray((pattern + copy).astype(np.uint8)).save(f"{group}-{copy}.png")
            lines.append(f"{group}-{copy}.png,{group % 2},{group}")
    Path("labels.csv").write_text("\n".join(lines))
    return {
        "data": {"table": "labels.csv", "image_size": 6, "split": {"folds": 3, "groups": "stated"}},
        "model": {"layers": [{"Rescaling": {"scale": 2, "offset": -1}}, "Flatten"]},
        "training": {"epochs": 12, "learning_rate": 0.1},
    }


def test_each_image_is_predicted_by_a_model_that_was_not_trained_on_its_group(recipe, monkeypatch):
    run = kerasrecipes.run(recipe, out="run")
    result, splits = run.result, read_csv(run.folder / "splits.csv")
    rows = [row for row in read_csv(run.folder / "predictions.csv") if row["split"] == "validation"]
    assert [row["path"] for row in rows] == [row["path"] for row in splits if row["split"] == "train"]
    assert result.validation.accuracy == mean(row["label"] == row["predicted"] for row in rows) < 0.75
    folds = result.cross_validation.folds
    accuracies = [fold.accuracy for fold in folds]
    assert (result.cross_validation.accuracy, result.cross_validation.spread["accuracy"]) == pytest.approx(
        (mean(accuracies), stdev(accuracies))
    )
    assert result.phases[0].epochs == median(fold.best_epochs[0] for fold in folds)
    assert "Cross-validation over 3 folds" in repr(run) and "<h2>Folds" in Path("run/report.html").read_text()
    unfolded_dataset = open_dataset(kerasrecipes.load_recipe(recipe, {"data.split.folds": None}))
    assert [example.path for example in unfolded_dataset.split("test")] == [
        row["path"] for row in splits if row["split"] == "test"
    ]

    monkeypatch.setattr(keras.Model, "fit", None)
    decision = {"positive": 1, "recall": 0.8, "unknown": 0.2}
    decision_result = kerasrecipes.run("run/recipe.yaml", {"decision": decision}, out="decided").result
    assert (
        decision_result.validation.auc == pytest.approx(result.validation.auc)
        and 0 < decision_result.validation.unknown <= 0.2
    )
    assert decision_result.decision.max_distance > 0.3  # far above the distance between near-duplicates


@pytest.mark.parametrize(("keep", "validates"), [("best", True), ("last", False)])
def test_held_out_images_never_reach_the_trainer(recipe, monkeypatch, keep, validates):
    datasets, train = [], Trainer.train
    monkeypatch.setattr(Trainer, "train", lambda self: datasets.append(self.dataset) or train(self))
    kerasrecipes.run(recipe, {"phases.train.keep": keep, "training.epochs": 2, "data.split.folds": 2}, out="run")
    *fold_datasets, final_dataset = datasets
    fold_indices = np.load("run/out_of_fold.npz")["folds"]
    assert len(fold_datasets) == 2
    for index, dataset in enumerate(fold_datasets):
        expected = {
            example.path
            for example, fold in zip(final_dataset.split("train"), fold_indices, strict=True)
            if fold != index
        }
        assert {example.path for example in dataset.examples} == expected
        assert bool(dataset.split("validation")) == validates


@pytest.mark.slow
def test_a_run_stopped_in_a_fold_resumes_to_the_same_result(recipe):
    class InterruptTraining(keras.callbacks.Callback):
        epochs = 0

        def on_epoch_end(self, epoch, logs):
            InterruptTraining.epochs += 1
            if InterruptTraining.epochs == 5:
                raise KeyboardInterrupt

    recipe["data"] |= {"task": "regression", "split": {"folds": 2, "test": 0}}
    recipe["training"]["epochs"] = 3
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(recipe, out="resumed", callbacks=[InterruptTraining()])
    resumed, uninterrupted = (kerasrecipes.run(recipe, out=out) for out in ("resumed", "uninterrupted"))
    assert resumed.result.cross_validation == uninterrupted.result.cross_validation and uninterrupted.result.margin
    assert all(map(np.array_equal, resumed.model.get_weights(), uninterrupted.model.get_weights()))


@pytest.mark.parametrize(
    ("split", "message"),
    [({"folds": 60}, "data.split.folds: .*enough"), ({"folds": 3, "validation": 0.2}, "validation: has no effect")],
)
def test_infeasible_folds_are_rejected(recipe, split, message):
    with pytest.raises(kerasrecipes.InputError, match=message):
        kerasrecipes.run(recipe | {"data": recipe["data"] | {"split": split}})
