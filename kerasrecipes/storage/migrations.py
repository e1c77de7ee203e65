"""Read the versioned JSON of runs, searches and audits, and migrate it to the current format's explicit values."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kerasrecipes.errors import InputError

FORMAT = 3
MAX_TOKEN_COUNT = 13_000_000  # of a default grid, over all images: 20 GB in float16 at 768 channels
Values = dict[str, Any]


@contextmanager
def open_stored_json(path: Path, *, migrate: bool = True) -> Iterator[Any]:
    """Yield the file's values. If the block finds one missing or of the wrong type, report the file as damaged."""
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            raise InputError(f"{path} has format {record['format']}; expected at most {FORMAT}. Upgrade kerasrecipes.")
        yield _migrate_record(record) if migrate and record["format"] < FORMAT else record
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged, or was not written by kerasrecipes.") from None


def _migrate_record(record: Values) -> Values:
    migrated = copy.deepcopy(record)
    for entry in (migrated, *migrated.get("trials", ())):
        if entry.get("recipe"):
            entry["recipe"] = migrate_recipe(entry["recipe"], record)
    if record["format"] == 1:
        migrated.get("model", {}).setdefault("decoder", 1)
    return migrated


def migrate_recipe(values: Values, record: Values) -> Values:
    """Return the recipe `values` of the unmigrated `record`, with its format's implicit defaults made explicit."""
    if record["format"] == FORMAT:
        return values
    values = copy.deepcopy(values)
    values.pop("defaults", None)
    if record["recipe"].get("defaults", 1) == 1:
        _apply_version_1_defaults(values)
    if _is_pretrained(values):
        values["model"].setdefault("head", {}).setdefault("ensemble_size", 1)
    if grid := record.get("grid"):  # format 2 chose it from the cache's size, and recorded the full grid too
        head = values["model"]["head"]
        if str(head.get("grid", grid)) == str(grid):
            head.pop("grid", None)
            if _is_coarse_grid(grid, record["recipe"]) or _count_tokens(grid, record) > MAX_TOKEN_COUNT:
                head["grid"] = grid
    return values


def _is_pretrained(values: Values) -> bool:
    return "layers" not in values["model"] and values["model"].get("weights") != "random"


def _apply_version_1_defaults(values: Values) -> None:
    values["data"].setdefault("split", {}).setdefault("groups", "stated")
    if not _is_pretrained(values):
        return
    values["model"].setdefault("head", {}).setdefault("standardize", False)
    for phase in values["phases"].values():
        phase.setdefault("keep", "best")
    if next(iter(values["phases"].values())).get("unfreeze", "none") not in ("none", "0%"):
        values["training"].setdefault("head_phase", False)


def _is_coarse_grid(grid: int, recipe: Values) -> bool:
    """A full grid has a token for every 14 or 16 pixels of a transformer, and for every 32 of other backbones."""
    max_full_stride = 20 if "blocks" in recipe["model"]["head"] else 44
    return bool(max(recipe["data"]["image_size"]) > grid * max_full_stride)


def _count_tokens(grid: int, record: Values) -> int:
    """Return an upper bound of the token count over all images, views and blocks."""
    counts, recipe = record["counts"], record["recipe"]
    view_count = (counts["train"] + counts.get("unlabelled", 0)) * recipe.get("augment", {}).get("views", 0)
    return int((sum(counts.values()) + view_count) * len(recipe["model"]["head"].get("blocks", [1])) * grid**2)
