"""A recipe and its dataset, assembled into a network, a plan and features. Every command that trains starts here."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import keras

from kerasrecipes.backends import get_backend
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.pixel_loader import get_image_format
from kerasrecipes.features.extractor import FeatureExtractor
from kerasrecipes.models.backbones.backbone import Backbone
from kerasrecipes.models.builder import Network, build_network
from kerasrecipes.models.graph import Fingerprints
from kerasrecipes.models.head_stack import HeadStack, Member
from kerasrecipes.planner import Plan, make_plan, make_stack_plan
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.cache import open_store
from kerasrecipes.system.hardware import get_worker_count
from kerasrecipes.training.checkpoint import read_frozen_precision
from kerasrecipes.training.cross_validation import cross_validate, make_final_plan
from kerasrecipes.training.ensemble import assign_ensemble_folds
from kerasrecipes.training.evaluation import Evaluation, evaluate_splits
from kerasrecipes.training.records import TrainingOutcome
from kerasrecipes.training.trainer import Trainer

Callbacks = Sequence[keras.callbacks.Callback]


@dataclass
class TrainingSession:
    """Each part is built on first use, within `use_keras_defaults`. Use `with` to unpin the cache after `features`."""

    recipe: ResolvedRecipe
    dataset: Dataset
    checkpoint_directory: Path | None = None  # training resumes from it; None if nothing is trained
    training_dataset: Dataset | None = None  # the part of `dataset` that a search trial trains and validates on
    backbone: Backbone | None = None  # one that is already built
    fingerprints: Fingerprints | None = None  # of `backbone`, if no phase changes it
    start_time: float = field(default_factory=time.perf_counter)
    outcome: TrainingOutcome = field(default_factory=TrainingOutcome, init=False)
    temperature: float = field(default=1.0, init=False)  # already built into the network's output layer
    _resources: ExitStack = field(default_factory=ExitStack, init=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._resources.close()

    @cached_property
    def network(self) -> Network:
        return build_network(self.recipe, self.dataset.classes, self.backbone, self.dataset.split("train"))

    @cached_property
    def single_head_plan(self) -> Plan:
        """The plan in which every phase trains the network's own head."""
        directory, dataset = self.checkpoint_directory, self.training_dataset or self.dataset
        precision = read_frozen_precision(directory, self.recipe, dataset) if directory else None
        return make_plan(self.recipe, self.network, dataset.counts, precision)

    @cached_property
    def plan(self) -> Plan:
        if not self.recipe.trains_ensemble:
            return self.single_head_plan
        head, folds = self.recipe.model.head, assign_ensemble_folds(self.recipe, self.training_dataset or self.dataset)
        members = [Member(fold, head.dropout[0]) for fold in range(folds.count)]
        return make_stack_plan(self.single_head_plan, HeadStack(self.network, head, members), folds)

    @cached_property
    def features(self) -> FeatureExtractor:
        store = self._resources.enter_context(open_store(keep=bool(self.recipe.training.cache)))
        image_format = get_image_format(self.recipe, self.dataset)
        return FeatureExtractor(self.recipe, image_format, self.plan, store, self.fingerprints)

    def create_trainer(self, callbacks: Callbacks = ()) -> Trainer:
        """Return the trainer for this machine's devices."""
        assert self.checkpoint_directory
        trainer_class = Trainer
        if get_worker_count() > 1 or len(get_backend().list_local_devices()) > 1:
            from kerasrecipes.training.distribution import ClusterTrainer, MirroredTrainer

            trainer_class = ClusterTrainer if get_worker_count() > 1 else MirroredTrainer
        parts = self.network, self.plan, self.features, self.checkpoint_directory
        return trainer_class(self.recipe, self.training_dataset or self.dataset, *parts, callbacks)

    def train(self, callbacks: Callbacks = (), loggers: Callbacks = ()) -> None:
        """Train any folds, then the final model. `loggers` are passed only to the latter."""
        trainer, out_of_fold = self.create_trainer(callbacks), None
        # Callbacks can select by the validation metrics, for which each fold needs a validation split of its own.
        if self.recipe.data.split.folds and (callbacks or not self.recipe.trains_ensemble):
            out_of_fold = cross_validate(replace(trainer, plan=self.single_head_plan))
            trainer = replace(trainer, plan=make_final_plan(self.single_head_plan, out_of_fold))
        self.outcome = replace(trainer, callbacks=[*callbacks, *loggers]).train()
        self.outcome.out_of_fold = out_of_fold or self.outcome.out_of_fold
        self.outcome.callbacks = [type(callback).__name__ for callback in callbacks]

    def evaluate(self) -> Evaluation:
        parts = self.network, self.plan, self.features
        return evaluate_splits(self.recipe.decision, self.dataset, *parts, self.outcome.out_of_fold, self.temperature)
