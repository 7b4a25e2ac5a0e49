"""`.npy` and `.npz`. `numpy.load` would allocate what a header claims, and read an archive's member whole."""

import math
import struct
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray
from torch import Tensor

from driftmatrix.errors import InputError
from driftmatrix.kv.dumps.stored import Contents, StoredArray, reading
from driftmatrix.kv.safetensors_file import check_unchanged, stamp

MAX_INFLATED_BYTES = 2 * 2**30
"""For one read of a compressed member, where a small file can stand for a thousand times its size."""

_MAX_HEADER_BYTES = 10_000
_DEFLATE_BEST_RATIO = 1032


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype[Any]
    start: int
    """Where the values start, in bytes from the start of the header."""


def open_npy(path: Path) -> Contents:
    with reading(path, ".npy"), path.open("rb") as file:
        return Contents(path, (_mapped(path, "", _header(path, "the array", file, stamp(path)[0]), 0),))


def open_npz(path: Path) -> Contents:
    with reading(path, ".npz"), zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        arrays = tuple(_member(path, archive, member) for member in members)

    def verify() -> None:
        with reading(path, ".npz"), zipfile.ZipFile(path) as archive:
            for member in members:
                with archive.open(member) as file:
                    while file.read(2**20):  # zipfile checks the CRC at the end
                        pass

    return Contents(path, arrays, verify=verify)


def _member(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> StoredArray:
    name = member.filename.removesuffix(".npy")
    ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _DEFLATE_BEST_RATIO}.get(member.compress_type)
    if ratio is None:
        raise InputError(f"{path}: {name} is compressed in a way that numpy never uses. Save it with numpy.savez.")
    if member.file_size > ratio * min(member.compress_size, stamp(path)[0]):
        raise ValueError(f"{name} claims {member.file_size:,} bytes, more than the file can hold")
    with archive.open(member) as file:
        header = _header(path, name, file, member.file_size)
    if member.compress_type == zipfile.ZIP_DEFLATED:
        return StoredArray(name, header.shape, _torch_dtype(header), _Inflater(path, member, header).load)
    with path.open("rb") as raw:
        raw.seek(member.header_offset + 26)  # the local header ends with the lengths of two fields that follow it
        return _mapped(path, name, header, member.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4))))


def _header(path: Path, name: str, file: IO[bytes], size: int) -> _Header:
    version = npy.read_magic(file)
    length = int.from_bytes(file.read(2 if version == (1, 0) else 4), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError(f"the header of {name} claims {length:,} bytes")
    file.seek(npy.MAGIC_LEN)
    header = _Header(
        *(npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0)(file), file.tell()
    )
    needed = math.prod(header.shape) * header.dtype.itemsize
    if not header.dtype.hasobject and (min(header.shape, default=0) < 0 or needed != size - header.start):
        raise InputError(
            f"{path}: the header of {name} claims shape {list(header.shape)}, which is {needed:,} bytes, and "
            f"{size - header.start:,} follow it. It is truncated, damaged or appended to: write or copy it again."
        )
    return header


def _mapped(path: Path, name: str, header: _Header, offset: int) -> StoredArray:
    opened = stamp(path)

    def load(index: int | None) -> Tensor:
        check_unchanged(path, opened)
        with reading(path, "numpy"):
            size = math.prod(header.shape)
            flat = (
                np.memmap(path, header.dtype, "c", offset + header.start, size) if size else np.empty(0, header.dtype)
            )
            array = flat.reshape(header.shape, order="F" if header.fortran else "C")
            return _tensor(array if index is None else array[index, ...])

    return StoredArray(name, header.shape, _torch_dtype(header), load)


class _Inflater:
    """Reads a compressed member. The stream stays open between a stack's layers, as each seek back starts over."""

    def __init__(self, path: Path, member: zipfile.ZipInfo, header: _Header) -> None:
        self._path, self._opened, self._member, self._header = path, stamp(path), member, header
        self._stream: IO[bytes] | None = None

    def load(self, index: int | None) -> Tensor:
        check_unchanged(self._path, self._opened)
        header = self._header
        if index is not None and not header.fortran:
            return _tensor(self._read(header.shape[1:], index))
        array = self._read(header.shape, 0)
        return _tensor(array if index is None else array[index, ...])

    def _read(self, shape: tuple[int, ...], skip: int) -> NDArray[Any]:
        size = math.prod(shape) * self._header.dtype.itemsize
        if size > MAX_INFLATED_BYTES:
            raise InputError(
                f"{self._path}: {self._member.filename} would inflate to {size:,} bytes at once, and the limit is "
                f"{MAX_INFLATED_BYTES // 2**30} GiB. Save it with numpy.savez, uncompressed."
            )
        with reading(self._path, ".npz"):
            if self._stream is None:
                with zipfile.ZipFile(self._path) as archive:  # an open member outlives its archive
                    self._stream = archive.open(self._member)
            self._stream.seek(self._header.start + skip * size)
            data = bytearray()
            while len(data) < size and (piece := self._stream.read(min(2**20, size - len(data)))):
                data += piece
            if self._stream.tell() == self._member.file_size:
                self._stream.close()
                self._stream = None
            return np.frombuffer(data, self._header.dtype).reshape(shape, order="F" if self._header.fortran else "C")


def _torch_dtype(header: _Header) -> torch.dtype | None:
    try:
        return _tensor(np.empty(0, header.dtype)).dtype
    except TypeError:
        return None


def _tensor(array: NDArray[Any]) -> Tensor:
    if array.dtype == np.dtype("V2"):  # how numpy saves ml_dtypes' bfloat16
        array = array.view("<u2")
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["ALIGNED"]))
