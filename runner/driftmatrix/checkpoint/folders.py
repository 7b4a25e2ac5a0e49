"""The folder of a model or an adapter: where the hub's cache has it, its JSON config, and whether it has changed."""

import hashlib
import json
import os
import re
from pathlib import Path
from typing import Any

from driftmatrix.errors import InputError
from driftmatrix.textfile import read_text

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".py")


def stamp(paths: list[Path]) -> str:
    """Changes when a file does, without reading files that may be many gigabytes."""
    facts = [(path.name, (info := path.stat()).st_size, info.st_mtime_ns) for path in sorted(paths)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def folder_revision(folder: Path) -> str:
    return "files-" + stamp([path for path in folder.iterdir() if path.suffix in _MODEL_FILES and path.is_file()])


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path, 2**24))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Restore it from the checkpoint.") from None
    if not isinstance(config, dict):
        raise InputError(f"{path}: not a JSON object. Restore it from the checkpoint.")
    return config


def cached(repository: str, revision: str | None, file: str) -> Path | None:
    """The cached folder that holds the file.

    It reads the hub cache's documented layout, since importing its client would double the time of `plan`.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    repo = Path(HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))
    ref = repo / "refs" / (revision or "main")
    folder = repo / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision or "main")
    return folder if (folder / file).is_file() else None


def downloaded(repository: str, revision: str | None, file: str) -> Path:
    """The folder into which the file was fetched. The hub's client raises HTTP, OS and validation errors alike."""
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file, revision=revision)).parent
