"""From a route's trace to a verdict: the first judgement, and the second looks that a doubtful one gets."""

from dataclasses import replace

from driftmatrix.errors import describe
from driftmatrix.judge.caveats import with_caveats
from driftmatrix.judge.judgement import Judgement, judge, prompt_change
from driftmatrix.judge.roundings import despite_flips, reconsidered, worth_another_look
from driftmatrix.models.attention import other_kernel
from driftmatrix.plan.names import Rounding
from driftmatrix.reference.reference import Reference
from driftmatrix.secret import scrubbed
from driftmatrix.statement import state
from driftmatrix.trace import Request, Trace
from driftmatrix.trace.check import check_trace


def judge_against(
    reference: Reference, request: Request, trace: Trace, forced: int = 0, stepwise: bool = True
) -> Judgement:
    """The one way from any route's trace to a verdict. Raises RouteError for a trace that is not whole.

    Without `stepwise` the reference does not decode, which is much faster, and nothing can be `exact`.
    """
    shape, claim, tokens = reference.weights.shape, reference.weights.claim, trace.tokens
    check_trace(trace, request, shape)
    forces = reference.forces(trace)
    may_be_equal = tokens is None or (stepwise and not (forces and trace.logits is None))
    free = reference.expected(request, trace) if may_be_equal else Trace(None)
    free = Trace(None) if forces and reference.cannot_decode else free

    def against(rounding: Rounding | None) -> Judgement:
        yardstick = reference.yardstick(request, tokens, None if forces else free, rounding) if tokens else None
        return judge(request, trace, free, yardstick, forced)

    judgement = against(None)
    try:
        if worth_another_look(judgement):
            judgement = reconsidered(judgement, map(against, _other_roundings(reference)))
        if tokens and judgement.verdict == "inconclusive" and judgement.by_size and shape.chooses:
            judgement = despite_flips(judgement, reference.flipped(request, tokens))
    except Exception as error:  # as for want of memory; what the reference's own floor showed still stands
        judgement = judgement.noting(state("failed.roundings", error=scrubbed(describe(error))))
    if claim.settled and judgement.verdict == "drift" and judgement.by_size:
        judgement = _beyond_the_grid(reference, judgement, request, trace, forced)
    if trace.assumed is not None and judgement.verdict == "drift" and not prompt_change(request, trace):
        judgement = _without_assumed(reference, judgement, request, trace, forced)
    if request.declared and judgement.yardstick and "top_logprobs" in judgement.evidence and judgement.steps:
        processing = judgement.yardstick.processing
        judgement = judgement.noting(
            state("note.processed", tempered=bool(processing), cut=bool(processing and processing.cut))
        )
    if request.sampler and request.sampler.unmodelled and judgement.ratios:
        judgement = judgement.noting(state("note.unmodelled", setting=request.sampler.unmodelled))
    spellings = reference.tokenizer.texts_for(request.ids, tokens) if tokens and trace.text else []
    return with_caveats(judgement, trace, spellings, reference.cell.workload != "single")


def _other_roundings(reference: Reference) -> list[Rounding]:
    """The other healthy ways to compute this model's floor, in the order in which they are tried."""
    claim = reference.weights.claim
    ways: list[Rounding | None] = [
        "coarser" if claim.coarser() != claim else None,
        other_kernel(reference.floor_model()),
        "summing",
        "state" if reference.weights.shape.states else None,
    ]
    return [way for way in ways if way]


def _beyond_the_grid(reference: Reference, sharp: Judgement, request: Request, trace: Trace, forced: int) -> Judgement:
    """An engine that rounds one weight in a hundred the other way is as far from our grid as one with a small
    fault. So an error is drift only if the quantization's whole error does not cover it."""
    lenient = reference.under(replace(reference.weights.claim, settled=False))
    if judge_against(lenient, request, trace, forced, stepwise=False).verdict == "drift":
        return sharp
    return replace(sharp, verdict="inconclusive", reason=state("off_the_grid", reason=sharp.reason))


def _without_assumed(reference: Reference, whole: Judgement, request: Request, trace: Trace, forced: int) -> Judgement:
    """The drift stands only if the steps whose tokens are certain show it."""
    if steps := trace.assumed:
        start = replace(request, output=steps), replace(trace.head(steps), text=None, returned=None)
        if judge_against(reference, *start, forced, stepwise=False).verdict == "drift":
            return whole
    return replace(whole, verdict="inconclusive", reason=state("unnamed_token", step=steps), by_size=False)
