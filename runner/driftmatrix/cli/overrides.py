"""Shell overrides: Hydra's grammar, with its traps closed."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString
from hydra.errors import HydraException

from driftmatrix.errors import InputError
from driftmatrix.paths import local
from driftmatrix.plan.declare import Key
from driftmatrix.plan.expand import MAX_CELLS, too_many
from driftmatrix.plan.keys import KEYS, known_key, read_choice, spec_of
from driftmatrix.plan.kinds import OPTION, Kind, Unquoted, grouped_digits
from driftmatrix.plan.matrix import Axes

_SEQUENCES = ("kv.blocks", "probe.prefix")


def read_overrides(words: Iterable[str], keys: Mapping[str, Key] = KEYS) -> Axes:
    """Each key's values. `+key=` and `++key=` mean `key=`: no key can be added, and a later word wins."""
    axes: Axes = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals or name.startswith("~"):
            raise InputError(f"{name}: expected key=value. A key cannot be removed, but some take null.")
        key = known_key(name.lstrip("+"), keys)
        values = _values(key, text, spec_of(key, keys).kind)
        axes[key] = [read_choice(key, value, keys) for value in values]
    return axes


def _values(key: str, text: str, kind: Kind) -> list[Any]:
    if not text.strip():
        raise InputError(f"{key}=: the value is empty. Give one, or leave the key out.")
    if "oc.env" in text or ("${" in text and key != "out"):
        raise InputError(
            f"{key}: interpolation is not taken here, as it could copy a secret into records. Let the shell expand it."
        )
    if key in _SEQUENCES and re.fullmatch(r"\d+(,\s*\d+)+", text):
        raise InputError(f"{key}={text}: the commas make an axis of single numbers. Write '{key}=[{text}]'.")
    if key == "earlier" and not text.startswith(("[", "'", '"')) and not _exists(text):
        return [text.split(",")]  # which are all tried in one cell
    if kind is OPTION and not re.search(r"[\[('\"]", text):  # Hydra's grammar takes no path with a space, or in Korean
        return [None if word == "null" else Unquoted(word) for word in map(str.strip, text.split(","))]
    if kind.is_text and not text.startswith(("'", '"', "choice(")) and not (kind.is_list and text.startswith("[")):
        whole = "," not in text or key == "out" or _exists(text)
        return [text] if whole else text.split(",")
    if kind.is_text and kind.is_list and re.fullmatch(r"\[[^'\"\[\]]+\]", text):
        return [[item.strip() for item in text[1:-1].split(",")]]
    if not kind.is_text and not kind.is_list and "(" not in text and (number := grouped_digits(text)):
        raise InputError(
            f"{key}={text}: the comma makes two values of {number}. Write {number}, or '{key}=choice({text})'."
        )
    try:
        override = OverridesParser.create().parse_overrides([f"{key}={text}"])[0]
        if not override.is_sweep_override():
            return [override.value()]
        values = list(islice(override.sweep_iterator(), MAX_CELLS + 1))
    except HydraException:
        shown = key if key.startswith("server.") else f"{key}={text}"
        raise InputError(
            f"{shown}: not a value, a list [a,b], or a sweep such as a,b or range(1,9). Check its quotes and brackets."
        ) from None
    if len(values) > MAX_CELLS:
        raise too_many(f"over {MAX_CELLS:,}")
    if not values:
        raise InputError(f"{key}={text}: the axis is empty. Give it a value.")
    return [_plain(value) for value in values]


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.text if isinstance(value, QuotedString) else value


def _exists(text: str) -> bool:
    try:
        return local(text).exists()
    except OSError:
        return False
