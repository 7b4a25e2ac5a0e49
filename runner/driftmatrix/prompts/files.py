"""Reads a file of prompts: text, JSON, JSONL, CSV, TSV or Parquet."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from driftmatrix.errors import InputError
from driftmatrix.prompts.excerpt import MAX_BYTES, Entries, Excerpt, read_excerpt
from driftmatrix.prompts.json_entries import json_entries
from driftmatrix.prompts.parquet_entries import parquet_entries
from driftmatrix.prompts.prompt import Prompt, to_prompts
from driftmatrix.prompts.table_entries import table_entries
from driftmatrix.prompts.text_entries import text_entries

__all__ = ["MAX_BYTES", "MAX_PROMPTS", "Prompt", "PromptSet", "read_prompts", "read_set"]

MAX_PROMPTS = 100_000
_ENOUGH_PROMPTS = 100
"""After this many prompts of a large file, a faulty entry ends the set and does not refuse the file."""

_TEXT_FORMATS: dict[str, Callable[[Excerpt], Entries]] = {
    ".txt": text_entries,
    ".jsonl": json_entries,
    ".ndjson": json_entries,
    ".json": json_entries,
    ".csv": table_entries,
    ".tsv": table_entries,
}


@dataclass(frozen=True)
class PromptSet:
    prompts: tuple[Prompt, ...]
    """In the file's order: at least one, and no two of the same name."""
    stopped: str | None = None
    """A sentence that says why the rest of the file was not read; None if all of it was."""


def read_prompts(path: Path) -> list[Prompt]:
    return list(read_set(path).prompts)


def read_set(path: Path) -> PromptSet:
    """The prompts of a file, or those at the start of a large one. The extension gives the format."""
    entries, cut, unit = _open(path)
    size = f"{MAX_BYTES // 2**20} MiB"
    stopped = f"Only the first {size} of the file are read." if cut else None
    prompts: list[Prompt] = []
    try:
        for prompt in _named_prompts(path, entries, unit):
            if len(prompts) == MAX_PROMPTS:
                stopped = f"Only the first {MAX_PROMPTS:,} prompts of the file are read."
                break
            prompts.append(prompt)
    except InputError as error:
        if not cut or len(prompts) < _ENOUGH_PROMPTS:
            raise
        stopped = f"Reading stopped at {error}"
    if not prompts and cut:
        raise InputError(
            f"{path}: no entry ends within the limit of {size} that is read. "
            "Shorten the first prompt, or write the prompts as JSONL, one to a line."
        )
    if not prompts:
        raise InputError(f"{path}: holds no prompts. Add at least one.")
    return PromptSet(tuple(prompts), stopped)


def _open(path: Path) -> tuple[Entries, bool, str]:
    """The entries, whether the file goes on after them, and what their numbers count."""
    if path.suffix.lower() == ".parquet":
        return *parquet_entries(path), "row"
    entries = _TEXT_FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    if entries is None:
        raise InputError(
            f"{path}: the name does not give a prompt file's format. End it in {', '.join(_TEXT_FORMATS)} or .parquet."
        )
    excerpt = read_excerpt(path)
    if excerpt.text.startswith("version https://git-lfs.github.com/spec/"):
        raise InputError(f"{path}: is a Git LFS pointer, and not the file itself. Fetch the file with git lfs pull.")
    return entries(excerpt), excerpt.cut, "line"


def _named_prompts(path: Path, entries: Entries, unit: str) -> Iterator[Prompt]:
    """A `name` is the writer's choice and must be unique. Data sets repeat their ids, so those are numbered."""
    places: dict[str, int] = {}
    uses: Counter[str] = Counter()
    for place, entry in entries:
        try:
            prompts = to_prompts(entry, path.parent)
        except InputError as error:
            raise InputError(f"{path}, {unit} {place}: {error}") from None
        for prompt in prompts:
            name = wanted = prompt.name or f"prompt {len(places) + 1}"
            if name in places and isinstance(entry, dict) and entry.get("name") not in (None, ""):
                raise InputError(
                    f"{path}, {unit} {place}: the name {reprlib.repr(name)} is taken by the prompt on {unit} "
                    f"{places[name]}. Give each prompt its own name."
                )
            while name in places:
                uses[wanted] += 1
                name = f"{wanted} ({uses[wanted] + 1})"
            places[name] = place
            yield prompt if name == prompt.name else replace(prompt, name=name)
