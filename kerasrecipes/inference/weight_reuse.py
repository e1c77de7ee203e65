"""Reuse the weights of a stored run that differs only in its `decision`, instead of training."""

import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kerasrecipes.errors import InputError
from kerasrecipes.inference.litert_copy import compute_checksums
from kerasrecipes.inference.predictor import Run, is_complete
from kerasrecipes.models.graph import finalize_layers
from kerasrecipes.run_spec import diff_run_specs
from kerasrecipes.storage.metrics import Score
from kerasrecipes.storage.output_directory import list_run_directories
from kerasrecipes.storage.record import OUT_OF_FOLD_FILE, RunSpec, read_run_spec
from kerasrecipes.system.csv_io import read_csv
from kerasrecipes.system.progress import log_info
from kerasrecipes.training.records import EpochRecord, OutOfFold, TrainingOutcome
from kerasrecipes.training.session import TrainingSession


def find_run_with_same_weights(expected: RunSpec, directory: Path, name: str) -> Run | None:
    """Search the siblings of `directory` and runs/NAME. A run with the same decision is a repeat, which trains."""
    for candidate in _list_candidates(directory, name):
        with suppress(InputError, OSError):
            stored = read_run_spec(candidate) if is_complete(candidate) else None
            if not stored or stored.recipe.get("decision") == expected.recipe.get("decision"):
                continue
            is_equal = diff_run_specs(_remove_decision(stored), _remove_decision(expected)) == []
            if is_equal and stored.model == expected.model and _is_reusable(run := Run(candidate, stored)):
                return run
    return None


def _list_candidates(directory: Path, name: str) -> Iterator[Path]:
    with suppress(OSError):
        yield from sorted(directory.parent.iterdir())
    yield from list_run_directories(name)


def _remove_decision(spec: RunSpec) -> RunSpec:
    return spec.model_copy(update={"recipe": spec.recipe | {"decision": None}})


def _is_reusable(run: Run) -> bool:
    """Return whether the run trained without callbacks, has every required file, and its model is unmodified."""
    if (result := run.result).callbacks:
        return False
    # Before format 3, each fold's epoch was chosen on the images that its out-of-fold logits are for.
    if result.cross_validation and (result.format < 3 or not zipfile.is_zipfile(run.folder / OUT_OF_FOLD_FILE)):
        return False
    if result.code:
        run.load_model()  # raises if a custom layer's output has changed
    return (run.folder / "history.csv").is_file() and result.litert in (None, compute_checksums(run.folder))


def restore_training(run: Run, session: TrainingSession) -> None:
    """Give `session` the weights of `run`, with its temperature built in, and its training records."""
    log_info(f"Only the decision differs from {run.folder}, so its weights are used.")
    session.network.model.set_weights(run.load_model().get_weights())
    finalize_layers(session.network.model.layers)
    history = list(map(_parse_epoch, read_csv(run.folder / "history.csv")))
    out_of_fold = OutOfFold.load(run.folder / OUT_OF_FOLD_FILE) if run.result.cross_validation else None
    session.outcome = TrainingOutcome(run.result.phases, history, run.result.kept_phase, out_of_fold=out_of_fold)
    session.temperature = run.result.temperature


def _parse_epoch(row: dict[str, str]) -> EpochRecord:
    metrics = {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_") and value}
    return EpochRecord.model_validate(row | {"validation": Score.model_validate(metrics) if metrics else None})
