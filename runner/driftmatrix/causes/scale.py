"""A scale left out or applied twice: one factor for each tensor or head."""

from functools import cache

import torch
from torch import Tensor

from driftmatrix.causes.fit import Fit, confirmed
from driftmatrix.causes.span import Span

IN_STORAGE = True


def in_cache(span: Span) -> Fit | None:
    @cache
    def factors(layer: int, side: int) -> Tensor:
        live, truth = (tensor.double() for tensor in span.pair(layer, side))
        fitted = (live * truth).sum((1, 2), keepdim=True) / truth.square().sum((1, 2), keepdim=True)
        return torch.where(fitted > 0, fitted, 1)  # no scale is negative or zero

    ratio = span.applied(lambda kv, layer, side: kv[layer][side] * factors(layer, side).to(kv[layer][side].dtype))
    if ratio is None:
        return None
    found = torch.cat([factors(*tensor).flatten()[span.slots.off_heads[tensor]] for tensor in span.off])
    low, high = float(found.min()), float(found.max())
    size = f"{float(found.median()):.4g}" if high - low < 0.1 * abs(high - 1) else f"{low:.4g} to {high:.4g}, by head"
    return confirmed(ratio, f"values are scaled by {size} in {span.where()}", "with that scale")
