"""What `torch.save` writes. It is a pickle, so only tensors and plain containers are loaded."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from driftmatrix.errors import InputError
from driftmatrix.kv.dumps.stored import MAX_NUMBERS, Contents, StoredArray, reading
from driftmatrix.kv.safetensors_file import check_unchanged, stamp

MAX_DEPTH = 8
MAX_ITEMS = 20_000

_Keys = tuple[Any, ...]


def open_pt(path: Path) -> Contents:
    opened = stamp(path)
    with reading(path, ".pt"), zipfile.ZipFile(path) as archive:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise InputError(f"{path}: was compressed after torch.save wrote it. Give the file as torch wrote it.")
    root = _load(path)

    def load(keys: _Keys, index: int | None) -> Tensor:
        check_unchanged(path, opened)
        value = _load(path)  # a fresh mapping, so that pages read do not pile up
        for key in keys:
            value = value[key]
        tensor = torch.as_tensor(value).detach()
        return tensor if index is None else tensor[index]

    arrays = []
    for keys, tensor in _tensors(path, root):
        name = ".".join(map(str, keys))
        if tensor.numel() > opened[0]:
            raise InputError(
                f"{path}: {name or 'its tensor'} claims shape {list(tensor.shape)}, more than the file's "
                f"{opened[0]:,} bytes hold. Save it after .contiguous()."
            )
        plain = tensor.layout == torch.strided and tensor.device.type == "cpu" and not tensor.is_quantized
        arrays.append(StoredArray(name, tuple(tensor.shape), tensor.dtype if plain else None, partial(load, keys)))
    model = root.get("model") if isinstance(root, dict) else None
    return Contents(path, tuple(arrays), model if isinstance(model, str) else None)


def _load(path: Path) -> Any:
    return load_plain(
        path,
        "Use torch.save on plain tensors, lists and dicts; for a transformers cache, "
        "[(layer.keys, layer.values) for layer in cache.layers].",
    )


def load_plain(path: Path, mend: str) -> Any:
    """`mend` says what to do about a file that holds any other object."""
    with reading(path, ".pt"), warnings.catch_warnings(action="ignore"):
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            raise InputError(
                f"{path}: holds {found[1][:80] if found else 'something other than tensors'}, which is not loaded, as "
                f"a pickle can run code. {mend}"
            ) from None


def _tensors(path: Path, root: object) -> Iterator[tuple[_Keys, Tensor]]:
    """Every tensor, number and list of whole numbers, with the keys that lead to it."""
    waiting: list[tuple[_Keys, object]] = [((), root)]
    numbers = 0
    for keys, value in waiting:
        if isinstance(value, Tensor):
            with reading(path, ".pt"):
                value.shape  # noqa: B018 (a nested tensor has none)
            yield keys, value
        elif isinstance(value, float) or _is_integers(value):
            tensor = torch.tensor(value)
            if (numbers := numbers + tensor.numel()) > MAX_NUMBERS:
                raise InputError(f"{path}: its lists hold more than {MAX_NUMBERS:,} numbers. Save them as tensors.")
            yield keys, tensor
        elif isinstance(value, dict | list | tuple):
            if len(keys) == MAX_DEPTH or len(waiting) + len(value) > MAX_ITEMS:
                raise InputError(
                    f"{path}: nested beyond the limit of {MAX_DEPTH} levels and {MAX_ITEMS:,} items. "
                    "Save only the cache, its token ids and its block table."
                )
            children = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += [((*keys, key), child) for key, child in children]


def _is_integers(value: object, axes: int = 2) -> bool:
    if not isinstance(value, list | tuple):
        return type(value) is int and abs(value) < 2**63
    if not value or not axes or len(value) * len(value[0] if isinstance(value[0], list | tuple) else [0]) > MAX_NUMBERS:
        return False
    lengths = {len(item) if isinstance(item, list | tuple) else None for item in value}
    return len(lengths) == 1 and all(_is_integers(item, axes - 1) for item in value)
