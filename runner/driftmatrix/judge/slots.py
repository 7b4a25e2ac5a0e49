"""The error of a KV cache, slot by slot. A slot is one layer, K or V, head and position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from driftmatrix.judge.bounds import BOUNDS, MAGNIFIED
from driftmatrix.judge.errors import Errors, Rule, measure
from driftmatrix.judge.ratio import Ratio, extreme, pooled, rms, typical
from driftmatrix.kv.cache import KV
from driftmatrix.kv.shape import SIDES
from driftmatrix.statement import Statement, state

_LEAST = 1e-22
"""The floor of a head that is not there. Its square is not yet zero in FP32."""
_STANDS_OUT = 2.5
"""A token magnifies rounding if its floor is this many times its head's median.

In BF16 on SmolLM2, 28 ordinary tokens reached 2.2, and one that magnifies reached 7.8.
"""


@dataclass(frozen=True)
class Slots(Errors):
    """RMS over `head_dim`, each `[layers, 2, kv_heads, positions]`.

    Where a layer has fewer heads than another, the rest have no size and no error.
    """

    rule = Rule("slot", never_blank=True)
    start: int = 0
    """The position of the first column."""
    layer: int = 0
    """The number of the first layer."""
    sides: tuple[str, str] = SIDES

    @cached_property
    def counted(self) -> Tensor:
        """`error`, with any excess at the prompt's first token discounted.

        As the attention sink it magnifies rounding most, but not yet in layer 0, whose K and V come from the embedding.
        """
        if self.start:
            return self.error
        sink = (slice(0 if self.layer else 1, None), ..., 0)
        counted, first = self.error.clone(), self.error[sink]
        counted[sink] = torch.maximum(first / MAGNIFIED, torch.minimum(first, self.floor[sink]))
        return counted

    def span(self, start: int, stop: int | None) -> "Slots":
        error, floor, size = (part[..., start:stop] for part in self.parts)
        return replace(self, error=error, floor=floor, size=size, start=self.start + start)

    def of_layer(self, index: int) -> "Slots":
        error, floor, size = (part[index : index + 1] for part in self.parts)
        return replace(self, error=error, floor=floor, size=size, layer=self.layer + index)

    def floor_shares(self, robust: bool = False) -> Tensor:
        """`[layers, 2, kv_heads]`: each head's floor as a share of its values. NaN for a head that is all zero."""
        size = typical(self.size, robust)
        return torch.where(size > 0, typical(self.floor, robust) / size, torch.nan)

    def by_head(self, robust: bool = False) -> Tensor:
        return typical(self.counted, robust) / typical(self.floor, robust)

    @cached_property
    def off_heads(self) -> Tensor:
        """`[layers, 2, kv_heads]`: where a slot, or the head as a whole, is over its bound."""
        return self.over.any(-1) | (self.by_head() > BOUNDS["layer"])

    @property
    def off_tensors(self) -> Tensor:
        return self.off_heads.any(-1)

    def ratios(self, robust: bool = False) -> list[Ratio]:
        layer, side, head = _argmax(self.by_head(robust))
        worst = pooled(
            "layer",
            self.counted[layer, side, head],
            self.floor[layer, side, head],
            self.head_place(layer, side, head),
            robust,
        )
        layer, side, head, position = _argmax(self.peaks)
        where = self.slot_place(layer, side, head, position)
        return [worst, extreme("slot", float(self.peaks.max()), self.error.shape[-1], where)]

    def odd_token(self) -> tuple[int, int] | None:
        """The layer and position of the worst slot, if it looks like rounding that the model blew up at an odd token:
        past the first layers, at a position or two, in most heads at once, and small beside the values themselves."""
        layer, side, head, position = _argmax(self.peaks)
        slot = (layer, side, head, position)
        looks_so = (
            layer >= 2
            and self.over.flatten(0, 2).any(0).sum() <= 2
            and self.peaks[layer, :, :, position][self._real(layer)].median() > 1
            and self.error[slot] < self.size[slot] / 2
        )
        return (layer, position) if looks_so else None

    def magnifies(self, layer: int, position: int) -> bool:
        """Whether the floor itself stands out there, in most heads."""
        floor = self.floor[layer][self._real(layer)]
        return bool((floor[..., position] / floor.median(-1).values).median() > _STANDS_OUT)

    def _real(self, layer: int) -> Tensor:
        return self.size[layer].amax(-1) > 0

    def first_off(self) -> tuple[int, int, int, int] | None:
        """The first layer, side, head and position that leave the floor."""
        if not self.off_tensors.any():
            return None
        layer = int(self.off_tensors.any(-1).nonzero()[0])
        off = self.over[layer]
        if not off.any():  # only a head as a whole is over: it starts where a slot first passes that bound
            usual = rms(self.floor[layer])[..., None]
            off = (self.by_head()[layer] > BOUNDS["layer"])[..., None] & (self.error[layer] > BOUNDS["layer"] * usual)
        position, side, head = off.permute(2, 0, 1).nonzero()[0].tolist()
        return layer, side, head, position

    def relative(self, errors: Tensor, side: int, positions: int) -> float:
        """Relative RMS of all K or all V, over the first `positions`."""
        part, whole = (x[:, side, :, :positions].double().norm() for x in (errors, self.size))
        return float(part / whole)

    def head_place(self, layer: int, side: int, head: int) -> Statement:
        return state("where.head", layer=layer, side=self.sides[side], head=head)

    def slot_place(self, layer: int, side: int, head: int, position: int) -> Statement:
        return state("where.slot", layer=layer, side=self.sides[side], head=head, position=position)


def _argmax(values: Tensor) -> list[int]:
    return [int(index) for index in torch.unravel_index(values.argmax(), values.shape)]


def slot_errors(
    live: KV, oracle: KV, reference: KV, dtype: torch.dtype, start: int = 0, layer: int = 0, heads: int = 1
) -> Slots:
    """One layer is in memory at a time. `oracle` may hold only the first layers. `start`, `layer`: as in `Slots`.

    The result has room for at least this many `heads`.
    """
    rows = []
    for layers in zip(oracle, live, reference, strict=False):
        for truth, ours, theirs in zip(*layers, strict=True):
            if not ours.numel():  # the layer keeps none, or live does not show them
                ours = theirs = truth = truth.new_empty(0, truth.shape[1], 1)
            truth = truth.to(torch.promote_types(truth.dtype, torch.float32))
            rows.append(
                torch.stack(measure(ours.to(truth.dtype) - truth, theirs.to(truth.dtype) - truth, truth, dtype)).float()
            )
    heads = max(heads, *(row.shape[1] for row in rows))
    filled = [F.pad(row, (0, 0, 0, heads - row.shape[1])) for row in rows]
    error, floor, size = torch.stack(filled, dim=1).unflatten(1, (-1, 2))
    return Slots(error, floor.clamp(min=_LEAST), size, start, layer)


def in_sequence(spans: Sequence[Slots]) -> Slots:
    error, floor, size = (torch.cat(parts, -1) for parts in zip(*(span.parts for span in spans), strict=True))
    return Slots(error, floor, size, spans[0].start)
