"""The error for data that has several interpretations, with the settings that select each."""

import json
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kerasrecipes.data.names import format_sample
from kerasrecipes.data.sources.archives import restore_archive_path
from kerasrecipes.errors import InputError
from kerasrecipes.recipe.schema import ResolvedRecipe


class Option(NamedTuple):
    description: str
    settings: Mapping[str, Any]  # by dotted key


class AmbiguityError(InputError):
    """If `obvious`, the first option is correct, and `init` applies it without asking."""

    def __init__(self, message: str, question: str = "", options: Sequence[Option] = (), obvious: bool = False) -> None:
        super().__init__(message)
        self.question, self.options, self.obvious = question, options, obvious


def create_ambiguity_error(
    recipe: ResolvedRecipe, key: str, question: str, *options: Option, obvious: bool = False
) -> AmbiguityError:
    message = f"{question} Set this in the recipe, or add it to the command:{format_options(options)}"
    return AmbiguityError(str(recipe.error(key, message)), question, options, obvious)


def format_options(options: Sequence[Option], command: Sequence[str] = ()) -> str:
    """Format each option's description above its shell-quoted overrides."""
    lines = (shlex.join([*command, *map(_format_override, option.settings.items())]) for option in options)
    return "".join(f"\n  {option.description}:\n    {line}" for option, line in zip(options, lines, strict=True))


def describe_classes(classes: Collection[str]) -> str:
    return f"{len(classes):,} classes, {format_sample(classes, 4)}"


def _format_override(setting: tuple[str, Any]) -> str:
    key, value = setting
    value = restore_archive_path(value) if isinstance(value, Path) else value
    is_plain = isinstance(value, str | Path) and re.fullmatch(r"(?!null$|~$)[^\s\[{'\"](.*\S)?", str(value))
    as_json = json.dumps(value, ensure_ascii=False, default=lambda path: str(restore_archive_path(path)))
    return f"{key}={value if is_plain else as_json}"
