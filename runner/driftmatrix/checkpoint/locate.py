"""Finds a model's config.json, and says which weights stand beside it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from driftmatrix.checkpoint.adapter import Adapter, find_adapter, locate_adapter
from driftmatrix.checkpoint.folders import HUB_ID, cached, downloaded, folder_revision, read_config, stamp
from driftmatrix.checkpoint.gguf_architectures import config_from
from driftmatrix.checkpoint.gguf_header import GgufHeader, is_gguf, read_gguf_header
from driftmatrix.errors import InputError
from driftmatrix.paths import local

_CONFIG = "config.json"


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
    adapter: Adapter | None = None
    """The adapter that is applied on top of these weights."""
    runs_with: Literal["transformers", "own code"] | None = "transformers"
    """None where a trusted server is the reference, so that only the tokenizer and config.json are read."""
    dequantized: Path | None = None
    """A folder with the weights of a quantized model object, which take the place of those in `folder`."""

    @property
    def path(self) -> Path:
        """What an engine is given as its model."""
        return (self.file or self.folder).resolve()


class IsAdapterError(InputError):
    """A whole model was asked for, and the name is an adapter's."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__(f"model={adapter.name} is a PEFT adapter, and a whole model is needed here. Give its base.")
        self.adapter = adapter

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.adapter,)


def locate(model: str, revision: str | None = None, adapter: str | None = None) -> Checkpoint:
    """A hub model is taken from the local cache when it is there, so one run sees one revision."""
    if adapter:
        return replace(locate(model, revision), adapter=locate_adapter(adapter))
    path = local(model)
    if path.name == _CONFIG and path.is_file():
        path = path.parent
    if path.is_file() and is_gguf(path):
        header = read_gguf_header(path)
        return Checkpoint(model, path.parent, False, f"files-{stamp([path])}", config_from(header), header, path)
    if found := find_adapter(model, fetches=False):  # transformers would apply it unasked, even beside a config.json
        raise IsAdapterError(found)
    if path.is_dir():
        if not (path / _CONFIG).is_file():
            if inside := next(iter(sorted(path.glob("*.gguf"))), None):
                raise InputError(f"model={model}: the folder has no config.json. Give a file, as in model={inside}.")
            raise InputError(f"model={model}: the folder has no config.json. Give the folder that holds it.")
        return Checkpoint(model, path, False, folder_revision(path), read_config(path / _CONFIG))
    if not HUB_ID.fullmatch(model) or path.exists() or path.suffix.lower() == ".gguf":
        raise InputError(
            f"model={model}: no such folder. Give a preset, a Hugging Face id, a checkpoint's folder or a GGUF file."
        )
    folder = cached(model, revision, _CONFIG) or _download(model, revision)
    return Checkpoint(model, folder, True, folder.name, read_config(folder / _CONFIG))


def _download(model: str, revision: str | None) -> Path:
    try:
        return downloaded(model, revision, _CONFIG)
    except Exception as error:
        if found := find_adapter(model):
            raise IsAdapterError(found) from None
        raise InputError(
            f"model={model}: not a preset or a folder, and Hugging Face did not give its config.json "
            f"({type(error).__name__}). Check the spelling and the network, and log in if the model is gated."
        ) from None
