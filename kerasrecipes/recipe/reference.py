"""Render docs/reference.md from the schema. Running this module prints it."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from kerasrecipes.recipe import schema
from kerasrecipes.recipe.resolver import SHARED_KEYS
from kerasrecipes.recipe.validation import find_nested_schema

_PREAMBLE = """\
# Recipe reference

Only a source in `data` is required. Where a default depends on the model or the task, the last column says so, and a
run's `recipe.yaml` has the values that it used. [Recipes](recipes.md) explains `extends` and overrides.

<!-- `make generated` writes this page from recipe/schema.py. -->
"""
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_TYPE_NAMES = {"string": "text", "boolean": "`true`, `false`", "object": "mapping", "array": "list"}


def render_reference() -> str:
    phase_keys = [key for key in schema.Phase.model_fields if key not in SHARED_KEYS]
    tables = {
        "The top level": _iter_rows(schema.RecipeConfig, ["seed"]),
        "`data`": _iter_rows(schema.Data),
        "`augment`": _iter_rows(schema.Augment),
        "`model`": _iter_rows(schema.Model),
        "In `training` or in a phase": _iter_rows(schema.PhaseSettings),
        "Only in `training`": _iter_rows(schema.RunSettings),
        "Only in a phase": _iter_rows(schema.Phase, phase_keys),
        "`decision`": _iter_rows(schema.Decision),
        "`search`": _iter_rows(schema.Search),
    }
    header = "| key | takes | default | meaning |\n|---|---|---|---|\n"
    return "\n".join([_PREAMBLE, *(f"## {title}\n\n{header}{''.join(rows)}" for title, rows in tables.items())])


def _iter_rows(section: type[BaseModel], keys: list[str] | None = None, prefix: str = "") -> Iterator[str]:
    properties = section.model_json_schema()["properties"]
    for key in keys or section.model_fields:
        annotation, field = section.model_fields[key].annotation, properties[key]
        if nested_schema := find_nested_schema(annotation):
            yield from _iter_rows(nested_schema, prefix=f"{prefix}{key}.")
        else:
            default = "" if field.get("default") is None else f"`{json.dumps(field['default'])}`".replace('"', "")
            description = " ".join(field["description"].split())
            yield f"| `{prefix}{key}` | {_format_type(field)} | {default} | {description} |\n"


def _format_type(field: dict[str, Any]) -> str:
    if "anyOf" in field:
        options = (option for option in field["anyOf"] if option.get("type") != "null")
        return ", ".join(dict.fromkeys(map(_format_type, options)))
    if "enum" in field:
        return ", ".join(f"`{str(choice).lower()}`" for choice in field["enum"])
    bounds = " and ".join(f"{operator} {field[name]:.10g}" for name, operator in _BOUNDS.items() if name in field)
    type_name = "path" if field.get("format") == "path" else _TYPE_NAMES.get(field["type"], field["type"])
    return f"{type_name} {bounds}".strip()


if __name__ == "__main__":
    print(render_reference(), end="")
