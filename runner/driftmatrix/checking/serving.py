"""Every route as a stream of requests with live's runs of them."""

import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from driftmatrix.checking.runs import Runs, run_live
from driftmatrix.checking.workloads import Traffic, run_workload
from driftmatrix.records.types import Provenance
from driftmatrix.routes.abilities import Recording
from driftmatrix.routes.route import Route
from driftmatrix.secret import scrubbed
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request

_TOO_LONG = re.compile(
    r"too long|context (length|size|window)|exceeds? .*context|max\w*[ _]?(\w+[ _])?len", re.IGNORECASE
)
_SHORT = 32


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
    may_ask_for_more: bool = False
    """Live can be sent further requests of the cell's kind."""
    no_room: Statement | None = None
    """Why live got short requests in place of those that were to cross an edge."""


def serve(route: Route, requests: Sequence[Request] | None, provenance: Provenance) -> Served:
    """`requests` take the place of the route's own."""
    if recording := route.offers(Recording):
        return Served(partial(_read, recording, route.session.out), is_recording=True)
    are_own, requests, started = not requests, requests or route.requests(), time.perf_counter()
    traffic = None if route.cell.workload == "single" else run_workload(route, requests)
    runs: Mapping[Request, Runs] = traffic.served if traffic else run_live(route, requests)
    if no_room := _without_room(route, runs, provenance):
        runs = run_live(route, [route.sendable(replace(one, ids=one.ids[:_SHORT], chat=None)) for one in requests])
    seconds, may_ask = time.perf_counter() - started, are_own and route.reruns and not traffic
    return Served(lambda: iter(runs.items()), seconds, traffic, may_ask_for_more=may_ask, no_room=no_room)


def _without_room(route: Route, runs: Mapping[Request, Runs], provenance: Provenance) -> Statement | None:
    """The user did not ask for an edge's cell, so it is no error that live was not started for such a length."""
    context = provenance["server"].get("context", "")
    for request, own in runs.items() if route.cell.edge else ():
        said = scrubbed(str(own.failure or "")).partition("\n")[0]
        is_over = context.isdecimal() and len(request.ids) + request.output > int(context)
        if is_over or _TOO_LONG.search(said):
            return state("note.no_room", tokens=len(request.ids) + request.output, error=said[:300])
    return None


def _read(recording: Recording, scratch: Path) -> Iterator[tuple[Request, Runs]]:
    for request, trace in recording.recorded():
        (runs := Runs()).add(trace, scratch)
        yield request, runs
