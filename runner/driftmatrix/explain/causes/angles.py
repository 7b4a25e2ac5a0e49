"""What the causes that turn K by the wrong angle share."""

from collections.abc import Iterator

import torch
from torch import Tensor

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.kv.cache import KV
from driftmatrix.models.change import CacheChange, Change
from driftmatrix.models.edits import Angles, with_angles
from driftmatrix.models.traits import Rope, rope_of
from driftmatrix.statement import Statement


def suspect_rope(clues: Clues) -> Rope | None:
    """The model's RoPE, unless it switches its frequencies here, or a cache's error does not start in K alone."""
    span, shape = clues.span, clues.model.shape
    if shape.is_switched(span.start + len(span.ids) if span else clues.length):
        return None
    if span and (span.off[0][1] or (span.off[0][0], 1) in span.off or shape.latent):
        return None
    return rope_of(clues.model)


def as_points(key: Tensor, pairs: int) -> Tensor:
    return torch.complex(key[..., :pairs].double(), key[..., pairs : 2 * pairs].double())


def turned(key: Tensor, angles: Tensor, gain: float = 1.0) -> Tensor:
    """K rotated by RoPE. `angles` is `[tokens, pairs]`."""
    pairs = angles.shape[1]
    points = as_points(key, pairs) * torch.polar(torch.full_like(angles, gain), angles)
    return torch.cat([points.real, points.imag, key[..., 2 * pairs :].double()], dim=-1).to(key.dtype)


def true_angles(span: Span, rope: Rope) -> Tensor:
    return span.positions[:, None].double() * rope.frequencies.double()


def retuned(span: Span, rope: Rope, angles: Angles, gain: float | None = None) -> CacheChange:
    extra, factor = angles(span.positions).double() - true_angles(span, rope), (gain or rope.gain) / rope.gain
    return lambda kv, layer, side: kv[layer][side] if side else turned(kv[layer][side], extra, factor)


def first_layer_fits(span: Span, change: CacheChange) -> bool:
    layer = span.off[0][0]

    def changed(kv: KV) -> KV:
        return [(change(kv, layer, 0), kv[layer][1])]

    return not span.is_wrong(span.errors([span.live[layer]], changed(span.oracle.kv), changed(span.floor.kv), layer))


def turning(rope: Rope, cause: str, found: Statement, angles: Angles, gain: float | None = None) -> Hypothesis:
    return Hypothesis(cause, found, Change(with_angles(angles, gain), (rope.path,), far=True))


def turning_or_storing(
    clues: Clues, rope: Rope, cause: str, found: Statement, angles: Angles, gain: float | None = None
) -> Iterator[Hypothesis]:
    """Either only the stored K has these angles, which a cache can show, or the model computed with them."""
    if span := clues.span:
        if not first_layer_fits(span, stored := retuned(span, rope, angles, gain)):
            return
        yield Hypothesis(cause, found, Change(cache=stored))
    yield turning(rope, cause, found, angles, gain)
