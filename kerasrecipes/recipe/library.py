"""Locate the recipes and suites that are bundled with the package."""

import os
from pathlib import Path

from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.recipe.document import read_text

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel carries the repository's `recipes` directory inside the package; a checkout has it alongside.
_WHEEL_DIRECTORY = _PACKAGE_DIRECTORY / "bundled"
BUNDLED_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parent / "recipes"


def list_bundled(subdirectory: str = "") -> dict[str, Path]:
    return {path.stem: path for path in sorted((BUNDLED_DIRECTORY / subdirectory).glob("*.yaml"))}


def locate_recipe(name: str | Path, directory: Path = Path(), subdirectory: str = "") -> Path:
    """Return the file `name` in `directory`, or else the bundled file of that name."""
    path = directory / os.path.expanduser(name)  # noqa: PTH111 (Path's raises for "~draft.yaml")
    bundled_paths = list_bundled(subdirectory)
    if path.is_file():
        return path
    if (stem := str(name).removesuffix(".yaml")) in bundled_paths:
        return bundled_paths[stem]
    if path.is_dir():
        raise InputError(f"{name} is a folder. Expected a YAML file, such as one with: data: {{folder: {name}}}")
    hint = suggest_spelling(str(name), [*bundled_paths, *(sibling.name for sibling in directory.glob("*.y*ml"))])
    raise InputError(f'No file "{name}", and nothing bundled has that name.{hint} See `kerasrecipes list`.')


def list_recipes() -> dict[str, str]:
    """Return the description of each bundled recipe and suite, which is the comment on its second line."""
    paths = list_bundled() | list_bundled("suites")
    return {name: path.read_text(encoding="utf-8").splitlines()[1].lstrip("# ") for name, path in paths.items()}


def show(name: str) -> str:
    """Return the YAML text of a recipe or suite."""
    return read_text(list_bundled("suites").get(name) or locate_recipe(name))
