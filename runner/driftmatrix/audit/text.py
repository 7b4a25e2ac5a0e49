"""Text from prompts, models and servers, made safe to show and never acted on."""

import json
import re
from collections.abc import Sequence
from itertools import groupby

# Controls (terminal escapes among them), bidi marks and overrides, line separators, lone surrogates,
# and the two code points that XML forbids. Tabs and newlines are left to the caller.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)
_BREAKS = re.compile(r"[\t\r\n]+")

_MARKDOWN = re.compile(
    r"(?P<live>(?:(?:https?://|www\.)[\w./:%?=#~-]*[\w/]|@[\w/-]+|#\d+)+)"
    r"|[\\`*\[\]|~$#<>&]|(?<![^\W_])_|_(?![^\W_])"
)
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def visible(text: str) -> str:
    """`text` with each character that a viewer would obey spelt out, as in `\\u001b`."""
    return text if text.isprintable() else _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def one_line(text: str) -> str:
    return visible(_BREAKS.sub(" ", text)).strip()


def markdown(text: str) -> str:
    """`text` as one line of plain Markdown text, fit for a table.

    Addresses, @mentions and issue numbers go in code spans: GitHub acts on them even when they are escaped.
    """

    def escape(match: re.Match[str]) -> str:
        return f"`{match[0]}`" if match["live"] else _ENTITIES.get(match[0], "\\" + match[0])

    return _MARKDOWN.sub(escape, one_line(text))


def strict_json(data: object) -> str:
    """One line of JSON that keeps every character, and is still safe on a terminal: `visible` writes JSON escapes."""
    return visible(json.dumps(data, ensure_ascii=False, allow_nan=False))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def spans(numbers: Sequence[int]) -> str:
    """Rising numbers with each run written as a range."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def cell_numbers(numbers: Sequence[int]) -> str:
    return f"cell{'' if len(numbers) == 1 else 's'} {spans(numbers)}"
