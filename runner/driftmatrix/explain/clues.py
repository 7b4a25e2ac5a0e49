"""What a cause is given, to propose its hypotheses from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.fitting import differs, fitted
from driftmatrix.explain.hypothesis import Evidence, Family, Hypothesis
from driftmatrix.explain.places import Place, places_in_every_layer
from driftmatrix.models.change import Change
from driftmatrix.models.model import Model
from driftmatrix.models.sites import NoLayoutError
from driftmatrix.models.traits import Kind

PIECES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
"""The usual sizes of the pieces that a prompt is prefilled in, in tokens."""


class Effort(IntEnum):
    """How much a search may try. Most hypotheses cost a pass of the oracle each."""

    EVERY_REQUEST = 0
    """The output of any request that drifts."""
    SLIGHT = 1
    """The output of a cell's worst request, for the faults that can stay under the bounds."""
    FINE = 2
    """The same where live may compute more finely than it is judged, so that still smaller faults can show."""
    POINTED = 3
    """The same under the bounds, where the error stands out or points to a module."""
    DRIFT = 4
    """The same if it is over a bound, or the cache of any request that does."""
    GROSS = 5
    """An output that is far off, or a module that the cache convicts."""
    ACTIVATIONS = 6
    """A module that activations convict."""
    ONE_SUSPECT = 7
    """The same, where only one suspect has weights."""


@dataclass(frozen=True)
class Clues:
    case: Case
    evidence: Evidence
    effort: Effort
    places: Sequence[Place] = ()
    """The modules that may be blamed."""
    share: float = 1.0
    """Live's error at a convicted module, as a share of the values."""
    dtype: torch.dtype | None = None
    """What a convicted module computes in."""
    outputs: Callable[[str], tuple[Tensor, Tensor] | None] = lambda _path: None
    """Live's output of the module at a path and the oracle's, `[tokens, channels]`, if that is where live is wrong."""
    failures: list[str] = field(default_factory=list)
    """What went wrong in the search."""
    brief: Callable[[Change], float] | None = None
    """A cheap estimate of the share of live's error that a change would leave, where the evidence has one."""

    @property
    def model(self) -> Model:
        return self.case.models[0]

    @property
    def span(self) -> Span | None:
        """The part of the cache that is wrong, if that is the evidence. Many a fault's numbers can be read from it."""
        return self.evidence if isinstance(self.evidence, Span) else None

    @property
    def prompt(self) -> int:
        return len(self.case.request.ids)

    @property
    def length(self) -> int:
        """How many tokens the model has read by its last step."""
        return self.prompt + len((self.case.live.tokens or ())[:-1])

    @property
    def widths(self) -> list[int]:
        """The sizes of piece that live may have."""
        cell = self.case.cell
        return [width for width in dict.fromkeys([cell.width, *cell.probe_widths, cell.block_size, *PIECES]) if width]

    @property
    def every_place(self) -> Sequence[Place]:
        """Each module in every layer; none for a model without a plain list of layers."""
        with suppress(NoLayoutError):
            return self.case.route.session.once("places", lambda: places_in_every_layer(self.case))
        return ()

    def modules(self, *kinds: Kind) -> list[Place]:
        return [place for place in self.places if place.kind in kinds]

    def part(self, place: Place) -> Any:
        return self.model.module.get_submodule(place.path)

    def left_by(self, hypothesis: Hypothesis, briefly: bool = False) -> float:
        """The share of live's error that is left with this fault."""
        if not (hypothesis.change and self.evidence.accepts(hypothesis.change)):
            return 1.0
        if briefly and self.brief:
            return self.brief(hypothesis.change)
        return float(self.evidence.residual(hypothesis.change).norm() / self.evidence.error.norm())

    def fitted(self, family: Family) -> Iterator[Hypothesis]:
        """The member of the family that fits best, if any helps."""
        setting = family.setting

        def residual(value: float) -> Tensor:
            return self.evidence.error if value == setting.own else self.evidence.residual(family.change(value))

        if not self.evidence.accepts(family.change(setting.starts[0])):
            return
        best = fitted(residual, setting, float(self.evidence.error.norm()))
        if best and differs(best, setting.own or 0, setting.least_change):
            # In FP32 the fit also absorbs the bias of an engine's sums, so a round number next to it is tried first.
            near = float(f"{best:.3g}")
            rounder = near != best and differs(near, setting.own or 0, setting.least_change)
            yield from map(family.member, [near, best] if rounder and self.span else [best])
