"""One matrix, or all of them, rounded to 8 bits or fewer."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import product

import torch

from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis, resemblance, size_of
from driftmatrix.judge.bounds import IMPROVEMENT
from driftmatrix.models.change import Change
from driftmatrix.models.edits import with_grid, with_weight
from driftmatrix.models.grids import Grid, Group, Rule
from driftmatrix.models.quantized.emulation import WeightGrid
from driftmatrix.models.traits import weight_of
from driftmatrix.reference.weight_grid import closest_grid
from driftmatrix.statement import state

_MOST_AT_8_BITS = 0.15
"""The most error that 8 bits give, as a share of the module's output."""
_RULES: tuple[Rule, ...] = ("peak", "span", "signed", "range", "zero_point")
_FP8 = torch.float8_e4m3fn
_USUAL = (
    [WeightGrid(8, "row", rule) for rule in ("peak", "span", "zero_point")]
    + [WeightGrid(8, 32), WeightGrid(8, "tensor"), WeightGrid(8, 128, "span")],
    [WeightGrid(_FP8, group) for group in ("row", "tensor", "block")],
    [WeightGrid(5, 32, rule) for rule in ("signed", "range")],
    [WeightGrid(4, group, rule) for group in (32, 128, 64, "row") for rule in _RULES],
)
"""The grids that engines round a whole model to as they load it, in families that each cost about the same error."""
_SMALLEST, _LARGEST = 1 / 5, 2
"""A family is tried if the error of its first grid, which is one of its finest, is so many times live's."""
_ALIKE, _NEAR = 0.4, 0.6
"""Cosines of a grid's effect with live's error. A family's best is refined from the first on, and at the second the
rest of the family is not tried."""


def in_one_matrix(clues: Clues) -> Iterator[Hypothesis]:
    """Which way a weight rounds can depend on the dtype that the scale was computed in, so 16 bits are tried too."""
    thorough = clues.effort == Effort.ONE_SUSPECT
    names = ["INT8", "INT4", "FP8 e4m3", *["UINT4", "Q4_0", "UINT8"] * thorough]
    for place in clues.modules("linear"):
        inputs = weight_of(clues.model, place.path).shape[1]
        groups: list[Group] = ["row", "tensor", *(size for size in (32, 64, 128) if inputs % size == 0)]
        for name, group in [("FP8 e4m3", None), *product(names, groups)]:
            if clues.share <= (_MOST_AT_8_BITS if "8" in name else 1):
                for dtype in (torch.float32, *[torch.bfloat16] * thorough):
                    rounded = with_weight(partial(Grid.named(name, group).rounded, dtype=dtype))
                    yield place.edited("weight_quantized", state("weight_quantized", grid=name, group=group), rounded)


def in_every_matrix(clues: Clues) -> Iterator[Hypothesis]:
    reference, evidence, span = clues.case.reference, clues.evidence, clues.span
    if reference.weights.claim.weights or (span and not _in_both_projections(span)):
        return
    stored = reference.weights.stored(reference.cell.reference_device)

    @cache
    def change(grid: WeightGrid) -> Change:
        return Change(with_grid(grid, stored), ("",), rounds=True)

    if not evidence.accepts(change(_USUAL[0][0])):
        return
    likeness = cache(lambda grid: resemblance(change(grid), evidence))
    for family in _USUAL if clues.effort >= Effort.DRIFT else [_USUAL[0][:2]]:
        size = size_of(change(family[0]), evidence)
        if size > _LARGEST:
            return  # and each later family is coarser
        if size < _SMALLEST:
            continue
        start = next((grid for grid in family if likeness(grid) > _NEAR), None) or max(family, key=likeness)
        if likeness(start) > _ALIKE:
            grid = closest_grid(start, lambda one: -likeness(one))
            name = f"INT{grid.levels}" if isinstance(grid.levels, int) else "FP8"
            found = state("weight_quantized.all", grid=name, group=grid.group, declared=grid.key)
            yield Hypothesis("weight_quantized", found, change(grid))


def _in_both_projections(span: Span) -> bool:
    """Whether the first layer's K and V both stand out. One matrix alone would change only one of them."""
    first = span.shape.attending[0]
    return span.off[0][0] == first and bool((span.slots.by_head()[first].amax(-1) > IMPROVEMENT).all())
