"""RecipeConfig → ResolvedRecipe. Every default that depends on other keys, the backbone or the data is set here.

Each call of `_apply_defaults` lists its sources from the highest precedence to the lowest. What the recipe states comes
before all of them, and the schema's constant defaults after.
"""

import math
from collections.abc import Mapping
from typing import Any

from kerasrecipes.recipe.overrides import DEFAULT_PHASE
from kerasrecipes.recipe.schema import (
    MAX_ENSEMBLE_SIZE,
    BackboneSpec,
    Head,
    Model,
    Phase,
    PhaseSettings,
    RecipeConfig,
    ResolvedRecipe,
    RunSettings,
    Section,
)
from kerasrecipes.storage.migrations import MAX_TOKEN_COUNT

Defaults = Mapping[str, Any]
SplitCounts = Mapping[str, int]

SHARED_KEYS = set(PhaseSettings.model_fields)
DEFAULT_BACKBONE = "dinov2_small"
HEAD_PHASE = "head"

PRETRAINED_HEAD = {"dropout": (0.3,), "standardize": True}
ATTENTION_HEAD = {"queries": 4, "tokens": 64, "dropout": (0.25,)}
CNN_STRIDE = 32
ENSEMBLE_SIZE, ENSEMBLE_QUERIES = 5, 2  # four queries a member validated no better, in 1.5 times the time
# With these, a member's update depends on no other member's gradient, and not on the scale of its own.
ELEMENTWISE_OPTIMIZERS = "adam", "adamax", "adamw", "lion", "nadam", "rmsprop"
NORM_CLIPPING = {"clipnorm", "global_clipnorm"}

FROM_SCRATCH = {"epochs": 30}
FROZEN_EPOCHS, MIN_FROZEN_STEPS = 20, 100  # few images get more epochs
MIN_ATTENTION_EPOCHS, MAX_ATTENTION_STEPS = 8, 800  # many images get fewer
FINE_TUNING = {"epochs": 5, "learning_rate": 1e-5}  # a head's rate would destroy pretrained weights
MIN_RATE_FOR_NEW_HEAD = 3e-4  # a first phase that fine-tunes below this rate gets a head phase before it
SINGLE_LABEL = {"label_smoothing": 0.1, "class_weights": "mild"}
TRAINING_BY_TASK: dict[str, Defaults] = {
    "several labels": {"monitor": "mean_average_precision"},
    "regression": {"monitor": "mean_absolute_error", "label_smoothing": 0.0, "class_weights": "none"},
}

STUDENT_PHASE = {"unfreeze": "25%", "epochs": 8, "learning_rate": 1e-3, "warmup": 0.1}
STUDENT_AUGMENTATION = {"rotation": 15.0, "zoom": 0.3, "shift": 0.1, "brightness": 0.2, "contrast": 0.2}
STUDENT_VIEW_COUNT = 4  # the teacher predicts each view once


def resolve_recipe(config: RecipeConfig, backbone: BackboneSpec | None, counts: SplitCounts | None) -> ResolvedRecipe:
    """Without `counts`, the images in each split, a value that depends on them stays None."""
    resolver = _Resolver(config, backbone, counts)
    values: dict[str, Any] = dict(config) | {name: getattr(resolver, name) for name in ("data", "augment", "model")}
    values["training"] = RunSettings(**resolver.training.model_dump(include=set(RunSettings.model_fields)))
    values["phases"] = resolver.resolve_phases()
    recipe = ResolvedRecipe.model_construct(**values)
    recipe._config, recipe._backbone_spec = config, backbone
    return _resolve_ensemble_size(recipe)


def resolve_for_counts(recipe: ResolvedRecipe, counts: SplitCounts) -> ResolvedRecipe:
    return resolve_recipe(recipe.config, recipe.backbone_spec, counts)


def apply_default_backbone(model: Model) -> Model:
    return model if model.layers is not None else _apply_defaults(model, {"backbone": DEFAULT_BACKBONE})


def list_written_phases(config: RecipeConfig) -> list[str]:
    """Return the names of all phases but an added head phase."""
    return list(config.phases or [DEFAULT_PHASE])


def describe_ensemble_obstacle(recipe: ResolvedRecipe) -> str | None:
    """Return why the head cannot be an ensemble, or None if it can."""
    model, first, fold_count = recipe.model, next(iter(recipe.phases.values())), recipe.data.split.folds
    is_elementwise = first.optimizer["name"] in ELEMENTWISE_OPTIMIZERS and not first.optimizer.keys() & NORM_CLIPPING
    head_obstacles = {
        "it requires pretrained weights": not model.pretrained,
        "heads with hidden layers or BatchNormalization are not averaged": model.head.units or model.head.batch_norm,
    }
    training_obstacles = {
        "the first phase does not keep the backbone frozen": first.unfrozen_percent != 0,
        "a teacher's predictions would reveal each fold's labels": model.teacher,
        "it requires the task's own loss": first.loss,
        "batch augmentation can mix the images of different folds": first.has_batch_augmentation,
        f"it requires one of {', '.join(ELEMENTWISE_OPTIMIZERS)} without clipping by norm": not is_elementwise,
        "with data.split.folds, it requires one phase with `keep: last`": fold_count and not recipe.keeps_last_epoch,
        f"with data.split.folds, it must be equal to that, and at most {MAX_ENSEMBLE_SIZE}": fold_count
        and (fold_count > MAX_ENSEMBLE_SIZE or recipe.config.model.head.ensemble_size not in (None, fold_count)),
    }
    obstacles = head_obstacles | ({} if model.earlier_run else training_obstacles)
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _resolve_ensemble_size(recipe: ResolvedRecipe) -> ResolvedRecipe:
    head = recipe.model.head
    size: int | None = head.ensemble_size or recipe.data.split.folds or ENSEMBLE_SIZE
    if recipe.model.earlier_run:  # a run from random weights stores no size
        size = head.ensemble_size or 1
    if describe_ensemble_obstacle(recipe):
        size = 1 if recipe.model.pretrained else None
    if (size or 1) > 1 and head.pooling == "attention" and not recipe.config.model.head.queries:
        head = head.model_copy(update={"queries": ENSEMBLE_QUERIES})
    model = recipe.model.model_copy(update={"head": head.model_copy(update={"ensemble_size": size})})
    return recipe.model_copy(update={"model": model})


def _apply_defaults[SectionT: Section](section: SectionT, *sources: Defaults | bool | None) -> SectionT:
    """Fill the keys that `section` does not set. The first source that has a key wins, and a false one is skipped."""
    defaults = {
        key: value for source in reversed(sources) if isinstance(source, Mapping) for key, value in source.items()
    }
    return section.model_copy(update={key: defaults[key] for key in defaults.keys() - section.model_fields_set})


class _Resolver:
    def __init__(self, config: RecipeConfig, backbone: BackboneSpec | None, counts: SplitCounts | None) -> None:
        self.config, self.backbone, self.counts, self.pretrained = config, backbone, counts, config.model.pretrained
        self.data = _apply_defaults(config.data, {"image_size": (backbone.image_size,) * 2} if backbone else None)
        self.training = _apply_defaults(config.training, TRAINING_BY_TASK.get(self.data.kind))
        self.is_tuned_student = (
            bool(config.model.teacher and backbone and self.pretrained)
            and config.phases.keys() <= {DEFAULT_PHASE}
            and _apply_defaults(config.phases.get(DEFAULT_PHASE, Phase()), STUDENT_PHASE).unfrozen_percent != 0
        )
        self.augment = _apply_defaults(
            config.augment,
            bool(config.model.teacher) and {"views": STUDENT_VIEW_COUNT},
            self.is_tuned_student and not config.augment.model_fields_set - {"views"} and STUDENT_AUGMENTATION,
        )
        self.model = apply_default_backbone(config.model).model_copy(update={"head": self._resolve_head()})

    def _resolve_head(self) -> Head:
        head, backbone = self.config.model.head, self.backbone
        if backbone:
            # On a student's trained layers, attention only adds weights to overfit and to ship.
            uses_attention = self.pretrained and backbone.published and not self.is_tuned_student
            head = _apply_defaults(head, {"pooling": "attention" if uses_attention else backbone.poolings[0]})
        has_attention = head.pooling == "attention"
        head = _apply_defaults(head, has_attention and ATTENTION_HEAD, self.pretrained and PRETRAINED_HEAD)
        if has_attention and backbone:
            depth = len(backbone.stages)
            blocks = tuple(sorted({math.ceil(depth / 2), depth}))
            head = _apply_defaults(head, backbone.is_transformer and {"blocks": blocks})
            head = _apply_defaults(head, {"grid": self._compute_grid(backbone, len(head.blocks or (depth,)))})
        return head

    def _compute_grid(self, backbone: BackboneSpec, block_count: int) -> int | None:
        """Halve the token grid until the data has at most MAX_TOKEN_COUNT tokens. None is the full grid."""
        if self.counts is None:
            return None
        train_count = self.counts["train"] + self.counts.get("unlabelled", 0)
        row_count = block_count * (sum(self.counts.values()) + train_count * (self.augment.views or 0))
        stride = backbone.size_multiple if backbone.is_transformer else CNN_STRIDE
        full_grid = [math.ceil(length / stride) for length in self.data.image_size]
        side = max(full_grid)
        while side > 1 and row_count * math.prod(min(side, length) for length in full_grid) > MAX_TOKEN_COUNT:
            side = math.ceil(side / 2)
        return side if side < max(full_grid) else None

    def resolve_phases(self) -> dict[str, Phase]:
        shared = {key: getattr(self.training, key) for key in self.training.model_fields_set & SHARED_KEYS}
        written = self.config.phases or {DEFAULT_PHASE: Phase()}
        phases = {name: self._resolve_phase(phase, shared, self.is_tuned_student) for name, phase in written.items()}
        first = next(iter(phases.values()))
        has_new_head = self.pretrained and not self.model.earlier_run and self.training.head_phase is None
        if not (has_new_head and first.unfrozen_percent != 0 and first.learning_rate < MIN_RATE_FOR_NEW_HEAD):
            return phases
        name = HEAD_PHASE
        while name in phases:
            name = f"new_{name}"
        # `training` was written for fine-tuning. A constant schedule carries over, as callbacks may set the rate.
        inherited = {"loss", "class_weights", "label_smoothing"}
        inherited |= {"schedule"} if first.schedule == "constant" else set()
        settings = first.model_dump(include=inherited) | {"batch_size": self.training.batch_size}
        return {name: self._resolve_phase(Phase(augment=False), settings), **phases}

    def _resolve_phase(self, written: Phase, shared: Defaults, is_student_phase: bool = False) -> Phase:
        backbone = self.backbone
        phase = _apply_defaults(written, shared)
        phase._augmentation_layers = self.augment.layers or ()
        phase = _apply_defaults(
            phase,
            self.pretrained and phase.schedule == "constant" and {"warmup": 0},
            is_student_phase and STUDENT_PHASE,
            bool(phase.loss) and {"label_smoothing": 0.0},
            {"unfreeze": "none" if self.pretrained else "all"},
        )
        phase = _apply_defaults(
            phase,
            is_student_phase and self._get_student_defaults(phase),
            self.pretrained and (self._get_frozen_defaults(phase) if phase.unfrozen_percent == 0 else FINE_TUNING),
            self.pretrained and not self.data.label_separator and SINGLE_LABEL,
            FROM_SCRATCH,
        )
        # An optimizer without a name adds its arguments to the one in `training`.
        base_optimizer = {} if "name" in phase.optimizer else {"name": "adam"} | shared.get("optimizer", {})
        is_last_stage = backbone and backbone.stages[-1:] == (phase.unfreeze,)
        return phase.model_copy(
            update={
                "optimizer": base_optimizer | phase.optimizer,
                "augment": phase.augment and (self.augment.changes_pixels or bool(self.augment.layers)),
                "unfreeze": phase.unfreeze if self.model.layers is None else "all",
                "train_batch_norm": phase.train_batch_norm and (not backbone or backbone.batch_norm),
                "layer_decay": 1.0 if is_last_stage else phase.layer_decay,
            }
        )

    def _get_student_defaults(self, phase: Phase) -> Defaults:
        phase = _apply_defaults(phase, {"train_batch_norm": bool(self.backbone and self.backbone.batch_norm)})
        # With frozen BatchNormalization, the head's rate would destroy pretrained weights.
        return (
            {"train_batch_norm": True}
            if phase.train_batch_norm
            else {"backbone_learning_rate": phase.learning_rate / 20}
        )

    def _get_frozen_defaults(self, phase: Phase) -> Defaults:
        has_attention, epochs = self.model.head.pooling == "attention", None
        if self.counts:
            step_count = math.ceil(self.counts["train"] / phase.batch_size)
            epochs = max(FROZEN_EPOCHS, math.ceil(MIN_FROZEN_STEPS / step_count))
            if has_attention:
                epochs = min(epochs, max(MIN_ATTENTION_EPOCHS, math.ceil(MAX_ATTENTION_STEPS / step_count)))
        # Choosing an epoch on a few hundred images mostly selects noise, and inflates the validation figure.
        is_monitored = phase.early_stopping or "monitor" in self.config.training.model_fields_set
        keep = "best" if is_monitored or phase.schedule == "constant" else "last"
        return {"epochs": epochs, "warmup": 0.1, "keep": keep} | ({"learning_rate": 3e-4} if has_attention else {})
