"""A scale left out or applied twice: one factor for each tensor or head."""

from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.fitting import differs
from driftmatrix.explain.hypothesis import Hypothesis, Remainder
from driftmatrix.models.change import Change
from driftmatrix.statement import Statement, state


def hypotheses(span: Span) -> Iterator[Hypothesis]:
    @cache
    def factors(layer: int, side: int) -> Tensor:
        live, truth = (tensor.double() for tensor in span.pair(layer, side))
        fitted = (live * truth).sum((1, 2), keepdim=True) / truth.square().sum((1, 2), keepdim=True)
        if span.slack:  # rows that are wrong in another way must not pull it
            fitted = ((live * truth).sum(2, keepdim=True) / truth.square().sum(2, keepdim=True)).median(1, True).values
        return torch.where(fitted > 0, fitted, 1)  # no scale is negative or zero

    def found(_left: Remainder) -> Statement | None:
        each = torch.cat([factors(*tensor).flatten()[span.off_heads(*tensor)] for tensor in span.off])
        low, high = float(each.min()), float(each.max())
        if not (differs(low, 1, 5e-4) or differs(high, 1, 5e-4)):
            return None
        return state("scale", factor=float(each.median()), low=low, high=high, tensors=span.where())

    change = Change(cache=lambda kv, layer, side: kv[layer][side] * factors(layer, side).to(kv[layer][side].dtype))
    yield Hypothesis("scale", found, change)
