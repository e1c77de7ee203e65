"""Combines a trained stack of heads, one for each fold, with a linear probe, by their out-of-fold loss."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kerasrecipes.data.dataset import Dataset, Example
from kerasrecipes.data.splits.assignment import Folds, assign_all_folds, assign_default_folds, assign_folds
from kerasrecipes.errors import InputError
from kerasrecipes.features.engines import KerasEngine
from kerasrecipes.features.extractor import FeatureExtractor
from kerasrecipes.features.runtime import concatenate_outputs
from kerasrecipes.models.head_stack import DenseWeights, HeadStack
from kerasrecipes.planner import Cut, PhasePlan
from kerasrecipes.recipe.schema import Phase, ResolvedRecipe
from kerasrecipes.tasks.classification import MIN_IMAGES_FOR_TEMPERATURE
from kerasrecipes.tasks.single_label import SingleLabelClassification
from kerasrecipes.tasks.task import Task
from kerasrecipes.training.data_loader import compute_sample_weights
from kerasrecipes.training.linear_probe import fit_probes
from kerasrecipes.training.records import OutOfFold

MAX_PROBE_WIDTH = 2560  # a probe takes cubic time in this, and a flattened feature map is wider
MIN_HEAD_WEIGHT = 0.01  # so that labels without any signal still give distinct logits


class Mixture(NamedTuple):
    logits: np.ndarray  # out of fold
    head_weight: float = 1.0
    probe: DenseWeights | None = None  # fitted on all images, and multiplied by its weight
    first_fold_probe: DenseWeights | None = None  # likewise, without the first fold's


def assign_ensemble_folds(recipe: ResolvedRecipe, dataset: Dataset) -> Folds:
    """Include the validation images, unless the data gave them, training selects by them, or a fold would be empty."""
    fold_count, seed = recipe.model.head.ensemble_size or 1, recipe.data.split.seed
    if recipe.data.split.folds and not dataset.counts["validation"]:
        try:
            return assign_all_folds(dataset, fold_count, seed)
        except InputError as error:
            raise recipe.error("data.split.folds", str(error)) from None
    return assign_default_folds(recipe, dataset) or assign_folds(dataset.split("train"), fold_count, seed)


def merge_for_validation(stack: HeadStack, folds: Folds) -> None:
    """Give the network the mean of the members that do not train on the validation images."""
    is_included = [not (folds.has_validation_examples and member.fold) for member in stack.members]
    stack.merge_into_target(np.divide(is_included, sum(is_included)))


def merge_ensemble(phase: PhasePlan, features: FeatureExtractor, best_epoch: int) -> OutOfFold:
    """Give the network the best mixture of the members' mean and a probe, and return its out-of-fold logits."""
    stack, folds = phase.stack, phase.folds
    assert stack
    assert folds
    member_logits, embeddings = predict_members(stack, phase.plain_cut, features, folds.examples)
    head_logits = member_logits[np.arange(len(embeddings)), folds.indices]
    mixture = fit_mixture(stack.target.task, phase.settings, folds, head_logits, embeddings)
    stack.merge_into_target(np.full(folds.count, mixture.head_weight / folds.count), mixture.probe)
    holdout_head = None
    if folds.has_validation_examples:
        kernel, bias = stack.compute_output_weights(
            mixture.head_weight * np.eye(folds.count)[0], mixture.first_fold_probe
        )
        holdout_head = np.vstack([kernel, bias]).astype(np.float32)
    return OutOfFold(folds.indices, mixture.logits, np.full((folds.count, 1), best_epoch), holdout_head)


def predict_members(
    stack: HeadStack, cut: Cut, features: FeatureExtractor, examples: Sequence[Example]
) -> list[np.ndarray]:
    """Return the logits, as (images, members, outputs), and the embeddings that a probe reads."""
    engine = KerasEngine(cut.tensor, [stack.network.logits, stack.summary], len(examples))
    read = features.open_rows(cut, examples, reader_count=np.inf)
    batches = np.split(np.arange(len(examples)), range(engine.batch_size, len(examples), engine.batch_size))
    outputs = (engine(read(indices)) for indices in batches)
    return concatenate_outputs([(logits, summary[:, : MAX_PROBE_WIDTH + 1].copy()) for logits, summary in outputs])


def fit_mixture(task: Task, settings: Phase, folds: Folds, head_logits: np.ndarray, embeddings: np.ndarray) -> Mixture:
    """Select a probe, and weights for it and the heads. Other tasks than single-label ones use the heads alone."""
    is_held_out = folds.indices >= 0
    has_enough_data = is_held_out.sum() >= MIN_IMAGES_FOR_TEMPERATURE and embeddings.shape[1] <= MAX_PROBE_WIDTH
    if not (isinstance(task, SingleLabelClassification) and has_enough_data):
        return Mixture(head_logits)
    targets = task.compute_targets(folds.examples)
    weights = compute_sample_weights(task, targets, settings)
    weights = np.ones(len(targets)) if weights is None else weights
    subsets = [folds.indices != fold for fold in range(folds.count + 1)]  # the last has all images
    candidates = []
    for probes in zip(*(fit_probes(embeddings[rows], targets[rows], weights[rows]) for rows in subsets), strict=True):
        logits = np.stack([head_logits, np.zeros_like(head_logits)])
        for rows, (kernel, bias) in zip(subsets, probes, strict=True):
            logits[1, ~rows] = embeddings[~rows] @ kernel + bias
        loss, (head_weight, probe_weight) = _fit_weights(task, logits[:, is_held_out], targets[is_held_out])
        final, first = ((probe_weight * kernel, probe_weight * bias) for kernel, bias in (probes[-1], probes[0]))
        mixed = (head_weight * logits[0] + probe_weight * logits[1]).astype(np.float32)
        candidates.append((loss, Mixture(mixed, head_weight, final, first)))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def _fit_weights(task: SingleLabelClassification, logits: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the minimum cross-entropy of a non-negative combination along the first axis, and its weights."""
    from scipy.optimize import minimize

    scales = np.array([1, max(logits[1].std(axis=1).mean(), 1e-6)])
    logits, soft_targets = logits / scales[:, None, None], task.smooth_targets(targets, 1 / (len(targets) + 2))

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixed = np.tensordot(weights, logits, 1)
        normalizers = task.compute_log_normalizer(mixed)
        gradient = np.tensordot(logits, np.exp(mixed - normalizers[:, None]) - soft_targets) / len(mixed)
        return (normalizers - (soft_targets * mixed).sum(axis=1)).mean(), gradient

    optimum = minimize(compute_loss_and_gradient, [0.5, 0.5], jac=True, bounds=[(MIN_HEAD_WEIGHT, None), (0, None)])
    return optimum.fun, optimum.x / scales
