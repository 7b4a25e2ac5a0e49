"""The inside of a worker process: `python -m driftmatrix.sweep.service CHANNEL LIFELINE`, both file descriptors."""

import ctypes
import gc
import os
import platform
import signal
import sys
from collections.abc import Hashable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from driftmatrix import progress
from driftmatrix.errors import InputError, describe
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.weights import checkpoint_of
from driftmatrix.records.blank import error_record
from driftmatrix.records.types import PlannedCell, Record
from driftmatrix.streams import forgiving_streams, quiet_libraries

if TYPE_CHECKING:
    from driftmatrix.session import Session

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # from malloc.h


class Service:
    """Serves the calls of `Worker.call`, each of which names one of its methods."""

    def __init__(self) -> None:
        self._session: Session | None = None
        self._key: object = None

    def check(self, cells: list[Cell], here: bool, fetches: bool) -> dict[Cell, Hashable] | InputError:
        from driftmatrix.checking.preflight import preflight

        try:
            return preflight(cells, here, fetches)
        except InputError as error:
            return error

    def recall(self, records: list[Record]) -> list[bool]:
        from driftmatrix.checking.preflight import still_hold

        return still_hold(records)

    def run(self, planned: PlannedCell, out: str, reuse_mb: int, tokens_count: bool, last_use: bool) -> Record:
        """`last_use`: no later cell of this job has these prompts."""
        from driftmatrix.checking.record import run_cell
        from driftmatrix.session import Session

        cell = Cell.of(planned["cell"])
        try:
            checkpoint = checkpoint_of(cell)
            key = (checkpoint.name, checkpoint.revision, cell.weights, checkpoint.adapter, out)
            if self._session is None or self._key != key:
                self._session = None
                gc.collect()  # the last model goes before the next one loads
                self._session = Session.of(checkpoint, Path(out), reuse_mb)
                self._key = key
        except Exception as error:
            return error_record(planned, describe(error))
        with progress.reporting_to(Path(out, ".jobs", f"{planned['id']}.progress")):
            record = run_cell(planned, replace(self._session, tokens_count=tokens_count))
        if last_use:
            self._session.reuse.forget(cell.prompt_source)
        return record


def _guard(channel: int, lifeline: int) -> None:
    """Forks a watcher that ends this process group when the run is gone, even if the worker hangs in native code."""
    if os.fork() == 0:
        os.close(channel)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)


def _keep_freed_memory() -> None:
    """glibc gives each freed tensor back to the system, and mapping it again took a tenth of an audit's time."""
    if platform.libc_ver()[0] == "glibc":
        for setting, value in ((_TRIM_THRESHOLD, 2**27), (_MMAP_THRESHOLD, 2**25), (_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def main(channel: int, lifeline: int) -> None:
    _guard(channel, lifeline)
    _keep_freed_memory()
    gc.disable()  # what is imported stays, so searching it for garbage only costs time
    import driftmatrix.checking.record  # noqa: F401  # takes seconds, which the run spends on planning

    gc.freeze()
    gc.enable()
    connection, service = Connection(channel), Service()
    while True:
        try:
            method, arguments = connection.recv()
            connection.send(getattr(service, method)(*arguments))
        except (EOFError, ConnectionError):
            return


if __name__ == "__main__":
    with forgiving_streams(), quiet_libraries():
        main(*map(int, sys.argv[1:]))
