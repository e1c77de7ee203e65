"""Create the `RunSpec` that identifies a run, and compare two of them."""

import copy
from typing import Any

from kerasrecipes.backends.defaults import use_keras_defaults
from kerasrecipes.data.dataset import Dataset
from kerasrecipes.data.pixel_loader import get_image_format
from kerasrecipes.models.backbones.catalog import BACKBONES, get_hub_record, list_custom_layers
from kerasrecipes.models.backbones.weights import hash_teacher, hash_weights
from kerasrecipes.models.source_hash import SOURCE_HASH_PREFIX, hash_source
from kerasrecipes.models.training_code import fingerprint_training_code, list_edited_code
from kerasrecipes.recipe.overrides import list_path_keys
from kerasrecipes.recipe.resolver import resolve_for_counts
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.recipe.serialization import diff_values, serialize_recipe
from kerasrecipes.storage.record import ModelInput, RunSpec


def create_run_spec(recipe: ResolvedRecipe, dataset: Dataset) -> RunSpec:
    values = serialize_recipe(resolve_for_counts(recipe, dataset.counts), without=dataset.unused_keys)
    if "drop" in values["data"]:
        values["data"]["drop"] = [name for name in recipe.data.drop if name not in dataset.unused_drops]
    weights_digest, source_hashes = _hash_weights_and_layers(recipe)
    return RunSpec(
        classes=list(dataset.classes),
        counts=dataset.counts,
        model=ModelInput(**dict(get_image_format(recipe, dataset)), requires=["keras", *source_hashes]),
        recipe=values,
        data_fingerprint=dataset.fingerprint,
        weights_digest=weights_digest,
        teacher_digest=hash_teacher(recipe.model),
        code=source_hashes,
        training_code=fingerprint_training_code([recipe], dataset.classes),
        backbone=get_hub_record(recipe.model),
        source_spec=dataset.source_spec,
    )


def _hash_weights_and_layers(recipe: ResolvedRecipe) -> tuple[str | None, dict[str, str]]:
    """Return the digest of the initial weights, and the source hash of each custom layer class."""
    model = recipe.model
    if model.backbone not in BACKBONES:
        classes = list_custom_layers(model)
        return hash_weights(model), {name: hash_source(classes[name]) for name in sorted(classes)}
    with use_keras_defaults():
        from kerasrecipes.models.builder import build_seeded_backbone
        from kerasrecipes.models.graph import Fingerprints, get_custom_classes, sort_nodes_topologically

        output = build_seeded_backbone(recipe).pooled["average"]
        hashes = {cls.__name__: hash_source(cls) for cls in get_custom_classes(sort_nodes_topologically(output))}
        return hash_weights(model) or Fingerprints().hash_definition(output), dict(sorted(hashes.items()))


def diff_run_specs(stored: RunSpec | None, expected: RunSpec) -> list[str] | None:
    """Return a description of each difference, or None if nothing is stored."""
    if stored is None:
        return None
    if stored.revision and expected.revision:
        stored, expected = stored.pin_revision(), expected.pin_revision()
    differences = list(diff_values(_mask_paths(stored), _mask_paths(expected)))
    if stored.data_fingerprint != expected.data_fingerprint:
        counts = f"{sum(stored.counts.values()):,} images then, {sum(expected.counts.values()):,} now"
        differences.append(f"the images, their labels or their splits changed ({counts})")
    if stored.weights_digest != expected.weights_digest:
        differences.append("the weights that it starts from changed")
    if stored.teacher_digest != expected.teacher_digest:
        differences.append("the teacher changed")
    if stored.custom_weights_digest and stored.custom_weights_digest != expected.custom_weights_digest:
        differences.append("it has other weights, which were trained outside kerasrecipes")
    elif expected.custom_weights_digest and not stored.custom_weights_digest:
        differences.append("it is the recipe's own run, not one from `save_run`")
    source_hashes = {name: digest for name, digest in stored.code.items() if digest.startswith(SOURCE_HASH_PREFIX)}
    edited = [name for name, digest in source_hashes.items() if expected.code.get(name, digest) != digest]
    if edited := edited + list_edited_code(stored.training_code, expected.training_code):
        differences.append(f"the code of {', '.join(edited)} changed")
    return differences


def _mask_paths(spec: RunSpec) -> dict[str, Any]:
    """Return the recipe with a placeholder for each path, since the fingerprint and digests cover the content."""
    values = copy.deepcopy(spec.recipe)
    for section, key in list_path_keys(values):
        if key != "weights" or spec.weights_digest:
            values[section][key] = "a path"
    return values
