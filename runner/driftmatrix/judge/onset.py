"""Whether an error sets in during decoding, or was already growing in the prompt.

An error that grows with position, as a wrong RoPE scaling's does, may pass its bound only after the prompt. So a
prompt under its bound does not show that the prefill is right. A sudden rise after the prompt does.
"""

from torch import Tensor

from driftmatrix.judge.bounds import SUDDEN
from driftmatrix.judge.judgement import Judgement

_BEFORE = 8
"""A position's error is compared with the median of this many before it."""


def onset_in_decoding(judgement: Judgement, prompt: int) -> int | None:
    """The decode step, from 0, at which the error rises suddenly; None if it rises only gradually."""
    slots, steps = judgement.slots, judgement.steps
    if slots and slots.error.shape[-1] > prompt and (off := slots.span(prompt, None).off_heads).any():
        layer = int(off.flatten(1).any(1).nonzero()[0])
        return _sudden_rise((slots.error / slots.floor)[layer][off[layer]].mean(0), prompt)
    if steps is None or steps.index[0] or len(steps.index) < 2:
        return None
    return _sudden_rise(steps.error / steps.floor.median(), 1)


def _sudden_rise(ratios: Tensor, start: int) -> int | None:
    """The first position after `start`, counted from there, that has many times the error of those just before it."""
    for at in range(start, len(ratios)):
        before = ratios[max(0, at - _BEFORE) : at].median()
        if ratios[at] > SUDDEN * before.clamp(min=1):
            return at - start
    return None
