"""The keys of a recipe, their types and their limits.

Defaults that depend on other keys are filled in by `resolver.py`; the ones here hold everywhere.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.objectives import (
    KERAS_LOSSES,
    KERAS_METRICS,
    REPORTED_METRICS,
    format_call,
    normalize_name,
    parse_call,
)
from kerasrecipes.recipe.document import Document, parse_scalars
from kerasrecipes.storage.metrics import Monitor
from kerasrecipes.storage.record import RESULT_FILE, Resize

MAX_IMAGE_SIZE, MAX_ENSEMBLE_SIZE = 4096, 20
KERAS_WEIGHTS_SUFFIXES = ".keras", ".h5"
OPTIMIZERS = (
    "adadelta", "adafactor", "adagrad", "adam", "adamax", "adamw", "ftrl", "lamb", "lion", "muon", "nadam", "rmsprop",
    "schedulefreeadamw", "sgd",
)  # fmt: skip


def _accept_scalar(item_type: Any) -> BeforeValidator:
    """Return a validator that accepts a single `item_type` value in place of a list."""
    input_type = item_type | list[item_type]
    return BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value], input_type)


def _parse_image_size(value: Any) -> Any:
    if isinstance(value, list | tuple) and len(value) != 2:
        raise ValueError(f"expected one number or [height, width], found {len(value)} numbers.")
    return value if isinstance(value, list | tuple) else [value, value]


def _validate_pair(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"expected [black, white], found {parse_scalars(value)}.")
    return value


def _validate_range_order(value: tuple[float, float]) -> tuple[float, float]:
    if value[0] >= value[1]:
        raise ValueError(f"expected [black, white] with black below white, found [{value[0]:g}, {value[1]:g}].")
    return value


def _validate_label_pattern(value: str) -> str:
    try:
        group_count = re.compile(value).groups
    except re.error as error:
        raise ValueError(f'"{value}" is not a regular expression: {error}.') from None
    if group_count != 1:
        raise ValueError(f'expected one (group) around the label, found {group_count} in "{value}".')
    return value


def _validate_path_template(value: str) -> str:
    if "{}" not in value:
        raise ValueError(f'expected {{}} where the table\'s value goes, found "{value}".')
    return value


def _parse_unfreeze(value: str) -> str:
    if value.endswith("%") and not (re.fullmatch(r"\d+(\.\d+)? ?%", value) and float(value[:-1]) <= 100):
        raise ValueError(f'expected a percentage from 0% to 100%, found "{value}".')
    return value.lower()


def _parse_keras_arguments(value: Any) -> Any:
    """Return `value` as JSON values, which a run can store. Reject the functions and objects that Python may pass."""

    def serialize_path(actual: object) -> str:
        if isinstance(actual, Path):
            return str(actual)
        raise ValueError(
            f"expected numbers and text, found an object of type {type(actual).__name__}. "
            "Give its name in Keras, or {class_name: …, config: {…}}."
        )

    return json.loads(json.dumps(parse_scalars(value), default=serialize_path))


def _parse_optimizer(value: Any) -> dict[str, Any]:
    settings = _parse_keras_arguments(value) if isinstance(value, dict) else {"name": value}
    name = str(settings.get("name", "adam"))
    if name.lower() not in OPTIMIZERS:
        hint = suggest_spelling(name, OPTIMIZERS)
        raise ValueError(f'Keras has no optimizer "{name}".{hint} It has {", ".join(OPTIMIZERS)}.')
    if "decay" in settings:
        raise ValueError("Keras ignores decay. Use the phase's schedule, or the optimizer's weight_decay.")
    if "learning_rate" in settings:
        raise ValueError("learning_rate belongs beside the optimizer, not inside it.")
    return settings | {"name": name.lower()} if "name" in settings else settings


def _parse_named(value: Any) -> tuple[str, dict[str, Any]]:
    """Return the name and the arguments of a loss or a metric."""
    arguments = _parse_keras_arguments(value if isinstance(value, dict) else {"name": value})
    if not isinstance(name := arguments.pop("name", None), str) or not all(map(str.isidentifier, arguments)):
        raise ValueError(f"expected a name or {{name: …, argument: value}}, found {parse_scalars(value)}.")
    name, inline_arguments = parse_call(name)
    return name, _parse_keras_arguments(inline_arguments) | arguments


def _parse_loss(value: Any) -> dict[str, Any]:
    name, arguments = _parse_named(value)
    return {"name": normalize_name(name, KERAS_LOSSES), **arguments}


def _parse_monitor(value: Any) -> Monitor:
    name, arguments = _parse_named(value)
    return format_call(normalize_name(name, REPORTED_METRICS | KERAS_METRICS), arguments)


def _parse_layer(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {str(value): {}}
    if isinstance(value, dict) and len(value) == 1:
        ((name, arguments),) = value.items()
        if arguments is None or isinstance(arguments, dict):
            return {name: _parse_keras_arguments(arguments or {})}
    raise ValueError(f"expected a layer's name, or Name: {{argument: value}}, found {parse_scalars(value)}.")


def _validate_search_dimension(value: Any) -> Any:
    if not isinstance(value, dict | list | tuple):
        raise ValueError(f'expected a list of choices or {{min: …, max: …}}, found "{value}".')
    return value


def _parse_patience(value: Any) -> Any:
    if parse_scalars(value) is True:
        raise ValueError("expected the number of epochs to wait for a better score, such as 3, found true.")
    return 0 if parse_scalars(value) is False or value == "none" else value


Count = Annotated[int, Field(ge=1)]
ClassName = str | float  # YAML may parse a class name as a number
Column = Annotated[str, BeforeValidator(lambda value: value, json_schema_input_type=str | int)]
Units = Annotated[int, Field(ge=1, le=65536)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
OpenFraction = Annotated[float, Field(gt=0, lt=1)]
Side = Annotated[int, Field(ge=1, le=MAX_IMAGE_SIZE)]
SplitName = Literal["train", "validation", "test"]
Pooling = Literal["attention", "average", "max", "flatten", "token"]
LearningRate = Annotated[float, Field(gt=0)]
ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_parse_image_size, Side | tuple[Side, Side])]
PixelRange = Annotated[tuple[float, float], BeforeValidator(_validate_pair), AfterValidator(_validate_range_order)]
LayerSpec = Annotated[dict[str, dict[str, Any]], BeforeValidator(_parse_layer, json_schema_input_type=str | dict)]
OptimizerSpec = Annotated[dict[str, Any], BeforeValidator(_parse_optimizer, json_schema_input_type=str | dict)]
LossSpec = Annotated[dict[str, Any], BeforeValidator(_parse_loss, json_schema_input_type=str | dict)]
MonitorSpec = Annotated[Monitor, BeforeValidator(_parse_monitor, json_schema_input_type=str | dict)]
ClassWeights = Annotated[dict[str, Annotated[float, Field(gt=0)]], Field(min_length=1)]


class Section(BaseModel):
    """Base class of the recipe's sections. A field's docstring goes into the JSON Schema and docs/reference.md."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Columns(Section):
    """Each is a column's name, or its number from 1."""

    path: Column | None = None
    """The column of file names. By default the one called `path`, or else the one whose cells name images."""
    label: Column | Annotated[tuple[Column, ...], Field(min_length=2)] | None = None
    """The column of classes, a list of one-hot columns, or `folder` for each image's directory. By default `label`."""
    split: Column | None = None
    """The column of splits, or `none`. By default `split`, or one with values such as `train` and `test`."""
    group: Column | Annotated[tuple[Column, ...], Field(min_length=1)] | None = None
    """A column, a list, or `none`. Rows that share a value in any stay in one split. By default, all identifiers."""
    presence: Column | None = None
    """With a row for each image and class: the column whose 0 means absent, or `none`. By default like `Confidence`."""


class Split(Section):
    validation: Fraction = 0.1
    """The fraction of all images to validate on, if the data has no validation split."""
    test: Fraction = 0.2
    """The fraction of all images to test on, if the data has no test split."""
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    """Cross-validate with this many folds of all but the test images, and then train on all folds."""
    pooled: bool = False
    """Ignore the data's own splits, and make new ones from all its images."""
    seed: Seed = 0
    """Decides which images go into which split, and which ones `limit` keeps."""
    groups: Literal["auto", "stated"] | tuple[str, ...] | None = None
    """What stays in one split. `auto`, the default: copies and subjects. `stated`: only identical files and a `group`.
    A list: those, copies, and the named identifiers, such as `[cow, 'directory:2']`."""


class Data(Section):
    """Paths are absolute once a recipe is loaded. Exactly one of tfds, folder, table and arrays is set."""

    tfds: str | None = None
    """A source: the name of a TensorFlow Datasets set."""
    folder: Path | dict[SplitName, Path] | None = None
    """A source: a directory or zip archive of class or split directories, or one for each split."""
    table: Path | dict[SplitName, Path] | None = None
    """A source: a CSV, .xlsx, Parquet, JSON or list file with a row for each image, or one for each split."""
    arrays: Path | None = None
    """A source: an .npz file with `images`, `labels` and optionally `splits`."""
    unlabelled: Path | None = None
    """With `model.teacher`: a directory of further images, which the teacher labels."""
    task: Literal["classification", "regression"] | None = None
    """With `regression`, each label is a number to predict. The default is `classification`."""
    label: str | None = None
    """With `tfds`: the label feature, where there are several."""
    include: str | None = None
    """With `folder`: only the files that match this pattern, such as `*/Imgs/*.jpg`."""
    label_pattern: Annotated[str, AfterValidator(_validate_label_pattern)] | None = None
    """With `folder`: a regular expression whose one group takes the label from the file's name."""
    level: Count | None = None
    """With `folder`: the nesting level of the class directories. 1 is the outermost, not counting the split's."""
    ignore_tables: Annotated[tuple[str, ...], _accept_scalar(str)] = ()
    """With `folder`: the names or patterns of tables beside the images that give no labels, splits or subjects."""
    columns: Columns | None = None
    worksheet: str | None = None
    """With `table`: the worksheet of an .xlsx file. By default the one that names images."""
    finding_values: dict[str, Literal["present", "absent", "unlabelled"]] = {}
    """With a column for each class: what other cells than 0 and 1 mean, as in `{empty: absent, -1: present}`."""
    path_template: Annotated[str, AfterValidator(_validate_path_template)] | None = None
    """With `table`: the file's path, with `{}` for the cell, such as `train/{}.jpg`."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """With `table`: the separator between an image's labels, such as `;`. It makes the task multi-label."""
    relabel: dict[str, str] = {}
    """Rename or merge classes, as in `{'tabby*': cat}`. The first pattern that matches a label wins."""
    drop: Annotated[tuple[str, ...], _accept_scalar(ClassName)] = ()
    """Classes to leave out."""
    split: Split = Split()
    image_size: ImageSize = (64, 64)
    """One number, or `[height, width]`. With a backbone, the default is the backbone's."""
    resize: Resize = "stretch"
    """How an image of another shape is fitted: by cropping its centre, adding black bars, or stretching it."""
    pixel_range: PixelRange | None = None
    """The values that become black and white in images of over 8 bits. By default, the training images decide."""
    extra_bands: Literal["alpha", "ignore"] | None = None
    """For a band besides grey or RGB: use it as transparency, or drop it. Required if it looks like data."""
    limit: Count | dict[SplitName, Count] | None = None
    """Use a stratified sample of this many images from each split, or from some, as in `{train: 500}`."""

    @property
    def kind(self) -> Literal["one label", "several labels", "regression"]:
        if self.task == "regression":
            return "regression"
        return "several labels" if self.table and self.label_separator else "one label"


class Augment(Section):
    flip: Literal["none", "horizontal", "vertical", "both"] = "none"
    """Mirror half of the images."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 0
    """The maximum rotation, in degrees either way."""
    zoom: Fraction = 0
    """The maximum change of scale, as a fraction."""
    shift: Fraction = 0
    """The maximum translation, as a fraction of the side."""
    brightness: Fraction = 0
    """The maximum change of brightness, as a fraction."""
    contrast: Fraction = 0
    """The maximum change of contrast, as a fraction."""
    views: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Augment each image this many times and cache the features. By default, every epoch augments anew."""
    layers: tuple[LayerSpec, ...] | None = Field(None, exclude_if=lambda layers: not layers)
    """[Keras or registered layers](extending.md#augmentation-layers), as in `model.layers`, for each training batch."""

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        """Checkpoint names hash the repr and cache keys the dump, so both omit `layers` unless it is set."""
        return (argument for argument in super().__repr_args__() if argument != ("layers", None))

    @property
    def changes_pixels(self) -> bool:
        """Whether a key other than `layers` transforms the images."""
        return self.flip != "none" or any((self.rotation, self.zoom, self.shift, self.brightness, self.contrast))


class Head(Section):
    pooling: Pooling | None = None
    """How features become one vector. By default `attention` on a published pretrained backbone, else `average`."""
    queries: Annotated[int, Field(ge=1, le=64)] | None = None
    """With `attention`: how many weighted averages of the tokens a head learns. By default 4, or 2 in an ensemble."""
    blocks: Annotated[tuple[Count, ...], Field(min_length=1), _accept_scalar(Count)] | None = None
    """With `attention` on a transformer: the blocks to read, ending with the last. By default the middle one too."""
    tokens: Count | None = None
    """With `attention`: on a frozen backbone, each step uses this many random tokens of an image. By default 64."""
    grid: Count | None = None
    """With `attention`: average neighbouring tokens, to at most this many a side. By default, fewer on much data."""
    ensemble_size: Annotated[int, Field(ge=1, le=MAX_ENSEMBLE_SIZE)] | None = None
    """How many heads are [averaged](better.md#the-ensemble), one for each fold. On a frozen backbone, by default 5."""
    standardize: bool | None = None
    """Give each feature mean 0 and variance 1 on the training images. On pretrained weights, the default is `true`."""
    units: Annotated[tuple[Units, ...], _accept_scalar(Units)] = ()
    """The sizes of the hidden layers. The output layer is added from the data."""
    activation: str = "relu"
    """The activation of the hidden layers, by its name in Keras."""
    batch_norm: bool = False
    """Add BatchNormalization after each hidden layer or, if there are none, after the pooling."""
    dropout: Annotated[tuple[Fraction, ...], Field(min_length=1), _accept_scalar(Fraction)] = (0,)
    """The dropout rate after the hidden layers, or a rate for each. Without hidden layers, it follows the pooling.

    On pretrained weights the default is 0.3. With `attention` it is 0.25.
    """


def is_model_file(backbone: object) -> bool:
    """Return whether a value of `model.backbone` is a path, not a name."""
    return str(backbone).endswith(".keras") and "://" not in str(backbone)


class Model(Section):
    """Exactly one of backbone and layers is set once a recipe is loaded."""

    backbone: str | None = None
    """A built-in or registered name, `hf://owner/repo[@revision]`, `keras://NAME` or a .keras file.

    By default `dinov2_small`.
    """
    weights: Annotated[Literal["pretrained", "random"] | Path, Field(union_mode="left_to_right")] = "pretrained"
    """A path names an earlier run, a safetensors file or its directory or, for `keras://`, a .keras or .h5 file."""
    layers: tuple[LayerSpec, ...] | None = None
    """Instead of a backbone: Keras layers, as `Name` or `Name: {argument: value}`. They get RGB from 0 to 1."""
    teacher: Path | None = None
    """A finished run to distil: its predictions are further targets. It [changes defaults](small-models.md)."""
    head: Head = Head()

    @property
    def pretrained(self) -> bool:
        return self.layers is None and self.weights != "random"

    @property
    def backbone_file(self) -> Path | None:
        return Path(str(self.backbone)) if is_model_file(self.backbone) else None

    @property
    def earlier_run(self) -> Path | None:
        return self.weights if isinstance(self.weights, Path) and (self.weights / RESULT_FILE).is_file() else None


class PhaseSettings(Section):
    """The keys that `training` sets for all phases and that a phase may override."""

    epochs: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """By default about 20 on a frozen backbone, fitted to the data; 5 with pretrained layers unfrozen; otherwise 30."""
    learning_rate: LearningRate = 1e-3
    """The default is 3e-4 for an attention head, and 1e-5 where pretrained layers are unfrozen."""
    schedule: Literal["constant", "cosine", "linear"] = "cosine"
    """How the learning rate changes. `cosine` and `linear` fall to zero over the phase."""
    warmup: Fraction = 0
    """The fraction of the phase's steps over which the rate rises from zero. On a frozen backbone, 0.1."""
    early_stopping: Annotated[int, Field(ge=0), BeforeValidator(_parse_patience, int | Literal[False, "none"])] = 0
    """Stop after this many epochs without a better validation score. 0 is never."""
    batch_size: Count = 32
    """Images in a step, over all devices. Batches may be a little smaller, so that the last one is not tiny."""
    optimizer: OptimizerSpec = {"name": "adam"}
    """A Keras optimizer, by name or as `{name: sgd, momentum: 0.9}`.

    A phase that gives arguments without a `name` adds them to the optimizer in `training`.
    """
    loss: LossSpec | None = None
    """A [Keras or registered loss](extending.md#losses), by name or as `{name: huber, delta: 2}`.

    The default is the cross-entropy, or the mean absolute error for a regression.
    """
    class_weights: Literal["none", "mild", "balanced"] | ClassWeights = "none"
    """Give rare classes more weight. With `balanced`, every class has the same total weight in the loss.

    `mild` goes part of the way, and is the default with one label on pretrained weights. A mapping such as
    `{defect: 5}` gives the weights itself, and 1 to the other classes.
    """
    label_smoothing: Fraction = 0
    """As in Keras's losses. With one label on pretrained weights and no `loss`, the default is 0.1."""
    weight_averaging: Fraction = 0
    """Validate and keep a moving average of the weights, with this momentum for each step, such as 0.99."""
    mixup: Annotated[float, Field(ge=0)] = 0
    """Blend pairs of images and their labels. This is the beta distribution's alpha, such as 0.2."""
    cutmix: Annotated[float, Field(ge=0, le=1)] = 0
    """Paste part of one image into another, and blend the labels. This is the beta distribution's alpha, such as 1."""
    rand_augment: Annotated[float, Field(ge=0, le=1)] = 0
    """Apply two random RandAugment operations to each batch, at up to this strength, such as 0.3."""


class RunSettings(Section):
    """The keys of `training` that apply to a whole run."""

    monitor: MonitorSpec = "accuracy"
    """The [validation metric](extending.md#metrics) that selects the best epoch, phase and trial.

    The default is `mean_average_precision` with several labels, and `mean_absolute_error` for a regression.
    """
    precision: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    """`auto` uses int8 or bfloat16 where the hardware is faster with it. The saved model is always float32."""
    cache: Annotated[Literal["auto", False], BeforeValidator(lambda value: parse_scalars(value))] = "auto"
    """`false` caches no features, and runs the whole model in every step."""
    head_phase: Annotated[Literal[False], BeforeValidator(lambda value: parse_scalars(value))] | None = None
    """`false` adds no [phase that trains the new head](better.md#fine-tuning) before a first phase that fine-tunes."""


class Training(RunSettings, PhaseSettings):
    pass


class Phase(PhaseSettings):
    unfreeze: Annotated[str, AfterValidator(_parse_unfreeze)] = "none"
    """How much of the backbone trains: `none`, `all`, a stage and all after it, or its last part, such as `20%`.

    Without pretrained weights, the default is `all`.
    """
    augment: bool = True
    """Whether the `augment` section applies."""
    keep: Literal["best", "last"] | None = None
    """Which epoch's weights to keep. By default `best`, but `last` on a frozen backbone with a falling rate."""
    train_batch_norm: bool = False
    """Also train a pretrained backbone's BatchNormalization where it is unfrozen."""
    backbone_learning_rate: LearningRate | None = None
    """The learning rate of the backbone's last stage, if it should differ from the head's `learning_rate`."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1
    """Each stage of the backbone gets the learning rate of the stage after it, times this factor."""
    lora_rank: Annotated[int, Field(ge=0, le=1024)] | None = None
    """Train each unfrozen dense or convolution kernel through a low-rank update of this rank. 0 trains it directly."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The probability that training skips the last residual branch for an image. Earlier ones are skipped less."""
    _augmentation_layers: tuple[dict[str, dict[str, Any]], ...] = PrivateAttr(())

    @property
    def augmentation_layers(self) -> tuple[dict[str, dict[str, Any]], ...]:
        """The recipe's `augment.layers`, if this phase augments."""
        return self._augmentation_layers if self.augment else ()

    @property
    def epoch_count(self) -> int:
        assert self.epochs is not None, "the recipe was resolved without split counts"
        return self.epochs

    @property
    def unfrozen_percent(self) -> float | None:
        """`unfreeze` in percent, or None if it names a stage."""
        return float(self.unfreeze[:-1]) if self.unfreeze.endswith("%") else {"none": 0, "all": 100}.get(self.unfreeze)

    @property
    def has_batch_augmentation(self) -> bool:
        """Whether mixup, CutMix, RandAugment or `augment.layers` changes each batch."""
        return any((self.mixup, self.cutmix, self.rand_augment, self.augmentation_layers))

    @property
    def optimizer_arguments(self) -> dict[str, Any]:
        ema_arguments = {"use_ema": True, "ema_momentum": self.weight_averaging} if self.weight_averaging else {}
        return self.optimizer | ema_arguments


class Decision(Section):
    """How probabilities become a label. It is fitted on held-out images, and changes no weight."""

    positive: Annotated[str, BeforeValidator(lambda value: value, json_schema_input_type=ClassName)] | None = None
    """The class whose threshold is set, by `recall`, `precision` or `specificity`."""
    recall: OpenFraction | None = None
    """The minimum recall: the fraction of the `positive` class's images that must be detected."""
    precision: OpenFraction | None = None
    """The minimum precision: the fraction of `positive` predictions that must be correct."""
    specificity: OpenFraction | None = None
    """The minimum specificity: the fraction of the other classes' images that must not be predicted as `positive`."""
    level: Literal["image", "group"] | None = None
    """`group` adds one prediction for each patient, lot or video, with its own threshold. The default is `image`."""
    unknown: Annotated[float, Field(gt=0, le=0.5)] | None = None
    """Give no label to out-of-distribution images, and to at most this fraction of in-distribution ones."""


class Search(Section):
    tuner: Literal["random", "grid", "bayesian", "hyperband"] = "bayesian"
    """The KerasTuner algorithm that chooses the trials."""
    trials: Count = 30
    """How many trials to run. The first is the recipe as written."""
    folds: Annotated[int, Field(ge=2, le=100)] | None = None
    """Score each trial by cross-validation over the training and validation images."""
    space: dict[str, Annotated[Any, BeforeValidator(_validate_search_dimension)]] = {}
    """Dotted keys, each with a list of choices or `{min, max, scale}`. By default, the head and the learning rate."""


@dataclass(frozen=True)
class BackboneSpec:
    """The properties of a backbone that resolving and validating a recipe need, without building it."""

    stages: tuple[str, ...]
    image_size: int
    poolings: tuple[Pooling, ...]  # the first is the default without attention
    min_size: int = 1
    size_multiple: int = 1
    batch_norm: bool = True  # whether it may contain BatchNormalization layers
    published: bool = True  # a registered backbone may output a vector, which has no tokens to attend over

    @property
    def is_transformer(self) -> bool:
        return "token" in self.poolings


class _RecipeSections(Section):
    seed: Seed = 0
    """Seeds the weights, the order of examples, dropout and augmentation; never the split."""
    data: Data
    augment: Augment = Augment()
    model: Model = Model()
    training: RunSettings = RunSettings()
    phases: dict[str, Phase] = {}
    decision: Decision = Decision()
    search: Search = Search()


class RecipeConfig(_RecipeSections):
    """A recipe as written, after `extends` and overrides. Its document has the file and line of each key."""

    training: Training = Training()
    _document: Document = PrivateAttr(default_factory=Document)

    @property
    def document(self) -> Document:
        return self._document

    def with_document(self, document: Document) -> "RecipeConfig":
        config = self.model_copy()
        config._document = document
        return config

    def is_explicit(self, key: str) -> bool:
        """Whether the user set the dotted `key` in this very recipe or an override, as opposed to inheriting it."""
        return self._document.is_explicit(tuple(key.split(".")))


class ResolvedRecipe(_RecipeSections):
    """The values that a run uses. Each phase has all its settings, so `training` has none of them."""

    _config: RecipeConfig = PrivateAttr()
    _backbone_spec: BackboneSpec | None = PrivateAttr()

    @property
    def config(self) -> RecipeConfig:
        return self._config

    @property
    def backbone_spec(self) -> BackboneSpec | None:
        return self._backbone_spec

    @property
    def name(self) -> str:
        return Path(self.config.document.name).stem

    @property
    def trains_ensemble(self) -> bool:
        """Whether the first phase trains a head for each fold. A continued run trains their merged head as one."""
        return (self.model.head.ensemble_size or 1) > 1 and not self.model.earlier_run

    @property
    def keeps_last_epoch(self) -> bool:
        """Whether training selects no epoch and no phase, so that it needs no validation images."""
        return [phase.keep for phase in self.phases.values()] == ["last"]

    @property
    def trial_folds(self) -> int | None:
        return self.search.folds or self.data.split.folds

    def error(self, key: str, message: str) -> InputError:
        """Return an error about the dotted `key`, with the file and line that set it."""
        document = self.config.document
        return InputError(document.format_error(document.locate(tuple(key.split("."))), message))
