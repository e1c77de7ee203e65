"""The callbacks of a phase's `fit`."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import keras
import numpy as np

from kerasrecipes.errors import KerasRecipesError
from kerasrecipes.metrics.scores import is_better_score
from kerasrecipes.models.lora import merge_lora_weights
from kerasrecipes.planner import PhasePlan
from kerasrecipes.storage.metrics import Monitor, Score
from kerasrecipes.system.progress import ProgressCallback
from kerasrecipes.training.checkpoint import Checkpoint, restore_variables, snapshot_variables
from kerasrecipes.training.optimizers import get_head_learning_rate
from kerasrecipes.training.records import EpochRecord

SAVE_INTERVAL_SECONDS = 2  # a head's epoch can take less time than its checkpoint


@dataclass(eq=False)
class ValidateAndCheckpoint(keras.callbacks.Callback):
    """After each epoch: validates, tracks the best weights, stops early, and saves all its state in one file."""

    phase: PhasePlan
    monitor: Monitor
    validate: Callable[[], Score | None]
    checkpoint: Checkpoint
    path: Path
    state: list[keras.Variable]  # the weights that the phase trains, then LoRA's, seed generators and the optimizer's
    advance: ProgressCallback
    _pending_checkpoint: Checkpoint | None = None
    _last_save_time: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        super().__init__()

    def save(self) -> None:
        if self._pending_checkpoint:
            self._pending_checkpoint.save(self.path)
        self._pending_checkpoint, self._last_save_time = None, time.monotonic()

    def on_epoch_begin(self, epoch: int, logs: object = None) -> None:
        self._start_time, self._steps_per_call = time.perf_counter(), self.model.steps_per_execution

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if batch == 0:  # after the user's callbacks, which may change the rate
            self._learning_rate = get_head_learning_rate(self.model)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        self.advance(self._steps_per_call)

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        checkpoint, settings = self.checkpoint, self.phase.settings
        merge_lora_weights(self.model, self.phase.lora_layers)
        latest = snapshot_variables(self.state)
        uses_ema = settings.optimizer_arguments.get("use_ema")
        if uses_ema:
            self.model.optimizer.finalize_variable_values(self.model.trainable_variables)
            merge_lora_weights(self.model, self.phase.lora_layers)
        weights = snapshot_variables(self.phase.weights) if uses_ema else latest[: len(self.phase.weights)]
        validation = self.validate()
        if uses_ema:
            restore_variables(self.state, latest)
        losses = [logs["loss"], validation.loss if validation else 0]
        if not (all(map(math.isfinite, losses)) and all(np.isfinite(weight).all() for weight in weights)):
            raise KerasRecipesError(
                f"The loss became NaN or infinite in epoch {epoch + 1} of phase {self.phase.name}. "
                f"Try a learning_rate below {settings.learning_rate:g}."
            )
        checkpoint.history.append(
            EpochRecord(
                phase=self.phase.name,
                epoch=epoch + 1,
                loss=logs["loss"],
                accuracy=logs.get("accuracy"),
                mean_absolute_error=logs.get("mean_absolute_error"),
                validation=validation,
                learning_rate=self._learning_rate,
                seconds=time.perf_counter() - self._start_time,
            )
        )
        if settings.keep == "last" or is_better_score(validation, checkpoint.validation, self.monitor):
            checkpoint.best_epoch, checkpoint.best = epoch + 1, weights
        last_epoch = self.phase.stop or settings.epoch_count
        if epoch + 1 == last_epoch or 0 < settings.early_stopping <= epoch + 1 - checkpoint.best_epoch:
            self.model.stop_training = True
        else:
            self._pending_checkpoint = replace(checkpoint, history=list(checkpoint.history), latest=latest)
            if time.monotonic() - self._last_save_time > SAVE_INTERVAL_SECONDS:
                self.save()
        logs |= {f"val_{name}": value for name, value in validation.measures.items()} if validation else {}
        detail = f"validation {validation.headline}" if validation else f"loss {logs['loss']:.3f}"
        self.advance(0, f"epoch {epoch + 1}/{last_epoch}, {detail}")


class TensorBoardLogs(keras.callbacks.Callback):
    """Writes one TensorBoard run per phase, with the epoch as the step. TensorBoard need not be installed."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory

    def on_train_begin(self, logs: object = None) -> None:
        import tensorflow as tf

        self.writer = tf.summary.create_file_writer(os.fsencode(self.directory / self.model.name))  # may not be UTF-8

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        import tensorflow as tf

        scalars = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})
        with self.writer.as_default():
            for name, value in logs.items():
                tf.summary.write(name, tf.constant(value, tf.float32), epoch + 1, scalars)
        self.writer.flush()

    def on_train_end(self, logs: object = None) -> None:
        self.writer.close()
