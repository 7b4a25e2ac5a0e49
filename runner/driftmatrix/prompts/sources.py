"""The value of `prompts`: a bundled set, or a file. Imports no torch."""

from pathlib import Path

from driftmatrix.errors import InputError
from driftmatrix.paths import local
from driftmatrix.plan.names import PROMPT_SETS
from driftmatrix.prompts.files import Prompt, read_prompts


def prompt_path(source: str) -> Path:
    if source in PROMPT_SETS:
        return Path(__file__).with_name("sets") / f"{source}.jsonl"
    if not local(source).is_file():
        raise InputError(f"prompts={source}: no such file. Give a file, or one of {', '.join(PROMPT_SETS)}.")
    return local(source)


def load_prompts(source: str) -> list[Prompt]:
    return read_prompts(prompt_path(source))
