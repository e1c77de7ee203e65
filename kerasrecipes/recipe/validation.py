"""Validate a Document against a pydantic schema, and turn pydantic's errors into messages for each key."""

import copy
import typing
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from kerasrecipes.errors import InputError, suggest_spelling
from kerasrecipes.recipe.document import Document, Key, parse_scalars

Problems = dict[Key, str]
MAX_REPORTED_ERRORS = 20
_DEFAULTS_KEY_MESSAGE = """this key was removed. For the defaults of version 0.1, write:
  data: {resize: crop, split: {groups: stated}}
  model: {head: {pooling: token, standardize: false, ensemble_size: 1}}  # `pooling: average` on a CNN
  training: {label_smoothing: 0, class_weights: none, warmup: 0}
  in a frozen phase: {epochs: 30, keep: best}, and `learning_rate: 3e-4` on a transformer
  with named phases: training.schedule=constant; if the first one fine-tunes, training.head_phase=false
A stored run needs none of these: give its directory in place of the recipe."""

_EXPECTED_BY_ERROR_TYPE = {
    **dict.fromkeys(("int_parsing", "int_type", "int_from_float"), "a whole number"),
    **dict.fromkeys(("float_parsing", "float_type"), "a number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "true or false"),
    **dict.fromkeys(("model_type", "dict_type"), "a mapping"),
    "string_type": "text",
    "path_type": "a path",
    "tuple_type": "a list",
    "too_short": "at least one value",
}


def validate_document[Schema: BaseModel](schema: type[Schema], document: Document) -> tuple[Schema | None, Problems]:
    """Return the model without the invalid keys, so that further checks can still run, and each key's problem."""
    values = copy.deepcopy(document.values)
    problems: Problems = {}
    for key in list(_iter_null_keys(values)):
        if (valid_keys := _list_valid_keys(schema, key[:-1])) and key[-1] not in valid_keys:
            problems[key] = _format_unknown_key(schema, key)
        _remove_key(values, key)
    try:
        return schema.model_validate(values), problems
    except ValidationError as error:
        for key, message in _iter_problems(schema, document, error):
            problems.setdefault(key, message)
    for key in problems:
        _remove_key(values, key)
    try:
        return schema.model_validate(values), problems
    except ValidationError:
        return None, problems


def create_recipe_error(document: Document, problems: Problems) -> InputError:
    """Return one error that lists `problems` in line order."""
    keys = sorted(problems, key=lambda key: document.get_origin(key).line)
    lines = [document.format_error(key, problems[key]) for key in keys[:MAX_REPORTED_ERRORS]]
    if omitted_count := len(keys) - len(lines):
        lines.append(f"And {omitted_count:,} more.")
    return InputError("\n".join(lines))


def _iter_problems(schema: type[BaseModel], document: Document, error: ValidationError) -> Iterator[tuple[Key, str]]:
    details = [(_convert_location(document.values, detail["loc"]), detail) for detail in error.errors()]
    parent_keys = {key[:length] for key, _ in details for length in range(len(key))}
    unknown_keys = [key for key, detail in details if detail["type"] == "extra_forbidden"]
    for key, detail in details:
        if detail["type"] == "missing":
            key, name = _convert_location(document.values, detail["loc"][:-1]), str(detail["loc"][-1])
            if not any(other[:-1] == key and suggest_spelling(other[-1], [name]) for other in unknown_keys):
                yield (*key, name), "this key is required."
        elif detail["type"] == "extra_forbidden":
            yield key, _format_unknown_key(schema, key)
        elif key not in parent_keys:  # of a union's errors, only the deepest one is relevant
            valid_keys = _list_valid_keys(schema, key) if detail["type"] == "model_type" else []
            yield key, _format_invalid_value(detail) + (f" Its keys are {', '.join(valid_keys)}." if valid_keys else "")


def _format_invalid_value(detail: Mapping[str, Any]) -> str:
    if detail["type"] == "value_error":
        return str(detail["ctx"]["error"])
    value = detail["input"]
    actual = f'"{value}"' if isinstance(value, str) else str(parse_scalars(value))
    expected = _EXPECTED_BY_ERROR_TYPE.get(detail["type"], detail["msg"].removeprefix("Input should be "))
    hint = ""
    if detail["type"] == "literal_error":
        expected = expected.replace("'", "").lower()
        hint = suggest_spelling(str(value), expected.replace(" or ", ", ").split(", "))
    return f"expected {expected}, found {actual[:200]}.{hint}"


def _format_unknown_key(schema: type[BaseModel], key: Key) -> str:
    if key == ("defaults",):
        return _DEFAULTS_KEY_MESSAGE
    valid_keys = _list_valid_keys(schema, key[:-1])
    same_name_keys = (other for other in _iter_schema_keys(schema) if other[-1] == key[-1])
    if "." in key[-1] and key[-1].split(".")[0] in valid_keys:
        return "unknown key. In a file, nest the keys instead of joining them with dots."
    if suggestion := next(same_name_keys, None):
        return f'unknown key. Did you mean "{".".join(suggestion)}"?'
    return f"unknown key.{suggest_spelling(key[-1], valid_keys) or ' Expected one of ' + ', '.join(valid_keys) + '.'}"


def find_nested_schema(annotation: Any) -> type[BaseModel] | None:
    """Return the model class inside `annotation`, such as Phase in dict[str, Phase]."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(find_nested_schema, typing.get_args(annotation))), None)


def _list_valid_keys(schema: type[BaseModel], key: Key) -> list[str]:
    """Return the field names of the section at `key`, or none if the user chooses the names."""
    if not key:
        return list(schema.model_fields)
    annotation = schema.model_fields[key[0]].annotation if key[0] in schema.model_fields else None
    depth = 2 if typing.get_origin(annotation) in (dict, tuple) else 1
    nested_schema = find_nested_schema(annotation)
    return _list_valid_keys(nested_schema, key[depth:]) if nested_schema and len(key) >= depth else []


def _iter_schema_keys(schema: type[BaseModel]) -> Iterator[Key]:
    for name, field in schema.model_fields.items():
        yield (name,)
        if nested_schema := find_nested_schema(field.annotation):
            placeholder = ("NAME",) if typing.get_origin(field.annotation) is dict else ()
            yield from ((name, *placeholder, *key) for key in _iter_schema_keys(nested_schema))


def _convert_location(values: Any, location: tuple[int | str, ...]) -> Key:
    """Convert pydantic's `location` to a Key, without parts that are not in the file, such as a union's member."""
    key = []
    for part in location:
        in_list = isinstance(values, list) and isinstance(part, int) and part < len(values)
        if in_list or (isinstance(values, dict) and part in values):
            key.append(str(part))
            values = values[part]
    return tuple(key)


def _iter_null_keys(values: dict[str, Any], key: Key = ()) -> Iterator[Key]:
    for name, value in values.items():
        if value is None:
            yield (*key, name)
        elif isinstance(value, dict):
            yield from _iter_null_keys(value, (*key, name))


def _remove_key(values: dict[str, Any], key: Key) -> None:
    """Remove `key`, or the whole list that contains it."""
    if len(key) > 1 and isinstance(values.get(key[0]), dict):
        _remove_key(values[key[0]], key[1:])
    elif key:
        values.pop(key[0], None)
