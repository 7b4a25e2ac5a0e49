"""A second look before an error is called drift: does another stock way to compute the model round like that?"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from driftmatrix.judge.bounds import BOUNDS, IMPROVEMENT
from driftmatrix.judge.judgement import Judgement, cache_errors, states_off, step_errors, weighed
from driftmatrix.judge.ratio import excess, typical
from driftmatrix.judge.states import state_ratios
from driftmatrix.judge.weighing import with_doubtful_slot
from driftmatrix.kv.cache import token_count
from driftmatrix.statement import state
from driftmatrix.trace import Trace
from driftmatrix.verdict import VERDICTS

_LIKE = 3.0
"""The factor between the share of another floor that live shows and the share that it is allowed, up to the whole."""

_OUT_OF_REACH = 100.0
"""No stock way was seen to come near this many times the reference's error. The most was 6.3, by eager attention."""


def worth_another_look(first: Judgement) -> bool:
    """Whether other floors could change the verdict, or the layer where the error is said to start."""
    if not first.by_size or first.verdict == "noise":
        return False
    assert first.yardstick
    numerics = first.yardstick.numerics
    if first.slots and (start := first.slots.first_off()):
        if start[0] == 0 and not (numerics.in_fp32 or numerics.quantized):
            return False  # no attention has run yet, and 16-bit results hide the order of an FP32 sum
        ratios = first.slots.by_head()[start[0]].amax(-1)[first.slots.off_tensors[start[0]]]
        return bool(ratios.min() < _OUT_OF_REACH)
    return all(ratio.ratio < _OUT_OF_REACH for ratio in first.ratios if ratio.name == "logits")


def reconsidered(first: Judgement, others: Iterable[Judgement]) -> Judgement:
    """`first`, or the judgement against another floor if that explains the error, or the start of it.

    `others` is read only as far as needed.
    """
    best, seen = first, [first]
    for other in others:
        seen += [other] if other.ratios else []  # a way of computing that overflows is no floor
        if other.ratios and _explains(other, first) and (best is first or _rank(other) < _rank(best)):
            best = _credited(other, first)
            if best.verdict == "noise":
                return best
    odd = best.slots.odd_token() if best.slots and best.verdict == "drift" else None
    if odd and any(draw.slots and draw.slots.magnifies(*odd) for draw in seen):
        return weighed(replace(best, ratios=with_doubtful_slot(best.ratios)))
    return best


def _rank(judgement: Judgement) -> tuple[int, float]:
    return -VERDICTS.index(judgement.verdict), excess(judgement.ratios)


def _likeness(other: Judgement, first: Judgement) -> float:
    """How much of the other floor live shows in a typical head that this rounding affects; 1 where that is not seen.

    A rounding shows in all those heads. Live that is right in most of them has a fault, which a wide floor would hide.
    The decoder may have a kernel of its own, so its positions count too, unless the prompt's are already off.
    """
    if not (first.slots and other.slots and first.yardstick and first.yardstick.oracle.kv):
        return 1.0
    prompt, robust, shown = token_count(first.yardstick.oracle.kv), first.yardstick.experts, []
    for start, stop in ((0, prompt), (prompt, first.slots.error.shape[-1])):
        before, after = first.slots.span(start, stop), other.slots.span(start, stop)
        if start < stop and (affected := typical(after.floor, robust) > 2 * typical(before.floor, robust)).any():
            shown.append(float(after.by_head(robust)[affected].median()))
        if start == 0 and before.off_tensors.any():
            break
    return max(shown, default=1.0)


def _explains(other: Judgement, first: Judgement) -> bool:
    """Whether another floor explains the error.

    Any second draw of a rounding moves a ratio, so only a clear fall counts.
    """
    if other.verdict != "drift":
        left, share = excess(other.ratios), _LIKE * _likeness(other, first)
        return IMPROVEMENT * left <= excess(first.ratios) and share >= min(left, 1)
    start = first.slots.first_off() if first.slots else None
    if first.verdict != "drift" or not (start and first.slots and other.slots):
        return False
    before, after = (slots.of_layer(start[0]) for slots in (first.slots, other.slots))
    fell = IMPROVEMENT * after.by_head().amax(-1) <= before.by_head().amax(-1)
    return bool((before.off_tensors & ~after.off_tensors & fell).any())


def _credited(other: Judgement, first: Judgement) -> Judgement:
    assert other.yardstick and other.yardstick.rounding
    worst = max(first.ratios, key=lambda ratio: ratio.ratio / ratio.bound)
    rounding, passed = other.yardstick.rounding, other.verdict == "noise"
    return other.noting(state("note.rounding", rounding=rounding, passed=passed, ratio=worst.ratio))


def despite_flips(first: Judgement, flipped: Trace) -> Judgement:
    """`first`, or `noise` if flips of a router explain all that is over the floor.

    `flipped` is the oracle with every near tie between experts decided the other way. An error is excused only at
    the position that it has there, up to the usual bound on its size, and in a cache only in all heads at once.
    """
    assert first.yardstick
    slots, steps = first.slots, first.steps
    if slots and (flips := cache_errors(flipped, first.yardstick)):
        shared = (slots.error / slots.size).flatten(1, 2).nanmedian(1).values[:, None, None] * slots.size
        excused = (slots.error <= BOUNDS["layer"] * torch.minimum(flips.error, shared)) & ~slots.blank & slots.over
        slots = replace(slots, error=torch.where(excused, slots.floor, slots.error))
    if steps and (moved := step_errors(flipped, first.yardstick)):
        excused = steps.over & (steps.error <= BOUNDS["logits"] * moved.error[steps.index])
        steps = replace(steps, error=torch.where(excused, steps.floor, steps.error))
    ratios = [*(slots.ratios(True) if slots else ()), *(steps.ratios(True) if steps else ())]
    ratios += [ratio for ratio in first.ratios if ratio.name == "choice"]
    moved_by = {(one.name, one.final): one.ratio for one in states_off(flipped, first.yardstick)}
    left = (
        one for one in first.states if one.blank.any() or one.ratio > BOUNDS["layer"] * moved_by[one.name, one.final]
    )
    ratios += state_ratios(tuple(left))
    other = weighed(replace(first, yardstick=replace(first.yardstick, rounding="routing"), ratios=ratios))
    return _credited(other, first) if other.verdict == "noise" else first
