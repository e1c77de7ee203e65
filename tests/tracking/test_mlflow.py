"""The MLflow tracker, against a real SQLite store."""

import json
import os
from pathlib import Path

import keras
import pytest
from run_helpers import Interrupt, assert_same_weights, read_history

import kerasrecipes
from kerasrecipes.system.csv_io import read_csv

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]


@pytest.fixture(scope="module")
def tracking_uri(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def client(tracking_uri, tmp_path, monkeypatch):
    """Give each test its own experiment in one store, since creating a store takes a second."""
    import mlflow  # too slow for collection

    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking_uri)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    client = mlflow.MlflowClient()
    client.create_experiment(tmp_path.name, artifact_location=str(tmp_path / "artifacts"))
    return client


@pytest.fixture
def recipe(photos):
    data = {"folder": str(photos), "image_size": 4, "split": {"validation": 0.25}}
    return {"data": data, "model": {"layers": ["Flatten"], "head": {"dropout": 0.2}}, "training": {"epochs": 2}}


def list_runs(client, parent=None):
    """Return the children of `parent`, or the top-level runs, by name."""
    experiment = client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"])
    parent_id = parent and parent.info.run_id
    runs = client.search_runs([experiment.experiment_id])
    runs = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent_id]
    runs_by_name = {run.info.run_name: run for run in runs}
    assert len(runs_by_name) == len(runs)
    return runs_by_name


def read_curve(client, run, metric):
    return sorted((entry.step, entry.value) for entry in client.get_metric_history(run.info.run_id, metric))


def list_files(client, run):
    return {artifact.path for artifact in client.list_artifacts(run.info.run_id)}


class EpochCounter(keras.callbacks.Callback):
    epoch_count = 0

    def on_epoch_end(self, epoch, logs):
        self.epoch_count += 1


def test_resumed_run_has_continuous_steps_and_untracked_weights(client, recipe):
    recipe |= {"phases": {"first": {}, "second": {"epochs": 4}}, "training": {"epochs": 2, "early_stopping": 0}}
    with pytest.raises(KeyboardInterrupt):
        kerasrecipes.run(recipe, out="tracked", tracker="mlflow", callbacks=[Interrupt(after=4)])
    assert list_runs(client)["tracked"].info.status == "KILLED"
    assert read_curve(client, list_runs(client)["tracked"], "phase") == [(1, 1), (2, 1), (3, 2)]

    run = kerasrecipes.run(recipe, out="tracked", tracker="mlflow")
    assert_same_weights(run, kerasrecipes.run(recipe, out="untracked"))
    end_time = list_runs(client)["tracked"].info.end_time
    kerasrecipes.run(recipe, out="tracked", tracker="mlflow")

    (tracked,) = list_runs(client).values()
    assert (tracked.info.status, tracked.info.end_time) == ("FINISHED", end_time)
    assert read_curve(client, tracked, "phase") == list(enumerate([1, 1, 2, 2, 2, 2], 1))
    for metric in ("loss", "val_loss", "learning_rate"):
        expected = [pytest.approx(float(row[metric]), rel=1e-5) for row in read_history(run)]
        assert read_curve(client, tracked, metric) == list(enumerate(expected, 1))
    test = json.loads(Path("tracked/result.json").read_text())["test"]
    assert read_curve(client, tracked, "test_loss") == [(0, test["loss"])]
    assert [tracked.data.metrics[f"test_accuracy_{bound}"] for bound in ("low", "high")] == test["interval"]
    assert tracked.data.params["phases.second.epochs"] == "4"
    assert list_files(client, tracked) >= {"report.html", "model_card.md", "recipe.yaml", "result.json"}


def test_finished_run_is_logged_under_the_active_run_without_telemetry(client, small_run, monkeypatch):
    import mlflow

    log_batch, telemetry_settings = mlflow.MlflowClient.log_batch, set()

    def record_setting(*arguments, **keywords):
        telemetry_settings.add(mlflow.environment_variables.MLFLOW_DISABLE_TELEMETRY.get())
        return log_batch(*arguments, **keywords)

    with mlflow.start_run(run_name="mine") as parent, monkeypatch.context() as patch:
        patch.setenv("DO_NOT_TRACK", "true")  # keeps telemetry off even if this test fails
        patch.delenv("MLFLOW_DISABLE_TELEMETRY")
        patch.setattr(mlflow.MlflowClient, "log_batch", record_setting)
        kerasrecipes.run(small_run.folder, tracker="mlflow")
        assert mlflow.active_run() is parent
        assert "MLFLOW_DISABLE_TELEMETRY" not in os.environ
    assert telemetry_settings == {True}
    assert len(read_curve(client, list_runs(client, parent)["run"], "loss")) == len(read_history(small_run))


def test_search_nests_each_trial_once_and_passes_callbacks(client, recipe):
    recipe["search"] = {"tuner": "grid", "trials": 1, "space": {"training.learning_rate": [1e38]}}
    counter = EpochCounter()
    kerasrecipes.search(recipe, out="search", tracker="mlflow", callbacks=[counter])
    assert counter.epoch_count == 2
    result = kerasrecipes.search(recipe, {"search.trials": 2}, out="search", tracker="mlflow")
    assert result.run.result.callbacks == ["EpochCounter"]

    (parent,) = list_runs(client).values()
    children = list_runs(client, parent)
    statuses = {name: child.info.status for name, child in children.items()}
    assert statuses == {"trial 1": "FINISHED", "trial 2": "FAILED", "best (trial 1)": "FINISHED"}
    assert "NaN" in children["trial 2"].data.tags["kerasrecipes.failure"]
    assert float(children["trial 2"].data.params["training.learning_rate"]) == 1e38
    expected_loss = float(read_csv(Path("search/trials.csv"))[0]["val_loss"])
    assert read_curve(client, parent, "validation_loss") == [(1, pytest.approx(expected_loss, rel=1e-5))]
    assert children["best (trial 1)"].data.metrics["test_loss"] == result.run.result.test.loss
    assert list_files(client, parent) == {"trials.csv", "scores.png", "report.html", "best.yaml"}


def test_benchmark_nests_cells_and_seeds_and_passes_callbacks(client, recipe):
    Path("tiny.yaml").write_text(json.dumps(recipe))
    failing_cell = {
        "recipe": "tiny.yaml",
        "name": "invalid",
        "set": {"model.layers": [{"Conv2D": {"filters": 1, "kernel_size": 9}}]},
    }
    Path("suite.yaml").write_text(json.dumps({"seeds": [3], "runs": [{"recipe": "tiny.yaml"}, failing_cell]}))
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.5**epoch)
    (run,) = kerasrecipes.benchmark("suite.yaml", out="suite", callbacks=[scheduler], tracker="mlflow").rows[0].runs

    (parent,) = list_runs(client).values()
    cells = list_runs(client, parent)
    assert {name: cell.info.status for name, cell in cells.items()} == {"tiny": "FINISHED", "invalid": "FAILED"}
    assert cells["tiny"].data.metrics["test_loss"] == run.result.test.loss
    assert read_curve(client, list_runs(client, cells["tiny"])["seed-3"], "learning_rate") == [(1, 1), (2, 0.5)]
    assert list_files(client, parent) == {"table.md", "table.csv", "report.html"}


def test_store_failure_during_training_does_not_stop_the_run(client, recipe, capsys):
    class BreakStore(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            if epoch == 1:
                client.delete_run(list_runs(client)["run"].info.run_id)

    assert kerasrecipes.run(recipe, out="run", tracker="mlflow", callbacks=[BreakStore()]).finished
    assert capsys.readouterr().err.count("MLflow tracking stopped") == 1
    kerasrecipes.run(recipe, out="run", tracker="mlflow")
    assert len(read_curve(client, list_runs(client)["run"], "loss")) == 2


def test_invalid_tracker_settings_fail_before_training(client, recipe, monkeypatch):
    with pytest.raises(kerasrecipes.InputError, match="expected mlflow, got 'wandb'"):
        kerasrecipes.run(recipe, tracker="wandb")
    with pytest.raises(kerasrecipes.InputError, match="expected workers=1"):
        kerasrecipes.search(recipe, workers=2, callbacks=[EpochCounter()])
    client.delete_experiment(client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"]).experiment_id)
    with pytest.raises(kerasrecipes.InputError, match=r"Can't log to MLflow: .*deleted"):
        kerasrecipes.run(recipe, out="run", tracker="mlflow")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown:store")
    with pytest.raises(kerasrecipes.InputError, match="Check MLFLOW_TRACKING_URI"):
        kerasrecipes.run(recipe, out="run", tracker="mlflow")
    assert not Path("run").exists()
