"""A phase's training batches. Their order and augmentation depend only on the seed, the phase and the epoch."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import keras
import numpy as np

from kerasrecipes.backends import get_backend
from kerasrecipes.data.dataset import Example
from kerasrecipes.features.engines import MIN_INPUT_COUNT, open_engine
from kerasrecipes.features.extractor import FeatureExtractor, RowReader, View, create_row_reader, gather_rows
from kerasrecipes.planner import PhasePlan
from kerasrecipes.recipe.schema import Phase
from kerasrecipes.system.hardware import MAX_THREADS, get_core_count, has_gpu
from kerasrecipes.tasks.task import Task
from kerasrecipes.training.batch_augmentation import BatchAugmenter
from kerasrecipes.training.distillation import DistillationTargets
from kerasrecipes.training.token_sampler import sample_tokens

FRESH_VIEWS_PER_PHASE = 1_000_000  # more than a phase's epochs, so that no two epochs of a run share a view
MAX_IMBALANCE = 8  # max ratio between two classes' loss contributions, within the limit of mild weights

Batch = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # inputs, targets and weights
ReadRows = Callable[[np.ndarray], np.ndarray]  # the rows at the given indices


class DataLoader(keras.utils.PyDataset):
    """All the remaining epochs as one sequence, so that prefetching continues across epoch boundaries."""

    def __init__(
        self,
        phase: PhasePlan,
        examples: Sequence[Example],
        task: Task,
        features: FeatureExtractor,
        seed: int,
        first_epoch: int,
        distillation: DistillationTargets | None = None,
    ) -> None:
        self.runs_backbone = phase.fit_cut != phase.training_cut
        super().__init__()  # Keras's own workers would start again from the first batch in every epoch
        # One thread cannot feed a GPU, but Keras layers and engines are not thread-safe.
        needs_one_thread = phase.settings.has_batch_augmentation or self.runs_backbone
        self.thread_count = min(get_core_count(), MAX_THREADS) if has_gpu() and not needs_one_thread else 1
        self.pool = ThreadPoolExecutor(self.thread_count, "batches")
        self.prefetched: dict[int, Future[tuple[Any, ...]]] = {}
        self.phase, self.examples, self.features = phase, examples, features
        self.seed, self.first_epoch, self.steps = seed, first_epoch, phase.steps
        self.distillation = distillation
        self.targets = distillation.targets if distillation else task.compute_targets(examples)
        self.error: Exception | None = None  # TensorFlow wraps a generator's exception in its own
        views = phase.stored_views
        self.readers = {
            view: features.open_rows(phase.training_cut, examples, view, reader_count=len(views)) for view in views
        }
        self.weights = compute_sample_weights(task, self.targets, phase.settings)
        if phase.stack and phase.folds:
            is_trained = phase.folds.indices[:, None] != [member.fold for member in phase.stack.members]
            self.member_weights = is_trained / is_trained.mean(axis=0)
        if self.runs_backbone:
            self.backbone = open_engine(phase.training_cut.tensor, [phase.fit_cut.tensor], len(examples))
        self.augmenter = BatchAugmenter(phase.settings) if phase.settings.has_batch_augmentation else None

    def __len__(self) -> int:
        return (self.phase.settings.epoch_count - self.first_epoch) * self.steps

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        try:
            return self._load_batch(index) if self.thread_count == 1 else self._prefetch_batch(index)
        except Exception as error:
            self.error = error
            raise

    def _prefetch_batch(self, index: int) -> tuple[Any, ...]:
        indices = range(index, min(index + self.thread_count + 1, len(self)))
        self.prefetched = {i: self.prefetched.get(i) or self.pool.submit(self._load_batch, i) for i in indices}
        return self.prefetched[index].result()

    def _load_batch(self, index: int) -> tuple[Any, ...]:
        return get_backend().convert_batch([array for array in self._build_batch(index) if array is not None])

    def _build_batch(self, index: int) -> Batch:
        epoch, step = divmod(self.first_epoch * self.steps + index, self.steps)
        seed = self.seed, self.phase.index, epoch
        indices = _shuffle_batches(seed, len(self.targets), self.steps)[step]
        tokens = None
        if token_sample := self.phase.sampled_tokens:
            progress = (epoch + step / self.steps) / self.phase.settings.epoch_count
            tokens = sample_tokens(token_sample, len(indices), progress, np.random.default_rng([*seed, step, 1]))
        inputs = self._get_reader(epoch)(indices, None if self.runs_backbone else tokens)
        targets = self.targets[indices].astype(np.float32)
        if self.distillation:
            targets = self.distillation(indices, self.phase.views[epoch % len(self.phase.views)])
        weights = None if self.weights is None else self.weights[indices]
        if self.augmenter and weights is None:
            inputs, targets = self.augmenter(inputs, targets, [*seed, step])
        elif self.augmenter and weights is not None:  # sample weights are mixed like the targets
            inputs, mixed = self.augmenter(inputs, np.column_stack([targets, weights]), [*seed, step])
            targets, weights = mixed[:, :-1], mixed[:, -1]
        if stack := self.phase.stack:
            targets = np.repeat(targets[:, None], len(stack.members), axis=1)
            weights = ((1 if weights is None else weights[:, None]) * self.member_weights[indices]).astype(np.float32)
        if self.runs_backbone:
            inputs = gather_rows(self.backbone(inputs)[0], np.arange(len(indices)), tokens)
        if len(indices) < MIN_INPUT_COUNT:  # a duplicate changes neither the mean loss nor the batch statistics
            indices = np.zeros(MIN_INPUT_COUNT, int)
            return inputs[indices], targets[indices], None if weights is None else weights[indices]
        return inputs, targets, weights

    def _get_reader(self, epoch: int) -> RowReader:
        views = self.phase.views
        view = views[epoch % len(views)] if views else (self.phase.index + 1) * FRESH_VIEWS_PER_PHASE + epoch
        if view in self.readers:
            return self.readers[view]
        return create_row_reader(augment_reader(self.features, self.readers[None], self.examples, view))


def augment_reader(features: FeatureExtractor, read: ReadRows, examples: Sequence[Example], view: View) -> ReadRows:
    return lambda indices: features.augment(read(indices), [examples[index] for index in indices], view)


@lru_cache(maxsize=2)
def _shuffle_batches(seed: tuple[int, ...], example_count: int, steps: int) -> list[np.ndarray]:
    # Near-equal sizes: a last batch of one or two images would destabilize BatchNormalization and the optimizer.
    return np.array_split(np.random.default_rng(list(seed)).permutation(example_count), steps)


def compute_sample_weights(task: Task, targets: np.ndarray, settings: Phase) -> np.ndarray | None:
    if settings.class_weights == "none":
        return None
    if isinstance(settings.class_weights, dict):
        return task.compute_mapped_weights(targets, settings.class_weights)
    balancing_weights = task.compute_balancing_weights(targets)
    if settings.class_weights == "balanced":
        return balancing_weights
    # Full balancing costs accuracy. The square root keeps a class of one or two images from dominating a step.
    rarity = balancing_weights / balancing_weights.min()
    weights = np.clip(rarity / MAX_IMBALANCE, 1, rarity**0.5)
    return weights / weights.mean()
