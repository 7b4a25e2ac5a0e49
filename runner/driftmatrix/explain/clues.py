"""What a cause is given, to propose its hypotheses from."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.fitting import Setting, differs, fitted
from driftmatrix.explain.hypothesis import Evidence, Hypothesis
from driftmatrix.models.change import Change, Edit
from driftmatrix.models.model import Model
from driftmatrix.models.traits import Kind, kind_of, weight_of
from driftmatrix.statement import Statement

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
    DRIFT = 3
    """The same if it is over a bound, or the cache of any request that does."""
    GROSS = 4
    """An output that is far off, or a module that the cache convicts."""
    ACTIVATIONS = 5
    """A module that activations convict."""
    ONE_SUSPECT = 6
    """The same, where only one suspect has weights."""


@dataclass(frozen=True)
class Place:
    """One module, or the same module in every layer."""

    name: str
    """Its path, with `*` for every layer."""
    paths: tuple[str, ...]
    kind: Kind

    @property
    def path(self) -> str:
        return self.paths[0]

    def edited(self, cause: str, found: Statement, edit: Edit) -> Hypothesis:
        return Hypothesis(cause, found, Change(edit, self.paths), self.name or None)


def place_of(case: Case, *paths: str) -> Place:
    layout, part = case.layout, case.models[0].module.get_submodule(paths[0])
    name = layout.in_layer(paths[0], "*") if paths[1:] else paths[0]
    return Place(name, paths, "attention" if f"{paths[0]}:query" in layout.by_name else kind_of(part))


def places_in_every_layer(case: Case) -> list[Place]:
    """All of the model's modules. Those that have the same role, and weights of the same shape, are one place."""
    alike: defaultdict[object, list[str]] = defaultdict(list)
    for path in dict.fromkeys(one.scope for one in case.layout.operations if one.scope):
        kind = place_of(case, path).kind
        weight = weight_of(case.reference.floor_model(), path) if kind in ("linear", "norm") else None
        alike[case.layout.role(path), kind, None if weight is None else weight.shape].append(path)
    return [place_of(case, *paths) for paths in alike.values()]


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

    def modules(self, *kinds: Kind) -> list[Place]:
        return [place for place in self.places if place.kind in kinds]

    def part(self, place: Place) -> Any:
        return self.model.module.get_submodule(place.path)

    def left_by(self, hypothesis: Hypothesis) -> float:
        """The share of live's error that is left with this fault."""
        if not (hypothesis.change and self.evidence.accepts(hypothesis.change)):
            return 1.0
        return float(self.evidence.residual(hypothesis.change).norm() / self.evidence.error.norm())

    def fitted(self, member: Callable[[float], Hypothesis], setting: Setting) -> Iterator[Hypothesis]:
        """Of hypotheses that differ in one positive number, the one that fits best, if any helps."""

        def change(value: float) -> Change:
            made = member(value).change
            assert made
            return made

        def residual(value: float) -> Tensor:
            return self.evidence.error if value == setting.own else self.evidence.residual(change(value))

        if not self.evidence.accepts(change(setting.starts[0])):
            return
        setting = (
            replace(setting, starts=setting.starts[: 1 if setting.own else 2])
            if self.effort < Effort.DRIFT
            else setting
        )
        best = fitted(residual, setting, float(self.evidence.error.norm()))
        if best and differs(best, setting.own or 0, setting.least_change):
            # In FP32 the fit also absorbs the bias of an engine's sums, so a round number next to it is tried first.
            near = float(f"{best:.3g}")
            rounder = near != best and differs(near, setting.own or 0, setting.least_change)
            yield from map(member, [near, best] if rounder and self.span else [best])
