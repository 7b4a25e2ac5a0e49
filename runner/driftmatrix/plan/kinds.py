"""The kinds of value that a key takes. Each reads what people type, and describes itself as JSON Schema.

A reader raises ValueError with the mend; the caller adds the key, the value and where it stood.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from driftmatrix.errors import suggest
from driftmatrix.paths import without_home


@dataclass(frozen=True)
class Kind:
    read: Callable[[Any], Any]
    schema: dict[str, Any]
    is_text: bool = False
    """Taken letter for letter from the shell: a path or a name, never a number."""
    is_list: bool = False


def whole(least: int = 1, most: int = 2**24) -> Kind:
    def read(value: Any) -> int:
        text = str(value).strip()
        if re.fullmatch(r"\d{1,3}([, ]\d{3})+", text):
            raise ValueError(f"write it without separators, as {re.sub('[, ]', '', text)}, or as a list in brackets.")
        match = re.fullmatch(r"\+?(\d[\d_]{0,18})(\.0{1,2})?", text, re.ASCII)
        if not match or not least <= (number := int(match[1].replace("_", ""))) <= most:
            raise ValueError(f"use a whole number from {least} to {most}.")
        return number

    return Kind(read, {"type": "integer", "minimum": least, "maximum": most})


def _seconds(value: Any) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?", str(value)) or not 0 < float(value) <= 10**6:
        raise ValueError("use a number of seconds above 0, up to 1000000.")
    return float(value)


def choice(names: Sequence[str], aliases: Mapping[str, str] | None = None) -> Kind:
    def read(value: Any) -> str:
        word = str(value).strip().lower().replace("-", "_")
        word = (aliases or {}).get(word, word)
        if word not in names:
            hint = suggest(word, names)
            raise ValueError(hint if hint.startswith("Use") else f"{hint} The choices are {', '.join(names)}.")
        return word

    return Kind(read, {"enum": list(names)})


def _flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("use true or false.")
    return word in ("true", "yes", "on", "1")


def _text(value: Any) -> str:
    if value is None or isinstance(value, list | tuple | dict) or not str(value).strip() or "\0" in str(value):
        raise ValueError("give one piece of text.")
    return without_home(str(value))


def pattern(regex: str, mend: str, lower: bool = False) -> Kind:
    def read(value: Any) -> str:
        text = str(value).strip().lower() if lower else str(value)
        if value is None or not re.fullmatch(regex, text):
            raise ValueError(mend)
        return text

    return Kind(read, {"type": "string", "pattern": f"^({regex})$"}, is_text=True)


def _url(value: Any) -> str:
    text = str(value).strip()
    if "@" in text or "?" in text or "#" in text:
        raise ValueError(
            "a URL may hold no credentials or query, since it is written into records. "
            "Put the key in an environment variable and name that in server.api_key_env."
        )
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return text
    except ValueError:
        pass
    raise ValueError("use the form http://host:port.")


def optional(kind: Kind, *words: str) -> Kind:
    """`kind`, null, or one of `words`."""

    def read(value: Any) -> Any:
        word = str(value).strip().lower()
        if word in ("null", "none", "~"):
            return None
        return word if word in words else kind.read(value)

    return Kind(read, {"anyOf": [kind.schema, {"enum": [None, *words]}]}, kind.is_text, kind.is_list)


def several(kind: Kind) -> Kind:
    """A list of `kind`; a lone value is a list of one."""

    def read(value: Any) -> tuple[Any, ...]:
        return tuple(map(kind.read, value if isinstance(value, list | tuple) else [value]))

    return Kind(read, {"anyOf": [{"type": "array", "items": kind.schema}, kind.schema]}, kind.is_text, is_list=True)


def either(first: Kind, second: Kind) -> Kind:
    def read(value: Any) -> Any:
        try:
            return first.read(value)
        except ValueError:
            if isinstance(value, list | tuple):
                raise
            return second.read(value)

    return Kind(read, {"anyOf": [first.schema, second.schema]}, is_text=True, is_list=True)


SECONDS = Kind(_seconds, {"type": "number", "exclusiveMinimum": 0})
FLAG = Kind(_flag, {"type": "boolean"})
TEXT = Kind(_text, {"type": "string"}, is_text=True)
URL = Kind(_url, {"type": "string"}, is_text=True)


def grouped_digits(text: str) -> str | None:
    """The number that `8,192` probably means, where reading it as 8 and 192 would be a silent mistake.

    `64,128` is a list. A group with a leading zero, or a total that is a usual context size, is not.
    """
    for match in re.finditer(r"(?<![\d.])(?=(\d{1,3}),(\d{3})(?![\d.]))", text):
        total = int(match[1] + match[2])
        if match[2][0] == "0" or total.bit_count() == 1 or (total % 1024 == 0 and total < 16384):
            return str(total)
    return None
