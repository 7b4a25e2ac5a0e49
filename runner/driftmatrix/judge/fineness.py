"""What a trace shows of the arithmetic that made it: the grid that its values lie on, and how small its error is."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from driftmatrix.judge.bounds import FINENESS
from driftmatrix.judge.judgement import Yardstick, step_errors
from driftmatrix.judge.logits import Steps
from driftmatrix.models.numerics import NUMERICS
from driftmatrix.plan.names import Precision
from driftmatrix.trace import Trace

_NARROW: tuple[Precision, ...] = ("bf16", "fp16")  # a BF16 value of a usual size is an FP16 value too
_ENOUGH_GAPS, _MOST_GAPS, _NEAR = 16, 0.9, 1 / 16
"""Logits lie on a grid if, of at least so many gaps between them, this share is within `_NEAR` steps of a whole number
of steps. A gap is that near by chance one time in eight."""
_LEAST_LOGIT = 0.125
"""Near zero, a step of the grid is too short to be seen in a logprob."""


def grid_of(tensors: Iterable[Tensor]) -> Precision | None:
    """The coarsest 16-bit precision that holds all of these values exactly, if there is one."""
    left, seen = _NARROW, False
    for values in (one.nan_to_num(0, 0, 0) for one in tensors if one.is_floating_point() and one.any()):
        left, seen = tuple(one for one in left if values.to(NUMERICS[one].compute).to(values.dtype).equal(values)), True
        if not left:
            break
    return left[0] if left and seen else None


def grid_behind(top: Sequence[Mapping[int, float]], oracle: Tensor) -> Precision | None:
    """The same for the logits that these logprobs were made from, since the gaps between both are the same.

    The oracle's logits `[steps, vocab]` tell how large live's are, and so how long a step of the grid is.
    """
    gaps, sizes = [], []
    for listed, row in zip(top, oracle, strict=False):
        best = max(listed, key=listed.__getitem__, default=0)
        for token in listed.keys() - {best}:
            gaps.append(listed[best] - listed[token])
            sizes.append(min(abs(float(row[best])), abs(float(row[token]))))
    binades = (0.9 * torch.tensor(sizes, dtype=torch.float64)).log2().floor().exp2()  # live's may be a little smaller
    spans = (torch.tensor(gaps, dtype=torch.float64) / binades)[binades >= _LEAST_LOGIT]

    def lie_on(step: float) -> bool:
        return bool(((spans / step - (spans / step).round()).abs() < _NEAR).double().mean() >= _MOST_GAPS)

    coarse, fine = (torch.finfo(NUMERICS[precision].head).eps for precision in _NARROW)
    if len(spans) < _ENOUGH_GAPS or (not lie_on(fine) and not lie_on(coarse)):
        return None
    # BF16 logits that were divided by a temperature of 2 or 4 lie on the grid of FP16, but only on its even points.
    return "bf16" if lie_on(2 * fine) or lie_on(coarse) else "fp16"


def head_grid(live: Trace, oracle: Tensor) -> Precision | None:
    """The 16-bit precision of live's logits, if they or its logprobs show one."""
    return grid_of([live.logits]) if live.logits is not None else grid_behind(live.top or (), oracle)


def beside_the_reference(live: Trace, yardstick: Yardstick) -> Steps | None:
    """Live's error at each step, with the reference's very error as the floor.

    The usual floor is never less than the rounding of a logit. A token that is nearly certain has a logprob with far
    less error than that, which would make any live look precise.
    """
    return step_errors(live, replace(yardstick, numerics=NUMERICS["fp32"], excerpt=None))


def level_of(share: float) -> Precision:
    """The precision that an error suggests, as a share of BF16's."""
    return "fp32" if share <= FINENESS.fp32 else "fp16" if share <= FINENESS.fp16 else "bf16"
