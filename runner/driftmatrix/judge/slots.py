"""The error of a KV cache, slot by slot. A slot is one layer, K or V, head and position."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.ratio import Ratio, extreme, pooled, rms, rounding, typical
from driftmatrix.kv.cache import KV

SIDES = ("K", "V")


@dataclass(frozen=True)
class Slots:
    """RMS over `head_dim`, each `[layers, 2, kv_heads, positions]`."""

    error: Tensor
    """Live against the oracle; infinite where live is not finite."""
    floor: Tensor
    """The reference against the oracle, and never less than the dtype's own rounding."""
    size: Tensor
    """The oracle's values."""

    @cached_property
    def by_slot(self) -> Tensor:
        """Each slot's error over the worst floor of its head. A few positions magnify rounding, in any route."""
        return self.error / self.floor.amax(-1, keepdim=True)

    def span(self, start: int, stop: int | None) -> "Slots":
        return Slots(self.error[..., start:stop], self.floor[..., start:stop], self.size[..., start:stop])

    def by_head(self, robust: bool = False) -> Tensor:
        return typical(self.error, robust) / typical(self.floor, robust)

    @property
    def off(self) -> Tensor:
        """The slots that are over the bound."""
        return self.by_slot > BOUNDS["slot"]

    @property
    def off_tensors(self) -> Tensor:
        """`[layers, 2]`: where a slot or a head is over its bound."""
        return self.off.flatten(2).any(-1) | (self.by_head() > BOUNDS["layer"]).any(-1)

    def ratios(self, robust: bool = False) -> list[Ratio]:
        layer, side, head = _argmax(self.by_head(robust))
        worst = pooled(
            "layer",
            self.error[layer, side, head],
            self.floor[layer, side, head],
            f"in layer {layer} {SIDES[side]}, head {head}",
            robust,
        )
        layer, side, head, position = _argmax(self.by_slot)
        where = f"in layer {layer} {SIDES[side]}, head {head}, position {position}"
        return [worst, extreme("slot", float(self.by_slot.max()), self.error.shape[-1], where)]

    def first_off(self) -> tuple[int, int, int, int] | None:
        """The first layer, side, head and position that leave the floor."""
        if not self.off_tensors.any():
            return None
        layer = int(self.off_tensors.any(-1).nonzero()[0])
        off = self.off[layer]
        if not off.any():  # only a head as a whole is over: it starts where a slot first passes that bound
            usual = rms(self.floor[layer])[..., None]
            off = (self.by_head()[layer] > BOUNDS["layer"])[..., None] & (self.error[layer] > BOUNDS["layer"] * usual)
        position, side, head = off.permute(2, 0, 1).nonzero()[0].tolist()
        return layer, side, head, position

    def relative(self, errors: Tensor, side: int, positions: int) -> float:
        """Relative RMS of all K or all V, over the first `positions`."""
        part, whole = (x[:, side, :, :positions].double().norm() for x in (errors, self.size))
        return float(part / whole)


def _argmax(values: Tensor) -> list[int]:
    return [int(index) for index in torch.unravel_index(values.argmax(), values.shape)]


def slot_errors(live: KV, oracle: KV, reference: KV, dtype: torch.dtype) -> Slots:
    """One layer is in memory at a time. `oracle` may hold only the first layers."""
    rows = []
    for layers in zip(oracle, live, reference, strict=False):
        for truth, ours, theirs in zip(*layers, strict=True):
            truth = truth.to(torch.promote_types(truth.dtype, torch.float32))
            size = rms(truth)
            error = rms(ours.to(truth.dtype) - truth).nan_to_num(nan=torch.inf, posinf=torch.inf)
            floor = torch.maximum(rms(theirs.to(truth.dtype) - truth), rounding(size, dtype))
            rows.append(torch.stack([error, floor, size]).float())
    return Slots(*torch.stack(rows, dim=1).unflatten(1, (-1, 2)))


def in_sequence(parts: Sequence[Slots]) -> Slots:
    return Slots(*(torch.cat([getattr(part, name) for part in parts], -1) for name in ("error", "floor", "size")))
