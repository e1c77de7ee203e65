"""Calibrates the model and fits its decision rule on held-out images, then predicts the validation and test splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import keras
import numpy as np

from kerasrecipes.data.dataset import SPLITS, Dataset, Example
from kerasrecipes.data.splits.assignment import sample_examples
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.features.engines import open_engine
from kerasrecipes.features.extractor import FeatureExtractor
from kerasrecipes.features.runtime import Engine, predict_images, predict_rows
from kerasrecipes.metrics.drift import MAX_SAMPLE_SIZE, DriftReference
from kerasrecipes.metrics.group_pooling import fit_group_decision
from kerasrecipes.metrics.out_of_distribution import MAX_REFERENCE_COUNT, OutOfDistributionDetector
from kerasrecipes.metrics.scores import SplitPredictions
from kerasrecipes.metrics.statistics import encode_groups
from kerasrecipes.metrics.thresholds import SHORTAGE_ADVICE, fit_decision
from kerasrecipes.models import layer_names
from kerasrecipes.models.builder import Network
from kerasrecipes.models.heads import get_named_outputs
from kerasrecipes.planner import Cut, Plan
from kerasrecipes.recipe.schema import Decision, SplitName
from kerasrecipes.system.progress import show_progress, suppress_progress
from kerasrecipes.tasks.task import Task
from kerasrecipes.training.records import OutOfFold

MIN_RECOMPUTE_COUNT, RECOMPUTE_CHUNK_SIZE = 12, 8
# A drift test detects the rounding of int8 features, so its reference is recomputed in float32, for this many images.
MAX_RECOMPUTED_REFERENCES = 128
# Low-precision logits are kept only if their margin exceeds these multiples of the RMS and the maximum observed shift.
RMS_SHIFT_FACTOR, MAX_SHIFT_FACTOR = 4, 1.5


@dataclass(frozen=True)
class Evaluation:
    task: Task  # calibrated, and with the decision
    answers: dict[SplitName, SplitPredictions]  # for the validation and test splits, if not empty
    ood_detector: OutOfDistributionDetector | None
    out_of_fold: OutOfFold | None
    notes: list[str]
    drift_reference: DriftReference | None = None


@dataclass
class TensorReader:
    """Computes `tensor` for any images from the cached features at `cut`. `count` is the expected number of images."""

    tensor: keras.KerasTensor
    cut: Cut
    features: FeatureExtractor
    count: int

    @cached_property
    def _engine(self) -> Engine:
        return open_engine(self.cut.tensor, [self.tensor], self.count)

    def __call__(self, examples: Sequence[Example], *, exact: bool = False) -> np.ndarray:
        count = len(examples)
        if not count:
            return np.empty((0, self.tensor.shape[-1]), np.float32)
        if self.cut.is_pixels:
            return np.stack(list(predict_images(self._engine, examples, self.features.format, "Evaluating")))
        rows = self.features.open_rows(self.cut.in_float32 if exact else self.cut, examples)
        if self.tensor is self.cut.tensor:
            return rows(np.arange(count)).astype(np.float32)
        return predict_rows(self._engine, rows, count)


def evaluate_splits(
    decision: Decision,
    dataset: Dataset,
    network: Network,
    plan: Plan,
    features: FeatureExtractor,
    out_of_fold: OutOfFold | None = None,
    temperature: float = 1.0,
) -> Evaluation:
    """Evaluate, and fold the fitted temperature into the output layer, so that the saved model predicts the same.

    `temperature` is the one that is already folded in. Out-of-fold predictions replace a validation split.
    """
    splits = {split: dataset.split(split) for split in SPLITS[2 if out_of_fold else 1 :]}
    # Rounding would inflate every distance, and shift a pooled probability whatever the images' margins.
    cut = plan.final_cut.in_float32 if decision.unknown or decision.level == "group" else plan.final_cut
    read = TensorReader(network.logits, cut, features, sum(map(len, splits.values())))
    logits = {split: read(examples) * temperature for split, examples in splits.items()}
    folds: dict[SplitName, np.ndarray] = {}
    if out_of_fold:
        train, indices = dataset.non_test_examples, np.flatnonzero(out_of_fold.folds >= 0)
        splits["validation"] = tuple(train[index] for index in indices)
        logits["validation"], folds["validation"] = out_of_fold.logits[indices], out_of_fold.folds[indices]
    fitted = _fit_detector(dataset, network, plan, features, out_of_fold) if decision.unknown else None
    detector, distances = fitted or (None, {})

    targets = network.task.compute_targets(splits["validation"])
    group_indices = encode_groups(compute_group_ids(splits["validation"]))
    task = network.task.calibrate(logits["validation"], targets, group_indices)
    probabilities = task.compute_probabilities(logits["validation"] / task.temperature)
    task, notes = fit_decision(task, decision, probabilities, targets, group_indices, distances.get("validation"))
    if decision.level == "group":
        held_out = SplitPredictions(task, splits["validation"], probabilities, distances=distances.get("validation"))
        task, group_notes = fit_group_decision(decision, held_out, dataset.examples)
        notes += group_notes
    if not out_of_fold and any(note.endswith(SHORTAGE_ADVICE) for note in notes):
        notes.append("data.split.folds sets the decision on all images outside the test split, and not only on a few.")

    def compute_exact(examples: Sequence[Example]) -> np.ndarray:
        return read(examples, exact=True) * (temperature / task.temperature)

    predictions = {}
    for split, examples in ((split, splits[split]) for split in SPLITS[1:] if splits[split]):
        scaled, is_exact = logits[split] / task.temperature, cut.precision == "float32" or split in folds
        approximate = frozenset() if is_exact else recompute_low_margin_logits(task, examples, scaled, compute_exact)
        probabilities = task.compute_probabilities(scaled)
        predictions[split] = SplitPredictions(
            task, examples, probabilities, approximate, distances.get(split), folds.get(split)
        )
    for weight in network.model.get_layer(layer_names.LOGITS).weights:
        weight.assign(weight.numpy() / (task.temperature / temperature))
    unseen = [example for scored in predictions.values() if scored.folds is None for example in scored.examples]
    if not unseen and out_of_fold and plan.phases[0].folds:  # an ensemble's training changes no embedding
        unseen = list(splits["validation"])
    is_cached = cut.compute_precision == "float32"  # float16 storage shifts an embedding too little to be detected
    reference_count = min(len(unseen), MAX_SAMPLE_SIZE if is_cached else MAX_RECOMPUTED_REFERENCES)
    embedding = get_named_outputs(network.model)["embedding"]
    embed = TensorReader(embedding, cut if is_cached else cut.in_float32, features, reference_count)
    reference = DriftReference.from_examples(unseen, embed, reference_count) if unseen else None
    return Evaluation(task, predictions, detector, out_of_fold, notes, reference)


def _fit_detector(
    dataset: Dataset, network: Network, plan: Plan, features: FeatureExtractor, out_of_fold: OutOfFold | None
) -> tuple[OutOfDistributionDetector, dict[SplitName, np.ndarray]]:
    """Fit the out-of-distribution detector on the training images, and return it with the held-out distances."""
    train = dataset.non_test_examples if out_of_fold else dataset.split("train")
    read = TensorReader(get_named_outputs(network.model)["embedding"], plan.final_cut, features, len(dataset.examples))
    references = sample_examples(train, MAX_REFERENCE_COUNT, 0, every_class=True)
    detector = OutOfDistributionDetector.from_embeddings(read(references))
    splits = SPLITS[2 if out_of_fold else 1 :]
    distances = {split: detector.compute_distances(read(dataset.split(split), exact=True)) for split in splits}
    if out_of_fold:  # each fold is measured against the others
        fold_by_digest = {example.digest: fold for example, fold in zip(train, out_of_fold.folds, strict=True)}
        reference_folds = np.array([fold_by_digest[example.digest] for example in references])
        fold_distances = np.zeros(len(train))
        for fold in range(len(out_of_fold.best_epochs)):
            fold_detector = replace(detector, directions=detector.directions[reference_folds != fold])
            indices = np.flatnonzero(out_of_fold.folds == fold)
            fold_distances[indices] = fold_detector.compute_distances(read([train[index] for index in indices]))
        distances["validation"] = fold_distances[out_of_fold.folds >= 0]
    return detector, distances


def recompute_low_margin_logits(
    task: Task, examples: Sequence[Example], logits: np.ndarray, recompute: Callable[[Sequence[Example]], np.ndarray]
) -> frozenset[int]:
    """Replace low-precision `logits` by exact ones, in order of margin, until the rest are far from a decision.

    Return the indices of the images that keep their low-precision logits.
    """
    margins = task.compute_margins(logits)
    order, shifts = np.argsort(margins, kind="stable"), np.empty(0)
    safe_margin = np.inf
    with show_progress("Checking low-margin predictions in float32", len(order)) as advance, suppress_progress():
        while len(shifts) < len(order) and margins[order[len(shifts)]] <= safe_margin:
            indices = order[len(shifts) : max(len(shifts) + RECOMPUTE_CHUNK_SIZE, MIN_RECOMPUTE_COUNT)]
            decisions = task.compute_decisions(task.compute_probabilities(logits[indices]))
            logits[indices] = recompute([examples[index] for index in indices])
            is_unchanged = (task.compute_decisions(task.compute_probabilities(logits[indices])) == decisions).all(
                axis=1
            )
            signed_margins = np.where(is_unchanged, 1, -1) * task.compute_margins(logits[indices])
            shifts = np.append(shifts, signed_margins - margins[indices])
            safe_margin = max(RMS_SHIFT_FACTOR * np.sqrt(np.mean(shifts**2)), MAX_SHIFT_FACTOR * np.abs(shifts).max())
            advance(len(indices))
    return frozenset(order[len(shifts) :].tolist())
