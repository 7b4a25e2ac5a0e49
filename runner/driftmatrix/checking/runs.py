"""Live's runs of each request, as many as the cell asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from driftmatrix.errors import RouteError
from driftmatrix.kv.spool import spooled
from driftmatrix.progress import counted
from driftmatrix.routes.route import Route
from driftmatrix.trace import Request, Trace
from driftmatrix.trace.sites import same_answer, same_trace


@dataclass
class Runs:
    """Live's answers to one request, one for each repeat."""

    distinct: list[Trace] = field(default_factory=list)
    prefill_seconds: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    retries: int = 0
    failure: Exception | None = None
    """What kept live from answering as it should. The answers that it did give are still judged."""

    @property
    def bit_equal(self) -> bool:
        return all(same_trace(self.distinct[0], other) for other in self.distinct[1:])

    def add(self, trace: Trace, scratch: Path) -> None:
        self.seconds.append(trace.seconds)
        self.prefill_seconds += [trace.produced.seconds] if trace.produced and trace.produced.seconds else []
        self.retries += trace.served["retries"] if trace.served else 0
        if not any(same_answer(trace, earlier) for earlier in self.distinct):
            self.distinct.append(_set_aside(trace, scratch))


def run_live(route: Route, requests: Sequence[Request]) -> dict[Request, Runs]:
    runs, repeats, failure = {request: Runs() for request in requests}, route.cell.repeats, None
    try:
        for _ in range(repeats):
            for request, trace in counted(route.serve(requests), "answer", len(requests)):
                if request not in runs:
                    raise RouteError(f"Live answered a request that was not sent, named {request.name}.")
                runs[request].add(trace, route.session.out)
    except Exception as error:
        failure = error
    short = {request: kept for request, kept in runs.items() if len(kept.seconds) < repeats}
    for request, kept in short.items():
        kept.failure = failure or RouteError(f"Live answered {request.name} {len(kept.seconds)} of {repeats} times.")
    for kept in () if short else runs.values():
        kept.failure = failure  # which no unanswered request would report
    return runs


def _set_aside(trace: Trace, scratch: Path) -> Trace:
    if not (trace.produced and trace.produced.kv and trace.kv):
        return trace
    sent = spooled(trace.produced.kv, scratch)
    held = sent if trace.kv is trace.produced.kv else spooled(trace.kv, scratch)
    return replace(trace, kv=held, produced=replace(trace.produced, kv=sent))
