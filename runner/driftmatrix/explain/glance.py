"""A cheap look at what a change would do to live's error, from a pass over a few tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from driftmatrix.explain.evidence.output import Projection
from driftmatrix.explain.evidence.passes import for_each_change
from driftmatrix.explain.evidence.tail import Tail
from driftmatrix.models.change import Change
from driftmatrix.models.model import Model

_CHEAP = 2**29
"""A request's tokens times the parameters that each meets. Up to this, a whole pass is as quick as a glance."""
_CHEAP_ON_A_GPU = 512
"""Tokens. An accelerator is taken to need about as long for so many as for a few."""
_MOST = 0.95
"""Flatter logprobs alone explained at most 0.94 of a gross error on SmolLM2."""
_VALUES = 120
"""A glance covers as many steps as have this many logprobs, and at least six."""


def explained(overlap: float, size: float, any_size: bool) -> float:
    """The share of the squared error that an effect explains; with `any_size`, that any multiple of it does.

    `overlap` is the product of error and effect, and `size` the effect's square, both over the error's square. A cheap
    look sees only a part of an effect, so the effect may be stretched.
    """
    stretch = overlap / size if size > 0 else 0.0
    stretch = stretch if any_size else min(max(stretch, 0.7), 3)
    return share if math.isfinite(share := stretch * (2 * overlap - stretch * size)) else 0.0


@dataclass(frozen=True)
class Glance:
    """It looks at a few steps of the output, from where the error starts, on the healthy oracle's cache.

    A fault that wrecks the output also wrecks the cache, and a healthy one then misleads. So such a fault is computed
    on a short excerpt of the prompt instead.
    """

    evidence: Projection
    is_gross: bool
    spares_the_prefill: bool
    _errors: dict[Change, Tensor | None] = field(default_factory=dict)

    @cached_property
    def is_cheap(self) -> bool:
        case = self.evidence.case
        tokens = len(case.request.ids) + self.evidence.count
        on_a_gpu = case.models[0].device.type != "cpu" and tokens <= _CHEAP_ON_A_GPU
        return on_a_gpu or tokens * case.reference.weights.size.per_token <= _CHEAP

    @cached_property
    def _tail(self) -> Tail:
        case, at, measured = self.evidence.case, self.evidence.steps, self.evidence.case.judgement.steps
        assert measured
        first = measured.index[int(measured.over.int().argmax())] if measured.over.any() else 0
        end, count = int(at[-1]) + 1, max(6, math.ceil(_VALUES * len(at.unique()) / len(at)))
        if self._is_excerpt:
            return Tail.excerpt(case, range(min(end, count)))
        from_the_cache = end > 1 and (self.spares_the_prefill or case.reference.shape.states)
        start = 1 if from_the_cache else max(0, min(first - 1, end - count))
        return Tail.of(case, range(start, min(end, max(start, first) + count)))

    @cached_property
    def _is_excerpt(self) -> bool:
        steps, can_cut = self.evidence.case.judgement.steps, not self.evidence.case.request.pictures
        return (
            self.is_gross
            and can_cut
            and not self.spares_the_prefill
            and steps is not None
            and bool(steps.over[:2].any())
        )

    def _is_whole(self, change: Change) -> bool:
        """Positions and masks mean something else in an excerpt."""
        needs_all = change.far or (self._is_excerpt and (change.positions or change.visible))
        return self.is_cheap or not change.computes or bool(needs_all) or self.evidence.case.recomputes

    def look_ahead(self, changes: Sequence[Change]) -> None:
        def compute(change: Change, model: Model) -> Tensor:
            return self.evidence.weighed(self._tail.logits(change, model), self._tail.steps.start, not self._is_excerpt)

        self.evidence.look_ahead(replace(one, prefill_only=False) for one in changes if self._is_whole(one))
        brief = [_in_both_phases(one) for one in changes if not self._is_whole(one)]
        brief += [Change()] * bool(brief and self._is_excerpt)
        new = [one for one in dict.fromkeys(brief) if one not in self._errors]
        self._errors.update(zip(new, for_each_change(self.evidence.case, new, compute), strict=True))

    def promise(self, change: Change, any_size: bool) -> float:
        self.look_ahead([change])
        evidence, is_whole = self.evidence, self._is_whole(change)
        steps = range(evidence.count) if is_whole else self._tail.steps
        seen = (
            evidence.residual(replace(change, prefill_only=False))
            if is_whole
            else self._errors[_in_both_phases(change)]
        )
        at = evidence.steps[(evidence.steps >= steps.start) & (evidence.steps < steps.stop)]
        kept = at == 0 if change.prefill_only else at >= int(change.decoder_only)  # the first token is the prefill's
        if seen is None or not kept.any():
            return 0.0
        error = evidence.healthy_error(steps, is_whole or not self._is_excerpt)
        plain = _explained(error[kept], (error - seen)[kept], any_size)
        if not self.is_gross or self.is_cheap:
            return plain
        # Nearly any damage explains most of so large an error, by flattening the logprobs. The rest tells them apart.
        before = error if is_whole or not self._is_excerpt else self._errors[Change()]
        assert before is not None
        rest = [evidence.apart_from_flatness(one, steps)[kept] for one in (error, before - seen)]
        if is_whole or not self._is_excerpt:
            return plain if plain > _MOST else _explained(rest[0], rest[1], any_size)
        cosines = _cosine(*rest) + _cosine(error[kept], (error - seen)[kept])
        return (abs(cosines) if any_size else cosines) / 2

    def left_by(self, change: Change) -> float:
        """About the share of live's error that the change would leave."""
        return max(0.0, 1 - self.promise(change, False)) ** 0.5  # type: ignore[no-any-return]


def _explained(error: Tensor, effect: Tensor, any_size: bool) -> float:
    whole = float((error @ error).clamp(min=1e-300))
    return explained(float(error @ effect) / whole, float(effect @ effect) / whole, any_size)


def _in_both_phases(change: Change) -> Change:
    """Changes that differ only in their phase do the same to a few steps."""
    return replace(change, prefill_only=False, decoder_only=False)


def _cosine(one: Tensor, other: Tensor) -> float:
    return float(torch.cosine_similarity(one, other, dim=0))
