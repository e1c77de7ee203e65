"""Training a plan's phases in order through `keras.Model.fit`, each from the best weights so far."""

import atexit
import gc
import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from kerasrecipes.backends import get_backend
from kerasrecipes.data.dataset import Dataset, Example
from kerasrecipes.features.engines import KerasEngine, is_litert_faster
from kerasrecipes.features.extractor import FeatureExtractor, FeatureRequest
from kerasrecipes.features.litert.lowering import lower_graph
from kerasrecipes.features.runtime import open_litert_engine, predict_rows
from kerasrecipes.metrics.scores import compute_score, is_better_score
from kerasrecipes.models.builder import Network
from kerasrecipes.models.graph import finalize_layers, list_seed_variables, use_precision
from kerasrecipes.models.lora import list_lora_layers
from kerasrecipes.planner import STEPS_PER_EXECUTION, PhasePlan, Plan
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.metrics import Score
from kerasrecipes.storage.record import PhaseRecord
from kerasrecipes.system.progress import log_info, show_progress
from kerasrecipes.training.callbacks import ValidateAndCheckpoint
from kerasrecipes.training.checkpoint import (
    Checkpoint,
    compute_checkpoint_names,
    reseed_generators,
    restore_variables,
    snapshot_variables,
)
from kerasrecipes.training.data_loader import DataLoader, ReadRows, augment_reader
from kerasrecipes.training.distillation import DistillationTargets, Teacher
from kerasrecipes.training.ensemble import merge_ensemble, merge_for_validation
from kerasrecipes.training.head_initialization import initialize_head
from kerasrecipes.training.optimizers import compile_phase, validate_optimizers
from kerasrecipes.training.phase_model import build_phase_model
from kerasrecipes.training.records import TrainingOutcome

DEFAULT_MOMENTUM = 0.99
MAX_MACS_PER_EXECUTION = 20_000_000_000  # up to this, several steps in one call save Python's overhead
MIN_BYTES_FOR_LOWERING = 50_000_000  # of validation tokens; above it, each epoch's head is lowered to LiteRT

# A fit that stops early leaves a tf.data iterator whose destructor calls into Python from another thread. If it lived
# until the interpreter shuts down, the process would hang; so no traceback may hold it, and it is collected before.
atexit.register(gc.collect)


@dataclass
class Trainer:
    recipe: ResolvedRecipe
    dataset: Dataset
    network: Network
    plan: Plan
    features: FeatureExtractor
    checkpoint_directory: Path
    callbacks: Sequence[keras.callbacks.Callback] = ()

    def train(self) -> TrainingOutcome:
        """Train, resuming from `checkpoint_directory`. Even after an exception, the model holds its best weights."""
        validate_optimizers(self.recipe)
        outcome = TrainingOutcome()
        # With data.split.folds and callbacks, an ensemble's recipe trains one head, whose checkpoint has other weights.
        prefix = "single_head_" if self.recipe.trains_ensemble and not self.plan.phases[0].stack else ""
        for phase, name in zip(self.plan.phases, compute_checkpoint_names(self.recipe, self.dataset), strict=True):
            if phase.stop != 0:
                self._train_phase(phase, self.checkpoint_directory / (prefix + name), outcome)
        return outcome

    def list_requests(self, phase_index: int) -> Iterator[FeatureRequest]:
        """Yield the features that this phase reads, and those of later phases that no training invalidates first."""
        plan = self.plan
        for phase in plan.phases[phase_index:]:
            examples = self.list_training_examples(phase)
            if plan.is_unchanged(phase.training_cut, phase_index, phase.index):
                yield from (FeatureRequest(phase.training_cut, examples, view) for view in phase.stored_views)
            if phase.stack:
                yield FeatureRequest(phase.plain_cut, examples)
            if plan.is_unchanged(phase.cut, phase_index, phase.index):
                yield FeatureRequest(phase.cut, self.dataset.split("validation"))
        if phase_index == 0 and not plan.final_cut.is_pixels:
            yield FeatureRequest(plan.final_cut, self.dataset.split("test"))

    def list_training_examples(self, phase: PhasePlan) -> Sequence[Example]:
        return phase.folds.examples if phase.folds else self.dataset.training_examples

    def get_trained_network(self, phase: PhasePlan) -> Network:
        return phase.stack.network if phase.stack else self.network

    def compile(self, phase: PhasePlan) -> keras.Model:
        """Compile the submodel that `phase` runs in each step. Call it within `use_precision`."""
        max_steps = MAX_MACS_PER_EXECUTION / (phase.mac_count * phase.settings.batch_size)
        batch_bytes = phase.settings.batch_size * phase.fit_row_type.byte_count
        max_steps = min(max_steps, get_backend().max_bytes_per_execution / batch_bytes)
        candidates = (count for count in (phase.steps, STEPS_PER_EXECUTION) if count < max_steps)
        steps_per_execution = next((count for count in candidates if not phase.steps % count), 1)
        model = build_phase_model(self.get_trained_network(phase), phase, self.recipe.seed)
        model.input_spec = keras.InputSpec(shape=(None, *phase.fit_row_type.shape))
        compile_phase(model, self.recipe, phase, self.network.task, steps_per_execution=steps_per_execution)
        return model

    def _train_phase(self, phase: PhasePlan, path: Path, outcome: TrainingOutcome) -> None:
        start_time, initial_weights = time.perf_counter(), snapshot_variables(phase.weights)
        checkpoint, monitor = self._load_checkpoint(path), self.recipe.training.monitor
        resumed_seconds = sum(epoch.seconds for epoch in checkpoint.history)
        try:
            if not checkpoint.finished:
                if checkpoint.history:
                    log_info(f"Resuming phase {phase.name} after epoch {len(checkpoint.history)}.")
                else:
                    checkpoint.precision = phase.precision
                self._prepare_features(list(self.list_requests(phase.index)))
                if not checkpoint.history:
                    self._initialize_head(phase)
                self._fit(phase, checkpoint, path)
        finally:
            validation = checkpoint.validation
            improved = bool(checkpoint.best) and is_better_score(validation, outcome.validation, monitor)
            restore_variables(phase.weights, checkpoint.best if improved else initial_weights)
            finalize_layers(phase.layers)
            if phase.stack and phase.folds:
                merge_for_validation(phase.stack, phase.folds)
        if phase.folds:
            out_of_fold = merge_ensemble(phase, self.features, checkpoint.best_epoch)
            if validation and not phase.folds.has_validation_examples:
                validation = self._create_network_validator(phase)()
            elif self.recipe.keeps_last_epoch and phase.folds.filled_count == phase.folds.count:
                outcome.out_of_fold = out_of_fold
        if improved:
            outcome.kept_phase, outcome.validation = phase.name, validation
        record = PhaseRecord(
            name=phase.name,
            epochs=len(checkpoint.history),
            best_epoch=checkpoint.best_epoch,
            steps=phase.steps,
            seconds=round(resumed_seconds + time.perf_counter() - start_time, 2),
            trainable_parameters=phase.trainable_parameters,
            precision=checkpoint.precision,
            cut=None if phase.training_cut.is_pixels else phase.training_cut.name,
            validation=validation,
        )
        outcome.phases.append(record)
        outcome.resumed_seconds += resumed_seconds
        outcome.history += checkpoint.history
        best_text = f"; validation {validation.headline} in epoch {record.best_epoch}" if validation else ""
        log_info(f"Phase {phase.name} ended after epoch {record.epochs} and {record.seconds:.0f} s{best_text}.")

    def _load_checkpoint(self, path: Path) -> Checkpoint:
        return Checkpoint.load(path)

    def _prepare_features(self, requests: list[FeatureRequest]) -> None:
        self.features.prepare(requests)

    def _initialize_head(self, phase: PhasePlan) -> None:
        cut = phase.training_cut
        # The first view comes from the cache, or is drawn from the pixels.
        view = phase.views[0] if phase.views and cut.is_pixels else None

        def create_reader(examples: Sequence[Example]) -> ReadRows:
            rows = self.features.open_rows(cut, examples, phase.stored_views[0], reader_count=math.inf)
            return augment_reader(self.features, rows, examples, view)

        network = self.get_trained_network(phase)
        initialize_head(network, self.dataset.split("train"), phase.settings, cut.tensor, create_reader)

    def _create_validator(self, phase: PhasePlan) -> Callable[[], Score | None]:
        validate_network = self._create_network_validator(phase)

        def validate() -> Score | None:
            if phase.stack and phase.folds:
                merge_for_validation(phase.stack, phase.folds)
            return validate_network()

        return validate

    def _create_network_validator(self, phase: PhasePlan) -> Callable[[], Score | None]:
        task, examples = self.network.task, self.dataset.split("validation")
        if not examples:
            return lambda: None
        targets, rows = task.compute_targets(examples), self.features.open_rows(phase.cut, examples)
        start, outputs, count = phase.cut.tensor, self.network.model.outputs, len(examples)
        has_many_tokens = (
            start is self.network.tokens and count * phase.cut.row_type.byte_count > MIN_BYTES_FOR_LOWERING
        )
        if has_many_tokens and phase.precision.trained == "float32" and is_litert_faster(outputs, count):
            return lambda: compute_score(
                task, predict_rows(open_litert_engine(lower_graph(start, outputs, "float32")), rows, count), targets
            )
        engine = KerasEngine(start, outputs, count)
        return lambda: compute_score(task, predict_rows(engine, rows, count), targets)

    def _fit(self, phase: PhasePlan, checkpoint: Checkpoint, path: Path) -> None:
        """Train from `checkpoint` to the end of `phase`, saving it to `path` between epochs."""
        first_epoch, epochs, seed = len(checkpoint.history), phase.settings.epoch_count, self.recipe.seed
        distillation = None
        if self.recipe.model.teacher:
            teacher = Teacher(self.recipe, self.dataset, self.features.store)
            distillation = DistillationTargets(teacher, self.dataset, self.network.task, phase.views)
            self.features.computed_count += teacher.features.computed_count
        examples, monitor = self.list_training_examples(phase), self.recipe.training.monitor
        loader = DataLoader(phase, examples, self.network.task, self.features, seed, first_epoch, distillation)
        validate, step_count = self._create_validator(phase), (phase.stop or epochs) * phase.steps
        with (
            use_precision(self.get_trained_network(phase).model, checkpoint.precision.trained),
            _lower_batch_norm_momentum(phase),
            get_backend().seed_epochs([seed, phase.index]) as seeding_callbacks,
            show_progress(f"Phase {phase.name}", step_count, first_epoch * phase.steps) as advance,
        ):
            model = self.compile(phase)
            generators = list_seed_variables(model.layers)
            reseed_generators(generators, np.random.default_rng([seed, phase.index]))
            lora_weights = [weight for layer in list_lora_layers(model) for weight in layer.trainable_weights]
            state = [*phase.weights, *lora_weights, *generators, *model.optimizer.variables]
            if checkpoint.latest:
                restore_variables(state, checkpoint.latest)
                finalize_layers(phase.layers)
            validation_callback = ValidateAndCheckpoint(phase, monitor, validate, checkpoint, path, state, advance)
            try:
                model.fit(
                    get_backend().create_fit_input(loader),
                    epochs=epochs,
                    initial_epoch=first_epoch,
                    steps_per_epoch=phase.steps,
                    shuffle=False,
                    verbose=0,
                    callbacks=[validation_callback, *seeding_callbacks, *self.callbacks],
                )
            except BaseException as error:
                traceback.clear_frames(error.__traceback__)
                with suppress(OSError):  # the first failure is the one to report
                    validation_callback.save()
                raise loader.error or error from None
        checkpoint.latest = []
        checkpoint.save(path)


@contextmanager
def _lower_batch_norm_momentum(phase: PhasePlan) -> Iterator[None]:
    """Lower the momentum so that the moving statistics converge within one epoch, not Keras's default 700 steps."""
    batch_norms = (layer for layer in phase.layers if isinstance(layer, keras.layers.BatchNormalization))
    layers = [layer for layer in batch_norms if layer.momentum == DEFAULT_MOMENTUM]
    try:
        for layer in layers:
            layer.momentum = min(DEFAULT_MOMENTUM, 0.001 ** (1 / phase.steps))
        yield
    finally:
        for layer in layers:
            layer.momentum = DEFAULT_MOMENTUM
