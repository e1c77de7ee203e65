"""The MLflow tracker. It uses the client API, which leaves the process's active run and experiment unchanged."""

import hashlib
import json
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerasrecipes.errors import InputError
from kerasrecipes.inference.predictor import Run
from kerasrecipes.recipe.document import format_value
from kerasrecipes.storage.metrics import Metrics
from kerasrecipes.storage.record import MODEL_CARD_FILE, RESULT_FILE
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.system.environment import disable_logs_and_telemetry
from kerasrecipes.system.progress import log_info
from kerasrecipes.tracking.tracker import Tracker, flatten_score

with disable_logs_and_telemetry():  # MLflow starts its telemetry client on import
    import mlflow
    from mlflow.entities import Metric, Param

if TYPE_CHECKING:
    import keras

RUN_FILES = "report.html", MODEL_CARD_FILE, "recipe.yaml", "history.csv", RESULT_FILE
KEY_TAG, DIRECTORY_TAG, FAILURE_TAG = "kerasrecipes.key", "kerasrecipes.directory", "kerasrecipes.failure"
MAX_VALUE_LENGTH = 6000  # MLflow's limit for a parameter


@dataclass
class Connection:
    client: mlflow.MlflowClient
    experiment_id: str
    has_started: bool = False  # whether the command's top-level run exists
    has_failed: bool = False

    @contextmanager
    def handle_errors(self) -> Iterator[None]:
        """Raise InputError before the command's work starts. Afterwards, report the error and let the work go on."""
        try:
            with disable_logs_and_telemetry():
                yield
        except Exception as error:  # each store and artifact repository has its own exception types
            if not self.has_started:
                raise _create_connection_error(error) from None
            self.has_failed = True
            log_info(f"MLflow tracking stopped: {_describe_error(error)}. Repeat the command later to log the rest.")


@dataclass
class MlflowTracker(Tracker):
    connection: Connection
    run_id: str | None
    logged: dict[str, dict[int, float]] = field(default_factory=dict)  # by metric name, then by step
    logs_epochs: bool = True
    failure: str | None = None
    has_new_metrics: bool = False

    @contextmanager
    def start_run(
        self, name: str, directory: Path, parameters: Mapping[str, Any], *, resume: bool = True
    ) -> Iterator[Tracker]:
        connection, client, child = self.connection, self.connection.client, None
        if not connection.has_failed:
            with connection.handle_errors():
                child, end_time = self._open_child(name, directory, dict(_flatten_parameters(parameters)), resume)
        if child is None:
            yield Tracker()
            return
        if not connection.has_started:
            log_info(f"Tracking in MLflow run {child.run_id} of experiment {connection.experiment_id}.")
        connection.has_started, status = True, "KILLED"
        try:
            yield child
            status = "FINISHED"
        except Exception as error:
            child.mark_failed(_describe_error(error))
            raise
        finally:
            if not connection.has_failed:
                with connection.handle_errors():
                    if child.failure:
                        client.set_tag(child.run_id, FAILURE_TAG, _format_text(child.failure))
                    status = "FAILED" if child.failure else status
                    client.set_terminated(child.run_id, status, None if child.has_new_metrics else end_time)

    def _open_child(
        self, name: str, directory: Path, parameters: dict[str, str], resume: bool
    ) -> tuple["MlflowTracker", int | None]:
        """Create or reopen a nested run, and return it with the time at which it last ended."""
        client, experiment_id = self.connection.client, self.connection.experiment_id
        name, path = _format_text(name), _format_text(str(directory.resolve()))
        key = hashlib.sha256(json.dumps([self.run_id, name, path, parameters], sort_keys=True).encode()).hexdigest()
        matches = client.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{key}'", max_results=1) if resume else []
        if matches:
            run = matches[0]  # the latest
            client.update_run(run.info.run_id, "RUNNING")
            if FAILURE_TAG in run.data.tags:
                client.delete_tag(run.info.run_id, FAILURE_TAG)
        else:
            tags = {KEY_TAG: key, DIRECTORY_TAG: path} | ({"mlflow.parentRunId": self.run_id} if self.run_id else {})
            run = client.create_run(experiment_id, tags=tags, run_name=name)
        run_id = run.info.run_id
        client.log_batch(run_id, params=[Param(*item) for item in parameters.items() if item[0] not in run.data.params])
        logged = {
            metric: {entry.step: entry.value for entry in client.get_metric_history(run_id, metric)}
            for metric in run.data.metrics
        }
        # After an untracked attempt, the number of earlier epochs is unknown until history.csv is written.
        return MlflowTracker(self.connection, run_id, logged, bool(matches) or not resume), run.info.end_time

    def create_callbacks(self) -> list["keras.callbacks.Callback"]:
        from kerasrecipes.tracking.epoch_logger import EpochLogger

        logged_phases = [int(phase) for phase in self.logged.get("phase", {}).values()]
        return [EpochLogger(self, logged_phases)] if self.logs_epochs else []

    def log_metrics(self, metrics_by_step: Mapping[int, Mapping[str, float]]) -> None:
        if self.connection.has_failed:
            return
        with self.connection.handle_errors():
            timestamp = round(time.time() * 1000)
            entries = [
                Metric(_format_key(name), float(value), timestamp, step)
                for step, metrics in metrics_by_step.items()
                for name, value in metrics.items()
                if step not in self.logged.get(_format_key(name), ())
            ]
            self.connection.client.log_batch(self.run_id, entries)
            for entry in entries:
                self.logged.setdefault(entry.key, {})[entry.step] = entry.value
                self.has_new_metrics = True

    def log_files(self, directory: Path, *names: str) -> None:
        if self.connection.has_failed:
            return
        with self.connection.handle_errors():
            for path in filter(Path.is_file, (directory / name for name in names)):
                self.connection.client.log_artifact(self.run_id, str(path))

    def log_run(self, run: Run) -> None:
        result = run.result
        final_metrics = {"total_seconds": result.seconds}
        for name, value in result:
            final_metrics |= flatten_score(value, f"{name}_") if isinstance(value, Metrics) else {}
        self.log_metrics(_read_curves(run) | {0: final_metrics})
        self.log_files(run.folder, *RUN_FILES)

    def mark_failed(self, reason: str) -> None:
        self.failure = reason


def connect_mlflow() -> MlflowTracker:
    """Connect to MLflow's current store and experiment. Runs nest in the active MLflow run, if there is one."""
    try:
        with disable_logs_and_telemetry():
            client, parent = mlflow.MlflowClient(), mlflow.active_run()
            # No public function returns the experiment that `set_experiment` or the environment selects.
            experiment_id = parent.info.experiment_id if parent else mlflow.tracking.fluent._get_experiment_id()
    except Exception as error:
        raise _create_connection_error(error) from None
    return MlflowTracker(Connection(client, experiment_id), parent.info.run_id if parent else None)


def _read_curves(run: Run) -> dict[int, dict[str, float]]:
    path = run.folder / "history.csv"
    phase_numbers = {name: number for number, name in enumerate(run.spec.recipe.get("phases", ()), 1)}
    return {
        step: {name: float(value) for name, value in row.items() if value and name not in ("phase", "epoch")}
        | {"phase": phase_numbers.get(row["phase"], 1)}
        for step, row in enumerate(read_csv(path) if path.is_file() else (), 1)
    }


def _flatten_parameters(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield dotted keys. A mapping with other keys than identifiers, such as class names, stays one JSON value."""
    for key, value in values.items():
        if isinstance(value, dict) and all(str(name).replace("-", "_").isidentifier() for name in value):
            yield from _flatten_parameters(value, f"{prefix}{key}.")
        else:
            yield _format_key(f"{prefix}{key}"), _format_text(format_value(value))


def _format_key(name: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", name)


def _format_text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()[:MAX_VALUE_LENGTH]  # a path may not be UTF-8


def _describe_error(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _create_connection_error(error: Exception) -> InputError:
    return InputError(f"Can't log to MLflow: {_describe_error(error)}. Check MLFLOW_TRACKING_URI and the experiment.")
