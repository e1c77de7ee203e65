"""Register losses and metrics under names that recipes can use."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, overload

from kerasrecipes import objectives
from kerasrecipes.errors import InputError
from kerasrecipes.objectives import ALL_KINDS, Objective, normalize_name
from kerasrecipes.storage.metrics import list_reserved_names

type Implementation = Callable[..., Any]


@overload
def register_loss[T: Implementation](loss: T, *, name: str | None = None) -> T: ...
@overload
def register_loss[T: Implementation](*, name: str | None = None) -> Callable[[T], T]: ...
def register_loss(loss: Implementation | None = None, *, name: str | None = None) -> Any:
    """Let `training.loss` name `loss`, by default under its `__name__`. This also works as a decorator.

    `loss` is a subclass of `keras.losses.Loss`, or a function `(targets, outputs, **arguments)` that is written with
    `keras.ops` and returns one value for each image. Both tensors have the shape [images, outputs].
    """
    if loss is None:
        return partial(register_loss, name=name)
    name = _validate_name(loss, name, objectives.KERAS_LOSSES)
    objectives.REGISTERED_LOSSES[name] = Objective(ALL_KINDS, implementation=loss)
    return loss


@overload
def register_metric[T: Implementation](metric: T, *, name: str | None = None, greater_is_better: bool = True) -> T: ...
@overload
def register_metric[T: Implementation](
    *, name: str | None = None, greater_is_better: bool = True
) -> Callable[[T], T]: ...
def register_metric(
    metric: Implementation | None = None, *, name: str | None = None, greater_is_better: bool = True
) -> Any:
    """Let `training.monitor` name `metric`, by default under its `__name__`. This also works as a decorator.

    `metric` is a subclass of `keras.metrics.Metric`, or a function `(targets, outputs, **arguments)` that returns a
    number. It gets a whole split as NumPy arrays of shape [images, outputs].
    """
    if metric is None:
        return partial(register_metric, name=name, greater_is_better=greater_is_better)
    name = _validate_name(metric, name, [*objectives.KERAS_METRICS, *list_reserved_names()])
    objectives.REGISTERED_METRICS[name] = Objective(ALL_KINDS, greater_is_better, implementation=metric)
    return metric


def _validate_name(implementation: object, name: str | None, reserved_names: Iterable[str]) -> str:
    if not callable(implementation):
        raise InputError(f"Expected a function or a class, found {implementation!r}. Pass a name as name=….")
    name = name or str(getattr(implementation, "__name__", ""))
    if not name.isidentifier() or name.startswith("_"):
        raise InputError(f'Expected a name of letters, digits and underscores, found "{name}". Pass one as name=….')
    if normalize_name(name, reserved := list(reserved_names)) in reserved:
        raise InputError(f'"{name}" is a built-in name. Pass another as name=….')
    return name
