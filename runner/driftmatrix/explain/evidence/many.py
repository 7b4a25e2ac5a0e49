"""The logits or logprobs of many requests together, as evidence of a fault that is too slight for any one of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from driftmatrix.explain.evidence.output import Projection
from driftmatrix.explain.hypothesis import Remainder
from driftmatrix.judge.bounds import ENOUGH, IMPROVEMENT, POOLED, PROJECTION
from driftmatrix.models.change import Change

_FITTED_TO = 256
"""A number is fitted to the first requests, until they have so many values."""
_MOST_STEPS = 2048
"""A hypothesis that is still in doubt after so many output tokens is given up."""
_LEAST_STEPS = 12
_LEAST_WITH_EXPERTS = 8
"""Any small change may make a router flip as live's did, in a request or two. So a slight fault needs this many."""
_NEARER = 1.0
"""Standard errors by which the whole fault must fit better than none."""
_CAP = 3.0
"""No step counts for more than this many times its floor, since one flip of a router would outweigh all the rest."""


@dataclass(frozen=True)
class Lean:
    """How steadily live is nearer to the oracle with a change than to the oracle without."""

    along: float
    """How steadily live's error points along the change's effect, in standard errors. Any part of the fault makes it
    positive. Weights that differ by less than their rounding draw the floor too, and then only what is more counts."""
    nearer: float
    """How steadily the change makes live's error smaller, in standard errors."""
    left: float
    """The error that is left with the change, in times the floor."""
    fall: float


@dataclass(frozen=True)
class Many:
    """Rounding is unrelated to a fault's effect, so without the fault a step gains nothing on average."""

    first: Projection
    others: Callable[[], Iterable[Projection]]
    """Each is judged only once it is needed."""

    def _each(self) -> Iterator[Projection]:
        return chain([self.first], self.others())

    @cached_property
    def _leading(self) -> list[Projection]:
        taken: list[Projection] = []
        for one in self._each():
            taken.append(one)
            if sum(len(one.error) for one in taken) >= _FITTED_TO:
                break
        return taken

    def accepts(self, change: Change) -> bool:
        return self.first.accepts(change)

    @cached_property
    def error(self) -> Tensor:
        return torch.cat([one.error for one in self._leading])

    def residual(self, change: Change) -> Tensor:
        return torch.cat([one.residual(change) for one in self._leading])

    def least_fall(self, change: Change) -> float:
        return 0

    def remainder(self, change: Change) -> Remainder | None:
        """A fault that explains only a little of the error must leave no more than rounding does."""
        lean = self.lean(change)
        is_there = (lean.along > POOLED.sigmas and lean.nearer > _NEARER) or self._is_decisive(lean)
        if not (is_there and (lean.fall > IMPROVEMENT or lean.left < IMPROVEMENT)):
            return None
        return next(filter(None, (one.left_within_bounds(change) for one in self._leading[:2])), None)

    def _is_decisive(self, lean: Lean) -> bool:
        """Whether the fault cuts the error so far that it needs no more steps.

        With n steps, `Lean.along` cannot pass the square root of n, so a short output would never reach its bound.
        A model with experts must still lean a little, since copying one flip of a router can cut the error as far.
        """
        has_enough = len(self.error) >= ENOUGH and sum(len(one.steps.unique()) for one in self._leading) > 1
        is_steady = lean.along > POOLED.against or not self.first.case.reference.shape.chooses
        return lean.fall > PROJECTION.decisive and has_enough and is_steady

    def lean(self, change: Change, whole: bool = False) -> Lean:
        """It takes one request after another, and stops once the answer is plain.

        With `whole` it covers the same steps for any change, so that rivals can be compared.
        """
        parts: list[Tensor] = []
        seen: set[int] = set()
        lean = Lean(0.0, 0.0, math.inf, 1.0)
        for one in filter(lambda one: one.accepts(change), self._each()):
            ids, tokens = one.case.request.ids, one.case.live.tokens or ()
            starts = [hash((ids, tokens[: step + 1])) for step in one.steps.unique().tolist()]
            parts.append(_by_step(one, change)[:, [start not in seen for start in starts]])  # rollouts may begin alike
            seen.update(starts)
            lean = _lean(parts, one.case.reference.shape.chooses)
            is_plain = lean.nearer < -POOLED.against or min(lean.along, lean.nearer) > 2 * POOLED.sigmas
            if (len(seen) >= _MOST_STEPS // 4 if whole else is_plain) or len(seen) >= _MOST_STEPS:
                break
        return lean


def _lean(parts: Sequence[Tensor], experts: bool) -> Lean:
    """`parts` has the rows of `_by_step` for each request."""
    sizes, (before, after, floor, overlap, own) = [part.shape[1] for part in parts], torch.cat(list(parts), 1)
    fall = float(before.mean() / after.mean().clamp(min=1e-30))
    along = _sigmas(overlap - own if experts or _sigmas(own, sizes) > POOLED.against else overlap, sizes)
    if experts and len(parts) < (2 if fall > IMPROVEMENT else _LEAST_WITH_EXPERTS):
        along = 0.0
    return Lean(along, _sigmas((before - after).clamp(-_CAP, _CAP), sizes), float(after.mean() / floor.mean()), fall)


def _by_step(one: Projection, change: Change) -> Tensor:
    """For each step, in units of its floor: live's error without and with the change, the floor's error, and how far
    live's error and the floor's go along the change's effect. `[5, steps]`."""
    measured, (known, at) = one.case.judgement.steps, one.steps.unique(return_inverse=True)
    assert measured
    floors = measured.floor.clamp(min=measured.floor.median() / 3)[
        [measured.index.index(step) for step in known.tolist()]
    ]
    units = floors * torch.tensor([one.weight(step) for step in known.tolist()]) * at.bincount().sqrt()
    effect = one.error - one.residual(change)

    def summed(values: Tensor) -> Tensor:
        return torch.zeros(len(known), dtype=torch.float64).index_add(0, at, values).div(units.square())

    sizes = [summed(error.square()).sqrt() for error in (one.error, one.error - effect, one.floor_error)]
    overlaps = [summed(error * effect) for error in (one.error, one.floor_error)]
    roots = [(overlap.sign() * overlap.abs().sqrt()).clamp(-_CAP, _CAP) for overlap in overlaps]
    return torch.stack([*sizes, *roots])


def _sigmas(values: Tensor, sizes: list[int]) -> float:
    """The sum over its standard error. A request's steps share its prompt's rounding, so requests may vary more."""
    by_request = torch.stack([part.sum() for part in (values - values.mean()).split(sizes)])
    spread = max(float(values.norm()), float(by_request.norm()) * (len(sizes) / max(1, len(sizes) - 1)) ** 0.5)
    return float(values.sum()) / spread if spread and len(values) >= _LEAST_STEPS else 0.0
