"""Write a run directory."""

import json
import platform
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path

import keras
import numpy as np
from pydantic import BaseModel

from kerasrecipes.backends import get_backend
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.pixel_loader import load_pixels
from kerasrecipes.data.splits.inheritance import write_splits
from kerasrecipes.data.splits.stored_signatures import write_signatures
from kerasrecipes.errors import KerasRecipesError
from kerasrecipes.features.extractor import FeatureExtractor
from kerasrecipes.features.runtime import open_litert_engine
from kerasrecipes.inference.litert_copy import LITERT_MODEL_FILE, write_litert_copy
from kerasrecipes.metrics.drift import REFERENCE_FILE
from kerasrecipes.metrics.group_pooling import pool_predictions
from kerasrecipes.metrics.scores import (
    SplitPredictions,
    compute_cross_validation,
    compute_metrics,
    get_constant_prediction_warning,
)
from kerasrecipes.models.builder import Network
from kerasrecipes.models.saved_model import compute_probe_logits, load_model, predict_eagerly
from kerasrecipes.recipe.document import dump_yaml
from kerasrecipes.recipe.schema import SplitName
from kerasrecipes.reports.model_card import write_model_card
from kerasrecipes.reports.prediction_tables import write_prediction_tables
from kerasrecipes.reports.run_report import write_run_report
from kerasrecipes.storage.metrics import Metrics
from kerasrecipes.storage.output_directory import SPEC_FILE, WORK_DIRECTORY
from kerasrecipes.storage.record import (
    EMBEDDINGS_FILE,
    MODEL_FILE,
    OUT_OF_FOLD_FILE,
    RESULT_FILE,
    FittedDecision,
    FrozenCut,
    Result,
    RunSpec,
    read_run_spec,
)
from kerasrecipes.system.atomic_io import write_atomically, write_text
from kerasrecipes.system.csv_io import write_csv
from kerasrecipes.system.hardware import get_core_count, get_cpu_name, get_worker_count
from kerasrecipes.training.checkpoint import rename_checkpoints
from kerasrecipes.training.evaluation import Evaluation
from kerasrecipes.training.records import EpochRecord
from kerasrecipes.training.session import TrainingSession

VERIFICATION_IMAGE_COUNT = 2
PROBABILITY_TOLERANCE = 2e-3


@contextmanager
def mark_unfinished(directory: Path, spec: RunSpec, session: TrainingSession) -> Iterator[None]:
    """Record which run `directory` holds. If the block stops after some training, save the best model so far."""

    def get_checkpoint_mtimes() -> dict[Path, int]:
        return {path: path.stat().st_mtime_ns for path in (directory / WORK_DIRECTORY).glob("*.npz")}

    if read_run_spec(directory) and not session.recipe.data.split.folds:
        rename_checkpoints(directory / WORK_DIRECTORY, session.recipe, session.dataset)
    (directory / WORK_DIRECTORY).mkdir(exist_ok=True)
    _write_json(directory / SPEC_FILE, spec)
    (directory / RESULT_FILE).unlink(missing_ok=True)  # exists only if model.keras was lost
    initial_mtimes = get_checkpoint_mtimes()
    try:
        yield
    except BaseException:
        if get_checkpoint_mtimes() != initial_mtimes:  # or else the weights may not even be restored yet
            with suppress(OSError):  # the first failure is the one to report
                _write_model(directory, session.network.model)
        raise


def save_run(
    directory: Path, spec: RunSpec, session: TrainingSession, evaluation: Evaluation, weights_from: Path | None = None
) -> None:
    """Write every file of a finished run. result.json is written last, so its presence marks the run as complete."""
    recipe, dataset, network = session.recipe, session.dataset, session.network
    features, outcome = session.features, session.outcome
    task, predictions, out_of_fold = evaluation.task, evaluation.answers, evaluation.out_of_fold
    _write_model(directory, network.model)
    saved_model = load_model(directory / MODEL_FILE)
    litert, frozen = write_litert_copy(directory, saved_model, _get_frozen_cut(features))
    _verify_saved_model(
        saved_model, directory / LITERT_MODEL_FILE if litert else None, network, dataset, spec, predictions
    )
    _write_tables(directory, dataset, outcome.history, predictions)
    if evaluation.ood_detector:
        evaluation.ood_detector.save(directory / EMBEDDINGS_FILE)
    if out_of_fold:
        out_of_fold.save(directory / OUT_OF_FOLD_FILE)
    if evaluation.drift_reference:
        evaluation.drift_reference.save(directory / REFERENCE_FILE)
    metrics = {split: compute_metrics(scored) for split, scored in predictions.items()}
    group_metrics = {
        split: compute_metrics(pool_predictions(scored)) for split, scored in predictions.items() if task.group_pooling
    }
    backend, decision = get_backend(), FittedDecision.model_validate(task, from_attributes=True)
    best_epochs = out_of_fold.best_epochs.tolist() if out_of_fold else None
    packages = {name: metadata.version(name) for name in ("kerasrecipes", "keras", "numpy", "pillow")}
    result = Result(
        **dict(spec),
        date=datetime.now().astimezone().isoformat(timespec="seconds"),
        folder=str(directory.resolve()),
        probe=compute_probe_logits(saved_model) if spec.code else None,
        skipped=list(dataset.skipped),
        grouping_details=list(dataset.grouping_details),
        notes=[*dataset.notes, *evaluation.notes],
        seconds=round(outcome.resumed_seconds + time.perf_counter() - session.start_time, 2),
        features_computed=features.computed_count,
        features_reused=features.reused_count,
        approximate_confidences=sum(len(scored.approximate) for scored in predictions.values()),
        litert=litert,
        frozen=frozen,
        runtimes=sorted(features.runtimes),
        temperature=task.temperature,
        thresholds=task.thresholds,
        target=task.target,
        limits=task.limits,
        margin=task.margin,
        decision=None if decision == FittedDecision() else decision,
        callbacks=outcome.callbacks,
        weights_from=str(weights_from.resolve()) if weights_from else None,
        warning=get_constant_prediction_warning(list(predictions.values())),
        kept_phase=outcome.kept_phase,
        phases=outcome.phases,
        validation=metrics.get("validation"),
        validation_split=_compute_validation_split_metrics(predictions["validation"]) if out_of_fold else None,
        cross_validation=compute_cross_validation(predictions["validation"], best_epochs) if best_epochs else None,
        test=metrics.get("test"),
        test_without_leaks=_compute_metrics_without_leaks(predictions.get("test"), dataset),
        group_validation=group_metrics.get("validation"),
        group_test=group_metrics.get("test"),
        versions={"python": platform.python_version(), **packages, backend.name: backend.version},
        hardware={
            "system": f"{platform.system()} {platform.machine()}",
            "processor": get_cpu_name(),
            "cores": get_core_count(),
            "devices": list(keras.distribution.list_devices()),
            "workers": get_worker_count(),
        },
    )
    write_run_report(directory, recipe, dataset, network, result, predictions)
    write_model_card(directory, recipe, dataset, result)
    write_text(directory / "recipe.yaml", dump_yaml(result.pin_revision().recipe))
    _write_json(directory / RESULT_FILE, result)
    shutil.rmtree(directory / WORK_DIRECTORY, ignore_errors=True)


def _get_frozen_cut(features: FeatureExtractor) -> FrozenCut | None:
    if not features.frozen_cut:
        return None
    cut, fingerprint = features.frozen_cut
    return FrozenCut(layer=cut.name, shape=cut.row_type.shape, fingerprint=fingerprint)


def _compute_metrics_without_leaks(test: SplitPredictions | None, dataset: Dataset) -> Metrics | None:
    rows = [row for row, example in enumerate(test.examples if test else ()) if example.digest not in dataset.leaked]
    return compute_metrics(test.select_rows(rows)) if test and dataset.leaked and rows else None


def _compute_validation_split_metrics(out_of_fold: SplitPredictions) -> Metrics | None:
    rows = [row for row, example in enumerate(out_of_fold.examples) if example.split == "validation"]
    return compute_metrics(out_of_fold.select_rows(rows)) if rows else None


def _write_json(path: Path, record: BaseModel) -> None:
    write_text(path, json.dumps(record.model_dump(), indent=2) + "\n")


def _write_model(directory: Path, model: keras.Model) -> None:
    for layer in model.layers:
        layer.trainable = True  # the file should not depend on which phase ran last
    with write_atomically(directory / MODEL_FILE) as partial_path:
        model.save(partial_path)


def _verify_saved_model(
    saved_model: keras.Model,
    litert_path: Path | None,
    network: Network,
    dataset: Dataset,
    spec: RunSpec,
    predictions: Mapping[SplitName, SplitPredictions],
) -> None:
    """Check that the saved files reproduce the reported predictions or, without any, the in-memory model's."""
    scored = next((scored for scored in predictions.values() if scored.folds is None), None)
    examples, approximate = (scored.examples, scored.approximate) if scored else (dataset.examples, frozenset())
    indices = [index for index in range(len(examples)) if index not in approximate][:VERIFICATION_IMAGE_COUNT]
    pixels = load_pixels([examples[index] for index in indices], spec.model.format)
    expected = scored.probabilities[indices] if scored else predict_eagerly(network.model, pixels)
    actual = [predict_eagerly(saved_model, pixels)]
    actual += open_litert_engine(litert_path, many=False)(pixels)[:1] if litert_path else []
    difference = np.max([network.task.compute_max_difference(outputs, expected) for outputs in actual])
    if not difference <= PROBABILITY_TOLERANCE:  # also true for NaN
        raise KerasRecipesError(
            f"The saved model differs from the one that was scored: a probability is off by {difference:.2g}. A custom "
            "layer must keep all its state in its weights and `get_config`, and be deterministic at inference."
        )


def _write_tables(
    directory: Path, dataset: Dataset, history: Sequence[EpochRecord], predictions: Mapping[SplitName, SplitPredictions]
) -> None:
    write_splits(directory, dataset)
    write_signatures(directory, dataset)
    rows = list(map(_format_history_row, history))
    # Epochs resumed from an older format have fewer metrics, and a model from `Built.save_run` has no epochs.
    columns = max((list(row) for row in rows), key=len, default=["phase", "epoch"])
    write_csv(directory / "history.csv", columns, ([row.get(name) for name in columns] for row in rows))
    write_prediction_tables(directory, predictions)


def _format_history_row(epoch: EpochRecord) -> dict[str, object]:
    base_metrics = ["loss", *(["mean_absolute_error"] if epoch.accuracy is None else ["accuracy", "balanced_accuracy"])]
    metrics = dict.fromkeys(base_metrics, "") | (epoch.validation.measures if epoch.validation else {})
    return {
        **epoch.model_dump(include={"phase", "epoch", *base_metrics}),
        **{f"val_{name}": value for name, value in metrics.items()},
        "learning_rate": epoch.learning_rate,
        "seconds": round(epoch.seconds, 3),
    }
