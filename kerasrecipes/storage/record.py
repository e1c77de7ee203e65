"""The typed contents of result.json: a run's specification and its results."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self, TypedDict

from pydantic import BaseModel, field_validator

from kerasrecipes.storage.metrics import CrossValidation, Metrics, Score
from kerasrecipes.storage.migrations import FORMAT, open_stored_json
from kerasrecipes.storage.output_directory import SPEC_FILE

RESULT_FILE = "result.json"  # written last, so it marks a finished run
MODEL_FILE, EMBEDDINGS_FILE, OUT_OF_FOLD_FILE = "model.keras", "familiar.npy", "out_of_fold.npz"
MODEL_CARD_FILE = "model_card.md"
Resize = Literal["crop", "pad", "stretch"]
CURRENT_DECODER = 2  # runs of format 1, and those that continue them, decode with 1


class ImageFormat(BaseModel, frozen=True):
    """The parameters that convert an image to pixels. Stored with a run, and part of the cache key."""

    image_size: tuple[int, int]
    resize: Resize
    decoder: int = CURRENT_DECODER
    pixel_range: tuple[float, float] | None = None  # black and white levels; None scales each deep image
    extra_bands: Literal["alpha", "ignore"] = "alpha"

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Checkpoint names hash the repr, so the default of `extra_bands` is omitted to keep stored runs resumable."""
        return (argument for argument in super().__repr_args__() if argument != ("extra_bands", "alpha"))


class ModelInput(ImageFormat, frozen=True):
    """The input that model.keras expects, and the classes that loading it requires."""

    interpolation: str = "bicubic"
    pixels: str = "RGB, 0 to 255, shaped (batch, height, width, 3)"
    requires: list[str] = ["keras"]

    @property
    def format(self) -> ImageFormat:
        return ImageFormat(**{name: getattr(self, name) for name in ImageFormat.model_fields})


class HubRecord(TypedDict):
    """An hf:// backbone's origin and config files, so that continuing from the run needs no download."""

    repository: str
    revision: str | None
    configs: dict[str, Any]


class CodeFingerprint(BaseModel):
    source: str  # a hash
    probe: float | None = None  # of a loss or metric: its value on fixed data, which covers what the hash does not


class RunSpec(BaseModel):
    """The fields that identify a run, all known before training."""

    format: int = FORMAT
    classes: list[str]
    counts: dict[str, int]
    model: ModelInput
    recipe: dict[str, Any]
    data_fingerprint: str
    weights_digest: str | None  # of a local weights file, an earlier run or a registered backbone

    teacher_digest: str | None = None
    custom_weights_digest: str | None = None  # of the final weights, if the caller's own code trained them
    code: dict[str, str] = {}  # the source hash of each custom layer class
    training_code: dict[str, CodeFingerprint] = {}  # of registered losses, metrics and augmentation layers
    backbone: HubRecord | None = None
    source_spec: dict[str, Any] = {}  # the `data` values that the reader used; not compared between runs

    @field_validator("recipe")
    @classmethod
    def _validate_sections(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        if not all(isinstance(recipe.get(section), dict) for section in ("data", "model", "training")):
            raise ValueError("expected the sections data, model and training")
        return recipe

    @property
    def revision(self) -> str | None:
        """The commit of an hf:// backbone, unless it was read from a local directory."""
        return self.backbone["revision"] if self.backbone else None

    def pin_revision(self) -> Self:
        """Return a copy whose recipe names the commit of its hf:// backbone."""
        values = copy.deepcopy(self.recipe)
        if self.backbone and self.revision:
            values["model"]["backbone"] = f"hf://{self.backbone['repository']}@{self.revision}"
        return self.model_copy(update={"recipe": values})


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass(frozen=True)
class Precision:
    """The dtypes of a phase's training computation, before and after its cut."""

    frozen: str = "float32"
    trained: str = "float32"


class PhaseRecord(BaseModel):
    name: str
    epochs: int
    best_epoch: int
    steps: int | None = None  # per epoch
    seconds: float
    trainable_parameters: int
    precision: Precision = Precision()
    cut: str | None  # the layer whose cached output training started from
    validation: Score | None


class FittedDecision(BaseModel):
    """The values that a run fitted for its recipe's `decision`."""

    positive: str | None = None
    threshold: float | None = None  # the probability from which `positive` is predicted
    max_distance: float | None = None  # from the nearest training image; an image further away gets no label
    group_pooling: Literal["mean", "max"] | None = None  # set by `decision.level: group`; see `pool_probabilities`
    group_threshold: float | None = None  # the pooled probability from which a group is `positive`
    group_by: list[str] | None = None  # the identifiers by which `predict` groups new images


class FrozenCut(BaseModel):
    """The last layer that no phase trained. `predict` caches its output."""

    layer: str
    shape: tuple[int, ...]
    fingerprint: str


class Result(RunSpec):
    date: str | None = None  # when it finished, in ISO 8601 with the offset from UTC
    folder: str | None = None  # the original directory, used to relocate paths after a project moves
    probe: list[float] | None = None  # with custom layers, the logits for a fixed input
    skipped: list[Skipped]
    notes: list[str]
    grouping_details: list[str] = []  # sentences on what was grouped; `notes` has only a summary
    seconds: float
    features_computed: int  # images whose frozen-layer features were computed and cached
    features_reused: int  # cache hits
    approximate_confidences: int = 0  # high-margin held-out images that were not recomputed in float32
    litert: list[int] | None = None  # the checksums that tie predict.tflite to model.keras
    frozen: FrozenCut | None = None
    runtimes: list[str] = []  # the engines that computed features, each with its precision
    temperature: float
    thresholds: list[float] | None = None  # for multi-label runs, each class's probability threshold
    target: tuple[float, float] | None = None  # the centre and scale of a regression's training labels
    limits: tuple[float, float] | None = (
        None  # the range that a regression is clipped to, if many labels equal both ends
    )
    margin: float | None = None  # the half-width of a regression's 90% prediction interval
    decision: FittedDecision | None = None
    callbacks: list[str] = []  # the class names of the caller's callbacks
    weights_from: str | None = None  # the run whose weights were reused, if only the decision differs
    warning: str | None = None  # set if the model predicts the same label for every image
    kept_phase: str
    phases: list[PhaseRecord]
    validation: Metrics | None  # with folds, pooled over all out-of-fold predictions
    validation_split: Metrics | None = None  # if the model trained on that split: its out-of-fold predictions alone
    cross_validation: CrossValidation | None = None
    test: Metrics | None
    test_without_leaks: Metrics | None = None  # if some but not all test images share a group with another split
    group_validation: Metrics | None = None  # with `decision.level: group`, of the pooled predictions
    group_test: Metrics | None = None
    versions: dict[str, str]
    hardware: dict[str, Any]

    @property
    def trained_on_validation(self) -> bool:
        return bool(self.cross_validation and self.counts.get("validation"))


def read_result(directory: Path) -> Result:
    """Read the record of the finished run in `directory`."""
    with open_stored_json(directory / RESULT_FILE) as values:
        return Result.model_validate(values)


def read_run_spec(directory: Path) -> RunSpec | None:
    return read_record(directory / RESULT_FILE, Result) or read_record(directory / SPEC_FILE, RunSpec)


def read_record[Record: RunSpec](path: Path, record_type: type[Record]) -> Record | None:
    if not path.is_file():
        return None
    with open_stored_json(path) as values:
        return record_type.model_validate(values)
