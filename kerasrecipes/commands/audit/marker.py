"""audit.json, which identifies the inputs of the audit in an output directory."""

import hashlib
import json
from pathlib import Path

from kerasrecipes.data.dataset import Dataset
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.storage.migrations import FORMAT, open_stored_json
from kerasrecipes.system.atomic_io import write_text

MARKER_FILE = "audit.json"

# Version 0.1 hashed the repr of these classes, when they had these fields.
_HASHED_FIELDS = {
    "Example": ("path", "label", "split", "digest", "group", "tags", "rarest"),
    "Skipped": ("path", "reason"),
    "Model": ("backbone", "weights", "layers", "head"),
    "Head": ("pooling", "units", "activation", "batch_norm", "dropout"),
}
_ATTRIBUTES = {"rarest": "rarest_label"}


def hash_audit_inputs(recipe: ResolvedRecipe, dataset: Dataset) -> str:
    """Hash the files, their labels and splits, and the settings that the findings depend on."""
    inputs = dataset.examples, dataset.skipped, recipe.model, recipe.data.image_size, recipe.data.resize
    format_2_inputs = 2, dataset.pixel_range
    extra_bands = (recipe.data.extra_bands,) if recipe.data.extra_bands else ()
    return hashlib.sha256(_serialize_value((*inputs, *format_2_inputs, *extra_bands)).encode()).hexdigest()


def _serialize_value(value: object) -> str:
    if fields := _HASHED_FIELDS.get(name := type(value).__name__):
        values = (getattr(value, _ATTRIBUTES.get(field, field)) for field in fields)
        return f"{name}({', '.join(map('{}={}'.format, fields, map(_serialize_value, values)))})"
    if isinstance(value, tuple):
        return f"({', '.join(map(_serialize_value, value))}{',' * (len(value) == 1)})"
    return ascii(value)


def write_marker(output_directory: Path, inputs_hash: str) -> None:
    write_text(output_directory / MARKER_FILE, json.dumps({"format": FORMAT, "of": inputs_hash}))


def find_changes(inputs_hash: str, output_directory: Path) -> list[str] | None:
    if not (output_directory / MARKER_FILE).is_file():
        return None
    with open_stored_json(output_directory / MARKER_FILE) as stored:
        return [] if stored["of"] == inputs_hash else ["an audit of other files, labels, splits or settings"]
