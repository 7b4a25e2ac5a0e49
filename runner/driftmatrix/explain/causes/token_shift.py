"""The cache moved along the tokens: a position matches another position."""

from collections.abc import Iterator

import torch
from torch import Tensor

from driftmatrix.explain.evidence.cache import Span, side_by_side
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.kv.cache import KV
from driftmatrix.models.change import Change
from driftmatrix.statement import state


def hypotheses(span: Span) -> Iterator[Hypothesis]:
    layer = span.off[-1][0]  # in a late layer, even equal tokens differ
    count = span.shape.sides(layer)[0][0]
    heads = span.slots.off_heads[layer, :, :count]
    live, truth = (
        side_by_side(sides)[heads].transpose(0, 1).flatten(1)
        for sides in zip(span.pair(layer, 0), span.pair(layer, 1), strict=True)
    )
    worst = span.slots.floor[layer, :, :count][heads].amax(-1)
    reach = BOUNDS["slot"] * (worst.square().mean() * live.shape[1]).sqrt()

    def matches(source: Tensor) -> Tensor:
        close: Tensor = (live - truth[source.clamp(0, len(truth) - 1)]).norm(dim=1) < reach
        return close & (source >= 0) & (source < len(truth))

    here = torch.arange(len(live))
    nearest = torch.cat([torch.cdist(rows, truth).argmin(1) for rows in live.split(max(1, 2**22 // len(truth)))])
    moved = matches(nearest) & ~matches(here)
    if not moved.any() or 2 * len(nearest[moved].unique()) < moved.sum():  # one slot repeated is no shift
        return
    shift = int((here - nearest)[moved].mode().values)
    closer = (live - truth.roll(shift, 0)).norm(dim=1) < (live - truth).norm(dim=1)
    shifted = matches(here - shift) & closer
    source = torch.where(shifted, here - shift, nearest)
    if not shifted.any():
        return
    # A shift leaves as many positions without a source as it is long, beside the moved ones. They are not judged,
    # but unless they are all zero they must be fewer than what was seen to move.
    edge = int(shifted.nonzero()[0 if shift > 0 else -1])
    vacated = ~matches(source) & ((edge - here) * (1 if shift > 0 else -1) > 0) & ((edge - here).abs() <= abs(shift))
    if (vacated & live.any(1)).sum() > moved.sum() or (~matches(source) & ~vacated).sum() > span.slack:
        return

    def change(kv: KV, layer: int, side: int) -> Tensor:
        return torch.where(vacated[:, None], span.pair(layer, side)[0], kv[layer][side][:, source])

    moves = {"shift": shift, "positions": span.positions[shifted].tolist(), "others": int((moved & ~shifted).sum())}
    yield Hypothesis("token_shift", state("token_shift", **moves, tensors=span.where()), Change(cache=change))
