"""Create the loss that `training.loss` names, and compute the metric that `training.monitor` names."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import keras
import numpy as np

from kerasrecipes.objectives import REGISTERED_LOSSES, list_losses, list_metrics, normalize_name, parse_call
from kerasrecipes.recipe.schema import Phase

# Keras's defaults reduce these over other axes, or over all. Here the rows are images, and the columns are outputs.
_LOSS_DEFAULTS = {"dice": {"axis": -1}, "tversky": {"axis": -1}}
_METRIC_DEFAULTS = {"concordance_correlation": {"axis": 0}, "pearson_correlation": {"axis": 0}}


@keras.saving.register_keras_serializable("kerasrecipes")
class RegisteredLoss(keras.losses.Loss):
    """Calls the registered function `name` with `arguments`."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        super().__init__(name=name)
        self.function, self.arguments = get_loss_implementation(name), dict(arguments)

    def call(self, targets: Any, outputs: Any) -> Any:
        return self.function(targets, outputs, **self.arguments)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments}


def get_loss_implementation(name: str) -> Callable[..., Any]:
    return list_losses()[name].implementation or _get_keras_class(keras.losses, name)


def get_metric_implementation(name: str) -> Callable[..., Any]:
    return list_metrics()[name].implementation or _get_keras_class(keras.metrics, name)


def _get_keras_class(module: ModuleType, name: str) -> Any:
    classes = {class_name: member for class_name, member in vars(module).items() if inspect.isclass(member)}
    return classes[normalize_name(name, classes)]


def list_parameters(implementation: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters of a class's constructor, or those of a function after its targets and outputs."""
    parameters = list(inspect.signature(implementation).parameters.values())
    return parameters if inspect.isclass(implementation) else parameters[2:]


def create_loss(phase: Phase) -> keras.losses.Loss:
    """Return the loss that `phase.loss` names."""
    arguments = dict(phase.loss or {})
    implementation = get_loss_implementation(name := arguments.pop("name"))
    arguments = _LOSS_DEFAULTS.get(name, {}) | arguments
    if phase.label_smoothing:
        arguments["label_smoothing"] = phase.label_smoothing
    if name in REGISTERED_LOSSES and not inspect.isclass(implementation):
        return RegisteredLoss(name, arguments)
    return implementation(**arguments)


def compute_monitor(monitor: str, classes: Sequence[str], targets: np.ndarray, outputs: np.ndarray) -> float | None:
    """Compute a Keras or registered metric on a whole split. Several values are averaged; NaN becomes None."""
    name, arguments = parse_call(monitor)
    implementation, arguments = get_metric_implementation(name), _METRIC_DEFAULTS.get(name, {}) | arguments
    if any(parameter.name == "classes" for parameter in list_parameters(implementation)):
        arguments["classes"] = list(classes)
    arrays = targets.astype(np.float32), outputs.astype(np.float32)  # copies, which the metric may modify
    if inspect.isclass(implementation):
        metric: keras.metrics.Metric = implementation(**arguments)
        metric.update_state(*map(keras.ops.convert_to_tensor, arrays))
        result = metric.result()
    else:
        result = implementation(*arrays, **arguments)
    value = float(np.mean(keras.ops.convert_to_numpy(result) if keras.ops.is_tensor(result) else result))
    return value if math.isfinite(value) else None
