"""Run a staged export in its own runtime on real images, and compare its outputs with the run's."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kerasrecipes.commands.export.calibration_sample import FLOAT32_SAMPLE_SIZE, ExportExamples
from kerasrecipes.commands.export.formats import Format
from kerasrecipes.data.dataset import Example
from kerasrecipes.data.pixel_loader import stream_pixels
from kerasrecipes.errors import KerasRecipesError
from kerasrecipes.features.runtime import concatenate_outputs
from kerasrecipes.inference.predictor import Run
from kerasrecipes.metrics.scores import SplitPredictions
from kerasrecipes.models.layer_names import DECISION, DISTANCE
from kerasrecipes.storage.metrics import Score
from kerasrecipes.system.environment import suppress_native_logs
from kerasrecipes.system.progress import show_progress
from kerasrecipes.tasks.task import Task

if TYPE_CHECKING:
    import keras

Outputs = dict[str, np.ndarray]

BATCH_SIZE, CALIBRATION_BATCH_SIZE = 16, 4
TOLERANCE = 1e-3  # on any probability, or on a value in standard deviations of the labels
MIN_AGREEMENT = 0.9  # of a quantized model's labels with the run's


@dataclass(frozen=True)
class Measurement:
    precision: str
    bytes: int
    milliseconds: float  # for each image, in the format's runtime on this machine
    validation: Score | None  # measured only when quantizing

    def __str__(self) -> str:
        score = f", validation {self.validation.headline}" if self.validation else ""
        return f"{self.precision}: {self.bytes / 1e6:,.1f} MB, {self.milliseconds:.1f} ms an image{score}"


@contextmanager
def wrap_library_errors(message: str) -> Iterator[None]:
    """Raise a converter's or a runtime's exception, which can be pages long, as a short KerasRecipesError."""
    try:
        with suppress_native_logs():
            yield
    except (OSError, KerasRecipesError):
        raise
    except Exception as error:
        raise KerasRecipesError(f"{message}: {' '.join(str(error).split())[:400]}\nNothing was written.") from None


class ExportChecker:
    """Every `Outputs` has a row for each image of the sample, and then one for each edge case."""

    def __init__(self, run: Run, model: "keras.Model", export_format: Format, examples: ExportExamples) -> None:
        """`model` is the run's, with any outputs that its decision adds."""
        self.run, self.model, self.export_format, self.examples = run, model, export_format, examples

    def stream_calibration(self) -> Iterator[np.ndarray]:
        return self._stream_batches(self.examples.calibration, CALIBRATION_BATCH_SIZE)

    def evaluate_export(self, path: Path, precision: str) -> tuple[Measurement, Outputs]:
        message, task, sample = "The export does not run in its own runtime", self.run.task, self.examples.sample
        examples, batch_outputs, durations = [*sample, *self.examples.edge_cases], [], []
        with wrap_library_errors(message):
            predict = self.export_format.open(path, self.model.output_names)
        with show_progress(f"Checking {precision}", len(examples)) as advance:
            for pixels in self._stream_batches(examples):
                with wrap_library_errors(message):
                    start_time = time.perf_counter()
                    batch_outputs.append(predict(pixels))
                    durations.append((time.perf_counter() - start_time) / len(pixels))
                advance(len(pixels))
        outputs = dict(zip(self.model.output_names, concatenate_outputs(batch_outputs), strict=True))
        size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
        score = None
        if self.examples.is_scored:
            values, decisions = outputs[task.output][: len(sample)], _get_decisions(task, outputs)[: len(sample)]
            score = Score(**task.compute_score_fields(values, decisions, task.compute_targets(sample)))
        return Measurement(precision, size, 1000 * min(durations), score), outputs

    def validate_float32(self, outputs: Outputs) -> float:
        """Return the largest difference of `outputs` from model.keras in Keras, or raise if it exceeds `TOLERANCE`."""
        from kerasrecipes.features.engines import KerasEngine

        task, examples = self.run.task, self.examples.sample[:FLOAT32_SAMPLE_SIZE]
        actual = {name: values[: len(examples)] for name, values in outputs.items()}
        engine = KerasEngine(self.model.input, self.model.outputs, len(examples))
        keras_outputs = concatenate_outputs([engine(pixels) for pixels in self._stream_batches(examples)])
        expected = dict(zip(actual, keras_outputs, strict=True))
        if DECISION in actual:  # from the export's own values, because rounding may move one across a threshold
            distances = actual[DISTANCE][:, 0] if DISTANCE in actual else None
            expected[DECISION] = SplitPredictions(task, examples, actual[task.output], distances=distances).decisions
        pairs = [(actual[name], expected[name]) for name in actual]
        difference = float(
            np.max([task.compute_max_difference(*pair) if pair[0].shape == pair[1].shape else np.inf for pair in pairs])
        )
        if not difference <= TOLERANCE:
            raise KerasRecipesError(
                f"The export's outputs differ from the run's by {difference:.2g}, "
                f"and at most {TOLERANCE:g} is allowed. Nothing was written."
            )
        return difference

    def validate_quantized(self, path: Path, actual: Outputs, expected: Outputs, precision: str) -> float:
        """Return the fraction of the sample that keeps its label, or raise if `actual` is too far from `expected`."""
        task, sample_size = self.run.task, len(self.examples.sample)
        matches = task.compute_agreement(actual[task.output], expected[task.output])
        if DECISION in expected:
            matches &= np.all(actual[DECISION] == expected[DECISION], axis=1)
        agreement = float(matches[:sample_size].mean())
        if precision == "float16" and (tensor_name := self._find_overflow(path)):
            defect = f"overflows in the tensor {tensor_name}, which exceeds 65,504"
        elif agreement < MIN_AGREEMENT:
            defect = (
                f"gives the run's label for {agreement:.0%} of {sample_size:,} images, "
                f"and at least {MIN_AGREEMENT:.0%} is required"
            )
        else:
            decisions = _get_decisions(task, actual), _get_decisions(task, expected)
            defect = task.describe_quantization_defect(actual[task.output], expected[task.output], *decisions)
        if defect:
            advice = "--quantize float16" if precision == "int8" else "without --quantize"
            raise KerasRecipesError(f"In {precision} the export {defect}. Nothing was written. Try {advice}.")
        return agreement

    def _find_overflow(self, path: Path) -> str | None:
        if not self.export_format.find_overflow:
            return None
        examples = [*self.examples.sample[:FLOAT32_SAMPLE_SIZE], *self.examples.edge_cases[:FLOAT32_SAMPLE_SIZE]]
        with wrap_library_errors("The export can't be checked for float16 overflows"):
            return self.export_format.find_overflow(path, self._stream_batches(examples))

    def _stream_batches(self, examples: Sequence[Example], batch_size: int = BATCH_SIZE) -> Iterator[np.ndarray]:
        image_format = self.run.spec.model.format
        return (pixels.astype(np.float32) for _, pixels in stream_pixels(examples, image_format, batch_size))


def _get_decisions(task: Task, outputs: Outputs) -> np.ndarray:
    return outputs[DECISION] > 0 if DECISION in outputs else task.compute_decisions(outputs[task.output])
