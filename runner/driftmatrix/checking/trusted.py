"""The check of a cell whose reference is a trusted server. Nothing can be changed in that, so no cause is sought."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice

from driftmatrix import progress
from driftmatrix.checking.figures import measured_figures
from driftmatrix.checking.findings import Finding, failure
from driftmatrix.checking.result import CellResult, RequestResult, severity
from driftmatrix.checking.runs import Runs
from driftmatrix.checking.serving import serve
from driftmatrix.checking.worst import KEPT
from driftmatrix.errors import RouteError
from driftmatrix.judge.caveats import with_caveats
from driftmatrix.judge.tokens import first_difference
from driftmatrix.judge.trusted import Variation, differences, judge_by_trusted
from driftmatrix.records.provenance import this_machine
from driftmatrix.routes.http.trusted import Scores, TrustedServer
from driftmatrix.routes.route import Route
from driftmatrix.statement import state
from driftmatrix.trace import Request, Trace
from driftmatrix.trace.check import check_trace
from driftmatrix.verdict import VERDICTS

_REQUESTS, _POSITIONS = 4, 8
"""The trusted server's variation is measured at so many positions of so many requests, each with a prefill."""


def check_against_trusted(route: Route, requests: Sequence[Request] | None) -> CellResult:
    cell, provenance = route.cell, this_machine()
    scorer = _Scorer(TrustedServer.of(cell, route.session))
    with _its_own_failure():
        scorer.server.start(provenance)
    provenance["server"], trusted = {}, provenance["server"]
    route.start(provenance)
    provenance["server"] |= {f"reference.{name}": fact for name, fact in trusted.items()}
    if scorer.server.form != "ids" and route.reruns:
        requests = [route.sendable(scorer.server.sendable(one)) for one in requests or route.requests()]
    progress.begin("running live")
    served = serve(route, requests, provenance)
    progress.begin("judging")
    ways = [scorer.other_ways(one, runs.distinct[0]) for one, runs in islice(served.runs(), _REQUESTS) if runs.distinct]
    reported = route.own_precision(provenance)
    claim = cell.precision if not cell.finds_precision else reported[0] if reported else None
    gaps = ([gap for one in way for gap in one] for way in zip(*ways, strict=True))
    variation = Variation.of(gaps, claim, route.session.weights.shape.chooses)
    results, verdicts = list[RequestResult](), Counter[str]()
    for request, runs in progress.counted(served.runs(), "request", sum(1 for _ in served.runs())):
        results.append(result := _checked(request, runs, scorer, variation))
        verdicts[result.verdict] += 1
        if served.is_recording:
            results = sorted(results, key=lambda one: (-VERDICTS.index(one.verdict), one.severity), reverse=True)[:KEPT]
    counts = [(verdict, verdicts[verdict]) for verdict in VERDICTS if verdicts[verdict]]
    notes = [state("note.read", read=verdicts.total(), verdicts=counts, listed=len(results))] * served.is_recording
    notes += [
        state("note.trusted", nats=variation.size, floor=variation.floor, claim=claim),
        *filter(None, [served.no_room]),
    ]
    given = results, (*route.notes(), *notes), route.not_applied, provenance, served.seconds, verdicts.total()
    return CellResult(
        *given, worst_first=served.is_recording, saw_pictures=any(one.request.pictures for one in results)
    )


@contextmanager
def _its_own_failure() -> Iterator[None]:
    try:
        yield
    except RouteError as error:
        raise RouteError(f"The trusted server at reference.url failed. {error}") from None


class _Scorer:
    def __init__(self, server: TrustedServer) -> None:
        self.server = server
        self.seen = lru_cache(_REQUESTS)(self._seen)

    def _seen(self, request: Request, tokens: tuple[int, ...] | None) -> tuple[Trace, Scores, Scores]:
        """Its own output; its logprobs in that, as far as live's tokens are the same; and those along all of live's."""
        can_score = bool(tokens) and self.server.can_score(request)
        with _its_own_failure():
            try:
                own = self.server.decoded(request)
            except RouteError:  # it may be unable to go on past an end token
                if not can_score:
                    raise
                own = Trace(None)
            parts = first_difference(tokens or (), own.tokens or ())
            decoded = dict(islice(enumerate(own.top or ()), None if parts is None else parts + 1))
            return own, decoded, self.server.scored(request, tokens or ()) if can_score else decoded

    def other_ways(self, request: Request, live: Trace) -> tuple[list[float], list[float]]:
        """How far its usual logprobs are from those of its own decoding, and from those of a new request."""
        tokens = live.tokens or ()
        _, decoded, scores = self.seen(request, live.tokens)
        with _its_own_failure():
            if self.server.can_score(request):
                again = self.server.at(request, tokens, range(len(tokens))[:: -max(1, len(tokens) // _POSITIONS)])
            else:
                again = self._seen(request, live.tokens)[1]
        return list(differences(scores, decoded).values()), list(differences(scores, again).values())


def _checked(request: Request, runs: Runs, scorer: _Scorer, variation: Variation) -> RequestResult:
    """The result for the worst of live's runs."""
    results = [RequestResult(request)] * (not runs.distinct)
    for live in runs.distinct:
        try:
            results.append(_judged(request, runs, live, scorer, variation))
        except RouteError as error:
            results.append(RequestResult(request).adding(failure(error)))
    worst = min(results, key=lambda one: VERDICTS.index(one.verdict))
    return worst.adding(failure(runs.failure) if runs.failure else None)


def _judged(request: Request, runs: Runs, live: Trace, scorer: _Scorer, variation: Variation) -> RequestResult:
    session = scorer.server.session
    check_trace(live, request, session.weights.shape)
    own, _, scores = scorer.seen(request, live.tokens)
    spellings = session.tokenizer.texts_for(request.ids, live.tokens) if live.tokens and live.text else []
    judgement = with_caveats(judge_by_trusted(request, live, own, scores, variation), request, live, spellings)
    if request.sampler:
        judgement = judgement.noting(state("note.trusted_sampled"))
    by_token = bool(live.tokens and own.tokens)
    parts = first_difference(live.tokens or (), own.tokens or ()) if by_token else None
    is_equal = parts is None if by_token else None if None in (live.text, own.text) else live.text == own.text
    found = Finding(judgement.verdict, judgement.reason, (judgement.reason,), judgement.notes, measures=True)
    figures = measured_figures(request, live, own, judgement, runs, session.tokenizer)
    measured = tuple(judgement.ratios), severity(judgement), figures
    return RequestResult(request, (found,), tuple(judgement.evidence), parts, is_equal, {}, *measured)
