"""From measured errors to a verdict, and the reason for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from driftmatrix.judge.bounds import CEILING, CEILING_FP32, CEILING_HEAD, CEILING_STEP, ENOUGH, MAGNIFIED
from driftmatrix.judge.errors import HUGE
from driftmatrix.judge.logits import Steps
from driftmatrix.judge.ratio import Ratio, typical
from driftmatrix.judge.slots import Slots
from driftmatrix.models.numerics import Numerics
from driftmatrix.statement import Statement, state
from driftmatrix.verdict import Verdict

_POOLED = ("layer", "logits")


@dataclass(frozen=True)
class Judge:
    """Weighs the ratios of any evidence. It has what the verdict must know besides them."""

    numerics: Numerics
    """The coarsest that live claims to compute in."""
    experts: bool = False
    """The model is a mixture of experts, where a healthy router can flip and throw a few positions far off."""

    def weigh(self, ratios: Sequence[Ratio], steps: Steps | None, slots: Slots | None) -> tuple[Verdict, Statement]:
        """The verdict that the ratios alone give."""
        over = sorted((ratio for ratio in ratios if not ratio.within), key=lambda ratio: -ratio.low / ratio.bound)
        sure = (ratio for ratio in over if ratio.name in _POOLED or ratio.unrouted or not self.experts)
        if beyond := [ratio for ratio in sure if ratio.beyond]:
            return "drift", state("beyond", ratio=beyond[0].stated)
        if over:
            worst, facts = over[0], {"ratio": over[0].stated, "in_fp32": self.numerics.in_fp32}
            if worst.beyond:
                return "inconclusive", state("maybe_router", **facts)
            reach = {"low": worst.low, "high": worst.high, "bound": worst.bound}
            return "inconclusive", state("near_bound", **facts, **reach, pooled=worst.name in _POOLED)
        if steps is None and slots is None and all(ratio.name == "choice" for ratio in ratios):
            return "noise", state("within.ids")
        if slots is None and steps and len(steps.index) < ENOUGH and any(ratio.high > ratio.bound for ratio in ratios):
            return "inconclusive", state("few_positions", count=len(steps.index), enough=ENOUGH)
        overall = [ratio for ratio in ratios if ratio.name in _POOLED] or ratios
        return "noise", state("within", ratio=max(ratio.ratio for ratio in overall))

    def drifting(self, spans: Sequence[Slots], leads: bool = True) -> list[bool]:
        """Which spans of a cache drift. If none does alone, one that is merely over a bound counts, with `leads`."""
        clear = [
            bool((span.error >= HUGE).any()) or self.weigh(span.ratios(self.experts), None, span)[0] == "drift"
            for span in spans
        ]
        return clear if any(clear) or not leads else [bool(span.off_tensors.any()) for span in spans]

    def cache_over_ceiling(self, slots: Slots) -> Statement | None:
        """Says how, if the reference's cache is itself too far from the oracle's to serve as a floor."""
        heads = slots.floor_shares(self.experts)
        if (usual := float(heads.nanmedian())) > self._ceiling:
            return state("far.cache", share=usual, where=None)
        if (worst := float(heads.nan_to_num().max())) > CEILING_HEAD:
            place = slots.head_place(*map(int, torch.unravel_index(heads.nan_to_num().argmax(), heads.shape)))
            return state("far.cache", share=worst, where=place)
        return None

    def blind_heads(self, slots: Slots) -> Statement | None:
        """The few heads that are over the ceiling, in a cache that as a whole is not."""
        heads = slots.floor_shares(self.experts)
        count = int((heads > CEILING).sum())
        return (
            state("note.coarse_heads", count=count, total=int((~heads.isnan()).sum()), ceiling=CEILING)
            if count
            else None
        )

    def logits_over_ceiling(self, shares: Tensor) -> Statement | None:
        """As `cache_over_ceiling`. `shares` is the floor over the logits' spread, at each step."""
        if (share := float(typical(shares, self.experts))) > self._ceiling:
            return state("far.logits", share=share, step=None)
        if (share := float(shares.max())) > CEILING_STEP and not self.experts:
            return state("far.logits", share=share, step=int(shares.argmax()))
        return None

    def without_floor(self, why: Statement) -> Statement:
        """The reason for `inconclusive` where the reference cannot serve as a floor."""
        return state("no_floor", why=why, in_fp32=self.numerics.in_fp32, quantized=self.numerics.quantized)

    @property
    def _ceiling(self) -> float:
        return CEILING_FP32 if self.numerics.in_fp32 else CEILING


def with_doubtful_slot(ratios: Sequence[Ratio]) -> list[Ratio]:
    """`ratios`, with a wider range for the worst slot, which lies at a token that may magnify rounding."""
    return [
        replace(ratio, low=ratio.low / MAGNIFIED, high=ratio.high * MAGNIFIED) if ratio.name == "slot" else ratio
        for ratio in ratios
    ]
