"""Load a ResolvedRecipe from a file, a bundled name, a run's directory or a mapping."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kerasrecipes.errors import InputError
from kerasrecipes.recipe import consistency
from kerasrecipes.recipe.document import Document, Origin
from kerasrecipes.recipe.library import locate_recipe
from kerasrecipes.recipe.overrides import (
    Overrides,
    apply_overrides,
    find_record,
    mark_inherited,
    merge_documents,
    read_document,
)
from kerasrecipes.recipe.resolver import apply_default_backbone, list_written_phases, resolve_recipe
from kerasrecipes.recipe.schema import BackboneSpec, Model, RecipeConfig, ResolvedRecipe
from kerasrecipes.recipe.unused_keys import find_unused_keys, format_unused_message
from kerasrecipes.recipe.validation import Problems, create_recipe_error, validate_document
from kerasrecipes.storage.record import RESULT_FILE, read_result

RecipeSource = str | Path | Mapping[str, Any] | ResolvedRecipe
DescribeBackbone = Callable[[Model], BackboneSpec]  # raises InputError for a backbone that does not exist


class OverrideLayer(NamedTuple):
    """Overrides, their `location` for error messages, and the `directory` that their paths are relative to."""

    overrides: Overrides
    location: str
    directory: Path


def read_recipe(
    source: RecipeSource | Document,
    overrides: Overrides,
    describe_backbone: DescribeBackbone,
    location: str = "override",
    base_layers: Sequence[OverrideLayer] = (),
) -> ResolvedRecipe:
    """Load `source`, and apply `base_layers` and then `overrides`. One InputError reports all problems."""
    if isinstance(source, ResolvedRecipe):
        if not (overrides or base_layers):
            return source
        original = source.config.document
    elif isinstance(source, Document):
        original = source
    elif isinstance(source, Mapping):
        original = read_document(source)
    else:
        original = read_document(get_stored_directory(source) or locate_recipe(source))
    document = original
    for layer in (*base_layers, OverrideLayer(overrides, location, Path())):
        document = apply_overrides(document, *layer)
    recipe, problems = _validate_and_resolve(document, describe_backbone)
    if recipe is None:
        raise create_recipe_error(document, problems)

    # A key that is unused only because of an override was valid as written, so it counts as inherited.
    base_recipe = _validate_and_resolve(original, describe_backbone)[0] if document is not original else None
    unused_before = dict(find_unused_keys(base_recipe)) if base_recipe else None
    for key, reason in find_unused_keys(recipe):
        if not document.is_explicit(key):
            continue
        if (
            unused_before is not None
            and key not in unused_before
            and document.get_origin(key) is original.origins.get(key)
        ):
            config = recipe.config.with_document(mark_inherited(recipe.config.document, under=key))
            recipe = resolve_recipe(config, recipe.backbone_spec, None)
        else:
            problems[key] = format_unused_message(reason)
    if problems:
        raise create_recipe_error(document, problems)
    return recipe


def get_stored_directory(source: RecipeSource) -> Path | None:
    """Return `source` if it is the directory of a run or a search, whose stored recipe it then stands for."""
    return Path(source) if isinstance(source, str | Path) and find_record(Path(source)) else None


def get_constant_schedule_overrides(config: RecipeConfig) -> dict[str, str]:
    """Return overrides that set `schedule: constant` in each phase for which the recipe states no schedule."""
    keys = (("phases", name, "schedule") for name in list_written_phases(config))
    return {".".join(key): "constant" for key in keys if not config.document.get(config.document.locate(key))}


def _validate_and_resolve(
    document: Document, describe_backbone: DescribeBackbone
) -> tuple[ResolvedRecipe | None, Problems]:
    """Return the resolved recipe, or None with the problems."""
    document = _merge_earlier_run(document)
    config, problems = validate_document(RecipeConfig, document)
    if config is None:
        return None, problems
    # A section that lost an invalid key is no longer what the user meant, so it is not validated further.
    invalid_sections = {key[0] for key in problems}
    backbone = None
    if config.model.layers is None and not problems.keys() & {("model",), ("model", "backbone")}:
        try:
            backbone = describe_backbone(apply_default_backbone(config.model))
        except InputError as error:
            problems["model", "backbone"] = str(error)
    recipe = resolve_recipe(config.with_document(document), backbone, None)
    problems |= {
        key: message for key, message in consistency.find_contradictions(recipe) if key[0] not in invalid_sections
    }
    if backbone:
        problems |= dict(consistency.find_backbone_mismatches(recipe, backbone))
    return (None if problems else recipe), problems


def _merge_earlier_run(document: Document) -> Document:
    key = ("model", "weights")
    weights = document.get(key)
    if not isinstance(weights, str) or not (path := Path(weights) / RESULT_FILE).is_file():
        return document
    stored = read_result(path.parent).recipe
    data = {name: value for name in ("image_size", "resize", "extra_bands") if (value := stored["data"].get(name))}
    values = {"model": {name: value for name, value in stored["model"].items() if name != "teacher"}, "data": data}
    document = merge_documents(mark_inherited(Document(document.name, values, {(): Origin(str(path))})), document)
    old_name, new_name = (model.get("backbone") or "`layers`" for model in (stored["model"], document.values["model"]))
    if str(old_name).partition("@")[0] != str(new_name).partition("@")[0]:  # the catalog compares hf:// revisions
        raise InputError(document.format_error(key, f"that run is built on {old_name}, and this recipe on {new_name}."))
    return document
