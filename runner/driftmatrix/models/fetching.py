"""Fetches a hub model's files, all from the commit that its config.json came from.

Each file is asked for by name. A mirror may serve a commit's files and refuse to list them, and the hub's client then
returns whatever part of the commit is cached, without an error.
"""

from collections.abc import Iterable

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from driftmatrix import progress
from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.checkpoint.shards import indexed_names
from driftmatrix.errors import InputError

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")


def fetch(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Puts these files in the checkpoint's folder, and passes over those that the model does not have."""
    for name in names:
        progress.within(f"fetching {name}")
        try:
            hf_hub_download(checkpoint.name, name, revision=checkpoint.revision)
        except Exception as error:  # the client raises HTTP, OS and validation errors alike
            if _is_absent(error):
                continue
            raise InputError(
                f"model={checkpoint.name}: {name} is not in the local cache, and fetching it from Hugging Face failed "
                f"({type(error).__name__}). Check the network and the disk's space, and log in if the model is gated."
            ) from None


def fetch_weights(checkpoint: Checkpoint) -> None:
    """Takes safetensors before the older pickle format, and a whole file before an index, as transformers does."""
    folder = checkpoint.folder
    cached = [name for name in _WEIGHTS if (folder / name).is_file()]  # which must do without a network
    for name in cached or _WEIGHTS:
        fetch(checkpoint, [name])
        if (folder / name).is_file():
            fetch(checkpoint, indexed_names(folder / name) if name.endswith(".json") else [])
            return


def _is_absent(error: Exception) -> bool:
    """A mirror's 404 may lack the hub's error code, and the client then wraps it as a failure to connect."""
    return any(isinstance(one, HfHubHTTPError) and one.response.status_code == 404 for one in (error, error.__cause__))
