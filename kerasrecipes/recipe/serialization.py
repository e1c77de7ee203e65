"""Serialize a ResolvedRecipe to plain values, and diff two serialized recipes."""

from collections.abc import Iterable, Iterator
from typing import Any

from kerasrecipes.recipe.document import Key
from kerasrecipes.recipe.resolver import SHARED_KEYS
from kerasrecipes.recipe.schema import PhaseSettings, ResolvedRecipe
from kerasrecipes.recipe.unused_keys import find_unused_keys


def serialize_recipe(recipe: ResolvedRecipe, without: Iterable[Key] = ()) -> dict[str, Any]:
    """Return plain values that load as `recipe`. Unused keys are omitted, because setting one is an error."""
    values = recipe.model_dump(mode="json", exclude_none=True, exclude={"search"})
    phases, training = values["phases"], values["training"]
    # A value that all phases share moves to `training`, where a single override can still change it.
    for key in PhaseSettings.model_fields:
        first, *others = (phase.get(key) for phase in phases.values())
        if first is not None and all(other == first for other in others):
            training[key] = first
            for phase in phases.values():
                del phase[key]
    kept_keys = {("training", key) for key in SHARED_KEYS} | {("model", "head", "ensemble_size")}
    for *parents, name in [*without, *(key for key, _ in find_unused_keys(recipe) if key not in kept_keys)]:
        section = values
        for part in parents:
            section = section.get(part, {})
        section.pop(name, None)
    if not any(phase.augment for phase in recipe.phases.values()):
        del values["augment"]
    values["data"] = {key: value for key, value in values["data"].items() if value not in ({}, [])}
    return {key: value for key, value in values.items() if key != "decision" or value}


def diff_values(before: Any, after: Any, key: Key = ()) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from diff_values(before.get(name), after.get(name), (*key, name))
        if key == ("phases",) and before.keys() == after.keys() and list(before) != list(after):
            yield "the phases are in another order"
    elif before != after:
        old_value, new_value = ("not set" if value is None else value for value in (before, after))
        yield f"{'.'.join(key)} was {old_value} and is now {new_value}"
