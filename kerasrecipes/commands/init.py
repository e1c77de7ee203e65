"""`init`: write a first recipe for a directory or table."""

import json
import os
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kerasrecipes.data.ambiguity import AmbiguityError, Option, format_options
from kerasrecipes.data.dataset import IMBALANCE_RATIO
from kerasrecipes.data.loader import require_source
from kerasrecipes.data.source_inference import InferredSource, infer_source
from kerasrecipes.data.sources.archives import restore_archive_path
from kerasrecipes.errors import InputError
from kerasrecipes.models.backbones.catalog import describe_backbone
from kerasrecipes.recipe.document import dump_yaml
from kerasrecipes.recipe.json_schema import SCHEMA_FILE
from kerasrecipes.recipe.loader import read_recipe
from kerasrecipes.recipe.overrides import ALTERNATIVES, Overrides, parse_overrides
from kerasrecipes.recipe.schema import ResolvedRecipe
from kerasrecipes.system.atomic_io import PathLike, write_text
from kerasrecipes.system.csv_io import save_if_dataframe
from kerasrecipes.tasks import create_task
from kerasrecipes.tasks.task import Task

if TYPE_CHECKING:
    from pandas import DataFrame

_PRESET_COMMENT = """\
# For another balance of time and accuracy, add `extends: fast` or `extends: accurate`.
"""
_IMBALANCE_COMMENT = """\
# The largest class has {:.0f} times the images of the smallest. Rare classes get some extra weight by default.
# To make all classes count the same, at some cost in accuracy:
# training: {{class_weights: balanced}}
"""
_FINE_TUNING_COMMENT = """\
# The backbone stays frozen. To train its last blocks too:
# phases:
#   warm_up: {unfreeze: none}
#   fine_tune: {unfreeze: 20%}
"""


def init(source: "PathLike | DataFrame", overrides: Overrides = (), *, out: PathLike | None = None) -> Path:
    """Write a recipe that runs on the directory, zip archive or table `source`, by default to ./NAME.yaml.

    It overwrites nothing. `overrides` are `data` keys that the source needs, such as data.columns.label.
    """
    saved = save_if_dataframe(source)
    data, overrides = require_source(saved), parse_overrides(overrides)
    if other_keys := [key for key in overrides if not key.startswith("data.")]:
        raise InputError(f"{other_keys[0]}: init takes only data keys. Set the others in the recipe that it writes.")
    path = Path(out or f"{Path(saved).resolve().stem if saved is source else 'table'}.yaml")
    if path.exists():
        raise InputError(f"{path} already exists. Name another file with --out.")

    def load_recipe(settings: dict[str, Any]) -> ResolvedRecipe:
        inferred_settings = {key: value for key, value in settings.items() if key not in overrides}
        return read_recipe({}, inferred_settings | overrides, describe_backbone, location=str(saved))

    try:
        inferred = infer_source(data, {key.split(".")[1] for key in overrides}, load_recipe)
    except AmbiguityError as error:
        options = [Option(option.description, {**overrides, **option.settings}) for option in error.options]
        command = ["kerasrecipes", "init", str(saved), *(["--out", str(out)] if out else [])]
        message = f"{saved}: {error.question} Give one of these commands:{format_options(options, command)}"
        raise AmbiguityError(message, error.question, options) from None
    recipe, dataset = inferred.recipe, inferred.dataset

    settings = recipe.data.model_dump(
        mode="json", include=set(recipe.config.document.values["data"]), exclude_unset=True
    )
    for key in settings.keys() & ALTERNATIVES["data"].keys() - {"tfds"}:
        settings[key] = _make_relative(settings[key], path.resolve().parent)
    task = create_task(dataset.classes, dict(recipe.data))
    imbalance = task.compute_imbalance_ratio([dataset.class_counts[name, "train"] for name in dataset.classes])
    sections = [
        _format_header(path, inferred, task) + dump_yaml({"data": settings}),
        *([_IMBALANCE_COMMENT.format(imbalance)] if imbalance >= IMBALANCE_RATIO else []),
        _PRESET_COMMENT,
        _FINE_TUNING_COMMENT,
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "\n".join(sections))
    return path


def _make_relative(source: str | dict[str, str], directory: Path) -> Any:
    if isinstance(source, dict):
        return {split: _make_relative(path, directory) for split, path in source.items()}
    source = str(restore_archive_path(Path(source)))
    with suppress(ValueError):  # on another drive, it stays absolute
        return Path(os.path.relpath(source, directory)).as_posix()
    return source


def _quote_text(name: str) -> str:
    """Escape line breaks and other unprintable characters, which could end the YAML comment."""
    return json.dumps(name, ensure_ascii=not name.isprintable())


def _format_header(path: Path, inferred: InferredSource, task: Task) -> str:
    dataset, notes = inferred.dataset, inferred.notes
    counts = ", ".join(f"{count:,} {split}" for split, count in dataset.counts.items())
    skipped = f"; {len(dataset.skipped):,} skipped" if dataset.skipped else ""
    lines = (
        line for note in notes for line in textwrap.wrap(note, 118, break_long_words=False, break_on_hyphens=False)
    )
    comments = "".join(f"# {line if line.isprintable() else _quote_text(line)}\n" for line in lines)
    return (
        f"# kerasrecipes run {_quote_text(path.name)}\n"
        f"# {task.describe_labels(dataset.examples, _quote_text)}\n"
        f"# Images: {counts}{skipped}\n{comments}"
        f"# yaml-language-server: $schema={SCHEMA_FILE.as_uri()}\n"
    )
