"""A second floor to confirm a cause against, for an engine that rounds more than the reference does.

The verdict tries other stock roundings only for an error that they could explain. A large fault hides how live rounds,
and what is left once the fault is allowed for may then be healthy and still over the reference's own floor.
"""

from dataclasses import replace

from driftmatrix.explain.case import Case
from driftmatrix.judge.bounds import IMPROVEMENT
from driftmatrix.judge.judgement import judge
from driftmatrix.models.attention import other_kernel
from driftmatrix.plan.names import Rounding
from driftmatrix.trace import Trace


def other_rounding(case: Case) -> Rounding | None:
    """The stock rounding that live may have in place of the reference's; None if it was seen how live rounds.

    In FP32 engines differ most in the order of their sums, and in 16 bits in their attention kernel.
    """
    if case.yardstick.rounding or _rounds_alike(case):
        return None
    return "summing" if case.yardstick.numerics.in_fp32 else other_kernel(case.models[1])


def _rounds_alike(case: Case) -> bool:
    """Whether the cache is near the floor in layers that come after an attention and before the fault."""
    slots = case.judgement.slots
    if not (slots and (start := slots.first_off())):
        return False
    earlier = [layer for layer in case.reference.shape.attending[1:] if layer < start[0]]
    return bool(earlier) and float(slots.by_head()[earlier].nanmedian()) <= IMPROVEMENT


def with_other_floor(case: Case) -> Case | None:
    """The case as it is judged against `other_rounding`, if there is one and live drifts against it too."""
    if case.request.sampler or not (case.judgement.by_size and case.live.tokens and (rounding := other_rounding(case))):
        return None
    free = None if case.reference.forces(case.live) else Trace(None)
    yardstick = case.reference.yardstick(case.request, case.live.tokens, free, rounding)
    judgement = judge(case.request, case.live, Trace(None), yardstick)
    return replace(case, judgement=judgement) if judgement.verdict == "drift" else None
