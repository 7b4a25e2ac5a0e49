"""Failures whose message is written for the user, and shown without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the key or file, the value, and what to do."""


class RouteError(RuntimeError):
    """A route could not serve a request. The cell becomes an `error` row with this message."""


def suggest(word: str, known: Iterable[str], always_list: bool = False) -> str:
    """The mend for a misspelt word: the nearest known one, or else all of them."""
    names = list(known) if always_list else sorted(known)
    near = difflib.get_close_matches(word.lower(), names, n=1)
    if not near:
        return f"Use one of: {', '.join(sorted(names))}."
    return f"Did you mean {near[0]}?" + f" The choices are {', '.join(names)}." * always_list


def describe(error: BaseException) -> str:
    """An exception as the reason in a record."""
    if isinstance(error, InputError | RouteError):
        return str(error)
    return f"{type(error).__name__}: {error}"


class UnrunnableError(Exception):
    """The model cannot compute with an edit, so live cannot have had that fault either."""
