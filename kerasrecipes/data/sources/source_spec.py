"""A source spec holds the `data` values that a reader used. A run stores it, and a rerun inherits it."""

from contextlib import suppress
from typing import Any

from kerasrecipes.data.sources.table_parser import normalize_header
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.overrides import ALTERNATIVES, read_document
from kerasrecipes.recipe.schema import Columns, ResolvedRecipe
from kerasrecipes.storage.record import read_run_spec


def apply_stored_source_spec(recipe: ResolvedRecipe) -> ResolvedRecipe:
    """Return the recipe to pass to a reader. Its `config` stays as written, so the run's identity does not change."""
    spec = _read_source_spec(recipe)
    values = {key: value for key, value in spec.items() if getattr(recipe.data, key) is None}
    if columns := spec.get("columns"):
        stated = (recipe.data.columns or Columns()).model_dump(mode="json", exclude_none=True)
        overridden = {role: names for role, names in stated.items() if names != columns.get(role)}
        if "label" in overridden:
            columns.pop("presence", None)  # it qualified the previous label column
        reassigned = set().union(*map(_normalize_names, overridden.values())) - {"none"}
        columns = {role: names for role, names in columns.items() if reassigned.isdisjoint(_normalize_names(names))}
        values["columns"] = Columns(**columns | stated)
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=values)})


def _normalize_names(names: str | list[str]) -> set[str]:
    return set(map(normalize_header, [names] if isinstance(names, str) else names))


def _read_source_spec(recipe: ResolvedRecipe) -> dict[str, Any]:
    """Return the spec of the run that stored `recipe`, unless the recipe now names another source or worksheet."""
    document, keys = recipe.config.document, [("data", key) for key in (*ALTERNATIVES["data"], "worksheet")]
    with suppress(InputError):  # a damaged run can still be trained again from its recipe
        if (directory := document.stored_directory) and (run := read_run_spec(directory)):
            stored = read_document(directory)
            return run.source_spec if all(stored.get(key) == document.get(key) for key in keys) else {}
    return {}
