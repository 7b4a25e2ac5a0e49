"""Judges every request of a recorded run, and keeps only the worst for a closer look."""

import heapq
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain, islice

from tqdm import tqdm

from driftmatrix.check.pool import Pool
from driftmatrix.check.result import RequestResult
from driftmatrix.judge.judgement import Judgement
from driftmatrix.judge.ratio import excess
from driftmatrix.judge.tokens import first_difference
from driftmatrix.reference.forcing import in_batches
from driftmatrix.reference.judging import judge_against
from driftmatrix.reference.reference import LARGE, Reference
from driftmatrix.reference.reuse import Reuse
from driftmatrix.routes.route import Answer, Answers, Route
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request, Trace
from driftmatrix.verdict import VERDICTS, Verdict

KEPT = 20
"""Requests that are explained and written down. Up to this many need no sifting."""
_REUSED = 64 * 2**20  # bytes: enough for one request's second look, and no two requests share a prompt's work


@dataclass(frozen=True)
class Sifted:
    kept: dict[Request, Trace]
    others: Counter[tuple[Verdict, str, bool]]
    """The requests that were not kept, counted by their verdict, the kind of its reason, and whether they sampled."""
    failed: tuple[RequestResult, ...] = ()
    """The first request that could not be judged, if any. Later ones are counted in `others`."""

    def counts(self, kept: list[Verdict], pool: Pool) -> Statement:
        """`kept` has the final verdicts of the requests that were kept."""
        verdicts = Counter(kept)
        for own, count in self.others.items():
            verdicts[(pool.verdict_for(*own) or own)[0]] += count
        ordered = [(verdict, verdicts[verdict]) for verdict in VERDICTS if verdicts[verdict]]
        return state("note.read", read=verdicts.total(), verdicts=ordered, listed=len(kept))


def severity(judgement: Judgement) -> tuple[int, bool, float]:
    """A sort key that is larger for a worse request. Too little evidence counts as less than an error near a bound."""
    size = excess(judgement.ratios) if judgement.ratios else judgement.choices.against if judgement.choices else 0.0
    return -VERDICTS.index(judgement.verdict), judgement.reason.kind not in ("few_positions", "choices.few"), size


def looking_ahead(reference: Reference, answers: Iterable[Answer]) -> Answers:
    """Yields each of `answers` once the forced passes of its batch have run."""
    for batch in in_batches(answers, lambda answer: answer[0], reference.weights.shape.vocab):
        reference.look_ahead(batch)
        yield from batch


def sift(route: Route, reference: Reference, pool: Pool) -> Sifted:
    """The requests that are not kept are added to `pool`."""
    recorded = route.recorded()
    first = list(islice(recorded, KEPT + 1))
    if len(first) <= KEPT:
        return Sifted(dict(first), Counter())
    reference = replace(reference.for_tokens(LARGE), reuse=Reuse(_REUSED))
    worst: list[tuple[tuple[int, bool, float], int, Request, Trace, Judgement, bool]] = []
    others: Counter[tuple[Verdict, str, bool]] = Counter()
    parting: tuple[Request, Trace] | None = None
    failed: list[RequestResult] = []
    total = sum(1 for _ in route.recorded())
    entries = tqdm(chain(first, recorded), str(route.cell.file), total, unit="request", mininterval=2, file=sys.stderr)
    for number, (request, trace) in enumerate(looking_ahead(reference, entries)):
        try:
            judgement = judge_against(reference, request, trace, stepwise=False)
        except Exception as error:
            if failed:
                others["error", "text", False] += 1
            failed = failed or [RequestResult(request).after(error)]
            continue
        light = replace(judgement, yardstick=None, slots=None)
        heapq.heappush(worst, (severity(judgement), -number, request, trace, light, _parts(trace, judgement)))
        if len(worst) > KEPT:
            _, _, request, trace, judgement, parts = heapq.heappop(worst)
            if parting is None and parts:
                parting = request, trace  # so that `gate=tokens` sees one, if there is any
            else:
                others[judgement.verdict, judgement.reason.kind, bool(request.sampler)] += 1
                pool.add(judgement)
    kept = [(request, trace) for _, _, request, trace, *_ in sorted(worst, reverse=True)]
    return Sifted(dict([*kept, *filter(None, [parting])]), others, tuple(failed))


def _parts(trace: Trace, judgement: Judgement) -> bool:
    """Whether the reference, forced along live's tokens, would have chosen another somewhere."""
    logits = judgement.yardstick.floor.logits if judgement.yardstick else None
    return logits is not None and first_difference(trace.tokens or (), logits.argmax(-1).tolist()) is not None
