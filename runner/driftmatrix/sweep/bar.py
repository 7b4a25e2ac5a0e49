"""A run's progress: a bar in a terminal, and a line now and then in a log."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tqdm import tqdm

from driftmatrix import progress
from driftmatrix.audit.text import count, visible
from driftmatrix.plan.build import Plan
from driftmatrix.records import store

_BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}{postfix}"
_LOG_PAUSE = 10
"""Seconds between two lines in a log. A phase also gets a line when the run first reaches it."""


@contextmanager
def showing_progress(plan: Plan, out: Path, jobs: Path) -> Iterator[None]:
    """Counts record files, which works wherever the jobs run. Touching `jobs` is the run's heartbeat."""
    stop, total, name = threading.Event(), len(plan.cells), visible(plan.name)
    started = logged = time.monotonic()
    reached, phases = 0.0, {""}

    def draw(is_last: bool = False) -> None:
        nonlocal reached, logged
        done, workers = len(store.record_paths(out)), progress.read(jobs.glob("*.progress"))
        reached = min(max(reached, done + sum(share for share, _ in workers)), total)
        words = "; ".join([*(words for _, words in workers[:1]), f"{done} of {count(total, 'cell')} done"])
        phase = workers[0][1].partition(",")[0] if workers else ""
        if not bar.disable:
            bar.n = reached
            bar.set_postfix_str(words)
        elif (now := time.monotonic()) > logged + _LOG_PAUSE or phase not in phases or is_last:
            logged = now
            phases.add(phase)
            print(
                f"{name}: {reached / total:.0%} after {tqdm.format_interval(now - started)}, {words}", file=sys.stderr
            )

    def watch() -> None:
        while not stop.wait(0.5 + total / 5000):
            with suppress(OSError):
                os.utime(jobs)
                draw()

    with tqdm(total=total, desc=name, bar_format=_BAR, disable=None) as bar:
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            stop.set()
            watcher.join()
            draw(is_last=True)
