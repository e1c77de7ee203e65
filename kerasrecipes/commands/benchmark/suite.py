"""Parses a suite file into cells, each with a validated recipe."""

import hashlib
import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from kerasrecipes.errors import InputError
from kerasrecipes.models.backbones.catalog import describe_backbone
from kerasrecipes.recipe.document import Document, Origin, format_value, read_yaml
from kerasrecipes.recipe.library import locate_recipe
from kerasrecipes.recipe.loader import OverrideLayer, read_recipe
from kerasrecipes.recipe.overrides import Overrides, order_overrides
from kerasrecipes.recipe.schema import ResolvedRecipe, Section, Seed
from kerasrecipes.recipe.unused_keys import parse_command_overrides
from kerasrecipes.recipe.validation import create_recipe_error, validate_document

MAX_RUNS = 1000

Seeds = Annotated[tuple[Seed, ...], Field(min_length=1)]


class Entry(Section):
    recipe: str
    name: str | None = None
    note: str = ""
    seeds: Seeds | None = None
    set: dict[str, Any] = {}
    vary: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}


class Suite(Section):
    seeds: Seeds | None = None
    runs: Annotated[tuple[Entry, ...], Field(min_length=1)]


@dataclass(frozen=True)
class Cell:
    name: str
    note: str
    recipe: ResolvedRecipe
    seeds: tuple[int, ...]

    def get_run_directory(self, seed: int) -> Path:
        slug = re.sub(r"[^a-z0-9_]+", "-", self.name.lower())[:80].strip("-")
        return Path("cells", f"{slug}-{hashlib.sha256(self.name.encode()).hexdigest()[:6]}", f"seed-{seed}")


def read_suite(path: Path, overrides: Overrides) -> list[Cell]:
    """`overrides` apply to every cell, except `seeds`, which replaces the suite's."""
    values, lines = read_yaml(path)
    if not isinstance(values, dict) or ("runs" not in values and values.keys() & {"data", "extends"}):
        raise InputError(f"{path}: expected a suite, which lists recipes: runs: [{{recipe: NAME}}]")
    document = Document(str(path), values, {key: Origin(f"{path}:{line}", line) for key, line in lines.items()})
    overrides = parse_command_overrides("run", overrides)
    if "seed" in overrides:
        overrides["seeds"] = [overrides.pop("seed")]
    if replaces_seeds := "seeds" in overrides:
        values["seeds"], document.origins["seeds",] = overrides.pop("seeds"), Origin("override")
    suite, problems = validate_document(Suite, document)
    if problems or suite is None:
        raise create_recipe_error(document, problems)

    seeds = [suite.seeds if replaces_seeds else entry.seeds or suite.seeds for entry in suite.runs]
    run_counts = (
        math.prod(map(len, entry.vary.values())) * len(entry_seeds or [0])
        for entry, entry_seeds in zip(suite.runs, seeds, strict=True)
    )
    if sum(run_counts) > MAX_RUNS:
        raise InputError(
            document.format_error(
                ("runs",), f"all combinations and seeds come to more than the limit of {MAX_RUNS:,} runs."
            )
        )

    cells: dict[str, Cell] = {}
    errors: dict[str, None] = {}  # in order, and once however many cells share an error
    for index, entry in enumerate(suite.runs):
        key = "runs", str(index)
        if error_message := _find_ignored_setting(entry, overrides):
            errors[document.format_error(key, error_message)] = None
            continue
        for combination in itertools.product(*entry.vary.values()):
            varied = dict(zip(entry.vary, combination, strict=True))
            settings = (f"{key}={format_value(value)}" for key, value in varied.items())
            name = ", ".join([entry.name or Path(entry.recipe).stem, *settings])
            key_paths = {dotted: (*key, "vary" if dotted in varied else "set", dotted) for dotted in entry.set | varied}
            layers = [
                OverrideLayer({dotted: value}, document.get_origin(key_paths[dotted]).location, path.parent)
                for dotted, value in order_overrides(entry.set | varied)
            ]
            try:
                source = _locate_recipe(document, (*key, "recipe"), entry.recipe, path.parent)
                recipe = read_recipe(source, overrides, describe_backbone, base_layers=layers)
                if name in cells:
                    raise InputError(document.format_error(key, f'two cells are called "{name}". Give one a `name`.'))
            except InputError as error:
                errors[str(error)] = None
            else:
                cells[name] = Cell(name, entry.note, recipe, tuple(dict.fromkeys(seeds[index] or [recipe.seed])))
    if errors:
        raise InputError("\n".join(errors))
    return list(cells.values())


def _locate_recipe(document: Document, key: tuple[str, ...], name: str, directory: Path) -> Path:
    try:
        return locate_recipe(name.replace("\\", "/"), directory)
    except InputError as error:
        raise InputError(document.format_error(key, str(error))) from None


def _find_ignored_setting(entry: Entry, overrides: dict[str, Any]) -> str | None:
    if "seed" in entry.set or "seed" in entry.vary:
        return "give seeds under `seeds`, not under `set` or `vary`."
    parse_command_overrides("run", entry.set | entry.vary)
    overridden_keys = {key for key in entry.vary for outer in overrides if f"{key}.".startswith(f"{outer}.")}
    if conflicts := overridden_keys | (entry.vary.keys() & entry.set.keys()):
        return f"{min(conflicts)} is varied, so it can't also be set to one value."
    return None
