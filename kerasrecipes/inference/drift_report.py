"""Compare unlabelled images with a run's held-out images: their embeddings, confidences and predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel

from kerasrecipes.data.dataset import Example, Listing
from kerasrecipes.data.splits.components import compute_group_ids
from kerasrecipes.data.splits.inheritance import SPLITS_FILE
from kerasrecipes.data.splits.subjects import assign_subjects
from kerasrecipes.errors import InputError
from kerasrecipes.inference.group_predictor import describe_group_options, extract_group_ids
from kerasrecipes.inference.new_data import group_copies, match_stored_splits
from kerasrecipes.inference.predictor import Run
from kerasrecipes.metrics import drift
from kerasrecipes.metrics.statistics import count_groups, encode_groups
from kerasrecipes.models.backbones.catalog import describe_backbone
from kerasrecipes.recipe.loader import read_recipe
from kerasrecipes.storage.record import Skipped
from kerasrecipes.system.csv_io import read_csv

SIGNIFICANCE_LEVEL = 0.01  # of the whole report; the tests share it by a Bonferroni correction
UNFAMILIAR_QUANTILE = 0.95
MAX_LISTED_IMAGES = 20
NO_GROUPS = "none"  # the `group_by` value for independent images


class DriftTest(BaseModel):
    is_drifted: bool
    p_value: float
    distance: float  # as in `EnergyTest`
    # The mean over groups, or a fraction for each class. Embeddings have neither.
    reference: float | dict[str, float] | None = None
    current: float | dict[str, float] | None = None


class UnfamiliarImage(BaseModel):
    path: str
    distance: float  # to the nearest held-out image, in multiples of the held-out images' `UNFAMILIAR_QUANTILE`


class DriftReport(BaseModel):
    is_drifted: bool
    count: int
    group_count: int
    reference_count: int
    reference_group_count: int
    tests: dict[str, DriftTest]  # embeddings, and either confidence and class_fractions, or values
    unfamiliar_fraction: float | None  # of images with a distance above 1; about 5% without drift
    most_unfamiliar: list[UnfamiliarImage]
    seen_in_training: int  # these images, and copies of them, are excluded
    skipped: list[Skipped]
    notes: list[str]

    @property
    def sentence(self) -> str:
        names = [name.replace("_", " ") for name, test in self.tests.items() if test.is_drifted]
        return (
            f"{'Drift in ' + ', '.join(names) if names else 'No significant drift'}: {self.count:,} images in "
            f"{self.group_count:,} groups, against {self.reference_count:,} held-out images in "
            f"{self.reference_group_count:,} groups."
        )


@dataclass(frozen=True)
class _Sample:
    examples: list[Example]  # labelled with their predictions
    confidence: np.ndarray
    embeddings: np.ndarray | None
    has_only_embeddings: bool = False  # if the predictions are an ensemble's out-of-fold ones, and so not tested

    @property
    def group_indices(self) -> np.ndarray:
        return encode_groups(compute_group_ids(self.examples))

    def limit_size(self) -> "_Sample":
        rows = drift.sample_across_groups(self.examples)
        embeddings = None if self.embeddings is None else self.embeddings[rows]
        examples = [self.examples[row] for row in rows]
        return replace(self, examples=examples, confidence=self.confidence[rows], embeddings=embeddings)


def report_drift(run: Run, listing: Listing, group_by: str | None) -> DriftReport:
    """Test the images of `listing` for drift. `group_by` replaces the detection of their subjects."""
    reference, notes = _read_reference(run)
    examples = _assign_groups(run, listing, group_by)
    readable = [example for example in examples if example.digest]
    splits = match_stored_splits(run, readable)
    unseen = group_copies(run, [example for example in readable if splits.get(example.digest) != "train"])
    if seen_count := len(readable) - len(unseen):
        notes.append(f"Left out {seen_count:,} images that the run trained on, whose confidences are optimistic.")
    current, skipped = _predict_sample(run, [*unseen, *(example for example in examples if not example.digest)])
    tested, reference_groups = current.limit_size(), reference.group_indices
    counts = count_groups(reference_groups), len(set(compute_group_ids(tested.examples)))
    reference_features = _build_features(run, reference)
    level = SIGNIFICANCE_LEVEL / len(reference_features)
    if min(counts) < 2 or math.comb(sum(counts), counts[1]) * level < 2:  # no permutation could reach `level`
        raise InputError(
            f"Too few independent groups for a drift test: {counts[1]:,} in the new images and {counts[0]:,} in the "
            f"run's held-out images. Of the {len(examples):,} new images, {seen_count:,} were trained on and "
            f'{len(skipped):,} are unreadable. {describe_group_options(listing)} "{NO_GROUPS}" groups only copies.'
        )
    tests, features = {}, _build_features(run, tested)
    for name, reference_rows in reference_features.items():
        sides = (reference_rows, reference_groups), (features[name], tested.group_indices)
        distance, p_value = drift.run_energy_test(*sides[0], *sides[1])
        tests[name] = DriftTest(is_drifted=p_value <= level, p_value=p_value, distance=distance)
        if name != "embeddings":
            tests[name].reference, tests[name].current = (_summarize_rows(run, name, *side) for side in sides)
    unfamiliar = _rank_unfamiliar_images(reference, current)
    return DriftReport(
        is_drifted=any(test.is_drifted for test in tests.values()),
        count=len(current.examples),
        group_count=count_groups(current.group_indices),
        reference_count=len(reference.examples),
        reference_group_count=counts[0],
        tests=tests,
        unfamiliar_fraction=float(np.mean([image.distance > 1 for image in unfamiliar])) if unfamiliar else None,
        most_unfamiliar=unfamiliar[:MAX_LISTED_IMAGES],
        seen_in_training=seen_count,
        skipped=skipped,
        notes=notes,
    )


def _read_reference(run: Run) -> tuple[_Sample, list[str]]:
    """Return the run's held-out predictions, with their embeddings if it stored any, and notes on what is missing."""
    is_cross_validated, path = run.result.cross_validation is not None, run.folder / drift.REFERENCE_FILE
    images = {row["path"]: row for row in read_csv(run.folder / SPLITS_FILE)}
    rows = {images[row["path"]]["hash"]: row for row in read_csv(run.folder / "predictions.csv")}
    if not rows:
        raise InputError(f"The run in {run.folder} has no validation or test images to compare new images with.")
    stored, notes = drift.DriftReference.load(path) if path.exists() else None, []
    has_only_embeddings = bool(stored and is_cross_validated and not run.result.test)
    if stored:
        digests = stored.digests
        if has_only_embeddings:
            notes.append(
                "The run has no test split and trained on all its images, so only the embeddings are tested, which "
                "training did not change. Set data.split.test for a full report."
            )
    elif digests := [digest for digest, row in rows.items() if row["split"] == "test" or not is_cross_validated]:
        notes.append(
            f"The run has no {drift.REFERENCE_FILE}, so only its predictions are tested, and no unfamiliar image is "
            "listed. A change in appearance can go undetected. Run its recipe again with another --out to store one."
        )
    else:
        digests = list(rows)
        notes.append(
            "The run has no test split, so only its predictions are tested, against out-of-fold ones. Those come from "
            "other weights, which can itself appear as drift. Set data.split.test for a full report."
        )
    if missing_count := len(set(digests) - rows.keys()):
        raise InputError(f"{run.folder / 'predictions.csv'} lacks {missing_count:,} images of {path}. Restore it.")
    examples = [
        Example(row["path"], row["predicted"], "test", digest, bytes, images[row["path"]].get("group") or None)
        for digest in digests
        for row in [rows[digest]]
    ]
    confidence = np.array([float(rows[digest]["confidence"]) for digest in digests])
    return _Sample(examples, confidence, stored.embeddings if stored else None, has_only_embeddings).limit_size(), notes


def _assign_groups(run: Run, listing: Listing, group_by: str | None) -> list[Example]:
    """Group by `group_by`, or else by the run's identifiers, or else by those that training would detect."""
    if group_by == NO_GROUPS:
        return listing.examples
    data = run.spec.recipe["data"]
    stated = [(data.get("columns") or {}).get("group") or [], data.get("split", {}).get("groups") or []]
    names = [name for value in stated for name in ([value] if isinstance(value, str) else value)]
    if any(group_ids := extract_group_ids(listing, [group_by] if group_by else run.task.group_by or names)):
        return [replace(example, group=group_id) for example, group_id in zip(listing.examples, group_ids, strict=True)]
    if group_by:
        raise InputError(f'The input has no values for "{group_by}". {describe_group_options(listing)}')
    settings = {"folder": run.folder, "split": {"groups": "stated" if "stated" in names else "auto"}}
    recipe = read_recipe({"data": settings}, (), describe_backbone)
    labels = {example.path: "" for example in listing.examples}
    return assign_subjects(recipe, listing, labels, held_out_count=0)[0].examples


def _predict_sample(run: Run, examples: Sequence[Example]) -> tuple[_Sample, list[Skipped]]:
    predicted, confidence, embeddings, skipped = [], [], [], []
    for example, outputs in zip(examples, run.try_predict_examples(examples, cache=True), strict=True):
        if isinstance(outputs, InputError):
            skipped.append(Skipped(example.path, str(outputs)))
            continue
        prediction = run.create_prediction(example, outputs)
        predicted.append(replace(example, label=prediction.label))
        confidence.append(prediction.confidence)
        embeddings.append(drift.compress_embeddings(outputs["embedding"][None])[0])
    return _Sample(predicted, np.array(confidence), np.array(embeddings)), skipped


def _build_features(run: Run, sample: _Sample) -> dict[str, np.ndarray]:
    """Return each test's array of shape [images, features]."""
    features = {} if sample.embeddings is None else {"embeddings": sample.embeddings}
    if sample.has_only_embeddings:
        return features
    if not run.task.class_names:
        return features | {"values": np.array([[float(example.label)] for example in sample.examples])}
    labels = [run.task.attach_label(example, example.label).names for example in sample.examples]
    decisions = np.array([[name in names for name in run.classes] for names in labels], float)
    # predictions.csv has six digits, and saturated confidences must not differ by rounding alone.
    return features | {"confidence": sample.confidence.round(3)[:, None], "class_fractions": decisions}


def _summarize_rows(run: Run, name: str, rows: np.ndarray, group_indices: np.ndarray) -> float | dict[str, float]:
    means = np.average(rows, axis=0, weights=1 / np.bincount(group_indices)[group_indices]).tolist()
    return dict(zip(run.classes, means, strict=True)) if name == "class_fractions" else means[0]


def _rank_unfamiliar_images(reference: _Sample, current: _Sample) -> list[UnfamiliarImage]:
    if reference.embeddings is None or current.embeddings is None:
        return []
    baseline, distances = drift.compute_nearest_distances(
        reference.embeddings, reference.group_indices, current.embeddings
    )
    distances /= np.quantile(baseline, UNFAMILIAR_QUANTILE) or 1
    order = np.argsort(-distances, kind="stable")
    return [UnfamiliarImage(path=current.examples[row].path, distance=distances[row]) for row in order]
