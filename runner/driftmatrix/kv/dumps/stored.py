"""What a container holds, known from its headers alone."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from driftmatrix.errors import InputError

MAX_NUMBERS = 2**24
"""The most entries that a list of token ids, blocks or slots may have."""


@dataclass(frozen=True)
class StoredArray:
    """One array, not yet read."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    """None for what cannot be read as numbers. Raw 16-bit values are `uint16`."""
    load: Callable[[int | None], Tensor]
    """The array, or one entry of its first axis. It may lie on a mapping of the file: copy from it and let it go."""

    @property
    def is_integer(self) -> bool:
        return self.dtype is not None and not self.dtype.is_floating_point and not self.dtype.is_complex

    def entry(self, index: int) -> "StoredArray":
        """One layer of an array that stacks them."""
        return StoredArray(f"{self.name}[{index}]", self.shape[1:], self.dtype, lambda _: self.load(index))

    def __str__(self) -> str:
        return f"{self.name[:80] or 'the array'} {list(self.shape)}"


@dataclass(frozen=True)
class Contents:
    path: Path
    arrays: tuple[StoredArray, ...]
    model: str | None = None
    verify: Callable[[], None] = lambda: None
    """Reads everything once against the container's checksums, so it is called after the cheap checks."""
    own_layout: bool = False
    """It is made of KV files, which say how they are laid out."""

    def listing(self) -> str:
        more = f" and {len(self.arrays) - 4} more" if len(self.arrays) > 4 else ""
        return ", ".join(map(str, self.arrays[:4])) + more if self.arrays else "no arrays"


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """zipfile, zlib, numpy and torch's unpickler raise all manner of exceptions on a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = re.split(r"\n|\. ", str(error).strip())[0][:160] or type(error).__name__
        raise InputError(
            f"{path}: not a whole {kind} file ({reason}). It is truncated or damaged: write or copy it again."
        ) from None
