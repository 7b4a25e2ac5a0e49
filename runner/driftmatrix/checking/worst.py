"""Chooses the requests to explain. Of a long recording it judges all, and keeps only the worst."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from driftmatrix.checking.findings import failure
from driftmatrix.checking.pool import Pool
from driftmatrix.checking.result import RequestResult, Severity, severity
from driftmatrix.checking.runs import Runs
from driftmatrix.checking.serving import Served
from driftmatrix.judge.judgement import Judgement
from driftmatrix.judge.tokens import first_difference
from driftmatrix.progress import counted
from driftmatrix.reference.forcing import Prefixes, in_batches
from driftmatrix.reference.judging import judge_against
from driftmatrix.reference.reference import LARGE, ModelReference
from driftmatrix.reference.reuse import Reuse
from driftmatrix.reference.stand_in import SAMPLE, StandIn, may_stand_in, needs_its_floor
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request, Trace
from driftmatrix.verdict import VERDICTS, Verdict

KEPT = 20
"""How many of a recording's requests are explained and written down."""
_MANY = 64
"""From so many requests on, a sample of them sizes a stand-in for the floor."""
_REUSED = 64 * 2**20  # bytes: enough for one request's second look, and no two requests share a prompt's work


@dataclass(frozen=True)
class Kept:
    runs: dict[Request, Runs]
    others: Counter[tuple[Verdict, str, bool]] = field(default_factory=Counter)
    """The requests that were not kept, counted by their verdict, the kind of its reason, and whether they sampled."""
    failed: tuple[RequestResult, ...] = ()
    """The first request that could not be judged, if any. Later ones are counted in `others`."""
    longest: int = 0
    """The most tokens that live read for any one request."""
    pictured: bool = False
    """Whether a request that was not kept had a picture."""
    unlisted: int = 0
    """How many rollouts were judged only as a part of their batch."""

    @property
    def read(self) -> int:
        return len(self.runs) + len(self.failed) + self.others.total() + self.unlisted

    def counts(self, kept: list[Verdict], pool: Pool) -> Statement:
        """`kept` has the final verdicts of the requests that were kept."""
        verdicts = Counter(kept)
        for own, count in self.others.items():
            pooled = pool.finding_for(*own)
            verdicts[(pooled and pooled.verdict) or own[0]] += count
        ordered = [(verdict, verdicts[verdict]) for verdict in VERDICTS if verdicts[verdict]]
        return state("note.read", read=verdicts.total(), verdicts=ordered, listed=len(kept))


def looking_ahead(reference: ModelReference, runs: Iterable[tuple[Request, Runs]]) -> Iterator[tuple[Request, Runs]]:
    """Yields each request with its runs, once the forced passes of its batch have run."""
    for batch in in_batches(runs, lambda pair: pair[0], reference.shape.vocab):
        reference.look_ahead((request, trace) for request, own in batch for trace in own.distinct[:1])
        yield from batch


def keep_worst(served: Served, reference: ModelReference, pool: Pool) -> Kept:
    """The requests to explain and list: all that were sent, or a recording's worst. The rest are added to `pool`."""
    first = list(islice(served.runs(), KEPT + 1 if served.is_recording else None))
    if not served.is_recording or len(first) <= KEPT:
        return Kept(dict(first), longest=max((_read(*one) for one in first), default=0))
    lengths, pictured = zip(*((_read(*one), bool(one[0].pictures)) for one in served.runs()), strict=True)
    reference = replace(
        reference.for_tokens(LARGE), reuse=Reuse(_REUSED), requests=(total := len(lengths)), prefixes=Prefixes()
    )
    worst: list[tuple[Severity, int, Request, Runs, Judgement, bool]] = []
    others: Counter[tuple[Verdict, str, bool]] = Counter()
    parting: tuple[Request, Runs] | None = None
    failed: list[RequestResult] = []
    for number, (request, runs, judgement) in enumerate(
        counted(_judged(reference, served.runs(), total), "request", total)
    ):
        if isinstance(judgement, Exception):
            others["error", "text", False] += bool(failed)
            failed = failed or [RequestResult(request).adding(failure(judgement))]
            continue
        light, parts = replace(judgement, yardstick=None, slots=None), _parts(runs.distinct[0], judgement)
        heapq.heappush(worst, (severity(judgement), -number, request, runs, light, parts))
        if len(worst) > KEPT:
            _, _, request, runs, judgement, parts = heapq.heappop(worst)
            if parting is None and parts:
                parting = request, runs  # so that `gate=tokens` sees one, if there is any
            else:
                others[judgement.verdict, judgement.reason.kind, bool(request.sampler)] += 1
                pool.add(judgement)
    kept = [(request, runs) for _, _, request, runs, *_ in sorted(worst, reverse=True)]
    return Kept(dict([*kept, *filter(None, [parting])]), others, tuple(failed), max(lengths), any(pictured))


def _judged(
    reference: ModelReference, entries: Iterator[tuple[Request, Runs]], total: int
) -> Iterator[tuple[Request, Runs, Judgement | Exception]]:
    """Each request with its judgement. After a healthy sample, only those that stand out get a floor of their own."""

    def judged(against: ModelReference, request: Request, runs: Runs) -> Judgement | Exception:
        try:
            return judge_against(against, request, runs.distinct[0], stepwise=False)
        except Exception as error:
            return error

    sample: list[StandIn | None] = []
    samples = total >= _MANY and not reference.settles_ties  # equal tokens can be told only from the floor itself
    for request, runs in looking_ahead(reference, islice(entries, SAMPLE if samples else None)):
        yield request, runs, (judgement := judged(reference, request, runs))
        sample.append(StandIn.of(judgement) if isinstance(judgement, Judgement) and samples else None)
    quick = replace(reference, stand_in=StandIn.usual(sample))  # the two share the passes that they have made
    for batch in in_batches(entries, lambda pair: pair[0], reference.shape.vocab):
        quick.look_ahead((request, runs.distinct[0]) for request, runs in batch)
        first = [
            judged(quick, *one) if quick.stand_in and may_stand_in(one[0], one[1].distinct[0]) else None
            for one in batch
        ]
        first = [one if isinstance(one, Judgement) and not needs_its_floor(one) else None for one in first]
        reference.look_further(
            (request, runs.distinct[0]) for (request, runs), one in zip(batch, first, strict=True) if not one
        )
        for (request, runs), one in zip(batch, first, strict=True):
            yield request, runs, one or judged(reference, request, runs)


def _read(request: Request, runs: Runs) -> int:
    """The last token is never fed."""
    outputs = (request.output if trace.tokens is None else len(trace.tokens) for trace in runs.distinct)
    return max((len(request.ids) + output - 1 for output in outputs), default=0)


def _parts(trace: Trace, judgement: Judgement) -> bool:
    """Whether the reference, forced along live's tokens, would have chosen another somewhere."""
    if not (yardstick := judgement.yardstick):
        return False
    logits = (yardstick.floor if yardstick.floor.kv else yardstick.oracle).logits  # a stand-in has no say
    return logits is not None and first_difference(trace.tokens or (), logits.argmax(-1).tolist()) is not None
