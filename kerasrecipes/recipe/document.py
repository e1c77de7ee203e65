"""Parse YAML text into a Document: the values as written, and the source location of each key.

Unquoted scalars stay strings until the schema gives them a type, so `1e-4` can be a number while classes named `no`
and `007` keep their spelling. No tag is ever constructed.
"""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from kerasrecipes.errors import InputError

MAX_BYTES = 256_000
MAX_VALUE_COUNT = 50_000  # counted with aliases expanded
MAX_CHARACTER_COUNT = 4 * MAX_BYTES  # likewise
MAX_DEPTH = 20

Key = tuple[str, ...]

_TAG = "tag:yaml.org,2002:"
_DATA_TAGS = {_TAG + name for name in ("map", "seq", "str", "int", "float", "bool", "null", "timestamp", "value")}
_FLOAT = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d+)?")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BACKSLASH_HINT = " Write a Windows path in single quotes, or with forward slashes."


class Unquoted(str):
    """An unquoted YAML scalar, whose type the schema decides."""


def parse_scalars(value: Any) -> Any:
    """Convert the unquoted scalars in `value` to numbers and booleans, for fields that the schema leaves untyped."""
    if isinstance(value, dict):
        return {key: parse_scalars(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [parse_scalars(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    if re.fullmatch(r"[-+]?(0|[1-9]\d{0,30})", value):
        return int(value)
    return float(value) if _FLOAT.fullmatch(value) else _BOOLEANS.get(value.lower(), str(value))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver(_TAG + "float", re.compile(_FLOAT.pattern + "$"), list("-+.0123456789"))


def dump_yaml(values: Any) -> str:
    """Return YAML that `parse_yaml` and other parsers load as `values`."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path}: larger than the limit of {MAX_BYTES:,} bytes for a recipe or suite.")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: expected UTF-8 text. Save the file again with the encoding UTF-8.") from None


def read_yaml(path: Path) -> tuple[Any, dict[Key, int]]:
    return parse_yaml(read_text(path), str(path))


def parse_yaml(text: str, name: str) -> tuple[Any, dict[Key, int]]:
    """Return the values in `text` and the line number of each key. `name` prefixes error messages."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        hint = " Indent with spaces, not tabs." if "'\\t'" in cause else ""
        hint += " The text has no-break spaces; retype them as plain ones." if "\xa0" in text else ""
        hint += " Put quotes around a value that starts with *." if "alias" in cause else ""
        hint += _BACKSLASH_HINT if "escape" in cause else ""
        raise InputError(f"{name}:{line}: not valid YAML: {cause}.{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise InputError(f"{name}: nested more than {MAX_DEPTH} levels deep.") from None
    reader = _NodeReader(name)
    values = None if root is None else reader.read(root, ())
    if reader.duplicate_key_errors:
        raise InputError("\n".join(reader.duplicate_key_errors))
    return values, reader.lines


class _NodeReader:
    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: dict[Key, int] = {}
        self.duplicate_key_errors: list[str] = []
        self.value_count = self.character_count = 0

    def create_error(self, node: yaml.Node, message: str) -> InputError:
        return InputError(f"{self.name}:{node.start_mark.line + 1}: {message}")

    def read(self, node: yaml.Node, key: Key, depth: int = 0) -> Any:
        self.value_count += 1
        if self.value_count > MAX_VALUE_COUNT:
            raise self.create_error(node, f"more than {MAX_VALUE_COUNT:,} values once aliases are expanded.")
        if depth > MAX_DEPTH:
            raise self.create_error(node, f"nested more than {MAX_DEPTH} levels deep.")
        if node.tag not in _DATA_TAGS:
            raise self.create_error(node, f"expected plain data, found the tag {node.tag}.")
        self.lines.setdefault(key, node.start_mark.line + 1)
        if isinstance(node, yaml.MappingNode):
            return self.read_mapping(node, key, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*key, str(index)), depth + 1) for index, item in enumerate(node.value)]
        if node.tag == _TAG + "null":
            return None
        self.character_count += len(node.value)
        if self.character_count > MAX_CHARACTER_COUNT:
            raise self.create_error(node, f"more than {MAX_CHARACTER_COUNT:,} characters once aliases are expanded.")
        if "\0" in node.value:
            raise self.create_error(node, f"in double quotes, \\0 is the null character.{_BACKSLASH_HINT}")
        return node.value if getattr(node, "style", None) else Unquoted(node.value)

    def read_mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for name_node, value_node in node.value:
            if name_node.tag == _TAG + "merge":
                for source in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self.create_error(source, "expected a mapping after <<.")
                    merged = self.read(source, key, depth) | merged
                continue
            if not isinstance(name_node, yaml.ScalarNode):
                raise self.create_error(name_node, "expected a name as the key. Put quotes around text with {} or [].")
            name, child_key = name_node.value, (*key, name_node.value)
            if value_node.tag == _TAG + "null" and re.search("[:=]", name):  # YAML parses {epochs:3} as one key
                message = f'expected "key: value", with a space after the colon, found "{name}".'
                raise self.create_error(name_node, message)
            if name in explicit:
                message = f"{'.'.join(child_key)}: given twice, first on line {self.lines[child_key]}."
                self.duplicate_key_errors.append(str(self.create_error(name_node, message)))
            self.lines[child_key] = name_node.start_mark.line + 1
            explicit[name] = self.read(value_node, child_key, depth)
        return merged | explicit


def format_value(value: Any) -> str:
    """Format `value` as in a KEY=VALUE override."""
    return value if isinstance(value, str) else json.dumps(parse_scalars(value), ensure_ascii=False)


@dataclass(frozen=True)
class Origin:
    location: str  # "flowers.yaml:14", "command line"
    line: int = 0
    inherited: bool = False


@dataclass(frozen=True)
class Document:
    name: str = "recipe"
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Key, Origin] = field(default_factory=dict)
    stored_directory: Path | None = None  # of the run or search that stored this recipe

    def get(self, key: Key) -> Any:
        value: Any = self.values
        for part in key:
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def get_origin(self, key: Key) -> Origin:
        """Return the origin of `key`, or else that of its nearest ancestor."""
        prefixes = (key[:length] for length in range(len(key), -1, -1))
        return next((self.origins[prefix] for prefix in prefixes if prefix in self.origins), Origin(self.name))

    def locate(self, key: Key) -> Key:
        """Return the key in `training` if a phase takes the setting `key` from there, and otherwise `key`."""
        shared_key = ("training", *key[2:])
        is_shared = key[:1] == ("phases",) and len(key) == 3 and self.get(key) is None and self.get(shared_key)
        return shared_key if is_shared else key

    def is_explicit(self, key: Key) -> bool:
        return self.get(key) is not None and not self.get_origin(key).inherited

    def format_error(self, key: Key, message: str) -> str:
        return ": ".join(filter(None, (self.get_origin(key).location, ".".join(key), message)))
