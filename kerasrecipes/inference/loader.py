"""Open a run or an export by its path."""

from pathlib import Path

from kerasrecipes.errors import InputError
from kerasrecipes.inference import predictor
from kerasrecipes.inference.exported_model import ExportedModel
from kerasrecipes.system.atomic_io import PathLike


def load(folder: PathLike) -> predictor.Run | ExportedModel:
    """Open the run in `folder`, or the .onnx or .tflite export at that path.

    An interrupted run can predict with its best weights so far.
    """
    path = Path(folder)
    if predictor.is_export(path):
        return ExportedModel(path)
    if (path / "saved_model.pb").is_file():
        raise InputError(f"{path} is a SavedModel. Expected a run, or an export with --format onnx or litert.")
    return predictor.load(path)
