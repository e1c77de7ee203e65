"""The JSON file beside an export, which has everything that predicting needs apart from the model."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError, model_validator

from kerasrecipes.data.prediction_tables import TableOptions
from kerasrecipes.errors import InputError
from kerasrecipes.storage.record import FittedDecision, ModelInput
from kerasrecipes.tasks import create_task
from kerasrecipes.tasks.task import Task


class ExportSidecar(ModelInput, frozen=True):
    """The keys that are read. Those that version 0.2 did not write have defaults."""

    classes: list[str]
    activation: Literal["softmax", "sigmoid", "linear"]
    thresholds: list[float] | None
    label_separator: str = ";"
    margin: float | None = None
    limits: tuple[float, float] | None = None
    decision: FittedDecision | None = None
    table: TableOptions = TableOptions()

    @model_validator(mode="after")
    def _validate_class_references(self) -> Self:
        if self.thresholds and len(self.thresholds) != len(self.classes):
            raise ValueError(f"expected {len(self.classes)} thresholds, one for each class, got {len(self.thresholds)}")
        if self.decision and self.decision.positive not in (None, *self.classes):
            raise ValueError(f'expected decision.positive to be in classes, got "{self.decision.positive}"')
        return self

    def restore_task(self) -> Task:
        data = {"linear": {"task": "regression"}, "sigmoid": {"label_separator": self.label_separator}}
        task = create_task(self.classes, data.get(self.activation, {}))
        fitted = self.model_dump(include={"thresholds", "limits", "margin"})
        return replace(task, **fitted, **dict(self.decision or {}))


def get_sidecar_path(export_path: Path) -> Path:
    return Path(f"{export_path}.json")


def read_sidecar(export_path: Path) -> ExportSidecar:
    if not (path := get_sidecar_path(export_path)).is_file():
        raise InputError(
            f"{path} does not exist. `kerasrecipes export` writes it beside the model, with the classes and the "
            "resizing; copy or rename both files together."
        )
    try:
        return ExportSidecar.model_validate_json(path.read_bytes())
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = ": ".join([*map(str, first_error["loc"]), first_error["msg"]])
        raise InputError(f"{path} is damaged, or was not written by `kerasrecipes export` ({cause}).") from None
