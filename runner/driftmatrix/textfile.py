"""Reads a text file however it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

from driftmatrix.errors import InputError

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, limit: int) -> str:
    """The file's text with `\\n` line ends. UTF-8, UTF-16 and UTF-32 are read; a legacy code page is not guessed."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read it ({error.strerror}). Check the path.") from None
    if len(data) > limit:
        raise InputError(f"{path}: larger than the limit of {limit // 2**20} MiB. Split or shorten it.")
    return decode(path, data)


def decode(path: Path, data: bytes, cut: bool = False) -> str:
    """The text of `data`, which came from `path`. If the file was `cut` short, so may its last character be."""
    encoding = _encoding(data)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=not cut)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: byte 0x{data[error.start]:02x} is not {encoding.upper()}, and a code page "
            "such as CP949 or Windows-1252 cannot be told from the bytes. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{path}: holds NUL bytes, so it is not text. Save it as UTF-8 text.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a file of any size, read as `read_text` would, and unpacked if it is gzip."""
    try:
        with path.open("rb") as raw:
            packed = raw.peek(2)[:2] == b"\x1f\x8b"
            file = gzip.GzipFile(fileobj=raw) if packed else raw
            yield from io.TextIOWrapper(file, _encoding(file.peek(4096)[:4096]))
    except UnicodeError:
        raise InputError(f"{path}: it is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot read it ({getattr(error, 'strerror', None) or error}).") from None


def _encoding(data: bytes) -> str:
    for mark, name in _MARKS:
        if data.startswith(mark):
            return name
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > min(len(data), 4096) // 16:  # UTF-16 without its mark
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
