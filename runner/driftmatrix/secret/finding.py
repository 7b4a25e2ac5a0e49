"""Which part of a key's value is a secret: told by the name that it stands under, or by its form."""

import os
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

_ALWAYS = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|cookie|\b(pass|pwd|pw|auth|bearer|creds?|jwt|pat|sig)\b"
    r"|\bsignature\b|\b(api|access|private|license|subscription) ?(key|token)"
)
_KEY = re.compile(r"(key|token)( \d+)?$")
_OF_A_MODEL = re.compile(
    r"\b(bos|eos|eot|pad|unk|sep|cls|mask|start|stop|end|first|last|next|max|min|per|by|special|image|video|audio"
    r"|cache|sort|group|prompt|text|query) (key|token)"
)
"""Names in which a key or a token is a part of a model or of its data."""
_POINTS_TO_ONE = re.compile(r"\b(env|var|file|path|dir|name|url|sock|type|mode|method|scheme|backend)$")
"""The last word of a name that says where a secret is or what kind it is, such as `api_key_env`."""
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.-]{16,}")

_FORMS = re.compile(
    r"[\w.%+-]*:(?!//|\d+/)(?P<password>[^\s'\"]+)@(?=[\w\[])"
    r"|://(?P<user>[^\s/:@]{8,})@"
    r"|\b(?:[Bb]earer|Basic) +(?P<header>[\w+/=.~-]{4,})"
    r"|(?<![\w-])(?P<token>(?:sk|glpat|nvapi|xox[a-z])-[\w-]{8,}|(?:hf|gsk|gh[pousr]|github_pat)_(?=\w*[A-Z\d])\w{20,}"
    r"|(?:AKIA|AIza)[\w-]{16,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]*)"
    r"|(?P<block>-----BEGIN [A-Z ]*PRIVATE KEY[\s\S]*)"
)
_NAMED = re.compile(
    r"""(?<![\w-])(?=(?:(?P<flag>--?[\w-]+) +(?!-)|(?P<name>[\w-]+)["']?(?: *= *|: *(?!//)))"""
    r"""(?:"(?P<double>[^"]+)"|'(?P<single>[^']+)'|(?:(?:[Bb]earer|Basic|[Tt]oken) +)?(?P<bare>[^\s"'&;]+)))"""
)
"""A name with its value inside a longer text: `--name value`, `name=value` or `name: value`."""


def is_secret(name: str, value: object) -> bool:
    """Whether a whole value is a secret, going by its name. `api_key` is, and `max_tokens` and `eos_token` are not."""
    if value is None or isinstance(value, bool) or str(value).lower() in ("", "true", "false", "null", "none"):
        return False
    words = _words(name)
    if _POINTS_TO_ONE.search(words):
        return False
    if _ALWAYS.search(words):
        return True
    if _OF_A_MODEL.search(words) or re.fullmatch(r"-?[\d.]{1,7}", str(value)):
        return False
    return bool(_KEY.search(words) or (re.search(r"\b(key|token)s?\b", words) and _RANDOM.fullmatch(str(value))))


@lru_cache(1024)
def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name.rpartition(".")[2])).lower()


def environment_secrets() -> list[str]:
    """The values of variables that are named like secrets. The shell may have put one into any argument."""
    given = ((name, value) for name, value in os.environ.items() if len(value) >= 8 and name not in ("PWD", "OLDPWD"))
    return [value for name, value in given if is_secret(name, value)]


def replace_secrets(name: str, value: Any, replacement: Callable[[Any], str]) -> Any:
    """The value of the key `name`, with `replacement(secret)` in the place of each secret."""
    if isinstance(value, list | tuple):
        flags = [name, *(item if re.fullmatch(r"--?[\w-]+", str(item)) else name for item in value)]
        named = ((name if str(item).startswith("-") else flag, item) for flag, item in zip(flags, value, strict=False))
        return type(value)(replace_secrets(flag, item, replacement) for flag, item in named)
    if is_secret(name, value):
        return replacement(value)
    if not isinstance(value, str):
        return value
    parts, done = [], 0
    for start, stop in sorted(_spans(value), key=lambda span: (span[0], -span[1])):
        if stop > done:
            parts += [value[done:start], replacement(value[max(start, done) : stop])]
            done = stop
    return "".join([*parts, value[done:]])


def _spans(text: str) -> Iterator[tuple[int, int]]:
    yield from (found.span(found.lastgroup or 0) for found in _FORMS.finditer(text))
    for found in _NAMED.finditer(text):
        if is_secret(found["flag"] or found["name"], found[found.lastgroup or 0]):
            yield found.span(found.lastgroup or 0)
    for secret in environment_secrets():
        yield from (found.span() for found in re.finditer(re.escape(secret), text))
