"""Hashing registered code's source code, independently of the Python version, comments and formatting."""

import ast
import hashlib
import inspect
import sysconfig
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

SOURCE_HASH_PREFIX = "source:"  # a stored hash without it is of bytecode, and cannot be compared
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_FRAMEWORK_PACKAGES = ("keras", "tensorflow", "torch", "jax", "flax", "builtins", "typing")


def hash_source(code: Any) -> str:
    """Hash a function or a class's methods and, recursively, the user's functions, classes and scalars that they name.

    Functions without retrievable source, such as those from `exec`, contribute nothing.
    """
    code = inspect.unwrap(code.func if isinstance(code, partial) else code)
    if isinstance(code, FunctionType):
        sources = _iter_function_sources(code, {code})
    else:
        user_class = code if isinstance(code, type) else type(code)
        sources = _iter_class_sources(user_class, {user_class})
    return SOURCE_HASH_PREFIX + hashlib.sha256("\n".join(sources).encode()).hexdigest()


def _iter_class_sources(user_class: type, visited: set[object]) -> Iterator[str]:
    for base in user_class.__mro__:
        if base.__module__.partition(".")[0] not in _FRAMEWORK_PACKAGES:
            for member in list(vars(base).values()):
                function = inspect.unwrap(member.fget if isinstance(member, property) else member)  # type: ignore[arg-type]
                if isinstance(function, FunctionType):
                    yield from _iter_function_sources(function, visited)


def _iter_function_sources(function: FunctionType, visited: set[object]) -> Iterator[str]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # no source file, or a lambda within a longer statement
        return
    yield ast.unparse(tree)
    namespace = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # an unassigned variable
            namespace[name] = cell.cell_contents
    local_names = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
    namespace = {name: value for name, value in namespace.items() if name not in local_names}
    for node in ast.walk(tree):
        value = _resolve_reference(node, namespace)
        if isinstance(value, int | float | str):
            yield repr(value)
        elif callable(value) and _is_user_code(value := inspect.unwrap(value)) and value not in visited:
            visited.add(value)
            if isinstance(value, type):
                yield from _iter_class_sources(value, visited)
            else:
                yield from _iter_function_sources(value, visited)


def _resolve_reference(node: ast.AST, namespace: dict[str, Any]) -> Any:
    """Return the value of a `name` or of a `user_module.name` expression, and None for any other `node`."""
    if isinstance(node, ast.Attribute):
        owner = _resolve_reference(node.value, namespace)
        return vars(owner).get(node.attr) if inspect.ismodule(owner) and _is_user_code(owner) else None
    return namespace.get(node.id) if isinstance(node, ast.Name) else None


def _is_user_code(value: Any) -> bool:
    """Return whether `value` is a function, class or module that is defined outside the installed libraries."""
    if not (inspect.isfunction(value) or inspect.isclass(value) or inspect.ismodule(value)):
        return False
    module = inspect.getmodule(value)
    return not (getattr(module, "__file__", None) or "").startswith(_LIBRARY_DIRECTORIES)
