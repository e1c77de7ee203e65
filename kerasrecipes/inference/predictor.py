"""Load a stored run and predict with it."""

import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.prediction_inputs import Images
from kerasrecipes.data.prediction_tables import TableOptions, get_training_table_options
from kerasrecipes.errors import InputError
from kerasrecipes.features.cached_inference import CachedModel
from kerasrecipes.features.runtime import Engine
from kerasrecipes.inference.base import Outputs, Predictor
from kerasrecipes.inference.engines import MIN_IMAGES_FOR_GPU, open_cached_model
from kerasrecipes.inference.export_sidecar import get_sidecar_path
from kerasrecipes.metrics.out_of_distribution import OutOfDistributionDetector
from kerasrecipes.models.saved_model import compute_probe_logits, load_model
from kerasrecipes.reports.summary import format_summary
from kerasrecipes.run_spec import diff_run_specs
from kerasrecipes.storage.record import (
    EMBEDDINGS_FILE,
    MODEL_FILE,
    RESULT_FILE,
    ImageFormat,
    Result,
    RunSpec,
    read_run_spec,
)
from kerasrecipes.system.atomic_io import PathLike
from kerasrecipes.system.hardware import get_worker_count
from kerasrecipes.system.progress import log_info
from kerasrecipes.tasks import restore_task
from kerasrecipes.tasks.task import Task

if TYPE_CHECKING:
    import keras

OUTPUT_NAMES = "probabilities", "embedding", "attention"
EXPORT_SUFFIXES = ".onnx", ".tflite"


@dataclass(frozen=True, repr=False)
class Run(Predictor):
    needs_digests = True

    folder: Path
    spec: RunSpec
    _cached_models: dict[float, CachedModel] = field(default_factory=dict, init=False, compare=False)

    def __repr__(self) -> str:
        return format_summary(self.result, self.folder) if self.finished else f"The unfinished run in {self.folder}"

    @property
    def finished(self) -> bool:
        return isinstance(self.spec, Result)

    @property
    def result(self) -> Result:
        if not isinstance(self.spec, Result):
            raise InputError(f"The run in {self.folder} is unfinished. Give its command again to resume it.")
        return self.spec

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def image_format(self) -> ImageFormat:
        return self.spec.model.format

    @property
    def table_defaults(self) -> TableOptions:
        return get_training_table_options(self.spec)

    @cached_property
    def model(self) -> "keras.Model":
        """Maps RGB pixels in [0, 255] to probabilities. Modifying it does not affect `predict`, which uses the file."""
        return self.load_model()

    def load_model(self) -> "keras.Model":
        with self._reject_if_replaced():
            model = load_model(self.folder / MODEL_FILE)
        expected = self.result.probe if self.finished else None
        if expected and not np.allclose(compute_probe_logits(model), expected, rtol=1e-2, atol=1e-3):
            raise InputError(
                f"The model in {self.folder} gives other logits than when it was trained. Register the version of "
                f"{', '.join(self.spec.code)} that it was trained with, or train it again."
            )
        return model

    @cached_property
    def task(self) -> Task:
        return restore_task(self.spec)

    def embed(self, images: Images, *, cache: bool = True) -> np.ndarray:
        """Return a float32 embedding for each image, as rows. An unreadable image's row is all NaN."""
        examples, embeddings = self.create_examples(images), None
        for index, outputs in enumerate(self.try_predict_examples(examples, cache=cache)):
            if isinstance(outputs, InputError):
                log_info(f"Row {index} is NaN: {outputs}")
                continue
            if embeddings is None:
                embeddings = np.full((len(examples), outputs["embedding"].size), np.nan, np.float32)
            embeddings[index] = outputs["embedding"].ravel()
        if embeddings is None:  # only running the model gives the embedding size
            return np.full((len(examples), self.embed(np.zeros((1, 1), np.uint8)).size), np.nan, np.float32)
        return embeddings

    @cached_property
    def ood_detector(self) -> OutOfDistributionDetector | None:
        if self.task.max_distance is None:
            return None
        with self._reject_if_replaced():
            return OutOfDistributionDetector.load(self.folder / EMBEDDINGS_FILE)

    def _compute_distance(self, outputs: Outputs) -> float:
        assert self.ood_detector
        return self.ood_detector.compute_distances(outputs["embedding"][None])[0]

    def _iterate_outputs(self, examples: Sequence[Example], cache: bool) -> Iterator[Outputs | InputError]:
        rows = self._get_cached_model(len(examples)).iter_rows(examples, cache)
        return (row if isinstance(row, InputError) else dict(zip(OUTPUT_NAMES, row, strict=False)) for row in rows)

    def get_engine(self, image_count: int) -> Engine:
        """Return an engine for about `image_count` images. Its first outputs are those in `OUTPUT_NAMES`."""
        return self._get_cached_model(image_count).engine

    def _get_cached_model(self, image_count: int) -> CachedModel:
        """Open the engines once for each size class, so that later calls start immediately."""
        size_class = next(limit for limit in (1, MIN_IMAGES_FOR_GPU, math.inf) if image_count <= limit)
        if size_class not in self._cached_models:
            with self._reject_if_replaced():
                cached_model = open_cached_model(self.folder, self.spec, self.load_model, image_count)
            if head := cached_model.head:  # its file is opened on first use
                cached_model = replace(
                    cached_model, head=replace(head, engine=cache(self._reject_if_replaced()(head.engine)))
                )
            self._cached_models[size_class] = cached_model
        return self._cached_models[size_class]

    @contextmanager
    def _reject_if_replaced(self) -> Iterator[None]:
        """Raise InputError unless the files that the block reads belong to this run.

        A search deletes result.json before it replaces best/ and writes it last, so a check after the read suffices.
        """
        try:
            yield
        finally:
            stored, keys = read_run_spec(self.folder), {"recipe", "date", "seconds"}
            if stored is None or stored.model_dump(include=keys) != self.spec.model_dump(include=keys):
                raise InputError(
                    f"The run in {self.folder} was replaced or removed after it was loaded. "
                    f"Call kerasrecipes.load({str(self.folder)!r}) again."
                )


def is_export(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() in EXPORT_SUFFIXES or get_sidecar_path(path).is_file())


def load(folder: PathLike) -> Run:
    """Open the run in `folder`. An interrupted one can predict with its best weights so far."""
    folder = Path(folder)
    if is_export(folder):
        raise InputError(f"Expected a run, got the export {folder}. Only `predict` and `serve` take an export.")
    spec = read_run_spec(folder)
    if spec is None:
        hint = f" Its winner is in {folder / 'best'}." if (folder / "best").is_dir() else ""
        cause = f"it has no {RESULT_FILE}" if folder.is_dir() else "there is no such folder"
        if folder.suffix.lower() in EXPORT_SUFFIXES and not folder.exists():
            raise InputError(f"{folder} does not exist.")
        raise InputError(f"{folder} is not a run: {cause}.{hint}")
    run = Run(folder, spec)
    if not zipfile.is_zipfile(folder / MODEL_FILE):
        problem = (
            f"{folder / MODEL_FILE} is incomplete"
            if (folder / MODEL_FILE).exists()
            else f"{folder} has no {MODEL_FILE}"
        )
        action = "retrain" if run.finished else "resume"
        raise InputError(f"{problem}. Give the run's command again to {action} it.")
    if not run.finished:
        log_info(f"The run in {folder} is unfinished; using the best weights that it had when it last stopped.")
    return run


def is_complete(directory: Path) -> bool:
    return (directory / RESULT_FILE).is_file() and zipfile.is_zipfile(directory / MODEL_FILE)


def diff_stored_run(expected: RunSpec, directory: Path) -> list[str] | None:
    """Like `diff_run_specs`, but also detect a custom layer whose output has changed."""
    differences = diff_run_specs(stored := read_run_spec(directory), expected)
    if stored and differences == [] and expected.code and is_complete(directory):
        try:
            Run(directory, stored).load_model()
        except InputError:
            return [f"what {', '.join(expected.code)} computes changed"]
    return differences


def run_on_all_machines(job: Callable[[PathLike | None], Run], out: PathLike | None) -> Run:
    """Call `job(out)`, distributed over any other workers that TF_CONFIG lists."""
    if get_worker_count() == 1:
        return job(out)
    with use_keras_defaults():
        from kerasrecipes.training.distribution import run_on_all_workers

    def run_and_serialize(output_directory: PathLike | None) -> list[Any]:
        return [str((run := job(output_directory)).folder), run.result.model_dump()]

    directory, result = run_on_all_workers(run_and_serialize, out)
    return Run(Path(directory), Result(**result))
