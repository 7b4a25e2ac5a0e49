"""Slots that were never written: zeros or NaN in a region, and the rest right."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from driftmatrix.explain.causes.overflow import is_unwritten
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis, Remainder
from driftmatrix.statement import Statement, state


def hypotheses(span: Span) -> Iterator[Hypothesis]:
    if not span.finite and not is_unwritten(span):
        return

    def blank(layer: int, side: int) -> Tensor:
        values = span.live[layer][side].float()
        return ((values == 0) | values.isnan()).all(-1)

    def filled(layer: int, side: int) -> Tensor:
        live, truth = span.pair(layer, side)
        return torch.where(blank(layer, side)[..., None], truth, live)

    def found(_left: Remainder) -> Statement:
        # Where attention read a NaN, later layers have it at later positions too.
        each = [blank(layer, side) for layer, side in span.off if span.finite or layer == span.off[0][0]]
        blanks = pad_sequence(each, batch_first=True)  # layers may differ in their heads
        heads, positions = (
            blanks.any(0).any(1).nonzero().flatten().tolist(),
            span.positions[blanks.any(0).any(0)].tolist(),
        )
        counts = {"head_count": blanks.shape[1], "position_count": blanks.shape[2]}
        return state(
            "missing_slots", nan=not span.finite, tensors=span.where(), heads=heads, positions=positions, **counts
        )

    yield Hypothesis("missing_slots", found, span.undoing(filled))
