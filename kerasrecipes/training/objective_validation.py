"""Validate a recipe's loss, monitor, class weights and augmentation layers before any training."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.data.names import format_sample
from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.objectives import REGISTERED_METRICS, REPORTED_METRICS, parse_call
from kerasrecipes.recipe.schema import Phase, ResolvedRecipe
from kerasrecipes.tasks import create_task
from kerasrecipes.tasks.probes import create_probe, probe_loss
from kerasrecipes.tasks.task import Task

_FIXED_ARGUMENTS = {
    "from_logits": "the model's outputs are probabilities or values, not logits",
    "reduction": "the loss is always the mean over a batch",
    "classes": "it receives the dataset's class names",
}


def validate_objectives(recipe: ResolvedRecipe, classes: Sequence[str]) -> None:
    """Raise an `InputError` with the recipe's line. Keras is imported only if `recipe` sets one of these keys."""
    task = create_task(classes, dict(recipe.data), recipe.training.monitor)
    validated_losses = []
    for name, phase in reversed(recipe.phases.items()):  # an added head phase is first, and has no lines of its own
        _validate_class_weights(recipe, _locate_setting(recipe, name, "class_weights"), phase, classes)
        if phase.loss and (settings := (phase.loss, phase.label_smoothing)) not in validated_losses:
            validated_losses.append(settings)
            _validate_loss(recipe, name, task)
    if recipe.training.monitor not in REPORTED_METRICS:
        _validate_monitor(recipe, task)
    if any(phase.augmentation_layers for phase in recipe.phases.values()):
        with use_keras_defaults():
            from kerasrecipes.training.batch_augmentation import validate_augmentation_layers

            validate_augmentation_layers(recipe)


def _locate_setting(recipe: ResolvedRecipe, phase_name: str, setting: str) -> str:
    return ".".join(recipe.config.document.locate(("phases", phase_name, setting)))


def _validate_class_weights(recipe: ResolvedRecipe, key: str, phase: Phase, classes: Sequence[str]) -> None:
    for name in phase.class_weights if isinstance(phase.class_weights, dict) else ():
        if name not in classes:
            hint = f"{suggest_spelling(name, classes)} The classes are {format_sample(classes, 20)}."
            raise recipe.error(f"{key}.{name}", f'there is no class "{name}".{hint}')


@contextmanager
def _wrap_errors(recipe: ResolvedRecipe, key: str, name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # from Keras, a backend or registered code
        cause = " ".join(str(error).split())
        raise recipe.error(key, f"{name} fails on synthetic data with {type(error).__name__}: {cause}") from error


def _validate_arguments(
    recipe: ResolvedRecipe, key: str, name: str, implementation: Callable[..., Any], arguments: Mapping[str, Any]
) -> None:
    from kerasrecipes.models.layer_list import validate_keras_arguments

    validate_keras_arguments(recipe, key, arguments)
    parameter_names = _list_parameter_names(implementation)
    for argument, value in arguments.items():
        if argument in _FIXED_ARGUMENTS and value is not False:
            raise recipe.error(f"{key}.{argument}", f"can't be set: {_FIXED_ARGUMENTS[argument]}.")
        if parameter_names is not None and argument not in parameter_names:
            valid_names = [other for other in parameter_names if other not in (*_FIXED_ARGUMENTS, "name", "dtype")]
            hint = f"{suggest_spelling(argument, valid_names)} It takes {', '.join(valid_names) or 'none'}."
            raise recipe.error(f"{key}.{argument}", f'{name} has no argument "{argument}".{hint}')


def _list_parameter_names(implementation: Callable[..., Any]) -> list[str] | None:
    """Return None if `implementation` accepts any keyword."""
    from kerasrecipes.tasks.keras_objectives import list_parameters

    parameters = list_parameters(implementation)
    has_keywords = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters)
    return None if has_keywords else [parameter.name for parameter in parameters]


@use_keras_defaults()
def _validate_loss(recipe: ResolvedRecipe, phase_name: str, task: Task) -> None:
    import keras

    from kerasrecipes.tasks.keras_objectives import get_loss_implementation

    phase, key = recipe.phases[phase_name], _locate_setting(recipe, phase_name, "loss")
    arguments = dict(phase.loss or {})
    implementation = get_loss_implementation(name := arguments.pop("name"))
    _validate_arguments(recipe, key, name, implementation, arguments)
    if phase.label_smoothing:
        smoothing_key = _locate_setting(recipe, phase_name, "label_smoothing")
        if "label_smoothing" in arguments:
            raise recipe.error(smoothing_key, "the loss already sets label_smoothing. Set this to 0.")
        if (names := _list_parameter_names(implementation)) is not None and "label_smoothing" not in names:
            raise recipe.error(smoothing_key, f"{name} has no argument label_smoothing. Set this to 0.")
    with _wrap_errors(recipe, key, name):
        loss, (targets, outputs) = task.create_keras_loss(phase), create_probe(task)
        shape = tuple(loss.call(*map(keras.ops.convert_to_tensor, (targets, outputs))).shape)
        if shape[:1] != (len(targets),):  # Keras would broadcast the sample weights, and so ignore them
            raise recipe.error(
                key, f"{name} must return a value for each of {len(targets)} images, found shape {shape}."
            )
        if not math.isfinite(value := probe_loss(task, phase)):
            raise recipe.error(key, f"expected a finite loss on synthetic data, found {value}.")
        # One training step rejects a loss that the backend can't trace or differentiate, such as one in NumPy.
        scale = keras.layers.EinsumDense("ab,b->ab", outputs.shape[1], kernel_initializer="ones", name="scale")
        inputs = keras.Input(outputs.shape[1:], name="outputs")
        model = keras.Model(inputs, scale(inputs), name="probe")
        model.compile(keras.optimizers.SGD(1.0), loss)
        model.train_on_batch(outputs, targets)
        if (scale.get_weights()[0] == 1).all():
            raise recipe.error(key, f"{name} has no gradient with respect to the model's outputs.")


@use_keras_defaults()
def _validate_monitor(recipe: ResolvedRecipe, task: Task) -> None:
    from kerasrecipes.tasks.keras_objectives import compute_monitor, get_metric_implementation

    key, (name, arguments) = "training.monitor", parse_call(task.monitor)
    _validate_arguments(recipe, key, name, get_metric_implementation(name), arguments)
    targets, outputs = create_probe(task)
    with _wrap_errors(recipe, key, name), np.errstate(all="ignore"):
        random_value = compute_monitor(task.monitor, task.classes, targets, outputs)
        accurate_value = compute_monitor(task.monitor, task.classes, targets, 0.99 * targets + 0.01 * outputs)
    if random_value is None and accurate_value is None:
        raise recipe.error(key, f"{name} returns no finite number on synthetic data.")
    if name in REGISTERED_METRICS and None not in (random_value, accurate_value) and random_value != accurate_value:
        greater_is_better = bool(np.greater(accurate_value, random_value))  # type: ignore[arg-type]
        if greater_is_better != REGISTERED_METRICS[name].greater_is_better:
            values = f"{accurate_value:.4g} for accurate outputs and {random_value:.4g} for random ones"
            raise recipe.error(key, f"{name} is {values}. Register it with greater_is_better={greater_is_better}.")
