"""Keeps keys, tokens and passwords out of all that is printed or written.

Planning puts a placeholder in the place of each secret, so a cell never holds one. The secrets travel to workers and
jobs in an environment variable, and a route puts them back only as it hands a value to live.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

from driftmatrix.errors import InputError
from driftmatrix.paths import without_home
from driftmatrix.secret.finding import environment_secrets, replace_secrets

VAULT = "DRIFTMATRIX_HELD"
"""The environment variable that holds this run's secrets, as JSON by placeholder."""
PLACEHOLDER = "YOUR_SECRET"
_PLACEHOLDERS = re.compile(rf"{PLACEHOLDER}(?:_\d+)?")
_WORD = 8
"""A secret of fewer characters is struck only where it stands as a word, since it may be a part of any other."""


def _held() -> dict[str, Any]:
    held: dict[str, Any] = json.loads(os.environ.get(VAULT, "{}"))
    return held


def forget() -> None:
    os.environ.pop(VAULT, None)


def sealed(key: str, value: Any) -> Any:
    """The value of a key, with a placeholder for each secret in it. Two secrets never share a placeholder."""

    def hold(secret: Any) -> str:
        held = _held()
        name = next((name for name, other in held.items() if other == secret), None)
        name = name or PLACEHOLDER + f"_{len(held) + 1}" * bool(held)
        os.environ[VAULT] = json.dumps(held | {name: secret})
        return name

    if found := _PLACEHOLDERS.search(repr(value)):
        raise InputError(f"{key}: {found[0]} stands for a secret, which is never stored. Give the key with the secret.")
    return replace_secrets(key, value, hold)


def unsealed(value: Any) -> Any:
    """The value as the user gave it."""
    if isinstance(value, list | tuple):
        return type(value)(map(unsealed, value))
    if not isinstance(value, str) or PLACEHOLDER not in value:
        return value
    held = _held()
    return held.get(value) or _PLACEHOLDERS.sub(lambda name: str(held.get(name[0], name[0])), value)


def marks(value: object) -> list[str]:
    """A mark for each secret in a sealed value, by which a resumed run sees that the secret has changed.

    A mark has 16 bits, so that countless wrong guesses at a password match it too.
    """
    return [_mark(str(unsealed(name))) for name in _PLACEHOLDERS.findall(repr(value))]


@cache
def _mark(secret: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"driftmatrix", 100_000, 2).hex()


def secrets_in(key: str, value: Any) -> list[str]:
    found: list[str] = []
    replace_secrets(key, value, lambda secret: found.append(str(secret)) or "")  # type: ignore[func-returns-value]
    return [secret for secret in found if PLACEHOLDER not in secret]


def struck(text: str, secrets: Iterable[str], mark: str = "***") -> str:
    """`text` without these secrets, whether they stand as they are or as a program would escape them."""
    for form in sorted({form for secret in secrets for form in _forms(secret) if form}, key=len, reverse=True):
        edge = r"(?<![\w.]){}(?!\w)" if len(form) < _WORD else "{}"
        text = re.sub(edge.format(re.escape(form)), mark, text) if form in text else text
    return text


def _forms(secret: str) -> Iterator[str]:
    escaped = json.dumps(secret)[1:-1]
    yield from (secret, escaped, escaped.replace("/", "\\/"), repr(secret)[1:-1])
    yield from (quote(secret, safe="", errors="replace"), unquote(secret), *secret.splitlines())


def known_secrets() -> list[str]:
    return [*map(str, _held().values()), *environment_secrets()]


def scrubbed(text: str) -> str:
    """Text from elsewhere, such as a program's error, without secrets or home paths. Shorten it only afterwards."""
    return without_home(struck(text, known_secrets())).encode(errors="backslashreplace").decode()
