"""The part of a prompt file that is read: all of a small file, and the start of a large one."""

import gzip
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from driftmatrix.errors import InputError
from driftmatrix.textfile import decode

MAX_BYTES = 16 * 2**20

Entries = Iterator[tuple[int, object]]
"""Each entry of a file, with its line or row."""


@dataclass(frozen=True)
class Excerpt:
    path: Path
    text: str
    cut: bool = False
    """The file goes on, so the last entry of `text` may be incomplete."""


def read_excerpt(path: Path) -> Excerpt:
    """At most `MAX_BYTES` of the file, counted after unpacking if it is a `.gz`."""
    packed = path.suffix.lower() == ".gz"
    try:
        with gzip.open(path) if packed else path.open("rb") as file:
            data, cut = file.read(MAX_BYTES), bool(file.read(1))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: is not a whole gzip file ({error}). Download or pack it again.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None
    return Excerpt(path, decode(path, data, cut), cut)
