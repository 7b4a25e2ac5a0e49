"""The header of a GGUF file. The `gguf` package takes seconds to list a vocabulary, which `plan` cannot wait for."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from driftmatrix.errors import InputError

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_TEXT, _LIST = 8, 9


@dataclass(frozen=True)
class Place:
    """Where a tensor lies in its file, and in what form."""

    kind: int
    """Its ggml type."""
    shape: tuple[int, ...]
    """In torch's order, which is the reverse of ggml's."""
    offset: int
    """In bytes from the start of the file."""


@dataclass(frozen=True)
class GgufHeader:
    path: Path
    metadata: dict[str, Any]
    """A list of strings is given as its length."""
    tensors: dict[str, Place]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


class _Reader:
    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file, self._size = file, size

    def take(self, count: int) -> bytes:
        if count > self._size - self._file.tell():
            raise ValueError("it ends inside its header")
        return self._file.read(count)

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def value(self, kind: int) -> Any:
        if kind == _TEXT:
            return self.take(*self.numbers("Q")).decode(errors="replace")
        if kind != _LIST:
            return self.numbers(_NUMBERS[kind])[0]
        inner, count = *self.numbers("I"), *self.numbers("Q")
        return (
            list(self.numbers(_NUMBERS[inner], count))
            if inner in _NUMBERS
            else sum(self.value(inner) is not None for _ in range(count))
        )


def is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"  # Ollama's files have no suffix


def read_gguf_header(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file:
            reader = _Reader(file, path.stat().st_size)
            if reader.take(4) != b"GGUF" or reader.numbers("I")[0] not in (2, 3):
                raise ValueError("it does not start as a little-endian file of version 2 or 3 does")
            tensors, entries = reader.numbers("Q", 2)
            metadata = {reader.value(_TEXT): reader.value(*reader.numbers("I")) for _ in range(entries)}
            listed = []
            for _ in range(tensors):
                name, shape = reader.value(_TEXT), reader.numbers("Q", *reader.numbers("I"))
                listed.append((name, shape, reader.numbers("I")[0], reader.numbers("Q")[0]))
            start = file.tell() + -file.tell() % metadata.get("general.alignment", 32)
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError, RecursionError) as error:
        raise InputError(f"{path}: not a whole GGUF file ({error}). Fetch or convert it again.") from None
    if metadata.get("split.count", 1) > 1:
        raise InputError(f"{path}: one part of a split GGUF. Join the parts with `llama-gguf-split --merge`.")
    places = {name: Place(kind, shape[::-1], start + offset) for name, shape, kind, offset in listed}
    return GgufHeader(path, metadata, places)
