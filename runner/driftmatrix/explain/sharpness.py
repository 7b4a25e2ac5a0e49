"""How sharp a pass was: the smallest fault of a standard kind that the same evidence would have shown.

The standard fault multiplies the scores of every attention by 1 + x. A model whose attention cannot be reached, or has
no effect on the request, gets that factor on its logits. A small fault's effect is proportional to x, so one pass of
the oracle gives it for every x.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from driftmatrix.explain.case import Case
from driftmatrix.explain.evidence.output import Projection
from driftmatrix.explain.worst_output import MANY, fall_under_the_bounds, output_may_tell
from driftmatrix.judge.judgement import cache_errors, has_heads, step_errors
from driftmatrix.judge.logits import choice_ratio
from driftmatrix.judge.logprobs import excerpts
from driftmatrix.judge.ratio import Ratio
from driftmatrix.models.change import Change, Changed
from driftmatrix.models.edits import with_attention
from driftmatrix.records.types import Sharpness
from driftmatrix.reference.forcing import ForcedPass
from driftmatrix.routes.abilities import Replays
from driftmatrix.trace import Trace

_PROBE = 0.02
_MARGIN = 1.5
"""A faulty live rounds otherwise, and may choose other tokens. benchmarks/README.md has how often this suffices."""
_LEAST = 1e-5
"""A smaller factor is lost in the rounding of an FP32 scale."""
_FOR_IDS = (0.1, 0.2, 0.4, 0.8, 1.6)
"""Ids show nothing until a choice changes, so each of these sizes is tried in turn."""


def sharpness(case: Case) -> Sharpness | None:
    """None for text or sampled ids alone, and where no such fault would show."""
    if not (case.judgement.yardstick and case.live.tokens):
        return None
    if not (case.judgement.steps or case.judgement.slots):
        shown = (x for x in _FOR_IDS if not case.request.sampler and _changes_a_choice(case, _with_scores(case, 1 + x)))
        size = next(shown, None)
        return None if size is None else {"fault": "attention_scale", "size": _rounded_up(_MARGIN * size)}
    case = replace(case, judgement=replace(case.judgement, by_size=True))  # as an `exact` live would be with a fault
    oracle = case.yardstick.oracle
    assert oracle.logits is not None
    if (size := _least(case, _with_scores(case, 1 + _PROBE), is_searched=True)) < 1:
        return {"fault": "attention_scale", "size": _rounded_up(size)}
    size = _least(case, replace(oracle, logits=oracle.logits * (1 + _PROBE)), is_searched=False)
    return {"fault": "logit_scale", "size": _rounded_up(size)} if size < 1 else None


def _with_scores(case: Case, factor: float) -> Trace:
    model = Changed(case.models[0], Change(with_attention(factor), ("",)))
    return ForcedPass(model, case.request.ids, case.live.tokens or (), case.reference.scratch).run()


def _least(case: Case, faulty: Trace, is_searched: bool) -> float:
    """`faulty` is the oracle with a fault of the size `_PROBE`."""
    shown, own = _ratios(case, _as_live(case, faulty)), _ratios(case, case.live)
    needed = [
        math.sqrt(max((one.bound * one.ratio / one.low) ** 2 - before.ratio**2, 1)) / one.ratio
        for one, before in zip(shown, own, strict=False)
        if one.low > 0 and (one.name in ("logits", "layer") or not case.yardstick.experts)
    ]
    # In few values, whether the search finds a fault depends too much on the draw to be counted on.
    if (
        is_searched
        and faulty.logits is not None
        and output_may_tell(case)
        and len((evidence := Projection(case)).error) >= MANY
    ):
        effect = evidence.effect_of(faulty.logits).norm().clamp(min=1e-30)
        fall = fall_under_the_bounds(evidence, len(case.requests) > 1)
        needed.append(math.sqrt(fall**2 - 1) * float(evidence.error.norm() / effect))
    return max(_LEAST, _MARGIN * _PROBE * min(needed, default=math.inf))


def _as_live(case: Case, faulty: Trace) -> Trace:
    """As much of `faulty` as live shows of itself."""
    live = case.live
    assert faulty.logits is not None
    rows = (row.double().log_softmax(-1) for row in faulty.logits)
    top = tuple(
        dict(zip(ids, row[list(ids)].tolist(), strict=True)) for ids, row in zip(live.top or (), rows, strict=False)
    )
    return replace(
        live,
        logits=None if live.logits is None else faulty.logits,
        top=top,
        kv=faulty.kv if has_heads(live.kv) else None,
        decoded_kv=faulty.decoded_kv if has_heads(live.decoded_kv) else None,
    )


def _ratios(case: Case, trace: Trace) -> Iterator[Ratio]:
    yardstick = case.yardstick if trace is case.live else replace(case.yardstick, processing=None)
    parts = [] if case.route.offers(Replays) else [replace(yardstick, excerpt=one) for one in excerpts(trace)]
    for errors in (cache_errors(trace, yardstick), *(step_errors(trace, part) for part in parts)):
        for ratio in errors.ratios(yardstick.experts) if errors else ():
            yield replace(ratio, allowance=yardstick.allowance)


def _changes_a_choice(case: Case, faulty: Trace) -> bool:
    yardstick = case.yardstick
    assert faulty.logits is not None and yardstick.oracle.logits is not None and yardstick.floor.logits is not None
    tokens = faulty.logits[:, : yardstick.vocab].argmax(-1).tolist()
    given = yardstick.oracle.logits, yardstick.floor.logits, yardstick.numerics.head, yardstick.vocab
    return choice_ratio(tokens, *given).beyond


def _rounded_up(size: float) -> float:
    """To two digits."""
    step = 10 ** (math.floor(math.log10(size)) - 1)
    return float(f"{math.ceil(size / step) * step:.2g}")
