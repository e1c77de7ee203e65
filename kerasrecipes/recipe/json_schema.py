"""The JSON Schema for editor completion and validation of recipes. Running this module writes SCHEMA_FILE."""

import json
from typing import Any

from kerasrecipes.recipe.library import BUNDLED_DIRECTORY
from kerasrecipes.recipe.schema import RecipeConfig

SCHEMA_FILE = BUNDLED_DIRECTORY / "recipe.schema.json"


def build_json_schema() -> dict[str, Any]:
    schema = RecipeConfig.model_json_schema()
    schema["properties"]["extends"] = {"type": ["string", "array"], "items": {"type": "string"}}
    for section in (schema, *schema["$defs"].values()):
        # Any key may be inherited or reset with null, and many defaults depend on other keys.
        section.pop("required", None)
        section.pop("description", None)
        for name, field in section["properties"].items():
            field = {key: value for key, value in field.items() if key not in ("default", "title")}
            section["properties"][name] = _make_nullable(field)
    phases = schema["properties"]["phases"]["anyOf"][0]
    phases["additionalProperties"] = _make_nullable(phases["additionalProperties"])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _make_nullable(field: dict[str, Any]) -> dict[str, Any]:
    options = [option for option in field.get("anyOf", [field]) if option != {"type": "null"}]
    options = [{key: value for key, value in option.items() if key != "description"} for option in options]
    description = {"description": field["description"]} if "description" in field else {}
    return description | {"anyOf": [*options, {"type": "null"}]}


if __name__ == "__main__":
    SCHEMA_FILE.write_text(json.dumps(build_json_schema(), indent=1) + "\n", encoding="utf-8")
