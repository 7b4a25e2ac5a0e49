"""KV stored in 8 bits or fewer."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product

import torch
from torch import Tensor

from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis, Remainder
from driftmatrix.models.change import Change
from driftmatrix.models.grids import Grid
from driftmatrix.statement import Statement, state

_COARSEST = 0.3
"""Relative RMS. Four bits cost up to about 0.2; any values at all lie on some grid that costs more."""

_Snap = Callable[[Tensor, Tensor], Tensor | None]
"""Takes live's values and others, and returns the others rounded to live's grid; None if live has no such grid."""


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    yield from _seen(clues.span) if clues.span else _usual(clues)


def _usual(clues: Clues) -> Iterator[Hypothesis]:
    """The grids that engines use, in the prefill and the decoder, or in the decoder alone."""
    shape, slight = clues.model.shape, ("FP8 e4m3", None, False)
    if shape.attending and not clues.case.reference.weights.claim.kv:  # one that is declared is no fault
        yield _stored(*slight)
    if shape.attending and clues.effort >= Effort.DRIFT and not clues.case.reference.weights.claim.kv:
        dim = math.gcd(*(size for layer in shape.attending for _, size in shape.sides(layer)))
        grids = [("FP8 e4m3", None), ("FP8 e5m2", None), ("INT8", dim), ("INT4", dim), ("UINT4", dim)]
        grids += [("INT8", 32), ("Q4_0", 32)] if dim % 32 == 0 else []
        yield from (_stored(*grid, later) for grid in grids for later in (False, True) if (*grid, later) != slight)


def _stored(name: str, group: int | None, decoder_only: bool) -> Hypothesis:
    change = Change(stored=_rounding(name, group), decoder_only=decoder_only, rounds=True)
    return Hypothesis("kv_quantized", state("kv_quantized.logprobs", grid=name, group=group), change)


@cache
def _rounding(name: str, group: int | None) -> Callable[[Tensor], Tensor]:
    return lambda values: Grid.named(name, group).rounded(values).to(values.dtype)


def _seen(span: Span) -> Iterator[Hypothesis]:
    """The values lie on a coarse grid, each at the point nearest to the true one."""

    def found(grid: str | None, group: str | int | None, snap: _Snap, _left: Remainder) -> Statement:
        return state(
            "kv_quantized", grid=grid or _plain_fp8(span), group=group, tensors=span.where(_on_grid(span, snap))
        )

    for grid, group, snap in _grids(math.gcd(*(span.shape.sides(layer)[side][1] for layer, side in span.off))):
        yield Hypothesis(
            "kv_quantized", partial(found, grid, group, snap), span.undoing(partial(_unrounded, span, snap))
        )


def _plain_fp8(span: Span) -> str | None:
    """The FP8 format that holds every wrong value exactly. The coarser is tried first, as the other holds it too."""
    wrong = [span.pair(layer, side)[0] for layer, side in span.off]
    for name, dtype in (("FP8 e5m2", torch.float8_e5m2), ("FP8 e4m3", torch.float8_e4m3fn)):
        if all(torch.equal(live.to(dtype).to(live.dtype), live) for live in wrong):
            return name
    return None


def _on_grid(span: Span, snap: _Snap) -> Iterator[tuple[int, int]]:
    """The layers and sides whose values lie on the grid.

    A fine grid passes the bound only where the floor is low, but shows everywhere.
    """
    for layer, side in product(span.shape.attending, (0, 1)):
        live, truth = span.pair(layer, side)
        nearest = snap(live, truth)
        if nearest is not None and not torch.equal(nearest, truth):
            yield layer, side


def _unrounded(span: Span, snap: _Snap, layer: int, side: int) -> Tensor:
    """The truth, plus whatever part of live's error is more than the nearest point of the grid has."""
    live, truth = span.pair(layer, side)
    nearest = snap(live, truth)
    if nearest is None or (nearest - truth).norm() > _COARSEST * truth.norm():
        return live
    return truth + ((live - truth).abs() - (nearest - truth).abs()).clamp(min=0)


def _grids(dim: int) -> Iterator[tuple[str | None, str | int | None, _Snap]]:
    """The grids to try: each one's type, what shares a scale in it, and how to round to it.

    The first is any fixed grid.
    """
    yield None, None, _fixed
    groups: list[str | int] = [
        "head",
        "channel",
        "token",
        *(size for size in (32, 16) if size < dim and dim % size == 0),
    ]
    for group, grid in product(groups, ("INT8", "UINT8", "FP8 e4m3", "INT4", "UINT4")):
        yield grid.removesuffix(" e4m3"), group, partial(_scaled, grid, group)


def _fixed(live: Tensor, other: Tensor) -> Tensor | None:
    heads = []
    for ours, theirs in zip(live, other, strict=True):
        grid = ours.unique()
        coarse = 8 <= len(grid) <= min(256, len(theirs.bfloat16().unique()) / 1.5)
        heads.append(grid[torch.bucketize(theirs.contiguous(), (grid[1:] + grid[:-1]) / 2)] if coarse else theirs)
    return torch.stack(heads)


def _scaled(name: str, group: str | int, live: Tensor, other: Tensor) -> Tensor | None:
    """A scale that follows the data is read back from live's own extremes in each group."""
    axes = {"channel": (0, 2, 1), "token": (1, 0, 2)}.get(str(group), (0, 1, 2))  # each is its own inverse
    grid = Grid.named(name, group if isinstance(group, int) else "tensor" if group == "token" else "row")
    ours, theirs = live.permute(axes), other.permute(axes)
    snapped, nearest = (grid.rounded(values, like=ours, dtype=live.dtype) for values in (ours, theirs))
    # Storing the grid in BF16 blurs it, but live must still be far closer to it than values that never met it.
    return None if (snapped - ours).norm() > 0.6 * (nearest - theirs).norm() else nearest.permute(axes)
