"""A guess at what live does wrong, and the one test that it must pass before it is named.

A hypothesis is a change to the reference. It is confirmed if, with that change, live's error falls, and what is left is
within the bounds of rounding. It knows nothing of what live showed: that is the evidence's part.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from statistics import median
from typing import Protocol

import torch
from torch import Tensor

from driftmatrix.explain.fitting import Setting
from driftmatrix.judge.bounds import PROJECTION
from driftmatrix.models.change import Change
from driftmatrix.statement import Statement
from driftmatrix.verdict import Stage

_AS_GOOD = 1.1
"""Faults that leave errors within this factor of each other fit equally well."""


@dataclass(frozen=True)
class Remainder:
    """The error that is left once a fault is allowed for."""

    ratio: float
    """Its size, in times the floor."""
    strays: tuple[int, ...] = ()
    """A few positions that are still wrong, and are not in `ratio`."""
    states: tuple[str, ...] = ()
    """The wrong states that the fault explains."""
    every_layer: bool = False
    """Later tensors are right only with the same fault in every layer."""


@dataclass(frozen=True, eq=False)
class Hypothesis:
    cause: str
    found: Statement | Callable[[Remainder], Statement | None]
    """What a finding says of it. A function is called only once it fits, and may still withdraw it with None."""
    change: Change | None
    """None for a fault that is known on sight and leaves nothing to compare, such as infinity."""
    module: str | None = None
    """The path of the module that it blames, if any. `*` stands for every layer."""
    key: str | None = None
    """The key of the config that it blames, if any."""
    layers: Statement | None = None
    """The kind of layer that it is confined to, if any."""
    stage: Stage | None = None
    """The stage that it lies in, if that comes before the language model."""

    @property
    def subject(self) -> Hashable:
        """Hypotheses with the same subject blame the same thing."""
        return (self.module, self.key) if self.module or self.key else self.cause


@dataclass(frozen=True, eq=False)
class Family:
    """Hypotheses that differ in one positive number, which is to be fitted."""

    member: Callable[[float], Hypothesis]
    setting: Setting

    def __post_init__(self) -> None:
        object.__setattr__(self, "member", cache(self.member))  # evidence knows a change by its identity

    def change(self, value: float) -> Change:
        made = self.member(value).change
        assert made
        return made


Proposal = Hypothesis | Family


class Evidence(Protocol):
    """What live showed that is wrong: a part of its cache, its states, its output, or a module's output."""

    def accepts(self, change: Change) -> bool:
        """Whether this change could show here."""

    @property
    def error(self) -> Tensor:
        """Live's error against the oracle, as a vector."""

    def residual(self, change: Change) -> Tensor:
        """The same against the oracle with this change. It is cheap, and may cover only where the error starts."""

    def least_fall(self, change: Change) -> float:
        """How many times smaller than `error` the residual must be. With 0 it is not computed."""

    def remainder(self, change: Change) -> Remainder | None:
        """All of live's error, with the oracle and the floor both changed; None if that is over a bound."""


@dataclass(frozen=True)
class Fit:
    """A hypothesis that is confirmed."""

    hypothesis: Hypothesis
    found: Statement
    remainder: Remainder | None = None
    fall: float = math.inf
    """How many times smaller live's error is with the fault, where that was measured."""

    @property
    def cause(self) -> str:
        return self.hypothesis.cause


def fall_of(change: Change, evidence: Evidence) -> float:
    return float(evidence.error.norm() / evidence.residual(change).norm().clamp(min=1e-30))


def size_of(change: Change, evidence: Evidence) -> float:
    """The size of the change's effect, as a share of live's error."""
    return float((evidence.error - evidence.residual(change)).norm() / evidence.error.norm())


def resemblance(change: Change, *evidence: Evidence) -> float:
    """The cosine between live's error and the change's effect."""
    error = torch.cat([one.error for one in evidence])
    effect = error - torch.cat([one.residual(change) for one in evidence])
    return float(effect @ error / (effect.norm() * error.norm()).clamp(min=1e-300))


def resembles(change: Change, *evidence: Evidence) -> bool:
    """Whether live's error has the direction and the size of the change's effect, though it may not fall with it."""
    sizes = [size_of(change, one) for one in evidence]
    return 1 / 2 < median(sizes) < 2 and resemblance(change, *evidence) >= PROJECTION.resemblance


def confirm(hypothesis: Hypothesis, evidence: Evidence) -> Fit | None:
    """A broken model may have a wide floor of its own, so a pass is not enough: the error itself has to fall."""
    change, found = hypothesis.change, hypothesis.found
    if change is None:
        assert isinstance(found, Statement)
        return Fit(hypothesis, found)
    if not evidence.accepts(change):
        return None
    least = evidence.least_fall(change)
    fall = fall_of(change, evidence) if least else math.inf
    if not fall >= least or not (remainder := evidence.remainder(change)):
        return None
    said = found if isinstance(found, Statement) else found(remainder)
    return Fit(hypothesis, said, remainder, fall) if said else None


def equally_best(fits: list[Fit], left: Callable[[Fit], float], within: float = _AS_GOOD) -> list[Fit]:
    """Those that leave about the least error, in the order given, which is that of the catalogue."""
    least = min(map(left, fits), default=0)
    return [fit for fit in fits if left(fit) <= within * least]
