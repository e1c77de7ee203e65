"""Export a run: convert it to a staged file, check that file in its own runtime, and move it to `out`."""

import importlib.util
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from kerasrecipes.backends import get_backend
from kerasrecipes.backends.defaults import import_keras, use_keras_defaults
from kerasrecipes.commands.export.calibration_sample import select_examples
from kerasrecipes.commands.export.decision_outputs import add_decision_outputs
from kerasrecipes.commands.export.formats import LITERT, ONNX, SAVED_MODEL
from kerasrecipes.commands.export.verification import ExportChecker, Measurement, wrap_library_errors
from kerasrecipes.data.pixel_loader import DRAFT_MARGIN
from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.inference.export_sidecar import get_sidecar_path
from kerasrecipes.inference.predictor import Run, load
from kerasrecipes.models import layer_names
from kerasrecipes.system.atomic_io import PARTIAL_PREFIX, PathLike, rename_exclusively, write_text
from kerasrecipes.system.progress import log_info

FORMATS = {"onnx": ONNX, "litert": LITERT, "saved_model": SAVED_MODEL}


@dataclass(frozen=True, repr=False)
class Export:
    path: Path
    description: Path
    images: int  # on which it was checked
    difference: float  # the largest between a probability of the float32 export and the run's
    original: Measurement
    quantized: Measurement | None
    agreement: float  # the fraction of the images for which the file gives the run's label

    def __repr__(self) -> str:
        lines = [f"In float32 it is within {self.difference:.1g} of the run.", str(self.original)]
        if self.quantized:
            lines.append(f"{self.quantized}; the run's label for {self.agreement:.1%} of {self.images:,} images")
        return "\n".join([*lines, f"Saved {self.path} and {self.description}"])


def export(
    run: Run | PathLike,
    format: Literal["onnx", "litert", "saved_model"] | None = None,
    out: PathLike | None = None,
    *,
    quantize: Literal["float16", "int8"] | None = None,
    images: PathLike | None = None,
) -> Export:
    """Write the run's model to `out`, and its classes and resizing to `out` + ".json". It overwrites nothing.

    `format` defaults to what the suffix of `out` implies, or else ONNX, and `out` to the run's name in the working
    directory. `images` is a directory to check on, for when the run's own data has moved.
    """
    run = run if isinstance(run, Run) else load(run)
    format_name = _resolve_format_name(format, out)
    export_format = FORMATS[format_name]
    _validate_options(format_name, quantize)
    path = Path(out if out is not None else run.name + (export_format.suffix or f"-{format_name}"))
    sidecar_path = get_sidecar_path(path)
    for target in (path, sidecar_path):
        if os.path.lexists(target):
            raise _create_exists_error(target)
    sidecar_text = json.dumps(_describe_export(run, format_name, quantize or "float32"), indent=2) + "\n"
    examples = select_examples(run, images, quantize=bool(quantize))
    run = replace(run)  # without any change that the user made to `run.model`
    with _create_staging_directories(path) as (staging_directory, converter_directory), use_keras_defaults():
        model_path = converter_directory / f"float32{export_format.suffix}"
        model = add_decision_outputs(run)
        labels = {name: [name] if name == layer_names.DISTANCE else run.classes for name in model.output_names}
        checker = ExportChecker(run, model, export_format, examples)
        with _report_conversion(format_name):
            export_format.write(model, model_path)
            if export_format.write_labels and not quantize:
                export_format.write_labels(model_path, labels)
        original, float32_outputs = checker.evaluate_export(model_path, "float32")
        difference, quantized, agreement = checker.validate_float32(float32_outputs), None, 1.0
        if quantize and export_format.quantize:
            float32_path, model_path = model_path, model_path.with_stem(quantize)
            with _report_conversion(f"{format_name} in {quantize}"):
                export_format.quantize(model, float32_path, quantize, checker.stream_calibration(), model_path)
                if export_format.write_labels:
                    export_format.write_labels(model_path, labels)
            quantized, outputs = checker.evaluate_export(model_path, quantize)
            agreement = checker.validate_quantized(model_path, outputs, float32_outputs, quantize)
        write_text(staging_directory / "sidecar", sidecar_text)
        shutil.move(model_path, staging_directory / "model")
        _publish_export(staging_directory, path, sidecar_path)
    return Export(path, sidecar_path, len(examples.sample), difference, original, quantized, agreement)


def _resolve_format_name(format: str | None, out: PathLike | None) -> str:
    by_suffix = {export_format.suffix: name for name, export_format in FORMATS.items() if export_format.suffix}
    implied = by_suffix.get(Path(out or "").suffix.lower())
    name = (format or implied or "onnx").lower()
    if name not in FORMATS:
        raise InputError(
            f'Expected a format among {", ".join(FORMATS)}, found "{format}".{suggest_spelling(name, FORMATS)}'
        )
    if implied and implied != name:
        raise InputError(f"The suffix of --out {out} implies {implied}, but --format is {name}.")
    return name


def _validate_options(format_name: str, quantize: str | None) -> None:
    export_format = FORMATS[format_name]
    if quantize not in (None, "float16", "int8"):
        raise InputError(f'Expected float16 or int8 to quantize to, found "{quantize}".')
    if quantize and not export_format.quantize:
        supported = " and ".join(name for name, other in FORMATS.items() if other.quantize)
        raise InputError(f"{format_name} can't be quantized; {supported} can.")
    if missing := [module for module in export_format.modules if not importlib.util.find_spec(module)]:
        raise InputError(f"Exporting to {format_name} needs more packages: pip install {' '.join(missing)}")
    import_keras()
    if not get_backend().supports_tensorflow_tools:
        raise InputError("Exporting needs KERAS_BACKEND=tensorflow. A run from any backend can be exported there.")


def _create_exists_error(path: Path) -> InputError:
    return InputError(f"{path} already exists. Delete it, or choose another --out. Nothing was written.")


@contextmanager
def _create_staging_directories(path: Path) -> Iterator[tuple[Path, Path]]:
    """Yield a temporary directory on the file system of `path`, and one in which the converters can work.

    Their native code fails on a path that is not UTF-8, and parts of it on Windows on any that is not ASCII. Under such
    a `path`, they work in the system's temporary directory.
    """
    parent = next(directory for directory in path.absolute().parents if directory.exists())
    try:
        staging = tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=parent)
    except OSError as error:
        raise InputError(f"Can't write to {parent}: {error.strerror}. Choose another --out.") from None
    with (
        staging as directory,
        tempfile.TemporaryDirectory(dir=directory if directory.isascii() else None) as scratch,
    ):
        yield Path(directory), Path(scratch)


def _publish_export(staging_directory: Path, path: Path, sidecar_path: Path) -> None:
    """Move both staged files to their paths, or neither if either path was created after the export began."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as rollback:
        for name, target in (("sidecar", sidecar_path), ("model", path)):
            try:
                rename_exclusively(staging_directory / name, target)
            except FileExistsError:
                raise _create_exists_error(target) from None
            rollback.callback(target.rename, staging_directory / name)
        rollback.pop_all()


@contextmanager
def _report_conversion(target: str) -> Iterator[None]:
    log_info(f"Converting to {target}.")
    with wrap_library_errors(f"The model can't be converted to {target}"):
        yield


def _describe_export(run: Run, format_name: str, precision: str) -> dict[str, Any]:
    model_info, task, table = run.result.model, run.task, run.table_defaults.model_dump(exclude_none=True)
    return {
        "classes": run.classes,
        **model_info.format.model_dump(),
        "interpolation": model_info.interpolation,
        "jpeg_draft_side": DRAFT_MARGIN * max(model_info.image_size),
        "input": {
            "name": layer_names.PIXELS,
            "type": "float32",
            "shape": [FORMATS[format_name].batch_size, *model_info.image_size, 3],
            "values": "RGB, 0 to 255",
        },
        **task.export_metadata,
        **({"label_separator": task.separator} if task.separator else {}),
        **({"decision": run.result.decision.model_dump()} if run.result.decision else {}),
        **({"table": table} if table else {}),
        "format": format_name,
        "precision": precision,
    }
