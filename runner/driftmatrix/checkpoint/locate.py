"""Finds a model's config.json, and says which weights stand beside it."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driftmatrix.checkpoint.gguf_architectures import config_from
from driftmatrix.checkpoint.gguf_header import GgufHeader, is_gguf, read_gguf_header
from driftmatrix.errors import InputError
from driftmatrix.paths import local
from driftmatrix.textfile import read_text

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_ADAPTER = "adapter_config.json"
_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """A Hugging Face id or a folder, as the user gave it."""
    folder: Path
    on_hub: bool
    revision: str
    """The hub's commit; for a folder, a hash of its files' names, sizes and times."""
    config: dict[str, Any]
    gguf: GgufHeader | None = None
    file: Path | None = None
    """The GGUF file, if the model is one. Nothing else in `folder` then belongs to it."""

    @property
    def path(self) -> Path:
        """What an engine is given as its model."""
        return (self.file or self.folder).resolve()


def locate(model: str, revision: str | None = None) -> Checkpoint:
    """A hub model is taken from the local cache when it is there, so one run sees one revision."""
    path = local(model)
    if path.name == "config.json" and path.is_file():
        path = path.parent
    if path.is_file() and is_gguf(path):
        header = read_gguf_header(path)
        return Checkpoint(model, path.parent, False, f"files-{stamp([path])}", config_from(header), header, path)
    if path.is_dir():
        if not (path / "config.json").is_file():
            if inside := next(iter(sorted(path.glob("*.gguf"))), None):
                raise InputError(f"model={model}: the folder has no config.json. Give a file, as in model={inside}.")
            if (path / _ADAPTER).is_file():
                raise _adapter(model)
            raise InputError(f"model={model}: the folder has no config.json. Give the folder that holds it.")
        return Checkpoint(model, path, False, _folder_revision(path), _read_config(path))
    if not _HUB_ID.fullmatch(model) or path.exists() or path.suffix.lower() == ".gguf":
        raise InputError(
            f"model={model}: no such folder. Give a preset, a Hugging Face id, a checkpoint's folder or a GGUF file."
        )
    folder = _cached(model, revision) or _download(model, revision)
    return Checkpoint(model, folder, True, folder.name, _read_config(folder))


def _adapter(model: str) -> InputError:
    return InputError(
        f"model={model} is a PEFT adapter, which holds no whole model, and adapters are not audited. "
        "Merge it into its base with peft's merge_and_unload, and give the saved result."
    )


def stamp(paths: list[Path]) -> str:
    """Changes when a file does, without reading files that may be many gigabytes."""
    facts = [(path.name, (info := path.stat()).st_size, info.st_mtime_ns) for path in sorted(paths)]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _folder_revision(folder: Path) -> str:
    return "files-" + stamp([path for path in folder.iterdir() if path.suffix in _MODEL_FILES and path.is_file()])


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(read_text(path, 2**24))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Restore it from the checkpoint.") from None
    if not isinstance(config, dict):
        raise InputError(f"{path}: not a JSON object. Restore it from the checkpoint.")
    return config


def _cached(model: str, revision: str | None) -> Path | None:
    """Reads the hub cache's documented layout, since importing its client would double the time of `plan`."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repo = Path(HF_HUB_CACHE, "--".join(["models", *model.split("/")]))
    ref = repo / "refs" / (revision or "main")
    folder = repo / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision or "main")
    return folder if (folder / "config.json").is_file() else None


def _download(model: str, revision: str | None) -> Path:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    from huggingface_hub import file_exists, hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent
    except Exception as error:  # the client raises HTTP, OS and validation errors alike
        if isinstance(error, RemoteEntryNotFoundError) and file_exists(model, _ADAPTER, revision=revision):
            raise _adapter(model) from None
        raise InputError(
            f"model={model}: not a preset or a folder, and Hugging Face did not give its config.json "
            f"({type(error).__name__}). Check the spelling and the network, and log in if the model is gated."
        ) from None
