"""Heads permuted or duplicated: a head matches another head."""

from collections.abc import Iterator
from functools import cache

import torch

from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis, Remainder
from driftmatrix.models.change import Change
from driftmatrix.statement import Statement, state


def hypotheses(span: Span) -> Iterator[Hypothesis]:
    @cache
    def order(layer: int, side: int) -> list[int]:
        live, truth = span.pair(layer, side)
        return torch.cdist(live.flatten(1), truth.flatten(1)).argmin(1).tolist()

    def found(_left: Remainder) -> Statement:
        varies = len({tuple(order(*tensor)) for tensor in span.off}) > 1
        return state("head_order", order=order(*span.off[0]), varies=varies, tensors=span.where())

    yield Hypothesis("head_order", found, Change(cache=lambda kv, layer, side: kv[layer][side][order(layer, side)]))
