"""The errors that the command line reports as a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class KerasRecipesError(Exception):
    """The operation failed. The command line exits with status 1."""


class InputError(KerasRecipesError):
    """The recipe, data or arguments are invalid. The command line exits with status 2."""


def suggest_spelling(actual: str, candidates: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that suggests the closest of `candidates`, or '' if none is close."""
    candidates_by_lowercase = {name.lower(): name for name in candidates}
    anagrams = [
        name for name in candidates_by_lowercase if sorted(name) == sorted(actual.lower())
    ]  # difflib ranks these low
    matches = difflib.get_close_matches(actual.lower(), anagrams or candidates_by_lowercase, n=1)
    return f' Did you mean "{candidates_by_lowercase[matches[0]]}"?' if matches else ""


def describe_keras_error(error: Exception) -> str:
    """Return the message of `error` on one line, without Keras's terminal codes and list of arguments."""
    return " ".join(str(error).replace("\x1b[1m", "").replace("\x1b[0m", "").split("Arguments received")[0].split())
