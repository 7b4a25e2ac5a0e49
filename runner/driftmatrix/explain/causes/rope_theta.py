"""Another RoPE base or scaling."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from driftmatrix.explain.causes.angles import as_points, suspect_rope, turned, turning, turning_or_storing
from driftmatrix.explain.clues import Clues
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.fitting import Setting, differs, minimise, roundest
from driftmatrix.explain.hypothesis import Family, Hypothesis, Proposal
from driftmatrix.models.change import Change
from driftmatrix.models.edits import Angles
from driftmatrix.models.traits import Rope, rope_of
from driftmatrix.statement import state

_Table = tuple[str, Tensor, dict[str, float]]
"""The kind of fit, its frequencies, and what was fitted."""
_SAME = 1e-3
"""A base or a factor within this share of the model's is the model's."""


def hypotheses(clues: Clues) -> Iterator[Proposal]:
    span, rope = clues.span, suspect_rope(clues)
    if not span:
        if rope:
            yield Family(partial(_scaled, rope), Setting(1.0, (1.02, 2, 4, 8), power=-1, least_change=_SAME))
            yield from _rebased(rope)
        yield from _at_the_switch(clues)
    elif rope and len(span.ids) > 1:
        for (kind, table, fitted), gain in product(_tables(span, rope), dict.fromkeys([rope.gain, 1.0])):
            found = state(kind, **fitted, no_gain=gain != rope.gain)
            yield from turning_or_storing(clues, rope, "rope_theta", found, _angles(table), gain)


def _angles(table: Tensor) -> Angles:
    return lambda positions: positions[..., None] * table


def _scaled(rope: Rope, factor: float) -> Hypothesis:
    """A scaling that the model's config has no key for. `settings.py` has the model's own base and scaling."""
    found = state("rope_theta.scaling", scaling=factor, no_gain=False)
    return turning(rope, "rope_theta", found, _angles(rope.frequencies.double() / factor))


def _rebased(rope: Rope) -> Iterator[Family]:
    """Another base under the model's own scaling. In the config, another base would move that scaling too."""
    own = rope.frequencies.double()
    exponents = torch.arange(len(own)).double() / len(own)

    def member(base: float) -> Hypothesis:
        found = state("rope_theta.base", base=base, model_base=rope.base, unscaled=False, no_gain=False)
        return turning(rope, "rope_theta", found, _angles(own * (rope.base / base) ** exponents))

    if not torch.allclose(rope.base**-exponents, own, rtol=1e-4, atol=0):
        starts = tuple(rope.base * factor for factor in (0.8, 0.1, 0.01, 0.3, 2, 10))
        yield Family(member, Setting(rope.base, starts, power=-0.1, least_change=0.01))


def _at_the_switch(clues: Clues) -> Iterator[Hypothesis]:
    """The ways to get a sequence wrong that is so long that RoPE switches its frequencies."""
    shape, rope = clues.model.shape, rope_of(clues.model)
    if shape.switch and rope and shape.is_switched(clues.length):
        found = state("rope_theta.unswitched", length=shape.switch.length)
        yield turning(rope, "rope_theta", found, _angles(rope.frequencies))
    if shape.switch and clues.case.recomputes:
        yield Hypothesis(
            "rope_theta", state("rope_theta.old_keys", length=shape.switch.length), Change(decoder_only=True)
        )


def _measured(span: Span, rope: Rope) -> tuple[Tensor, Tensor]:
    """The frequency that each pair of live's K turns at, and how much each estimate counts."""
    live, truth = (as_points(key, len(rope.frequencies)) for key in span.pair(*span.off[0]))
    apart = (live * truth.conj()).sum(0)
    apart[list(span.strays)] = 0
    weight, positions = apart.abs(), span.positions[:, None].double()
    extra = (apart[1:] * apart[:-1].conj()).sum(0).angle()  # rough, but no turn is lost between neighbours

    def left() -> Tensor:
        return apart * torch.polar(torch.ones_like(weight), -positions * extra)

    centred = positions - (weight * positions).sum(0) / weight.sum(0)
    for lever, phase in [(centred, True)] * 2 + [(positions, False)] * 2:  # the slope alone, then through zero
        residual = (left() * left().sum(0).conj() if phase else left()).angle()
        extra = extra + ((weight * lever * residual).sum(0) / (weight * lever**2).sum(0)).nan_to_num()
    return rope.frequencies.double() + extra, (weight * positions**2).sum(0)


def _tables(span: Span, rope: Rope) -> Iterator[_Table]:
    """The tables that fit the rate at which the error of K's angles grows with position, the simplest first."""
    measured, weight = _measured(span, rope)
    exponents = -torch.arange(len(measured)).double() / len(measured)
    own = rope.frequencies.double()
    scaling = own / rope.base**exponents
    scaled = bool((scaling - 1).abs().max() > 1e-4)
    live, truth = span.pair(*span.off[0])

    def misfit(table: Tensor) -> float:
        return float((weight * (table - measured) ** 2).sum())

    def fitted(table: Callable[[float], Tensor], value: float) -> float:
        return roundest(
            value, lambda x: float((live - turned(truth, span.positions[:, None] * (table(x) - own))).norm())
        )

    def base_for(shape: Tensor | float) -> float:
        best = minimise(lambda base: misfit(base**exponents * shape), 2, 1e10, 60)
        return fitted(lambda base: base**exponents * shape, best)

    def rebased(shape: Tensor | float, unscaled: bool) -> Iterator[_Table]:
        if differs(base := base_for(shape), rope.base, _SAME):
            yield (
                "rope_theta.base",
                base**exponents * shape,
                {"base": base, "model_base": rope.base, "unscaled": unscaled},
            )

    if scaled:
        yield "rope_theta.table", rope.base**exponents, {}
        yield from rebased(scaling, False)
    yield from rebased(1.0, scaled)
    factor = fitted(
        lambda x: rope.base**exponents / x, minimise(lambda x: misfit(rope.base**exponents / x), 1, 1e3, 50)
    )
    is_own = bool(((scaling * factor - 1).abs() <= _SAME).all())
    if 1 + _SAME < factor < 999 and not is_own:  # at the limits, RoPE was applied twice or not at all
        yield "rope_theta.scaling", rope.base**exponents / factor, {"scaling": factor}
