"""slime's two debug files, joined into one entry for each sample. Only tensors and plain values are unpickled."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from driftmatrix.errors import InputError
from driftmatrix.kv.dumps.torch_files import load_plain
from driftmatrix.routes.answer import plain

_KINDS = (np.bool_, np.uint8, np.int8, np.int16, np.int32, np.int64, np.float16, np.float32, np.float64)
_NUMPY: list[Any] = [np.ndarray, np.dtype, *(one.__reduce__()[0] for one in (np.zeros(0), np.float32()))]
_NUMPY += [type(np.dtype(kind)) for kind in _KINDS]
"""What a pickle needs to build an array of numbers, as a sample's routed experts and its reward are."""


def slime_entries(path: Path, trainer_path: Path | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each sample with a name for its place, in the order of the trainer's micro-batches where that is known.

    `path` may also be a trainer's file that has the tokens.
    """
    first, samples = _read(path)
    second, trained = _read(trainer_path) if trainer_path else (first, [])
    by_index = {plain(one.get("index")): one for one in samples}
    if trainer_path is None:
        pairs = [(one, one) for one in samples]
    elif strays := [index for one in trained if (index := plain(one.get("sample_index"))) not in by_index]:
        raise InputError(
            f"{trainer_path}: its sample_index {strays[0]} is no index in {path}. Give the two files of one step."
        )
    else:
        pairs = [(by_index[plain(one.get("sample_index"))], one) for one in trained]
    rows = _micro_batches(second)
    for own, other in sorted(pairs, key=lambda pair: rows.get(plain(pair[1].get("sample_index")), (-1, 0))):
        place = f"sample {plain(own.get('index', own.get('sample_index')))}"
        if "tokens" not in own:
            raise InputError(f"{path}, {place}: it has no tokens. Give slime's rollout file of that step too.")
        if "tokens" in other and plain(other["tokens"]) != plain(own["tokens"]):
            raise InputError(f"{trainer_path}, {place}: it has other tokens than {path}. Give the files of one step.")
        entry = {"response_length": own.get("response_lengths"), "loss_mask": own.get("loss_masks"), **own}
        entry |= {"step": first.get("rollout_id"), "trainer_logprobs": other.get("log_probs")}
        yield place, entry | {"micro_step": rows.get(plain(other.get("sample_index")), (None,))[0]}


def _read(path: Path) -> tuple[Mapping[str, Any], list[dict[str, Any]]]:
    with torch.serialization.safe_globals(_NUMPY):
        root = load_plain(path, "Keep such objects out of the samples, or write a log with write_rollouts.")
    samples = root.get("samples") if isinstance(root, dict) else None
    if not isinstance(samples, list) or not all(isinstance(one, dict) for one in samples):
        raise InputError(f"{path}: it has no list `samples` of dicts, as slime's debug files have.")
    return root, samples


def _micro_batches(root: Mapping[str, Any]) -> dict[int, tuple[int, int]]:
    """For each sample's index, the number of its micro-batch and its place in that."""
    with suppress(KeyError, IndexError, TypeError):  # the layout only helps to name a fault of packing
        shards = root["dp_shards"]
        rows = [[one["sample_indices"][at] for at in row] for one in shards for row in one["micro_batch_indices"]]
        return {index: (number, at) for number, row in enumerate(rows) for at, index in enumerate(row)}
    return {}
