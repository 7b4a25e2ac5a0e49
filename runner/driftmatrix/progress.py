"""How far a worker is within its cell. It writes that to a file, from which the run draws its bar."""

import json
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeVar

Item = TypeVar("Item")
Phase = Literal["starting", "running live", "loading the reference", "judging", "searching"]

_SHARES: dict[Phase, tuple[float, float]] = {
    "starting": (0, 0.02),
    "running live": (0.02, 0.25),
    "loading the reference": (0.25, 0.3),
    "judging": (0.3, 0.75),
    "searching": (0.75, 0.99),
}
"""The part of a cell's bar that each phase fills."""
_PAUSE = 0.25
"""The least seconds between two reports within a phase."""


@dataclass
class _State:
    file: Path | None = None
    phase: Phase = "starting"
    done: float = 0.0
    counting: str = ""
    written: float = 0.0


_state = _State()


@contextmanager
def reporting_to(file: Path) -> Iterator[None]:
    vars(_state).update(vars(_State(file)))
    try:
        yield
    finally:
        _state.file = None
        file.unlink(missing_ok=True)


def begin(phase: Phase) -> None:
    _state.phase, _state.counting, _state.written = phase, "", 0.0
    _report(0)


def counted(items: Iterable[Item], unit: str, total: int | None = None) -> Iterator[Item]:
    """`unit` names an item, as in "request 3 of 8". Only the outermost count moves the bar."""
    total, outer = len(items) if total is None and isinstance(items, Sized) else total, _state.counting
    try:
        for number, item in enumerate(items, 1):
            if not outer:
                _state.counting = f"{unit} {number:,}" + (f" of {total:,}" if total else "")
                _report((number - 1) / total if total else 0)
            yield item
    finally:
        _state.counting = outer


def within(detail: str) -> None:
    """Says what a long step is at, such as a layer of a pass."""
    _report(0, detail)


def _report(share: float, detail: str = "") -> None:
    start, end = _SHARES[_state.phase]
    _state.done = max(_state.done, start + share * (end - start))
    if _state.file and (now := time.monotonic()) > _state.written + _PAUSE:
        _state.written = now
        with suppress(OSError):
            _state.file.write_text(
                json.dumps([_state.done, ", ".join(filter(None, [_state.phase, _state.counting, detail]))])
            )


def read(files: Iterable[Path]) -> list[tuple[float, str]]:
    """Each worker's share of its cell, and its words. A file may be caught half written."""
    found = []
    for file in files:
        with suppress(OSError, ValueError):
            found.append(tuple(json.loads(file.read_bytes())))
    return found
