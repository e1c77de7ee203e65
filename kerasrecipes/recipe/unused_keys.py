"""Find the keys that have no effect in a recipe, each with the reason.

Setting such a key is an error. One that is a default or inherited is omitted from the recipe that a run saves.
"""

import re
from collections.abc import Iterable, Set
from typing import Any

from kerasrecipes.errors import InputError
from kerasrecipes.recipe.consistency import KeyErrors
from kerasrecipes.recipe.document import Key, parse_scalars
from kerasrecipes.recipe.overrides import ALTERNATIVES, Overrides, parse_overrides
from kerasrecipes.recipe.resolver import SHARED_KEYS, describe_ensemble_obstacle, list_written_phases
from kerasrecipes.recipe.schema import Augment, ResolvedRecipe, SplitName

_UNUSED_BY_COMMAND = {
    "run": ("a single run. Use `kerasrecipes search`", r"search\."),
    "evaluate": (
        "`evaluate`, which scores every image as the run resizes it",
        r"(?!data\.)|data\.(task|unlabelled|limit|split|image_size|resize|pixel_range|extra_bands)\b",
    ),
}


def format_unused_message(reason: str) -> str:
    return f"has no effect: {reason}."


def parse_command_overrides(command: str, overrides: Overrides) -> dict[str, Any]:
    """Parse `overrides`, and raise InputError for one that `command` never reads."""
    parsed, (description, pattern) = parse_overrides(overrides), _UNUSED_BY_COMMAND[command]
    if key := next((key for key in parsed if re.match(pattern, key)), None):
        raise InputError(f"{key}: has no effect on {description}.")
    return parsed


def validate_not_explicit(recipe: ResolvedRecipe, unused: Iterable[tuple[Key, str]]) -> list[Key]:
    """Return the `unused` keys, and raise InputError if the user set one of them."""
    reasons = dict(unused)
    for key, reason in reasons.items():
        # The folds of a search still use the seed, but a run's saved recipe has no search.
        if recipe.config.document.is_explicit(key) and not (key == ("data", "split", "seed") and recipe.search.folds):
            raise InputError(recipe.config.document.format_error(key, format_unused_message(reason)))
    return list(reasons)


def find_unused_keys(recipe: ResolvedRecipe) -> KeyErrors:
    """Yield each key that can have no effect in `recipe`, set or not, with the reason."""
    get_value, model = recipe.config.document.get, recipe.model
    for section, alternatives in ALTERNATIVES.items():
        if section == "model" and model.earlier_run:
            continue
        for alternative, dependent_keys in alternatives.items():
            if getattr(getattr(recipe, section), alternative) is None:
                yield from (((section, key), f"it requires {section}.{alternative}") for key in dependent_keys)
    if recipe.data.split.folds:
        yield ("data", "split", "validation"), "data.split.folds holds every training image out in turn"
    if not model.teacher:
        yield ("data", "unlabelled"), "it is for a teacher to label, and there is no model.teacher"
    if recipe.data.label_pattern:
        yield ("data", "level"), "data.label_pattern takes the labels from the files' names"
    if not model.head.units:
        yield ("model", "head", "activation"), "the head has no hidden layers (model.head.units)"
    if (recipe.config.model.head.ensemble_size or 1) > 1 and (obstacle := describe_ensemble_obstacle(recipe)):
        yield ("model", "head", "ensemble_size"), obstacle
    if model.head.pooling != "attention":
        for key in ("queries", "blocks", "tokens", "grid"):
            yield ("model", "head", key), "it requires `pooling: attention`"
    elif all(phase.unfrozen_percent != 0 for phase in recipe.phases.values()):
        yield ("model", "head", "tokens"), "no phase keeps the backbone frozen"
    shape_layers = [name for layer in model.layers or () for name in layer if re.match("Flatten|Global|Reshape", name)]
    if shape_layers and shape_layers[-1] != "Reshape":
        yield ("model", "head", "pooling"), "the last of `layers` already gives one vector for each image"
    first_phase = next(iter(recipe.phases.values()))
    if first_phase.unfrozen_percent == 0 or not model.pretrained:
        yield ("training", "head_phase"), "the first phase fine-tunes no pretrained layers"
    augments_each_epoch = first_phase.has_batch_augmentation or (first_phase.augment and not recipe.augment.views)
    has_cached_layers = recipe.training.cache and first_phase.unfrozen_percent != 100 and not augments_each_epoch
    if recipe.training.precision == "int8" and not has_cached_layers:
        yield ("training", "precision"), "int8 is for cached layers, and the first phase has none"
    if not (recipe.augment.changes_pixels or recipe.augment.layers):
        yield ("augment", "views"), "`augment` enables no transformation"
    elif not any(phase.augment for phase in recipe.phases.values()):
        yield from ((("augment", key), "every phase sets `augment: false`") for key in Augment.model_fields)
    elif not recipe.augment.changes_pixels:
        yield ("augment", "views"), "augment.layers changes each batch, and is never cached"
    for key in SHARED_KEYS:
        values = [get_value(("phases", name, key)) for name in list_written_phases(recipe.config)]
        extends_shared = key == "optimizer" and any(isinstance(value, dict) and "name" not in value for value in values)
        if None not in values and not extends_shared:
            yield ("training", key), "every phase sets its own"
    for name, phase in recipe.phases.items():
        if not phase.augment and parse_scalars(get_value(("phases", name, "augment"))) is True:
            yield ("phases", name, "augment"), "the recipe's `augment` section enables no transformation"
        if model.layers is not None and str(get_value(("phases", name, "unfreeze"))).lower() != "all":
            yield ("phases", name, "unfreeze"), "a model made of `layers` always trains all of them"
        if model.layers is not None or phase.unfrozen_percent == 0:
            for key in ("backbone_learning_rate", "layer_decay", "lora_rank", "drop_path"):
                yield ("phases", name, key), "this phase trains no part of a backbone"
        elif phase.layer_decay == 1 and parse_scalars(get_value(("phases", name, "layer_decay"))) not in (None, 1):
            yield ("phases", name, "layer_decay"), "this phase unfreezes only the last stage"
        if not model.pretrained:
            yield ("phases", name, "train_batch_norm"), "without pretrained weights, BatchNormalization always trains"
        elif phase.unfrozen_percent == 0 and phase.train_batch_norm:
            yield ("phases", name, "train_batch_norm"), "this phase unfreezes nothing"
        elif not phase.train_batch_norm and parse_scalars(get_value(("phases", name, "train_batch_norm"))) is True:
            yield ("phases", name, "train_batch_norm"), f"{model.backbone} has no BatchNormalization"


def find_keys_unused_on_data(
    recipe: ResolvedRecipe, source_splits: Set[SplitName], final_splits: Set[SplitName]
) -> KeyErrors:
    """Yield the keys that have no effect on data that comes with `source_splits` and ends with `final_splits`."""
    split, limit = recipe.data.split, recipe.data.limit
    kept_splits = set() if split.pooled else source_splits
    for name in ("validation", "test"):
        if name in kept_splits:
            yield ("data", "split", name), f"the data has a {name} split of its own"
        if name not in final_splits and isinstance(limit, dict):
            yield ("data", "limit", name), f"there is no {name} split"
    is_limited = final_splits & limit.keys() if isinstance(limit, dict) else limit
    has_folds = split.folds or recipe.trains_ensemble
    if not (is_limited or has_folds or any(getattr(split, name) for name in {"validation", "test"} - kept_splits)):
        yield ("data", "split", "seed"), "the run makes no split of this data"
    if split.pooled and source_splits == {"train"}:
        yield ("data", "split", "pooled"), "the data has no splits of its own"
    if "validation" not in final_splits and not split.folds:
        reason = "there is no validation split"
        if names := [name for name, phase in recipe.phases.items() if phase.early_stopping]:
            yield from ((("phases", name, "early_stopping"), reason) for name in names)
            yield ("training", "early_stopping"), reason
        if recipe.training.monitor != "accuracy":
            yield ("training", "monitor"), reason
