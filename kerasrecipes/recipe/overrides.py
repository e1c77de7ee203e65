"""Merge recipe documents: `extends`, dotted overrides and the recipes of stored runs."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.recipe.document import MAX_DEPTH, Document, Key, Origin, Unquoted, parse_yaml, read_yaml
from kerasrecipes.recipe.library import locate_recipe
from kerasrecipes.recipe.schema import KERAS_WEIGHTS_SUFFIXES, is_model_file
from kerasrecipes.storage.migrations import migrate_recipe, open_stored_json
from kerasrecipes.storage.record import RESULT_FILE
from kerasrecipes.system.csv_io import save_if_dataframe

MAX_EXTENDED_FILES = 32
DEFAULT_PHASE = "train"
_RECORD_NAMES = (RESULT_FILE, "search.json", ".work/identity.json")

# For each section, its mutually exclusive keys, each with the keys that depend on it.
ALTERNATIVES: dict[str, dict[str, tuple[str, ...]]] = {
    "data": {
        "folder": ("include", "label_pattern", "level", "ignore_tables"),
        "table": ("columns", "path_template", "label_separator", "worksheet", "finding_values"),
        "tfds": ("label",),
        "arrays": (),
    },
    "model": {"backbone": ("weights",), "layers": ()},
}
_PATH_KEYS = {
    *(("data", key) for key in ("folder", "table", "arrays", "unlabelled")),
    *(("model", key) for key in ("weights", "teacher")),
}
_KEYS_WITH_DOTTED_CHILDREN = ("search.space.", "data.relabel.", "data.finding_values.", "training.class_weights.")
_NAMED_KEYS = {"optimizer", "loss", "monitor"}  # each takes a name, or a mapping of `name` and arguments
_VERBATIM_KEYS = {f"data.{key}" for key in ("include", "label_pattern", "label_separator", "path_template")}
_NULL_HINTS = {
    ("phases",): "Write {} for the defaults.",
    ("data", "relabel"): "To leave a class out, use data.drop.",
    ("search", "space"): "Give a list of choices or a range.",
}

Overrides = Mapping[str, Any] | Iterable[str]


def list_path_keys(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the section and key of each entry of the recipe `values` that can hold a path."""
    sections = {name: section for name, section in values.items() if isinstance(section, dict)}
    return [(name, key) for name in sections for key, value in sections[name].items() if _is_path((name, key), value)]


def _is_path(key: Key, value: Any) -> bool:
    return key in _PATH_KEYS or (key == ("model", "backbone") and is_model_file(value))


def _resolve_links(path: Path) -> str:
    """A Keras file keeps its own name, because Keras selects the format by the suffix."""
    is_keras_file = path.suffix in KERAS_WEIGHTS_SUFFIXES
    return str(Path(os.path.realpath(path.parent), path.name)) if is_keras_file else os.path.realpath(path)


def read_document(source: Path | Mapping[str, Any]) -> Document:
    """Read `source` and merge it over all that it extends. A mapping's paths are relative to the working directory."""
    if isinstance(source, Path) and (record_path := find_record(source)):
        return _read_stored_directory(source, record_path)
    return _read_with_parents(source, (), [])


def _read_with_parents(source: Path | Mapping[str, Any], ancestors: tuple[Path, ...], visited: list[Path]) -> Document:
    if isinstance(source, Path):
        name, directory, ancestors = str(source), source.parent, (*ancestors, source.resolve())
        is_table = source.suffix.lower() == ".csv"  # shorthand for a recipe with only data.table
        values, lines = ({"data": {"table": source.name}}, {(): 0}) if is_table else read_yaml(source)
    else:
        name, directory, values, lines = "recipe", Path(), dict(source), dict.fromkeys(_iter_keys(source), 0)
    if not isinstance(values, dict):
        actual = "nothing" if values is None else "a list" if isinstance(values, list) else "plain text"
        raise InputError(f"{name}:1: expected keys such as `data: {{folder: photos}}`, found {actual}.")
    origins = {key: Origin(f"{name}:{line}" if line else name, line) for key, line in lines.items()}
    document = Document(name, _make_paths_absolute(values, directory), origins)
    document = _migrate_stored_recipe(document, source) if isinstance(source, Path) else document
    if str(document.get(("defaults",))) == "2":  # in every recipe.yaml of format 2, and users have copied those files
        del document.values["defaults"]

    base = Document(name)
    parents = document.values.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        try:
            path = locate_recipe(str(parent).replace("\\", "/"), directory)
            visited.append(path)
            if path.resolve() in ancestors:
                raise InputError(f"{path} is extending itself, directly or indirectly.")
            if len(visited) > MAX_EXTENDED_FILES:
                raise InputError(f"a recipe may extend at most {MAX_EXTENDED_FILES} files in all.")
        except InputError as error:
            raise InputError(document.format_error(("extends",), str(error))) from None
        base = merge_documents(base, _read_with_parents(path, ancestors, visited))
    _validate_nulls(base, document)
    return merge_documents(mark_inherited(base), document)


def find_record(directory: Path) -> Path | None:
    """Return the JSON file of the run, unfinished run or search in `directory`."""
    return next((path for name in _RECORD_NAMES if (path := directory / name).is_file()), None)


def _read_stored_directory(directory: Path, path: Path) -> Document:
    with open_stored_json(path) as record:
        values = relocate_paths(record["recipe"], record.get("folder"), directory)
        if search := record.get("search"):
            values["search"] = {key: search[key] for key in ("tuner", "folds", "space") if search[key]}
    return mark_inherited(Document(directory.resolve().name, values, {(): Origin(str(path))}, directory))


def _migrate_stored_recipe(document: Document, path: Path) -> Document:
    """If a run or a search saved `path`, migrate it to the current format and relocate its paths."""
    record_name = {"recipe.yaml": RESULT_FILE, "best.yaml": f"best/{RESULT_FILE}"}.get(path.name)
    if record_name and (record_path := path.parent / record_name).is_file():
        # A damaged run can still be trained again from its recipe.
        with suppress(InputError), open_stored_json(record_path, migrate=False) as record:
            values = relocate_paths(migrate_recipe(document.values, record), record.get("folder"), record_path.parent)
            return replace(document, values=values, stored_directory=record_path.parent)
    return document


def relocate_paths(values: dict[str, Any], old_directory: str | None, directory: Path) -> dict[str, Any]:
    """Return the recipe `values` of a run that moved from `old_directory` to `directory`, with its paths updated."""
    directory, values = directory.resolve(), copy.deepcopy(values)

    def relocate(path: Any) -> Any:
        if isinstance(path, dict):
            return {split: relocate(split_path) for split, split_path in path.items()}
        if not (isinstance(path, str) and (old_path := Path(path)).is_absolute()):
            return path
        candidates = [old_path]
        if old_directory and old_path.anchor == Path(old_directory).anchor:
            candidates.insert(0, directory / os.path.relpath(old_path, old_directory))
        suffixes = (old_path.parts[start:] for start in range(1, len(old_path.parts)))
        candidates += (parent.joinpath(*suffix) for suffix in suffixes for parent in directory.parents[:3])
        return next((_resolve_links(candidate) for candidate in candidates if candidate.exists()), path)

    for section, key in list_path_keys(values):
        values[section][key] = relocate(values[section][key])
    return values


def _validate_nulls(base: Document, document: Document) -> None:
    for section, hint in _NULL_HINTS.items():
        entries = document.get(section)
        for name, value in entries.items() if isinstance(entries, dict) else ():
            if value is None and base.get((*section, name)) is None:
                message = f"an empty value removes an inherited one, and there is none. {hint}"
                raise InputError(document.format_error((*section, name), message))


def mark_inherited(document: Document, under: Key = ()) -> Document:
    keys = {key for key in (*document.origins, *_iter_keys(document.values)) if key[: len(under)] == under}
    origins = {key: replace(document.get_origin(key), inherited=True) for key in keys}
    return replace(document, origins=document.origins | origins)


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Return dotted keys and their values, from a mapping or from `KEY=VALUE` strings."""
    if isinstance(overrides, Mapping):
        return dict(overrides)
    parsed: dict[str, Any] = {}
    for text in [overrides] if isinstance(overrides, str) else overrides:
        key, separator, value = (part.strip() for part in text.partition("="))
        if not separator or not key:
            raise InputError(f'Expected KEY=VALUE, such as training.epochs=5, found "{text}".')
        if key in parsed:
            raise InputError(f"{key}: given twice.")
        if key in _VERBATIM_KEYS and (raw_value := text.partition("=")[2]) and value[:1] not in ("'", '"'):
            parsed[key] = None if value == "null" else value or raw_value
        elif value.startswith(("[", "{", "'", '"')):
            parsed[key] = parse_yaml(value, key)[0]
        elif not value:  # typically an unset shell variable
            raise InputError(f"{key}: expected a value after =. To restore the default, write {key}=null.")
        else:
            parsed[key] = None if value in ("null", "~") else Unquoted(value)
    return parsed


def split_key(dotted_key: str) -> Key:
    for prefix in _KEYS_WITH_DOTTED_CHILDREN:
        if dotted_key.startswith(prefix):
            return (*prefix.split(".")[:-1], dotted_key.removeprefix(prefix))
    return tuple(dotted_key.split("."))


def apply_overrides(document: Document, overrides: Overrides, location: str, directory: Path = Path()) -> Document:
    """Return `document` with each dotted key set. `location` names the overrides' origin in error messages."""
    for dotted_key, value in order_overrides(parse_overrides(overrides)):
        key = split_key(dotted_key)
        if len(key) > MAX_DEPTH:
            raise InputError(f"{location}: a key has more than {MAX_DEPTH} parts.")
        if key[0] == "extends":
            raise InputError(f"{location}: extends: works only in a recipe. Add the line `extends: NAME` to the file.")
        if key[0] == "phases" and len(key) > 1:
            phases = document.get(("phases",))
            names = list(phases) if isinstance(phases, dict) and phases else [DEFAULT_PHASE]
            if key[1] not in names:
                message = f'the recipe has no phase "{key[1]}".{suggest_spelling(key[1], names)}'
                raise InputError(f"{location}: {dotted_key}: {message} Its phases are {', '.join(names)}.")
        for part in reversed(key):
            value = {part: value}
        layer = Document(document.name, _make_paths_absolute(value, directory))
        if any(layer.get(("data", source)) is not None for source in ALTERNATIVES["data"]):
            document = mark_inherited(document, under=("data",))  # written for other data, so they need not all apply
        parents = {key[:end] for end in range(len(key)) if isinstance(document.get(key[:end]), dict)}
        layer = replace(layer, origins=dict.fromkeys(set(_iter_keys(layer.values)) - parents, Origin(location)))
        _validate_nulls(document, layer)
        document = merge_documents(document, layer)
    return document


def order_overrides(settings: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return `settings` in application order, without keys that a later override of an ancestor resets or replaces."""
    overrides: dict[Key, tuple[str, Any]] = {}
    for dotted_key, value in settings.items():
        prefix, subtree = split_key(dotted_key), Document("", value)
        descendants = [key for key in overrides if key[: len(prefix)] == prefix]
        for key in (key for key in descendants if value is None or subtree.get(key[len(prefix) :]) is not None):
            del overrides[key]
        overrides[prefix] = dotted_key, value
    return sorted(overrides.values(), key=lambda item: _is_dependent_key(item[0]))


def _is_dependent_key(dotted_key: str) -> bool:
    """Dependent keys are set last: selecting a data source, model type or optimizer discards earlier settings."""
    section, *subkeys = split_key(dotted_key)
    return not _NAMED_KEYS.isdisjoint(subkeys[:-1]) or bool(
        section in ALTERNATIVES and subkeys and subkeys[0] not in ALTERNATIVES[section]
    )


def _iter_keys(values: Any, key: Key = ()) -> Iterator[Key]:
    if isinstance(values, Mapping):
        for name, value in values.items():
            yield (*key, str(name))
            yield from _iter_keys(value, (*key, str(name)))


def _make_paths_absolute(value: Any, directory: Path, key: Key = ()) -> Any:
    """Return a copy of `value` with absolute paths, which keep their meaning in another file."""
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): _make_paths_absolute(item, directory, (*key, str(name))) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_make_paths_absolute(item, directory, key) for item in value]
    setting = split_key(key[2]) if key[:2] == ("search", "space") and len(key) > 2 else key
    if setting[:2] == ("data", "table"):
        value = save_if_dataframe(value)
    if not (isinstance(value, str | Path) and _is_path(setting[:2], value)):
        return value
    if setting[:2] == ("model", "weights") and value in ("pretrained", "random"):
        return value
    return _resolve_links(directory / os.path.expanduser(str(value).replace("\\", "/")))  # noqa: PTH111


def merge_documents(base: Document, layer: Document) -> Document:
    values = copy.deepcopy(base.values)
    for section, alternatives in ALTERNATIVES.items():
        selected = {name for name in alternatives if layer.get((section, name)) is not None}
        if selected and isinstance(values.get(section), dict):
            for replaced in alternatives.keys() - selected:
                for name in (replaced, *alternatives[replaced]):
                    values[section].pop(name, None)
    values, origins = _merge_values(values, layer.values, ()), base.origins | layer.origins
    return Document(layer.name, values, origins, layer.stored_directory or base.stored_directory)


def _merge_values(old: Any, new: Any, key: Key) -> Any:
    if not isinstance(new, dict):
        return new
    is_named = key[:1] in (("training",), ("phases",)) and key[-1] in _NAMED_KEYS and len(key) == 2 + ("phases" in key)
    old = old if isinstance(old, dict) else {"name": old} if is_named and isinstance(old, str) else {}
    if is_named and key[-1] != "optimizer" and new.get("name") not in (None, old.get("name")):
        old = {}  # another loss or metric has other arguments
    names = [*old, *new]
    if key == ("data", "relabel"):  # the first match wins, so a new pattern must precede an inherited '*'
        names = [*(name for name in new if name not in old), *old]
    values = old | {name: _merge_values(old.get(name), value, (*key, name)) for name, value in new.items()}
    # A null stays where nothing was set, so that a misspelt key is still reported.
    return {name: values[name] for name in names if values[name] is not None or old.get(name) is None}
