"""Import the user's modules that register backbones, layers, losses and metrics."""

import importlib
import os
import sys
import traceback
from pathlib import Path

from kerasrecipes.errors import InputError

# Each module's name, with the directory that it was imported from. A search passes these to its local workers.
IMPORTED_MODULES: dict[str, Path] = {}


def import_module(module: str | os.PathLike[str]) -> None:
    """Import `module`, a dotted name or the path of a .py file, here and in the local workers of later searches.

    A name is looked up in the installed packages and in the working directory.
    """
    path = Path(module)
    if path.suffix != ".py":
        import_from_directory(str(module), Path.cwd())
        return
    if not path.is_file():
        raise InputError(f"Can't import {module}: there is no such file.")
    import_from_directory(path.stem, path.resolve().parent)
    if not (actual := getattr(sys.modules[path.stem], "__file__", None)) or not path.samefile(actual):
        del IMPORTED_MODULES[path.stem]
        raise InputError(f'Can\'t import {module}: another module is already named "{path.stem}". Rename the file.')


def import_from_directory(name: str, directory: Path) -> None:
    if not name or name.startswith("."):
        raise InputError(f'Expected a module\'s name or the path of a .py file, found "{name}".')
    # Appended, so that a file in `directory` never shadows a library. It stays, for the module's deferred imports.
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    importlib.invalidate_caches()
    try:
        importlib.import_module(name)
    except Exception as error:
        raise InputError(f"Can't import {name}: {_describe_error(error, directory)}") from error
    IMPORTED_MODULES[name] = directory


def _describe_error(error: Exception, directory: Path) -> str:
    """Prefix the error with its innermost line in `directory`."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    user_frames = [frame for frame in frames if Path(frame.filename).parent == directory]
    location = f"{user_frames[-1].filename}:{user_frames[-1].lineno}: " if user_frames else ""
    return f"{location}{type(error).__name__}: {error}"
