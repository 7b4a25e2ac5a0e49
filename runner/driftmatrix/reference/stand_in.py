"""A stand-in for the floor, which spares most requests of a long log a pass of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import median

import torch
from torch import Tensor

from driftmatrix.judge.judgement import Judgement
from driftmatrix.judge.logits import leading_floors
from driftmatrix.judge.ratio import typical
from driftmatrix.trace import Request, Trace

SAMPLE = 16
"""The first requests of a long log get their own floors, which size the stand-in."""
_STANDS_OUT = 1.5
"""A request whose pooled error is over this many times the stand-in's gets its own floor. The bound is 2.5, and a drift
needs about 3.2, so a request can be passed wrongly only if its own floor is under half the usual one."""
_PATTERNS = 61
_PLAIN = ("within", "few_positions")


@dataclass(frozen=True)
class StandIn:
    size: float
    """Nats, RMS: the floor's error in the leading logits of a usual request."""

    @classmethod
    def of(cls, judgement: Judgement) -> "StandIn | None":
        """One request's own floor as a stand-in. None if the request is in any doubt, or needed another floor."""
        one = judgement.yardstick
        if (
            not (one and judgement.reason.kind in _PLAIN)
            or one.rounding
            or one.oracle.logits is None
            or one.floor.logits is None
        ):
            return None
        return cls(float(typical(leading_floors(one.oracle.logits, one.floor.logits, one.numerics.head), one.experts)))

    @classmethod
    def usual(cls, sample: Sequence["StandIn | None"]) -> "StandIn | None":
        """None unless most of the sample is plain."""
        sizes = [one.size for one in sample if one]
        return cls(median(sizes)) if 4 * len(sizes) > 3 * len(sample) else None

    def beside(self, oracle: Trace) -> Trace:
        assert oracle.logits is not None
        steps, vocab = oracle.logits.shape
        noise = _noise(vocab)[torch.arange(steps) % _PATTERNS]
        return Trace(oracle.tokens, oracle.logits + self.size * noise)


def may_stand_in(request: Request, live: Trace) -> bool:
    """The stand-in has only logits, and is of the size that text gives."""
    return live.kv is None and live.logits is None and any(live.top or ()) and not request.pictures


def needs_its_floor(judgement: Judgement) -> bool:
    """`judgement` was made against the stand-in. No doubt and no drift ever rests on that."""
    is_plain = judgement.reason.kind in _PLAIN and judgement.steps is not None
    return not is_plain or any(
        not one.within or (one.name == "logits" and one.ratio > _STANDS_OUT) for one in judgement.ratios
    )


@cache
def _noise(vocab: int) -> Tensor:
    return torch.randn(_PATTERNS, vocab, generator=torch.Generator().manual_seed(0))
