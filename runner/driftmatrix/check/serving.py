"""Every route as a stream of requests with live's runs of them."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from driftmatrix.check.runs import Runs, run_live
from driftmatrix.check.workloads import Traffic, run_workload
from driftmatrix.routes.abilities import Recording
from driftmatrix.routes.route import Route
from driftmatrix.trace import Request


@dataclass(frozen=True)
class Served:
    runs: Callable[[], Iterator[tuple[Request, Runs]]]
    """Each call reads them from the start."""
    seconds: float = 0.0
    """The time that live took."""
    traffic: Traffic | None = None
    """The workload that the requests were sent in, if there was one."""
    is_recording: bool = False
    """A recording cannot be asked for longer outputs, and may have too many requests to list."""


def serve(route: Route, requests: Sequence[Request] | None) -> Served:
    """`requests` take the place of the route's own."""
    if recording := route.offers(Recording):
        return Served(partial(_read, recording, route.session.out), is_recording=True)
    requests, started = requests or route.requests(), time.perf_counter()
    traffic = None if route.cell.workload == "single" else run_workload(route, requests)
    runs: Mapping[Request, Runs] = traffic.served if traffic else run_live(route, requests)
    return Served(lambda: iter(runs.items()), time.perf_counter() - started, traffic)


def _read(recording: Recording, scratch: Path) -> Iterator[tuple[Request, Runs]]:
    for request, trace in recording.recorded():
        (runs := Runs()).add(trace, scratch)
        yield request, runs
