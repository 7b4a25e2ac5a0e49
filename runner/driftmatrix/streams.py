"""Standard output and error that never stop a run: the reader may have gone, or the stream never been open."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, TextIO

_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


def discard(descriptor: int) -> None:
    """From now on, what is written to `descriptor` goes nowhere. Child processes inherit that."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    if nowhere != descriptor:
        os.dup2(nowhere, descriptor)
        os.close(nowhere)
    os.set_inheritable(descriptor, True)


class _Messages:
    """A stream of progress and messages, which are not worth failing for."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError:
            discard(self._stream.fileno())
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def forgiving_streams() -> Iterator[None]:
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:  # closed by the shell, so the next file opened would take its place
            discard(descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w", errors="backslashreplace", closefd=False))
    messages: Any = _Messages(sys.stderr)
    with redirect_stderr(messages):
        yield


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Libraries' warnings and bars stay out of the terminal, also in the processes that are started meanwhile."""
    added = [name for name in _QUIET if name not in os.environ]
    os.environ.update({name: _QUIET[name] for name in added})
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        for name in added:
            os.environ.pop(name, None)
