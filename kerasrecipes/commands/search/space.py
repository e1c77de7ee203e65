"""Validates `search.space` against the recipe, and creates each trial's recipe."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field, model_validator

from kerasrecipes.errors import InputError
from kerasrecipes.models.backbones.catalog import describe_backbone
from kerasrecipes.recipe.document import Document, Key, parse_scalars
from kerasrecipes.recipe.loader import read_recipe
from kerasrecipes.recipe.overrides import apply_overrides, mark_inherited, split_key
from kerasrecipes.recipe.resolver import list_written_phases
from kerasrecipes.recipe.schema import ResolvedRecipe, Section
from kerasrecipes.recipe.unused_keys import find_unused_keys
from kerasrecipes.recipe.validation import validate_document

GRID_POINT_COUNT = 5
SIGNIFICANT_DIGITS = 3  # finer differences only make best.yaml harder to read
SEARCHABLE_DATA_KEYS = ("data.image_size", "data.resize")
MAX_RANDOM_COMBINATIONS = 50
_MONITOR_ERROR = "can't be searched: trials are comparable only if one metric ranks them all."


@dataclass(frozen=True)
class Choices:
    values: tuple[Any, ...]

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def probes(self) -> tuple[Any, ...]:
        return self.values

    def get_value(self, coordinate: float) -> Any:
        return self.values[int(coordinate)]


class Bounds(Section):
    """A range as the user writes it. On a log scale, `step` is a factor."""

    min: float
    max: float
    scale: Literal["linear", "log"] = "linear"
    step: float | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _validate_bounds(self) -> "Bounds":
        if self.min >= self.max:
            raise ValueError(f"expected min below max, got min {self.min:g} and max {self.max:g}.")
        if self.scale == "log" and self.min <= 0:
            raise ValueError(f"expected min above 0 on a log scale, got {self.min:g}.")
        if self.scale == "log" and self.step is not None and self.step <= 1:
            raise ValueError(f"expected a step above 1, as it is a factor on a log scale, got {self.step:g}.")
        return self


@dataclass(frozen=True)
class Range:
    bounds: Bounds
    is_integer: bool = False

    @property
    def size(self) -> int | None:
        """The number of values, or None for a continuous range."""
        low, high, step = self.bounds.min, self.bounds.max, self._step
        if step is None:
            return None
        step_count = math.log(high / low, step) if self.bounds.scale == "log" else (high - low) / step
        return math.floor(step_count + 1e-9) + 1  # 0.3 / 0.1 falls just short of 3

    @property
    def probes(self) -> tuple[float, ...]:
        return self.bounds.min, self.bounds.max

    @property
    def _step(self) -> float | None:
        return self.bounds.step or (1 if self.is_integer and self.bounds.scale == "linear" else None)

    def get_value(self, coordinate: float) -> float:
        low, high, step = self.bounds.min, self.bounds.max, self._step
        if self.bounds.scale == "log":
            value = low * (step or high / low) ** coordinate
        else:
            value = low + (step or high - low) * coordinate
        if self.is_integer:
            return round(value)
        # A narrow range, such as 0.999 to 0.9999, needs more digits.
        extra_digits = max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
        return min(max(float(f"{value:.{12 if step else SIGNIFICANT_DIGITS + extra_digits}g}"), low), high)

    def discretize(self) -> "Range | Choices":
        if self.bounds.step:
            return self
        max_coordinate = self.size - 1 if self.size else 1
        values = (self.get_value(max_coordinate * point / (GRID_POINT_COUNT - 1)) for point in range(GRID_POINT_COUNT))
        return Choices(tuple(dict.fromkeys(values)))


# A tuner picks a coordinate in each dimension: an index, or a fraction from 0 to 1 for a continuous range.
Dimension = Choices | Range
Space = dict[str, Dimension]


def create_trial_recipe(recipe: ResolvedRecipe, overrides: Mapping[str, Any], origin: str = "trial") -> ResolvedRecipe:
    """Return `recipe` with `overrides` and without its `search` section.

    Every key is marked as inherited, since one that has no effect in this combination may have one in another.
    """
    document = mark_inherited(apply_overrides(recipe.config.document, overrides, origin))
    return read_recipe(document, {"search": None}, describe_backbone, origin)


def get_phase_key(recipe: ResolvedRecipe, phase: str, setting: str) -> str:
    return f"phases.{phase}.{setting}" if recipe.config.document.get(("phases",)) else f"training.{setting}"


def get_space_config(recipe: ResolvedRecipe) -> dict[str, Any]:
    if recipe.search.space:
        return recipe.search.space
    phase = recipe.phases[name := list_written_phases(recipe.config)[0]]
    rates = {"min": phase.learning_rate / 10, "max": phase.learning_rate * 30, "scale": "log"}
    return {
        get_phase_key(recipe, name, "learning_rate"): rates,
        "model.head.dropout": {"min": 0, "max": 0.7},
    } | ({} if recipe.trains_ensemble else {"model.head.units": [[], [256]]})


def read_space(recipe: ResolvedRecipe) -> tuple[Space, list[ResolvedRecipe]]:
    """Return the space, and a sample recipe for each choice and bound. Raise one InputError that lists all errors."""
    space_config = get_space_config(recipe)
    space: Space = {}
    errors: dict[str, str] = {}
    for key, value in space_config.items():
        try:
            space[key] = _parse_dimension(recipe, key, value)
        except InputError as error:
            errors[key] = str(error)
    validated: Space = {}
    samples: list[ResolvedRecipe] = []
    for key in space:
        try:
            recipes = _create_samples(recipe, space, key)
            validated[key] = _resolve_dimension(recipe, key, space[key], recipes[0])
            samples += recipes
        except InputError as error:
            errors[key] = str(error)
    if errors:
        raise InputError("\n".join(errors[key] for key in space_config if key in errors))
    # A grid varies its last keys fastest. With those of the last phase there, trials in a row share earlier phases.
    phase_indices: dict[Key, int] = {("phases", name): index for index, name in enumerate(recipe.phases)}
    return dict(sorted(validated.items(), key=lambda item: phase_indices.get(split_key(item[0])[:2], -1))), samples


def _get_location(recipe: ResolvedRecipe, key: str) -> str:
    return recipe.config.document.get_origin(("search", "space", key)).location


def _create_error(recipe: ResolvedRecipe, key: str, message: str) -> InputError:
    return InputError(f"{_get_location(recipe, key)}: {key}: {message}")


def _parse_dimension(recipe: ResolvedRecipe, key: str, value: Any) -> Dimension:
    section = split_key(key)[0]
    if section == "data" and key not in SEARCHABLE_DATA_KEYS:
        allowed = f"Of the data keys, only {' and '.join(SEARCHABLE_DATA_KEYS)} can."
        raise _create_error(recipe, key, f"can't be searched: trials must share their images and splits. {allowed}")
    if section in ("search", "extends", "decision"):
        raise _create_error(recipe, key, "can't be searched: it is not a setting of one trial.")
    if key == "training.monitor":
        raise _create_error(recipe, key, _MONITOR_ERROR)
    if not isinstance(value, dict):
        if not value:
            raise _create_error(recipe, key, "expected at least one choice, got none.")
        return Choices(tuple(value))
    bounds, errors = validate_document(Bounds, Document(values=value))
    if bounds is None or errors:
        lines = (_create_error(recipe, key, ": ".join((*part, message))) for part, message in errors.items())
        raise InputError("\n".join(map(str, lines)))
    return Range(bounds)


def _create_samples(recipe: ResolvedRecipe, space: Space, key: str) -> list[ResolvedRecipe]:
    """Return sample recipes for `key`. A value is invalid only if it is invalid in every combination.

    Two dropout rates, for example, are valid only with a choice of two layers.
    """
    location, recipes = _get_location(recipe, key), []
    messages: list[str] = []
    for value in space[key].probes:
        if valid_recipe := next(_iter_variants(recipe, space, key, value), None):
            recipes.append(valid_recipe)
            continue
        try:
            create_trial_recipe(recipe, {key: value}, location)
        except InputError as error:
            is_located = str(error).startswith(f"{location}: ")
            messages.append(str(error) if is_located else f"{location}: {key}: with {parse_scalars(value)}: {error}")
    if messages:
        raise InputError("\n".join(dict.fromkeys(messages)))
    if any(variant.training.monitor != recipe.training.monitor for variant in recipes):
        raise _create_error(recipe, key, _MONITOR_ERROR)
    if any(variant.model.teacher != recipe.model.teacher for variant in recipes):
        raise _create_error(recipe, key, "a teacher decides the splits, so set model.teacher outside the space.")
    if any(variant.model.earlier_run not in (None, recipe.model.earlier_run) for variant in recipes):
        raise _create_error(recipe, key, "an earlier run decides the splits, so set model.weights outside the space.")

    reason, parts = None, split_key(key)
    for value in space[key].probes:
        for variant in _iter_variants(recipe, space, key, value):
            reason = next((text for prefix, text in find_unused_keys(variant) if parts[: len(prefix)] == prefix), None)
            if reason is None:
                return [*recipes, variant]
    raise _create_error(recipe, key, f"has no effect in any trial: {reason}.")


def _iter_variants(recipe: ResolvedRecipe, space: Space, key: str, value: Any) -> Iterator[ResolvedRecipe]:
    """Yield the valid recipes with `key` set to `value`: alone, in pairs with other keys, and in full combinations."""
    others = {name: dimension.probes for name, dimension in space.items() if name != key}
    pairs = ({name: other} for name, values in others.items() for other in values)
    generator = random.Random(0)
    count = min(MAX_RANDOM_COMBINATIONS, 3 * math.prod(map(len, others.values()))) if len(others) > 1 else 0
    combinations = ({name: generator.choice(values) for name, values in others.items()} for _ in range(count))
    for context in itertools.chain([{}], pairs, combinations):
        try:
            yield create_trial_recipe(recipe, {**context, key: value}, _get_location(recipe, key))
        except InputError:
            continue


def _resolve_dimension(recipe: ResolvedRecipe, key: str, dimension: Dimension, sample: ResolvedRecipe) -> Dimension:
    """Make a range integer if the schema converted the probe's float to an int, and discretize it for a grid."""
    if isinstance(dimension, Choices):
        return dimension
    value, step = Document(values=sample.config.model_dump(mode="json")).get(split_key(key)), dimension.bounds.step
    is_integer = isinstance(value[0] if isinstance(value, list) else value, int)
    if is_integer and step and dimension.bounds.scale == "linear" and not step.is_integer():
        raise _create_error(recipe, key, f"step: expected a whole number, got {step:g}.")
    resolved = Range(dimension.bounds, is_integer)
    return resolved.discretize() if recipe.search.tuner == "grid" else resolved
