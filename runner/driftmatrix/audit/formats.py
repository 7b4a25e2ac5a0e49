"""The formats of an audit. Each renderer is imported only when asked for, to keep the command quick."""

import re
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from driftmatrix.audit.merge import Audit
from driftmatrix.errors import InputError, suggest
from driftmatrix.records.ownership import is_taken
from driftmatrix.records.store import StoreError, replacing

_RENDERERS = {
    "table": "to_table",
    "md": "to_markdown",
    "json": "to_json",
    "csv": "to_csv",
    "junit": "to_junit",
    "html": "to_html",
}
FORMATS = tuple(_RENDERERS)
_OPENINGS = {
    ".json": rb'{\s*"schema_version": 1,\s*"name": .*"gate": .*"exit_code"',
    ".md": rb"# Audit[^\n]*\n\n\*\*[^\n]+\*\*\n.*\n## Results\n",
    ".html": rb'\s*<!doctype html>.*<title>[^<]*</title>\n<link rel="icon" href="data:,">',
}


def render(audit: Audit, format: str, *, colour: bool = False, verbose: bool = False) -> str:
    """The audit as text that ends in a newline. Only the table has colour, and only it leaves anything out."""
    return "".join(_pieces(audit, format, colour=colour, verbose=verbose))


def _pieces(audit: Audit, format: str, **of_table: bool) -> Iterable[str]:
    """The two large formats come a cell at a time, so that writing them needs little memory."""
    if format not in _RENDERERS:
        raise InputError(f"--format {format} is not a format. {suggest(format, FORMATS)}")
    renderer = import_module(f"driftmatrix.audit.{_RENDERERS[format]}")
    if format in ("json", "html"):
        pieces: Iterable[str] = renderer.pieces(audit)
        return pieces
    return [renderer.render(audit, **of_table) if format == "table" else renderer.render(audit)]


def audit_paths(out: Path) -> dict[str, Path]:
    """The files that a run leaves in `out`, by format."""
    return {format: out / f"audit.{format}" for format in ("json", "md", "html")}


def looks_like_audit(path: Path) -> bool:
    """Whether a file begins as an audit in its format does."""
    with path.open("rb") as file:
        return bool(re.match(_OPENINGS[path.suffix], file.read(2**16), re.DOTALL))


def write_audit(audit: Audit, out: Path) -> None:
    """Writes the audit's files into `out`, each one whole or not at all."""
    for format, path in audit_paths(out).items():
        if is_taken(path):
            raise StoreError(
                f"{path} appeared during the run, and was left as it is. "
                f"`driftmatrix audit {out} --format {format}` prints the audit."
            )
        with (
            replacing(path, listed=True) as scratch,
            scratch.open("w", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(_pieces(audit, format))
