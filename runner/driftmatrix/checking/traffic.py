"""What a workload showed as a whole: whether the cache was hit, whether only hits fail, and whether the error grows."""

from collections.abc import Callable, Sequence
from statistics import median

from driftmatrix.checking.findings import Finding
from driftmatrix.checking.result import RequestResult
from driftmatrix.checking.workloads import Traffic
from driftmatrix.errors import RouteError
from driftmatrix.explain.diagnosis import Diagnosis
from driftmatrix.judge.judgement import Judgement
from driftmatrix.routes.abilities import Warms
from driftmatrix.routes.route import Route
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request, Trace

_GROWTH = 1.5
"""The error must grow by this factor to count. Another draw of the same rounding can give a smaller change."""

_Judging = Callable[[Request, Trace], Judgement]


def summed_up(
    traffic: Traffic | None, route: Route, results: list[RequestResult], judge: _Judging
) -> tuple[list[RequestResult], list[Statement]]:
    """The results in the order sent, each with what the traffic as a whole adds to it; and notes for the cell."""
    if traffic is None:
        return results, []
    cached = {request: _cached(runs.distinct[0]) for request, runs in traffic.served.items() if runs.distinct}
    warm = [count for request, count in cached.items() if request.shares and request not in traffic.switched]
    hits = sum(map(bool, warm))
    notes = [state("note.hits", hits=hits, warm=len(warm), reported=any(count is not None for count in warm))]
    if route.cell.workload == "long":
        sizes = [_size(judge(request, traffic.served[request].distinct[0])) for request in cached]
        notes += filter(None, [_trend(list(cached), sizes)])
    drifting = [one for one in results if one.verdict == "drift"]
    if all(one.request in traffic.switched and _passes_cold(route, one.request, (), judge) for one in drifting):
        results = [
            one.adding(_shared_cache(traffic, one.request) if one.verdict == "drift" else None) for one in results
        ]
    elif all(cached.get(one.request, 0) != 0 and one.request.shares for one in drifting) and all(
        _passes_cold(route, one.request, results, judge) for one in drifting
    ):
        only_warm = Finding(said=(state("only_warm", confirmed=bool(hits)),))
        results = [one.adding(only_warm if one.verdict == "drift" else None) for one in results]
    notes += [state("note.switched", other=other) for other in list(traffic.switched.values())[:1]]
    no_hit = route.cell.workload != "long" and set(warm) == {0}
    if reason := traffic.untested or (state("no_hit") if no_hit else None):
        untested = Finding("inconclusive", reason, (reason,))
        results = [one.adding(untested if one.request.shares else None) for one in results]
    return results, notes


def _shared_cache(traffic: Traffic, request: Request) -> Finding:
    cause = Diagnosis("adapter", state("adapter.shared_cache", other=traffic.switched[request]))
    return Finding("drift", cause.detail, (cause.stated,), stage="producer", cause=cause, explains=True)


def _cached(trace: Trace) -> int | None:
    return trace.served["cached_tokens"] if trace.served else None


def _passes_cold(route: Route, request: Request, results: Sequence[RequestResult], judge: _Judging) -> bool:
    """Whether the same ids passed on a cold cache, now or earlier.

    A longer or later prompt may fail for its own sake.
    """
    if route.offers(Warms):
        try:
            ((_, cold),) = route.serve([request])
        except RouteError:
            return False
        if cold.cold and not _cached(cold):
            return judge(request, cold).verdict in ("noise", "exact")
    earlier = (one for one in results if one.request.ids == request.ids and not one.request.shares)
    return route.cell.workload != "long" and any(one.verdict in ("noise", "exact") for one in earlier)


def _size(judgement: Judgement) -> float | None:
    return next((ratio.ratio for ratio in judgement.ratios if ratio.name == "logits"), None)


def _trend(requests: Sequence[Request], sizes: Sequence[float | None]) -> Statement | None:
    """Says whether the error grows over a long run.

    Each prompt's first third of runs is compared with its last third.
    """
    by_prompt: dict[tuple[int, ...], list[float]] = {}
    for request, size in zip(requests, sizes, strict=True):
        by_prompt.setdefault(request.ids, []).extend([] if size is None else [size])
    ends = [
        (median(runs[: len(runs) // 3 or 1]), median(runs[-(len(runs) // 3 or 1) :]))
        for runs in by_prompt.values()
        if runs[1:]
    ]
    if not ends:
        return state("note.trend", count=len(requests), first=None)
    first, last = (median(values) for values in zip(*ends, strict=True))
    grows = median(after / max(before, 1e-9) for before, after in ends) > _GROWTH
    return state("note.trend", count=len(requests), first=first, last=last, grows=grows)
