"""What the causes that turn K by the wrong angle share."""

from collections.abc import Callable

import torch
from torch import Tensor

from driftmatrix.explain.causes.fit import Left
from driftmatrix.explain.causes.span import Change, Span
from driftmatrix.kv.cache import KV
from driftmatrix.models.alteration import Alteration, Rope, rope_of

Angles = Callable[[Tensor], Tensor]


def suspect_rope(span: Span) -> Rope | None:
    """The model's RoPE, if the error starts in K alone, and the sequence is too short to switch its frequencies."""
    layer, side = span.off[0]
    if span.shape.is_switched(span.start + len(span.ids)):
        return None
    return rope_of(span.oracle.model) if side == 0 and (layer, 1) not in span.off and not span.shape.latent else None


def as_points(key: Tensor, pairs: int) -> Tensor:
    return torch.complex(key[..., :pairs].double(), key[..., pairs : 2 * pairs].double())


def turned(key: Tensor, angles: Tensor, gain: float = 1.0) -> Tensor:
    """K rotated by RoPE. `angles` is `[tokens, pairs]`."""
    pairs = angles.shape[1]
    points = as_points(key, pairs) * torch.polar(torch.full_like(angles, gain), angles)
    return torch.cat([points.real, points.imag, key[..., 2 * pairs :].double()], dim=-1).to(key.dtype)


def true_angles(span: Span, rope: Rope) -> Tensor:
    return span.positions[:, None].double() * rope.frequencies.double()


def retuned(span: Span, rope: Rope, angles: Angles, gain: float | None = None) -> Change:
    extra, factor = angles(span.positions).double() - true_angles(span, rope), (gain or rope.gain) / rope.gain
    return lambda kv, layer, side: kv[layer][side] if side else turned(kv[layer][side], extra, factor)


def first_layer_fits(span: Span, change: Change) -> bool:
    layer = span.off[0][0]

    def changed(kv: KV) -> KV:
        return [(change(kv, layer, 0), kv[layer][1])]

    return not span.is_wrong(span.errors([span.live[layer]], changed(span.oracle.kv), changed(span.floor.kv), layer))


def try_angles(span: Span, rope: Rope, angles: Angles, gain: float | None = None) -> Left | None:
    """Either only the stored K has these angles, or the model computed with them."""
    change = retuned(span, rope, angles, gain)
    if not first_layer_fits(span, change):
        return None
    left = span.applied(change)
    return span.rerun(Alteration(angles=angles, rope_gain=gain)) if left is None else left
