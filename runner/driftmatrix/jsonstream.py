"""Reads one JSON value after another, each with its line. A value may run over several lines, or share one."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

LONGEST_SPREAD = 2**28
"""The most characters that are gathered in search of the end of one value."""

_LONGEST_WORD = len(r"\ud83d\ude00")
"""A value that is cut short fails within this many characters of the cut, unless it is a string."""
_PLAIN = json.JSONDecoder()


@dataclass(frozen=True)
class Parsed:
    value: Any
    line: int
    """The line on which the value starts."""
    source: str
    """The value as it was written."""

    def children(self) -> Iterator["Parsed"]:
        """Each item of a list; for an object, each key and each value."""
        return json_values([self.source[1:-1]], skip=":", line=self.line)


class BadValue(Exception):
    """The value that starts on `line` cannot be read.

    `error` is what the decoder raised. A `JSONDecodeError` counts its lines and positions from the value's start.
    """

    def __init__(self, line: int, error: Exception) -> None:
        super().__init__(getattr(error, "msg", error))
        self.line, self.error = line, error


def json_values(
    pieces: Iterable[str], decoder: json.JSONDecoder = _PLAIN, *, skip: str = "", cut: bool = False, line: int = 1
) -> Iterator[Parsed]:
    """The values in a text, which is taken from `pieces` only as it is needed. Each piece but the last ends a line.

    White space, commas, byte order marks and the characters of `skip` may stand between values. If the text was `cut`
    from a longer one, a value that reaches the cut is left out.
    """
    pieces, next_value = iter(pieces), re.compile(rf"[^\s,\ufeff{re.escape(skip)}]")
    for text in pieces:
        end = 0
        while found := next_value.search(text, end):
            start = found.start()
            line += text.count("\n", end, start)
            try:
                value, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated string") or error.pos >= len(text) - _LONGEST_WORD
                text, end = text[start:], 0
                if unfinished and (more := _more(pieces, len(text), line)):
                    text += more
                    continue
                if unfinished and cut:
                    return
                raise BadValue(line, json.JSONDecodeError(error.msg, text, error.pos - start)) from None
            except (ValueError, RecursionError) as error:
                raise BadValue(line, error) from None
            if cut and end == len(text):
                return
            yield Parsed(value, line, text[start:end])
            line += text.count("\n", start, end)
        line += text.count("\n", end)


def _more(pieces: Iterator[str], held: int, line: int) -> str:
    """As much text again as is held, so that a long value is parsed only a few times."""
    taken, size = [], 0
    while size < held and (piece := next(pieces, "")):
        taken.append(piece)
        size += len(piece)
        if held + size > LONGEST_SPREAD:
            raise BadValue(line, ValueError(f"the search for its end passed {LONGEST_SPREAD:,} characters"))
    return "".join(taken)
