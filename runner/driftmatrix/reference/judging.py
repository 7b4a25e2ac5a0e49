"""From a route's trace to a verdict: the first judgement, and the second looks that a doubtful one gets."""

from dataclasses import replace

from driftmatrix.errors import describe
from driftmatrix.judge.caveats import with_caveats
from driftmatrix.judge.judgement import Judgement, judge, prompt_change
from driftmatrix.judge.roundings import despite_flips, reconsidered, worth_another_look
from driftmatrix.plan.names import Rounding
from driftmatrix.reference.protocol import Reference
from driftmatrix.secret import scrubbed
from driftmatrix.statement import state
from driftmatrix.trace import Request, Trace
from driftmatrix.trace.check import check_trace


def judge_against(
    reference: Reference,
    request: Request,
    trace: Trace,
    forced: int = 0,
    stepwise: bool = True,
    other_floors: bool = True,
) -> Judgement:
    """The one way from any route's trace to a verdict. Raises RouteError for a trace that is not whole.

    Without `stepwise` the reference does not decode, which is much faster, and nothing can be `exact`. Without
    `other_floors` the first judgement gets no second look.
    """
    check_trace(trace, request, reference.shape)
    reference = reference.for_request(request)
    tokens, own = trace.tokens, reference.own_output(request, trace, stepwise)

    def against(rounding: Rounding | None) -> Judgement:
        return judge(request, trace, own, reference.scored(request, trace, own, rounding) if tokens else None, forced)

    judgement = against(None)
    if not other_floors:
        return judgement
    try:
        if worth_another_look(judgement):
            judgement = reconsidered(judgement, map(against, reference.other_roundings()))
        if tokens and judgement.verdict == "inconclusive" and judgement.by_size and reference.shape.chooses:
            judgement = despite_flips(judgement, reference.flipped(request, tokens))
    except Exception as error:  # as for want of memory; what the reference's own floor showed still stands
        judgement = judgement.noting(state("failed.roundings", error=scrubbed(describe(error))))
    if judgement.verdict == "drift" and judgement.by_size and (lenient := reference.without_found_grid()):
        judgement = _beyond_the_grid(lenient, judgement, request, trace, forced)
    if trace.assumed is not None and judgement.verdict == "drift" and not prompt_change(request, trace):
        judgement = _without_assumed(reference, judgement, request, trace, forced)
    if (
        request.declared
        and not request.given
        and judgement.yardstick
        and "top_logprobs" in judgement.evidence
        and judgement.steps
    ):
        processing = judgement.yardstick.processing
        judgement = judgement.noting(
            state("note.processed", tempered=bool(processing), cut=bool(processing and processing.cut))
        )
    if request.sampler and request.sampler.unmodelled and judgement.ratios:
        judgement = judgement.noting(state("note.unmodelled", setting=request.sampler.unmodelled))
    spellings = reference.tokenizer.texts_for(request.ids, tokens) if tokens and trace.text else []
    return with_caveats(judgement, request, trace, spellings)


def _beyond_the_grid(lenient: Reference, sharp: Judgement, request: Request, trace: Trace, forced: int) -> Judgement:
    """An engine that rounds one weight in a hundred the other way is as far from our grid as one with a small
    fault. So an error is drift only if the quantization's whole error does not cover it."""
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
