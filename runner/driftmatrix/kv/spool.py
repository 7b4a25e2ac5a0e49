"""A cache that moves to disk once it is large, so that long prompts cost one layer of memory."""

import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import torch

from driftmatrix.kv.cache import KV, Layer

IN_MEMORY = 64 * 2**20  # bytes


class Spool:
    """Layers past `IN_MEMORY` go to a nameless file in `folder`, which vanishes with the object or the process."""

    def __init__(self, folder: Path | None, layers: Iterable[Layer] = ()) -> None:
        self._folder = folder
        self._layers: list[Layer | tuple[int, torch.dtype, torch.Size]] = []
        self._file: IO[bytes] | None = None
        self.nbytes = 0
        for layer in layers:
            self.append(layer)

    def append(self, layer: Layer) -> None:
        both = torch.stack(layer).cpu()
        self.nbytes += both.nbytes
        if self._folder is None or self.nbytes <= IN_MEMORY:
            self._layers.append((both[0], both[1]))
            return
        if self._file is None:
            self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._layers.append((self._file.seek(0, 2), both.dtype, both.shape))
        self._file.write(both.view(torch.uint8).numpy().data)

    def __len__(self) -> int:
        return len(self._layers)

    def __getitem__(self, index: int, /) -> Layer:
        held = self._layers[index]
        if len(held) == 2:
            return held
        offset, dtype, shape = held
        both = torch.empty(shape, dtype=dtype)
        assert self._file is not None
        self._file.seek(offset)
        self._file.readinto(both.view(torch.uint8).numpy().data)  # type: ignore[attr-defined]
        return both[0], both[1]

    def __iter__(self) -> Iterator[Layer]:
        return (self[index] for index in range(len(self)))


def spooled(kv: KV, folder: Path) -> KV:
    """`kv` itself, unless it is a large one held in memory."""
    large = isinstance(kv, list) and 2 * len(kv) * kv[0][0].nbytes > IN_MEMORY
    return Spool(folder, kv) if large else kv
