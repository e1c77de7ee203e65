"""Single-label classification, multi-label classification and regression. Keras is imported on use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kerasrecipes.storage.record import Result, RunSpec
from kerasrecipes.tasks.multi_label import MultiLabelClassification
from kerasrecipes.tasks.regression import Regression
from kerasrecipes.tasks.single_label import SingleLabelClassification
from kerasrecipes.tasks.task import Task


def create_task(classes: Sequence[str], data: Mapping[str, Any], monitor: str = "loss") -> Task:
    """Return the unfitted task for a recipe's `data` section and its `training.monitor`."""
    if data.get("task") == "regression":
        return Regression(classes, monitor=monitor)
    if separator := data.get("label_separator"):
        return MultiLabelClassification(classes, separator, monitor=monitor)
    return SingleLabelClassification(classes, monitor=monitor)


def restore_task(spec: RunSpec) -> Task:
    """Return the task of a stored run, with its fitted values if the run is finished."""
    task = create_task(spec.classes, spec.recipe["data"], spec.recipe["training"].get("monitor", "loss"))
    if not isinstance(spec, Result):
        return task
    fitted = spec.model_dump(include={"thresholds", "temperature", "target", "limits", "margin"})
    return replace(task, **fitted, **dict(spec.decision or {}))
