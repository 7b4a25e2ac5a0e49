"""The entries of a JSON or JSONL prompt file, each with its line."""

import json
import re
import reprlib
from collections.abc import Iterator
from itertools import accumulate, chain, islice
from operator import indexOf

from driftmatrix.errors import InputError
from driftmatrix.jsonstream import BadValue, Parsed, json_values
from driftmatrix.prompts.excerpt import Entries, Excerpt
from driftmatrix.prompts.fields import Fields, filled
from driftmatrix.prompts.keys import BODY_KEYS, SYSTEM_KEYS, plain_key
from driftmatrix.prompts.messages import is_message
from driftmatrix.prompts.prompt import system_text
from driftmatrix.prompts.token_ids import is_id_list
from driftmatrix.prompts.unsupported import check_beside_list

MAX_DEPTH = 32

_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?')
_STEPS = dict(zip(b"[{]}\n", (1, 1, -1, -1, 0), strict=True))
_NOT_MARKS = bytes(byte for byte in range(256) if byte not in _STEPS)


class _Fault(InputError):
    """A problem on a line of the text, counted from 1."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def json_entries(excerpt: Excerpt) -> Entries:
    """Either extension may hold either form: one value after another, or a single list of them."""
    try:
        yield from _entries(excerpt.text, excerpt.cut)
    except _Fault as fault:
        raise InputError(f"{excerpt.path}, line {fault.line}: {fault}") from None


def json_value(text: str) -> object:
    """One JSON value, such as a table's cell. The caller adds the file and the line to an error."""
    _check_depth(text)
    values = list(islice(_values(text, cut=False), 2))
    if len(values) != 1:
        raise InputError(f"{reprlib.repr(text)} is not one JSON value. Write it as one list.")
    return values[0].value


def _entries(text: str, cut: bool) -> Entries:
    _check_depth(text)
    values = _values(text, cut)
    first = list(islice(values, 2))
    if len(first) == 1:
        return _entries_of(first[0])
    if not first and text.lstrip().startswith("["):  # a list that goes on beyond the cut
        values = _values(text.replace("[", "", 1), cut)
        first = list(islice(values, 1))
        if not (first and _is_entries([first[0].value])):
            return iter(())
    return ((one.line, one.value) for one in chain(first, values))


def _entries_of(whole: Parsed) -> Entries:
    """The entries of a file that is one value."""
    value, system = whole.value, None
    if isinstance(value, dict) and "prompts" in value and not value.keys() & set(BODY_KEYS):
        try:
            check_beside_list(filled(value))
            system = system_text(filled(value))
        except InputError as error:
            raise _Fault(whole.line, f"beside prompts, {error}") from None
        whole = next(islice(whole.children(), 2 * list(value).index("prompts") + 1, None))
        value = value["prompts"]
    entries: Entries = iter([(whole.line, value)])
    if isinstance(value, list) and _is_entries(value):
        entries = zip((child.line for child in whole.children()), value, strict=True)
    for line, entry in entries:
        yield line, entry if system is None else _with_system(entry, system, line)


def _with_system(entry: object, system: str, line: int) -> Fields:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    if own := [key for key in SYSTEM_KEYS if fields.get(key) not in (None, "", system)]:
        raise _Fault(line, f"has its own {own[0]}, and another stands beside prompts. Keep one.")
    return {**fields, "system": system}


def _is_entries(items: list[object]) -> bool:
    """A list of ids or of messages is one prompt."""
    return not is_id_list(items) and not (items and is_message(items[0]))


def _values(text: str, cut: bool) -> Iterator[Parsed]:
    # Fractions stay as they were spelt: they can only be names or expected answers.
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=str)
    try:
        yield from json_values([text], decoder, cut=cut)
    except BadValue as bad:
        raise _explained(bad.line, bad.error) from None


def _explained(line: int, error: Exception) -> _Fault:
    """What the user is told of an error in the value that starts on `line`."""
    if isinstance(error, json.JSONDecodeError):
        text, at = error.doc, error.pos
        return _Fault(
            line + text.rstrip().count("\n", 0, at),
            f"not JSON at {text[at : at + 20]!r} ({error.msg.removesuffix(' at')}). JSON takes "
            "double quotes, \\n for a line break, and no comments or trailing commas; plain text goes in a .txt.",
        )
    if isinstance(error, InputError):
        return _Fault(line, str(error))
    return _Fault(line, "holds a number thousands of digits long. Put it in quotes.")


def _check_depth(text: str) -> None:
    """The depth is counted before parsing, which recurses."""
    marks = _STRING.sub("", text).encode().translate(None, _NOT_MARKS)
    try:
        at = indexOf(accumulate(map(_STEPS.__getitem__, marks)), MAX_DEPTH + 1)
    except ValueError:
        return
    problem = f"nested deeper than the limit of {MAX_DEPTH} levels. Flatten it, or close the brackets."
    raise _Fault(1 + marks.count(b"\n", 0, at), problem)


def _object(pairs: list[tuple[str, object]]) -> Fields:
    fields: Fields = {}
    for key, value in pairs:
        if plain_key(key) in fields:
            raise InputError(f"the key {reprlib.repr(key)} is given twice in what starts here. Keep one.")
        fields[plain_key(key)] = value
    return fields
