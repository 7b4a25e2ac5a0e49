"""Tells the files that driftmatrix wrote in a folder from the user's own, which are never replaced or deleted.

The folder has a list with the SHA-256 of each file that was written under an ordinary name, such as `audit.md`. A file
that is not on it, or that was edited since, is the user's.
"""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path

from driftmatrix.errors import InputError

LIST = ".driftmatrix-files"


def _line(name: str, content: Path) -> str:
    with content.open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}"


def _listed(folder: Path) -> list[str]:
    return (folder / LIST).read_text(errors="replace").splitlines() if (folder / LIST).is_file() else []


def claim(path: Path, content: Path) -> None:
    """Notes that `path` is about to get what the file `content` holds. Earlier lines stay, in case it does not."""
    if (line := _line(path.name, content)) not in _listed(path.parent):
        with (path.parent / LIST).open("a") as file:
            file.write(line + "\n")


def is_taken(path: Path, unlisted: Callable[[Path], bool] = lambda _path: False) -> bool:
    """Whether something of the user's is at `path`. `unlisted` knows our own file in a folder that has no line for
    it, as when an earlier release wrote it, or it was copied without hidden files."""
    if path.is_symlink() or not path.is_file():
        return path.is_symlink() or path.exists()
    lines = [line for line in _listed(path.parent) if line.endswith(f"  {path.name}")]
    return _line(path.name, path) not in lines if lines else not unlisted(path)


def refuse_taken(out: Path, taken: Iterable[Path]) -> None:
    for path in taken:
        raise InputError(
            f"out={out}: it holds {path.relative_to(out)}, which driftmatrix did not write or which was changed since. "
            "It would be replaced, so move it away, or choose another folder."
        )
