"""Predict with an .onnx or .tflite export, without Keras or TensorFlow."""

import importlib.util
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from kerasrecipes.data.dataset import Example
from kerasrecipes.data.prediction_tables import TableOptions
from kerasrecipes.errors import InputError
from kerasrecipes.features.cached_inference import CachedModel
from kerasrecipes.features.runtime import Engine, open_litert_engine
from kerasrecipes.inference.base import Outputs, Predictor
from kerasrecipes.inference.export_sidecar import get_sidecar_path, read_sidecar
from kerasrecipes.inference.onnx_engine import OnnxEngine
from kerasrecipes.models.layer_names import DECISION, DISTANCE, PROBABILITIES
from kerasrecipes.storage.record import ImageFormat
from kerasrecipes.tasks.task import Task

_OUTPUT_NAMES = PROBABILITIES, DECISION, DISTANCE  # an export has the first one, two or three


class ExportedModel(Predictor):
    needs_digests = False

    def __init__(self, path: Path) -> None:
        self.path, self._sidecar = path, read_sidecar(path)
        self._content = path.read_bytes()  # engines open lazily, and the file may be replaced before then
        self._engines: dict[bool, Engine] = {}

    def __repr__(self) -> str:
        return f"The export {self.path}: {self.task.output_description.lower()}"

    def __fspath__(self) -> str:
        """Let a function that needs a run reject this object as it does the path."""
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def task(self) -> Task:
        return self._sidecar.restore_task()

    @cached_property
    def image_format(self) -> ImageFormat:
        return self._sidecar.format

    @property
    def table_defaults(self) -> TableOptions:
        return self._sidecar.table

    def get_engine(self, image_count: int) -> Engine:
        if (many := image_count > 1) not in self._engines:
            self._engines[many] = self._open_engine(many)
        return self._engines[many]

    def _iterate_outputs(self, examples: Sequence[Example], cache: bool) -> Iterator[Outputs | InputError]:
        rows = CachedModel(self.image_format, self.get_engine(len(examples))).iter_rows(examples, cache=False)
        return (row if isinstance(row, InputError) else dict(zip(_OUTPUT_NAMES, row, strict=False)) for row in rows)

    def _compute_distance(self, outputs: Outputs) -> float:
        return outputs[DISTANCE][0]

    def _open_engine(self, many: bool) -> Engine:
        """Open the model, and check on a blank image that the sidecar describes it."""
        is_onnx = self._content[4:8] != b"TFL3"  # the identifier of a LiteRT flatbuffer
        if not importlib.util.find_spec(module := "onnxruntime" if is_onnx else "ai_edge_litert"):
            raise InputError(f"{self.path} needs another package: pip install {module.replace('_', '-')}")
        try:
            engine = (OnnxEngine if is_onnx else open_litert_engine)(self._content, many=many)
            outputs = engine(np.zeros((1, *self.image_format.image_size, 3), np.uint8))
        except Exception as error:  # the runtimes' exceptions have no common base class
            raise InputError(
                f"{self.path} is damaged, or {get_sidecar_path(self.path)} belongs to another export: "
                f"{' '.join(str(error).split())[:300]}"
            ) from None
        actual = [output.shape[1:] for output in outputs]
        expected = [(len(self.classes),)] * (2 if self._sidecar.decision else 1)
        expected += [(1,)] * (self.task.max_distance is not None)
        if actual != expected:
            raise InputError(
                f"{get_sidecar_path(self.path)} belongs to another export: it describes outputs of the shapes "
                f"{expected}, but {self.path} has {actual}."
            )
        return engine
