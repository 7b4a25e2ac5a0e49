"""Reads a file of prompts: text, JSON, JSONL, CSV or TSV."""

import re
import reprlib
from collections.abc import Callable, Iterator
from pathlib import Path

from driftmatrix.errors import InputError
from driftmatrix.prompts.json_entries import json_entries
from driftmatrix.prompts.prompt import BODY_KEYS, Prompt, to_prompt
from driftmatrix.prompts.table_entries import table_entries
from driftmatrix.textfile import read_text

__all__ = ["MAX_BYTES", "MAX_PROMPTS", "Prompt", "read_prompts"]

MAX_BYTES = 16 * 2**20
MAX_PROMPTS = 100_000

_JSON_ENTRY = re.compile(rf'\s*\[?\s*\{{.*"({"|".join(BODY_KEYS)})"\s*:', re.IGNORECASE)


def read_prompts(path: Path) -> list[Prompt]:
    """The file's prompts in order: at least one, and no two of the same name. The extension gives the format."""
    entries = _FORMATS.get(path.suffix.lower())
    if entries is None:
        raise InputError(f"{path}: the name does not give a prompt file's format. End it in {', '.join(_FORMATS)}.")
    prompts: list[Prompt] = []
    lines: dict[str, int] = {}
    for line, entry in entries(path, read_text(path, MAX_BYTES)):
        if len(prompts) == MAX_PROMPTS:
            raise InputError(f"{path}, line {line}: more than the limit of {MAX_PROMPTS:,} prompts. Split the file.")
        try:
            prompt = to_prompt(entry, f"prompt {len(prompts) + 1}")
        except InputError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        if prompt.name in lines:
            raise InputError(
                f"{path}, line {line}: the name {reprlib.repr(prompt.name)} is taken by the prompt on line "
                f"{lines[prompt.name]}. Give each prompt its own name."
            )
        lines[prompt.name] = line
        prompts.append(prompt)
    if not prompts:
        raise InputError(f"{path}: holds no prompts. Add at least one.")
    return prompts


def _text_entries(path: Path, text: str) -> Iterator[tuple[int, object]]:
    """Each line that is not blank, as it stands. Only `\\n` ends a line: a form feed or U+2028 is part of a prompt."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if lines and all(_JSON_ENTRY.match(line.lstrip()[:2000]) for _, line in lines):
        raise InputError(
            f"{path}, line {lines[0][0]}: {lines[0][1][:40]!r} looks like JSONL, but would be sent as plain text. "
            'Rename the file to .jsonl; to send JSON as text, put it in a "prompt" string there.'
        )
    yield from lines


_FORMATS: dict[str, Callable[[Path, str], Iterator[tuple[int, object]]]] = {
    ".txt": _text_entries,
    ".jsonl": json_entries,
    ".ndjson": json_entries,
    ".json": json_entries,
    ".csv": table_entries,
    ".tsv": table_entries,
}
