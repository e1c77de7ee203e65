"""Compiling a model for a phase: its frozen layers, loss, optimizer and learning-rate schedule."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras

from kerasrecipes.backends import get_backend
from kerasrecipes.models.heads import get_sgd_gradient_scales
from kerasrecipes.models.layer_list import validate_keras_arguments, wrap_keras_errors
from kerasrecipes.models.lora import list_lora_layers
from kerasrecipes.objectives import list_losses
from kerasrecipes.planner import PhasePlan
from kerasrecipes.recipe.schema import Phase, ResolvedRecipe
from kerasrecipes.tasks.task import Task

_OPTIMIZERS = {name.lower(): member for name, member in vars(keras.optimizers).items()}

Rate = float | Callable[[Any], Any]


@keras.saving.register_keras_serializable("kerasrecipes")
class LinearDecayWithWarmup(keras.optimizers.schedules.LearningRateSchedule):
    """Keras has a warm-up only in its cosine schedule."""

    def __init__(self, peak_rate: float, warmup_steps: int, decay_steps: int) -> None:
        self.peak_rate, self.warmup_steps, self.decay_steps = peak_rate, warmup_steps, decay_steps

    def __call__(self, step: Any) -> Any:
        step = keras.ops.cast(step, "float32") - self.warmup_steps
        fraction = keras.ops.minimum(1 + step / (self.warmup_steps + 1), 1 - step / self.decay_steps)
        return self.peak_rate * keras.ops.maximum(fraction, 0)

    def get_config(self) -> dict[str, float]:
        return {"peak_rate": self.peak_rate, "warmup_steps": self.warmup_steps, "decay_steps": self.decay_steps}


def create_schedule(settings: Phase, steps_per_epoch: float, peak_rate: float) -> Rate:
    """Use Keras's own schedules where they suffice, so that a model saved with its optimizer loads in plain Keras."""
    schedules = keras.optimizers.schedules
    warmup_steps = int(settings.warmup * settings.epoch_count * steps_per_epoch)
    decay_steps = math.ceil(settings.epoch_count * steps_per_epoch) - warmup_steps
    if settings.schedule == "linear":
        if warmup_steps:
            return LinearDecayWithWarmup(peak_rate, warmup_steps, decay_steps)
        return schedules.PolynomialDecay(peak_rate, decay_steps, end_learning_rate=0.0)
    if warmup_steps:
        initial_rate, final_fraction = peak_rate / (warmup_steps + 1), float(settings.schedule == "constant")
        return schedules.CosineDecay(
            initial_rate, decay_steps, final_fraction, warmup_target=peak_rate, warmup_steps=warmup_steps
        )
    return schedules.CosineDecay(peak_rate, decay_steps) if settings.schedule == "cosine" else peak_rate


def validate_optimizers(recipe: ResolvedRecipe) -> None:
    """Validate every phase's optimizer arguments before training. Some errors appear only in an update step."""
    for phase, settings in recipe.phases.items():
        if len(settings.optimizer) > 1:
            optimizer = _create_optimizer(recipe, phase, settings.learning_rate)
            weight = keras.Variable(keras.ops.ones((2, 2)))
            with wrap_keras_errors(recipe, f"phases.{phase}.optimizer"):
                optimizer.apply([keras.ops.ones((2, 2))], [weight])


def compile_phase(model: keras.Model, recipe: ResolvedRecipe, phase: PhasePlan, task: Task, **options: Any) -> None:
    lora_copies = {layer.name: layer for layer in list_lora_layers(model)}
    phase = replace(phase, layers=tuple(lora_copies.get(layer.name, layer) for layer in phase.layers))
    trainable_ids = {id(layer) for layer in phase.layers}
    for layer in model.layers:
        if not (layer.name in lora_copies and id(layer) in trainable_ids):  # the setter would unfreeze its kernel
            layer.trainable = id(layer) in trainable_ids
    optimizer = _create_phase_optimizer(recipe, phase)
    if phase.precision.trained == "float16":  # its small gradients would vanish
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    optimizer.build(model.trainable_variables)
    loss, metrics = task.create_keras_loss(phase.settings), task.create_keras_metrics()
    degree = list_losses()[phase.settings.loss["name"]].degree if phase.settings.loss else 1
    model.compile(optimizer, loss, task.loss_weight**degree, metrics, auto_scale_loss=False, **options)


def get_head_learning_rate(model: keras.Model) -> float:
    """Return the optimizer's current learning rate for the head."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        optimizer = optimizer.optimizers[-1]  # the map's default optimizer comes last
    rate = optimizer._learning_rate  # the public property evaluates a schedule one eager operation at a time
    if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule):
        rate = get_backend().evaluate_schedule(rate, keras.ops.convert_to_tensor(optimizer._iterations))
    return float(keras.ops.convert_to_numpy(rate))


def _create_phase_optimizer(recipe: ResolvedRecipe, phase: PhasePlan) -> keras.Optimizer:
    """Create one optimizer for each distinct learning rate of `phase`."""
    # Keras advances a schedule with each batch, also under `gradient_accumulation_steps`.
    by_rate = {
        rate: _create_optimizer(recipe, phase.name, create_schedule(phase.settings, phase.steps, rate))
        for rate in dict.fromkeys(phase.learning_rates)
    }
    if phase.settings.optimizer["name"] == "sgd":
        for optimizer in by_rate.values():
            _scale_gradients(optimizer, get_sgd_gradient_scales(phase.layers))
    if len(by_rate) == 1:
        return by_rate[phase.learning_rates[0]]
    by_path = {
        re.escape(weight.path): by_rate[rate]
        for layer, rate in zip(phase.layers, phase.learning_rates, strict=True)
        for weight in layer.weights
        if rate != phase.learning_rates[-1]
    }
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(by_rate[phase.learning_rates[-1]], by_path))


def _scale_gradients(optimizer: keras.Optimizer, scales: dict[str, float]) -> None:
    """Multiply gradients by `scales`, which is keyed by variable path. The optimizer's class and config stay stock."""
    apply = optimizer.apply

    def apply_scaled(gradients: list[Any], trainable_variables: list[keras.Variable] | None = None) -> None:
        variables = trainable_variables or optimizer._trainable_variables  # `stateless_apply` passes none
        pairs = zip(gradients, variables, strict=True)
        apply([gradient * scales[v.path] if v.path in scales else gradient for gradient, v in pairs], variables)

    if scales:
        optimizer.apply = apply_scaled


def _create_optimizer(recipe: ResolvedRecipe, phase: str, rate: Rate) -> keras.Optimizer:
    arguments = recipe.phases[phase].optimizer_arguments
    name = arguments.pop("name")
    if type(arguments.get("momentum")) is int:  # YAML reads `momentum: 0` as an int, which Keras rejects
        arguments["momentum"] = float(arguments["momentum"])
    key = f"phases.{phase}.optimizer"
    validate_keras_arguments(recipe, key, arguments)
    with wrap_keras_errors(recipe, key):
        return _OPTIMIZERS[name](learning_rate=rate, **arguments)
