"""One request's list of whole numbers (token ids, a block table), from a dump or from a file of its own."""

import json
import math
import re
import reprlib
from pathlib import Path

from driftmatrix.errors import InputError
from driftmatrix.kv.dumps.containers import format_of, open_container
from driftmatrix.kv.dumps.names import COUNTS, find, role
from driftmatrix.kv.dumps.stored import MAX_NUMBERS, StoredArray
from driftmatrix.textfile import read_text

MAX_TEXT_BYTES = 16 * 2**20


def stored_integers(path: Path, array: StoredArray, row: int | None) -> tuple[int, ...]:
    """One request's numbers from a dump's `array`, which is `[n]` or `[rows, n]`."""
    if not array.is_integer or len(array.shape) > 2 or math.prod(array.shape) > MAX_NUMBERS:
        raise InputError(
            f"{path}: {array} is {str(array.dtype or 'no numbers').removeprefix('torch.')}. "
            f"Save it as int64, with one or two axes and at most {MAX_NUMBERS:,} numbers."
        )
    index = pick_row(path, str(array), array.shape[0], row) if len(array.shape) == 2 else None
    return tuple(map(int, array.load(index).flatten().tolist()))


def file_integers(path: Path, names: tuple[str, ...], row: int | None) -> tuple[int, ...]:
    """The file's only list, or the one with one of `names`."""
    if format_of(path) is None:
        return _text_integers(path, read_text(path, MAX_TEXT_BYTES), names, row)
    contents = open_container(path)
    unnamed = [array for array in contents.arrays if not role(array.name)]
    array = find(contents, names) or (unnamed[0] if len(unnamed) == len(contents.arrays) == 1 else None)
    if array is None:
        raise InputError(f"{path}: no {names[0]} among {contents.listing()}. Save the list under that name.")
    return stored_integers(path, array, row)


def pick_row(path: Path, what: str, rows: int, row: int | None) -> int:
    """A single row is that of the request in question, whichever it was in its batch."""
    if rows == 1:
        return 0
    if rows == 0:
        raise InputError(f"{path}: {what} is empty. Write it again.")
    if row is None or row >= rows:
        given = "" if row is None else f", so there is no kv.row={row}"
        raise InputError(f"{path}: {what} is a batch of {rows}{given}. Choose a request with kv.row=0 to {rows - 1}.")
    return row


def _text_integers(path: Path, text: str, names: tuple[str, ...], row: int | None) -> tuple[int, ...]:
    if not text.lstrip().startswith(("[", "{")):
        return _plain_integers(path, text)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON ({str(error)[:120]}). Write one list, such as [1, 2, 3].") from None
    if isinstance(value, dict):
        fields = {
            key.lower(): item for key, item in value.items() if isinstance(item, list) or key.lower() not in COUNTS
        }
        if (name := next((name for name in names if name in fields), None)) is None:
            raise InputError(f"{path}: no {names[0]} among the keys {reprlib.repr(list(value))}. Use that key.")
        value = fields[name]
    if isinstance(value, list) and value and all(isinstance(item, list) for item in value):
        value = value[pick_row(path, "its list", len(value), row)]
    items = value if isinstance(value, list) else [value]
    for item in items:
        if type(item) is not int or abs(item) >= 2**63:
            raise InputError(f"{path}: {reprlib.repr(item)} is not a whole number. Write a list such as [1, 2, 3].")
    return tuple(items)


def _plain_integers(path: Path, text: str) -> tuple[int, ...]:
    lines = [
        (number, words) for number, line in enumerate(text.split("\n"), 1) if (words := re.findall(r"[^\s,;]+", line))
    ]
    numbers = []
    for number, words in lines:
        if len(lines) > 1 and len(words) > 1:
            raise InputError(
                f"{path}, line {number}: several lines with several values could be one list, a batch or a table. "
                "Put the numbers on one line, or one on each line, or write JSON."
            )
        for word in words:
            # numpy.savetxt writes 1.000000000000000000e+00 unless told otherwise.
            if not re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]*(e\+0[0-9])?)?", word) or not float(word).is_integer():
                raise InputError(f"{path}, line {number}: {word[:40]!r} is not a whole number. Write only the numbers.")
            numbers.append(int(float(word)))
    return tuple(numbers)
