"""The entries of a JSON or JSONL prompt file, each with its line."""

import json
import re
import reprlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate, islice
from operator import indexOf
from pathlib import Path

from driftmatrix.errors import InputError
from driftmatrix.prompts.prompt import BODY_KEYS, is_id_list, is_message, plain_key

MAX_DEPTH = 32

_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?')
_STEPS = dict(zip(b"[{]}\n", (1, 1, -1, -1, 0), strict=True))
_NOT_MARKS = bytes(byte for byte in range(256) if byte not in _STEPS)
_NEXT_VALUE = re.compile(r"[^\s,\ufeff]")
_NEXT_CHILD = re.compile(r"[^\s,:]")
_plain_key = lru_cache(maxsize=256)(plain_key)


def json_entries(path: Path, text: str) -> Iterator[tuple[int, object]]:
    """Either extension may hold either form: one value after another, or a single list of them."""
    line, counted = 1, 0
    for start, entry in _entries(path, text):
        line, counted = line + text.count("\n", counted, start), start
        yield line, entry


def json_value(path: Path, text: str, line: int) -> object:
    """One JSON value that starts on `line` of the file, such as a table's cell."""
    values = list(islice(_values(path, text, line), 2))
    if len(values) != 1:
        raise InputError(f"{path}, line {line}: {reprlib.repr(text)} is not one JSON value. Write it as one list.")
    return values[0][1]


def _entries(path: Path, text: str) -> Iterator[tuple[int, object]]:
    values = _values(path, text, 1)
    first = list(islice(values, 2))
    if len(first) != 1:
        yield from first
        yield from values
        return
    start, value = first[0]
    if isinstance(value, dict) and "prompts" in value and not value.keys() & set(BODY_KEYS):
        children = _children(text, start)
        start = next(islice(children, 2 * list(value).index("prompts") + 1, None))
        value = value["prompts"]
    if isinstance(value, list) and not is_id_list(value) and not (value and is_message(value[0])):
        yield from zip(_children(text, start), value, strict=True)
    else:
        yield start, value


def _values(path: Path, text: str, first_line: int) -> Iterator[tuple[int, object]]:
    def refusal(at: int, problem: str) -> InputError:
        line = first_line + text.count("\n", 0, at)
        return InputError(f"{path}, line {line}: {problem}")

    if (deep := _too_deep(text)) is not None:
        raise InputError(
            f"{path}, line {first_line + deep}: nested deeper than the limit of {MAX_DEPTH} levels. "
            "Flatten it, or close the brackets."
        )
    # Fractions stay as they were spelt: they can only be names or expected answers.
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=str)
    end = 0
    while found := _NEXT_VALUE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise refusal(
                min(error.pos, len(text.rstrip())),
                f"not JSON at {text[error.pos : error.pos + 20]!r} ({error.msg.removesuffix(' at')}). JSON takes "
                "double quotes, \\n for a line break, and no comments or trailing commas; plain text goes in a .txt.",
            ) from None
        except InputError as error:
            raise refusal(found.start(), str(error)) from None
        except ValueError:
            raise refusal(found.start(), "holds a number thousands of digits long. Put it in quotes.") from None
        yield found.start(), value


def _too_deep(text: str) -> int | None:
    """The line, from 0, on which nesting passes the limit. Counted before parsing, which recurses."""
    marks = _STRING.sub("", text).encode().translate(None, _NOT_MARKS)
    try:
        return marks.count(b"\n", 0, indexOf(accumulate(map(_STEPS.__getitem__, marks)), MAX_DEPTH + 1))
    except ValueError:
        return None


def _object(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for key, value in pairs:
        if _plain_key(key) in fields:
            raise InputError(f"the key {reprlib.repr(key)} is given twice in what starts here. Keep one.")
        fields[_plain_key(key)] = value
    return fields


def _children(text: str, start: int) -> Iterator[int]:
    """Where each item of the valid list at `start` begins; for an object, each key and each value."""
    decoder, end = json.JSONDecoder(), start + 1
    while (found := _NEXT_CHILD.search(text, end)) and found[0] not in "]}":
        yield found.start()
        end = decoder.raw_decode(text, found.start())[1]
