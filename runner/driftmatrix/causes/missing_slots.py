"""Zeros in a region, and the rest right."""

import torch
from torch import Tensor

from driftmatrix.causes.fit import Fit, confirmed, listed
from driftmatrix.causes.span import Span

IN_STORAGE = True


def in_cache(span: Span) -> Fit | None:
    def blank(layer: int, side: int) -> Tensor:
        return (span.live[layer][side].float() == 0).all(-1)

    def filled(layer: int, side: int) -> Tensor:
        live, truth = span.pair(layer, side)
        return torch.where(blank(layer, side)[..., None], truth, live)

    ratio = span.undone(filled)
    if ratio is None:
        return None
    blanks = torch.stack([blank(*tensor) for tensor in span.off])
    heads = listed("head", blanks.any(0).any(1).nonzero().flatten().tolist(), blanks.shape[1])
    positions = listed("position", span.positions[blanks.any(0).any(0)].tolist(), blanks.shape[2])
    return confirmed(ratio, f"zeros in {span.where()}, {heads}, {positions}", "outside them")
