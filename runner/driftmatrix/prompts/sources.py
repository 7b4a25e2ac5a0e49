"""The value of `prompts`: a bundled set, or a file. Imports no torch."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from driftmatrix.errors import InputError
from driftmatrix.paths import local
from driftmatrix.plan.names import PROMPT_SETS
from driftmatrix.prompts import drawn
from driftmatrix.prompts.files import Prompt, PromptSet, read_set

_WORTH_KEEPING = 2**20  # bytes


def prompt_path(source: str) -> Path:
    if source == "images":
        return Path(drawn.__file__)
    if source in PROMPT_SETS:
        return Path(__file__).with_name("sets") / f"{source}.jsonl"
    if not local(source).is_file():
        raise InputError(f"prompts={source}: no such file. Give a file, or one of {', '.join(PROMPT_SETS)}.")
    return local(source)


def load_prompts(source: str) -> Sequence[Prompt]:
    return load_set(source).prompts


def load_set(source: str) -> PromptSet:
    """Every cell asks for its prompts, so a large file is kept until it changes."""
    if source == "images":
        return PromptSet(drawn.prompts())
    path = prompt_path(source)
    status = path.stat()
    if status.st_size < _WORTH_KEEPING:
        return read_set(path)
    return _kept_set(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=4)
def _kept_set(path: Path, version: tuple[int, ...]) -> PromptSet:
    return read_set(path)
