"""The part of live's cache where the error starts, and the ways to try a cause on it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from driftmatrix.causes.fit import listed
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.slots import HUGE, SIDES, Slots, slot_errors
from driftmatrix.kv.cache import KV, mapped, span
from driftmatrix.models.alteration import Alteration, Altered
from driftmatrix.models.model import Model
from driftmatrix.routes.one_pass import cache_of

Change = Callable[[KV, int, int], Tensor]
"""From a healthy cache, a layer and a side, to what that tensor would be with the fault."""

IMPROVEMENT = 1.5
"""A cause must also cut the error by this much. Else any small change could carry a near miss under the bound."""


@dataclass(frozen=True)
class Side:
    """The oracle, or the reference that sets the floor."""

    model: Model
    kv: KV
    earlier: KV | None
    """The prompt's cache, where the span is what the decoder wrote."""


@dataclass(frozen=True)
class Span:
    ids: tuple[int, ...]
    start: int
    live: KV
    oracle: Side
    floor: Side
    dtype: torch.dtype
    scratch: Path | None

    @cached_property
    def slots(self) -> Slots:
        return slot_errors(self.live, self.oracle.kv, self.floor.kv, self.dtype)

    @cached_property
    def finite(self) -> bool:
        return not (self.slots.error >= HUGE).any() or all(
            x.double().isfinite().all() for pair in self.live for x in pair
        )

    @cached_property
    def off(self) -> list[tuple[int, int]]:
        """The layers and sides that leave the floor, in order."""
        return [(layer, side) for layer, side in self.slots.off_tensors.nonzero().tolist()]

    @property
    def positions(self) -> Tensor:
        return torch.arange(self.start, self.start + len(self.ids))

    def pair(self, layer: int, side: int) -> tuple[Tensor, Tensor]:
        """Live's tensor and the oracle's, in the oracle's dtype."""
        truth = self.oracle.kv[layer][side]
        return self.live[layer][side].to(truth.dtype), truth

    def where(self, also: Iterable[tuple[int, int]] = ()) -> str:
        tensors = {*self.off, *also}
        sides = " and ".join(SIDES[side] for side in sorted({side for _, side in tensors}))
        return f"{sides} of {listed('layer', (layer for layer, _ in tensors), len(self.live))}"

    def applied(self, change: Change) -> float | None:
        """The error left once `change` is made to the oracle and the floor, in the heads where it helps."""

        def layer(index: int) -> Slots:
            live, plain = [self.live[index]], self._layer(index)
            changed = [
                [(change(side, index, 0), change(side, index, 1))] for side in (self.oracle.kv, self._wide_floor)
            ]
            after = slot_errors(live, changed[0], changed[1], self.dtype)
            helps = (after.error.square().sum(-1) < plain.error.square().sum(-1))[..., None]
            return Slots(*(torch.where(helps, new, old) for new, old in zip(after.parts, plain.parts, strict=True)))

        return self._left(layer)

    def undone(self, restore: Callable[[int, int], Tensor]) -> float | None:
        """The error left once `restore(layer, side)` stands in for each of live's tensors that is off."""
        live = mapped(self.live, lambda layer, side, kept: restore(layer, side) if (layer, side) in self.off else kept)
        return self.against(self.oracle.kv, self.floor.kv, live)

    def against(self, oracle: KV, floor: KV, live: KV | None = None) -> float | None:
        ours = live or self.live
        return self._left(lambda index: slot_errors([ours[index]], [oracle[index]], [floor[index]], self.dtype))

    def computed(self, side: Side, alteration: Alteration, ids: Sequence[int] = (), layers: int | None = None) -> KV:
        model = Altered(side.model, alteration)
        return cache_of(model, ids or self.ids, side.earlier, layers, scratch=self.scratch)

    def rerun(
        self, alteration: Alteration, ids: Sequence[int] = (), after: Callable[[KV], KV] = lambda kv: kv
    ) -> float | None:
        """The error left against a model with the fault in it. The floor is measured anew, in that model."""
        early = min(self.off[0][0] + 2, len(self.live))
        if early < len(self.live):  # most guesses already fail in the first layers
            oracle, floor = (after(self.computed(side, alteration, ids, early)) for side in (self.oracle, self.floor))
            if slot_errors(self.live, oracle, floor, self.dtype).off_tensors.any():
                return None
        oracle, floor = (after(self.computed(side, alteration, ids)) for side in (self.oracle, self.floor))
        return self.against(oracle, floor)

    @property
    def pad_ids(self) -> list[int]:
        """The tokens that an engine is likely to pad with."""
        return list(dict.fromkeys([self.oracle.model.pad_id, 0]))

    def rerun_padded(self, alteration: Alteration, pads: Sequence[int]) -> float | None:
        """As `rerun`, with `pads` in front of the tokens and cut from the cache afterwards."""
        return self.rerun(alteration, (*pads, *self.ids), lambda kv: span(kv, len(pads), None))

    def first_layer(self, ids: Sequence[int], positions: Tensor) -> Tensor:
        """Layer 0's K and V, `[tokens, 2, kv_heads, head_dim]`. Each depends on its token and position alone."""
        parts = []
        for start in range(0, len(ids), 4096):
            here = positions[None, start : start + 4096]
            model = Altered(self.oracle.model, Alteration(positions=lambda _true, here=here: here))  # type: ignore[misc]
            parts.append(torch.stack(cache_of(model, ids[start : start + 4096], layers=1)[0]))
        return torch.cat(parts, dim=2).permute(2, 0, 1, 3)

    @cached_property
    def given_live(self) -> "Span":
        """The same span, with each layer computed from live's own cache in the layers before it."""
        oracle, floor = (
            replace(side, kv=cache_of(side.model, self.ids, side.earlier, seen=self.live, scratch=self.scratch))
            for side in (self.oracle, self.floor)
        )
        return replace(self, oracle=oracle, floor=floor)

    @cached_property
    def _wide_floor(self) -> KV:
        return mapped(self.floor.kv, lambda _layer, _side, tensor: tensor.to(self.oracle.model.dtype))

    def _layer(self, index: int) -> Slots:
        return Slots(*(part[index : index + 1] for part in self.slots.parts))

    def _left(self, layer: Callable[[int], Slots]) -> float | None:
        """The layer ratio, if every layer is now within bounds. Layers that were off are looked at first."""
        done: dict[int, Slots] = {}
        for index in dict.fromkeys([*(index for index, _ in self.off), *range(len(self.live))]):
            done[index] = layer(index)
            if done[index].off_tensors.any() or done[index].floor.isnan().any():
                return None
        was_off = [done[index] for index, _ in self.off]
        if IMPROVEMENT * max(map(_excess, was_off)) > _excess(self.slots):
            return None
        return max(float(slots.by_head().max()) for slots in done.values())


def _excess(slots: Slots) -> float:
    return max(float(slots.by_slot.max()) / BOUNDS["slot"], float(slots.by_head().max()) / BOUNDS["layer"])
