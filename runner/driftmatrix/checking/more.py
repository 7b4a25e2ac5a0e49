"""More evidence for requests that are `inconclusive`: first a longer output for them, and then other prompts."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from driftmatrix.checking.findings import Finding
from driftmatrix.checking.pool import Pool
from driftmatrix.checking.result import RequestResult
from driftmatrix.checking.runs import Runs, run_live
from driftmatrix.checkpoint.stated import position_limit
from driftmatrix.errors import InputError
from driftmatrix.explain.diagnosis import Diagnosis
from driftmatrix.prompts.sources import load_prompts
from driftmatrix.routes.route import Route
from driftmatrix.statement import state
from driftmatrix.trace import Request

REQUESTS, TOKENS = 4, 128
"""The budget of each of the two rounds: so many requests, of up to so many output tokens."""
_LONGER = 4
"""A greedy request runs again with this many times its output, and with at least half of `TOKENS`."""
_DOUBTS = ("few_positions", "near_bound", "choices.few")
"""The reasons that more of the same evidence can settle."""

Check = Callable[[dict[Request, Runs]], list[RequestResult]]


def with_more_evidence(route: Route, results: list[RequestResult], pool: Pool, check: Check) -> list[RequestResult]:
    """`results`, and then those of the further requests. `check` adds each request that it checks to the pool."""

    def doubtful() -> list[RequestResult]:
        pooled = [pool.added_to(one) for one in results]
        is_open = all(one.verdict not in ("drift", "error") for one in pooled)
        return [own for own, one in zip(results, pooled, strict=True) if is_open and _doubt(one)]

    longer = {one.request: _longer(route, one.request) for one in list(filter(_wants_tokens, doubtful()))[:REQUESTS]}
    more = _served(route, [new for old, new in longer.items() if new.output > old.output], check)
    passed = {one.request for one in more if one.verdict in ("noise", "exact")}
    results = [
        _settled(one, "tokens", longer[one.request].output) if longer.get(one.request) in passed else one
        for one in results
    ]
    results += more
    if left := {one.request for one in doubtful()}:
        more = _served(route, _other_prompts(route, max(len(one.ids) for one in left)), check)
        if len(more) > 1 and all(one.verdict in ("noise", "exact") for one in more):
            results = [_settled(one, "prompts", len(more)) if one.request in left else one for one in results]
        elif len(more) > 2 and all(_doubt(one) == "near_bound" for one in more):
            results = [_recurring(one, len(more)) if one.request in left else one for one in results]
        results += more
    return results


def _wants_tokens(result: RequestResult) -> bool:
    """An excess at one position would only come again in a longer output."""
    return result.decision.reason is not None and result.decision.reason.values.get("pooled") is not False


def _doubt(result: RequestResult) -> str | None:
    reason = result.decision.reason
    return reason.kind if result.verdict == "inconclusive" and reason and reason.kind in _DOUBTS else None


def _settled(result: RequestResult, by: str, count: int) -> RequestResult:
    reason = state("within.more", by=by, count=count)
    return result.adding(Finding("noise", reason, (reason,), settles=_DOUBTS))


def _recurring(result: RequestResult, count: int) -> RequestResult:
    if _doubt(result) != "near_bound" or not (doubt := result.decision.reason):
        return result
    reason = state("recurs", ratio=doubt.values["ratio"], count=count)
    return result.adding(
        Finding("drift", reason, (reason,), stage="unexplained", cause=Diagnosis("unexplained", reason))
    )


def _longer(route: Route, request: Request) -> Request:
    """The request with as much more output as the budget, the model and live's context allow."""
    limits = [position_limit(route.session.weights.checkpoint)]
    if "context" not in route.not_applied:
        limits.append(route.cell.context or len(request.ids) + request.output)
    wanted = TOKENS if request.sampler else min(TOKENS, max(TOKENS // 2, _LONGER * request.output))
    output = min([wanted, *(limit - len(request.ids) for limit in limits if limit)])
    return replace(request, name=f"{request.name} (longer)", output=max(output, request.output))


def _other_prompts(route: Route, longest: int) -> list[Request]:
    cell = route.cell
    count = min(cell.requests + REQUESTS, len(load_prompts(cell.prompts)))
    with suppress(InputError):  # a prompt that the cell did not ask for is no reason to fail it
        others = replace(route, cell=cell.but(requests=count)).requests()[cell.requests :]
        return [
            replace(_longer(route, one), name=one.name) for one in others if len(one.ids) <= longest or not cell.input
        ]
    return []


def _served(route: Route, requests: Sequence[Request], check: Check) -> list[RequestResult]:
    """A request that live fails, as for want of room, was not the user's and is left out."""
    runs = run_live(route, requests) if requests else {}
    return check({request: own for request, own in runs.items() if own.distinct and not own.failure})
