"""Results go to standard output, and messages to standard error."""

import os
import sys
from pathlib import Path

from driftmatrix.audit.formats import render, write_audit
from driftmatrix.audit.merge import load_audit
from driftmatrix.audit.text import visible
from driftmatrix.records.store import StoreError
from driftmatrix.streams import discard
from driftmatrix.verdict import UNCHECKED


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def show(text: str) -> None:
    """A reader that has gone, such as `head`, does not change the exit code."""
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        discard(sys.stdout.fileno())


def tell(message: str) -> None:
    """A message may quote a file or a key, so nothing in it is left for the terminal to obey."""
    print(visible(message), file=sys.stderr)


def finish_run(out: Path, verbose: bool) -> int:
    audit = load_audit([out])
    show(render(audit, "table", colour=has_colour(), verbose=verbose))
    try:
        write_audit(audit, out)
    except StoreError as error:
        tell(f"driftmatrix: {error}")
        return audit.exit_code or UNCHECKED
    tell(f"The evidence is in {out / 'audit.html'}, with audit.md and audit.json beside it.")
    return audit.exit_code
