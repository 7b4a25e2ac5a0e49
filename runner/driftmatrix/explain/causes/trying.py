"""How a cause is tried on a request that drifted: on the part of its cache that is off, or else on its logits."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.causes.fit import Left
from driftmatrix.explain.causes.span import Side, Span
from driftmatrix.judge.bounds import IMPROVEMENT
from driftmatrix.judge.judgement import has_heads, step_errors
from driftmatrix.models.alteration import Alteration, Altered
from driftmatrix.models.model import Model
from driftmatrix.reference.scoring import prefill, score


def wrong_span(case: Case) -> Span | None:
    """The prompt's cache if that is off the floor, or else the decoder's own; None if neither is, or is seen."""
    live, oracle, floor = case.live, case.yardstick.oracle, case.yardstick.floor
    if not (live.kv and case.judgement.slots and oracle.kv and floor.kv):
        return None
    rest, models = (case.yardstick.numerics.compute, case.reference.scratch), case.models
    intact = live.readback is None or live.readback["exact"] == live.readback["total"]
    held = live.produced.kv if live.produced and intact else live.kv  # before the handover rounded it
    spans = [Span(case.request.ids, 0, held, Side(models[0], oracle.kv, None), Side(models[1], floor.kv, None), *rest)]
    if live.tokens and live.decoded_kv and has_heads(live.decoded_kv) and oracle.decoded_kv and floor.decoded_kv:
        sides = Side(models[0], oracle.decoded_kv, oracle.kv), Side(models[1], floor.decoded_kv, floor.kv)
        spans.append(Span(live.tokens[:-1], len(case.request.ids), live.decoded_kv, *sides, *rest))
    in_cache = any(ratio.beyond for ratio in case.judgement.ratios if ratio.name in ("layer", "slot"))
    drifts = case.yardstick.scales.drifting([span.slots for span in spans], leads=in_cache)
    return next((span for span, drift in zip(spans, drifts, strict=True) if drift and span.off), None)


def with_logits(case: Case, oracle: Tensor, floor: Callable[[], Tensor]) -> Left | None:
    """The error of live's logits or logprobs against these, if that is at the floor and well under what it was.

    A broken model may have a wide floor of its own, so the error itself has to fall. Only then is `floor` computed.
    """
    before, after = case.judgement.steps, step_errors(case.live, case.yardstick.with_logits(oracle, oracle))
    if not (before and after and IMPROVEMENT**2 * after.error.norm() < before.error.norm()):
        return None
    after = step_errors(case.live, case.yardstick.with_logits(oracle, floor()))
    return Left(after.ratios()[0].ratio) if after and all(ratio.within for ratio in after.ratios()) else None


def rerun(case: Case, alteration: Alteration) -> Left | None:
    """The error left in live's logits against a model with the fault in it. This serves routes that show no cache."""
    if case.judgement.slots or case.judgement.steps is None or not case.live.tokens:
        return None

    def logits(model: Model) -> Tensor:
        altered = Altered(model, alteration)
        ids = case.request.ids
        trace = score(altered, ids, prefill(altered, ids, case.reference.scratch), case.live.tokens or ())
        assert trace.logits is not None
        return trace.logits

    return with_logits(case, logits(case.models[0]), partial(logits, case.models[1]))
