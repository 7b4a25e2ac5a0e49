"""Tells a file's format by its first bytes, and opens a container of arrays: one file, or a folder of them."""

import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from torch import Tensor

from driftmatrix.errors import InputError
from driftmatrix.kv.dumps.numpy_files import open_npy, open_npz
from driftmatrix.kv.dumps.ranks import rank_in
from driftmatrix.kv.dumps.stored import Contents, StoredArray, reading
from driftmatrix.kv.dumps.torch_files import open_pt
from driftmatrix.kv.file import FORMAT
from driftmatrix.kv.safetensors_file import DTYPES, SafetensorsFile, check_checksums, stamp

Format = Literal["safetensors", "npy", "zip", "pickle", "slot"]

_MAGIC: dict[bytes, Format] = {b"\x93NUMPY": "npy", b"PK\x03\x04": "zip", b"qsgg": "slot"}
_SUFFIXES = (".safetensors", ".pt", ".pth", ".npy", ".npz")


def format_of(path: Path) -> Format | None:
    stamp(path)
    with reading(path, "KV"), path.open("rb") as file:
        start = file.read(9)
    for magic, name in _MAGIC.items():
        if start.startswith(magic):
            return name
    if start[4:] == b"\0\0\0\0{":
        return "safetensors"
    return "pickle" if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05") else None


def open_container(path: Path) -> Contents:
    match format_of(path):
        case "safetensors":
            return of_safetensors(SafetensorsFile(path))
        case "npy":
            return open_npy(path)
        case "pickle":
            raise InputError(
                f"{path}: it is a bare pickle, as pickle.dump writes and as torch.save did before torch 1.6, and "
                "that is not read. Save the tensors again with torch.save in its default format."
            )
        case "zip":
            with reading(path, ".npz or .pt"), zipfile.ZipFile(path) as archive:
                pickled = any(name.endswith("/data.pkl") for name in archive.namelist())
            return open_pt(path) if pickled else open_npz(path)
    raise InputError(
        f"{path}: its {stamp(path)[0]:,} bytes do not start as a safetensors, .pt, .npy or .npz file does. "
        "If it is truncated or damaged, copy it again; otherwise save the cache in one of those formats."
    )


def of_safetensors(file: SafetensorsFile) -> Contents:
    def load(name: str, index: int | None) -> Tensor:
        return file.mapped(name) if index is None else file.mapped(name)[index]

    arrays = (
        StoredArray(name, shape, DTYPES.get(file.dtypes[name]), partial(load, name))
        for name, shape in file.shapes.items()
    )
    own = file.metadata.get("format") == FORMAT
    return Contents(file.path, tuple(arrays), file.metadata.get("model") or None, partial(check_checksums, file), own)


def open_folder(path: Path) -> Contents:
    """The arrays of all files in a folder. Each array's name starts with its file's."""
    try:
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
        files = [entry for entry in entries if entry.suffix.lower() in _SUFFIXES]
        for entry in entries:  # a rank may have a folder of its own
            if entry.is_dir() and rank_in(entry.name) is not None:
                files += sorted(
                    file for file in entry.iterdir() if file.suffix.lower() in _SUFFIXES and file.name[0] != "."
                )
        inner = next((entry for entry in entries if entry.is_dir()), None)
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None
    if not files:
        such = f", such as {inner}" if inner else ""
        raise InputError(
            f"{path}: holds no {', '.join(_SUFFIXES)} file. Give the folder of one request's layers{such}."
        )
    parts = [open_container(file) for file in files]
    whole = all({"input_ids", "layers.0.key"} <= {array.name for array in part.arrays} for part in parts)
    if whole and parts[1:] and any(rank_in(str(file.relative_to(path))) is None for file in files):
        raise InputError(
            f"{path}: each of its files is a whole cache. Give the files, as in {path}/*{files[0].suffix}."
        )
    models = sorted({part.model for part in parts if part.model})
    if len(models) > 1:
        raise InputError(f"{path}: its files name both {models[0]!r} and {models[1]!r}. Keep one request's files.")

    def verify() -> None:
        for part in parts:
            part.verify()

    arrays = (
        replace(array, name=f"{part.path.relative_to(path).with_suffix('')}/{array.name}".rstrip("/"))
        for part in parts
        for array in part.arrays
    )
    return Contents(path, tuple(arrays), models[0] if models else None, verify, all(part.own_layout for part in parts))
