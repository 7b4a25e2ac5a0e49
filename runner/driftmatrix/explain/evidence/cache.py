"""The part of live's cache where the error starts, as evidence."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from driftmatrix.errors import UnrunnableError
from driftmatrix.explain.case import Case
from driftmatrix.explain.hypothesis import Remainder, resembles
from driftmatrix.judge.bounds import BOUNDS, IMPROVEMENT
from driftmatrix.judge.errors import HUGE
from driftmatrix.judge.judgement import has_heads
from driftmatrix.judge.ratio import rms
from driftmatrix.judge.slots import Slots, slot_errors
from driftmatrix.kv.cache import KV, joined, mapped, span, states_of
from driftmatrix.kv.shape import Shape
from driftmatrix.models.change import CacheChange, Change, Changed
from driftmatrix.models.model import Model
from driftmatrix.reference.scoring import cache_of
from driftmatrix.statement import Statement, state

_LEAST_FALL = 1.05
"""A fault may show in one slot of the first wrong layer, so this only spares hopeless changes their further passes."""
_FEW = 4
"""How many positions may be wrong in another way than the cause explains. On a long prompt it is one in 32."""


@dataclass(frozen=True)
class Side:
    """The oracle, or the reference that sets the floor."""

    model: Model
    kv: KV
    earlier: KV | None
    """The cache of the positions before the span, if there are any."""

    def part(self, start: int, stop: int) -> "Side":
        before = span(self.kv, 0, start)
        earlier = self.earlier if not start else joined(self.earlier, before) if self.earlier else before
        return Side(self.model, span(self.kv, start, stop), earlier)


@dataclass(frozen=True)
class Span:
    ids: tuple[int, ...]
    start: int
    live: KV
    oracle: Side
    floor: Side
    dtype: torch.dtype
    scratch: Path | None
    slack: int = 0
    """How many positions a cause may leave wrong."""
    strays: tuple[int, ...] = ()
    """Positions already known to be wrong in another way, counted from the span's start. Errors and fits skip them."""

    @property
    def shape(self) -> Shape:
        return self.oracle.model.shape

    def off_heads(self, layer: int, side: int) -> Tensor:
        return self.slots.off_heads[layer, side, : self.shape.sides(layer)[side][0]]

    def errors(self, live: KV, oracle: KV, floor: KV, layer: int = 0) -> Slots:
        """The error of each slot in this span. `layer` is the number of the first layer given."""
        slots = slot_errors(live, oracle, floor, self.dtype, self.start, layer, self.shape.most_heads)
        return _without(replace(slots, sides=self.shape.side_names), self.strays)

    @cached_property
    def slots(self) -> Slots:
        return self.errors(self.live, self.oracle.kv, self.floor.kv)

    def wrong_part(self) -> "Span | None":
        """The span from the first wrong position to the last, if that is shorter: a fault may start mid-prompt."""
        heads = self.slots.off_heads
        wrong = ((self.slots.error / self.slots.floor)[heads].mean(0) > BOUNDS["layer"]).nonzero().flatten().tolist()
        if not wrong or not 2 <= wrong[-1] + 1 - wrong[0] < len(self.ids):
            return None
        start, stop = wrong[0], wrong[-1] + 1
        oracle, floor = (side.part(start, stop) for side in (self.oracle, self.floor))
        live = span(self.live, start, stop)
        return replace(self, ids=self.ids[start:stop], start=self.start + start, live=live, oracle=oracle, floor=floor)

    def forgiving(self) -> "Span":
        """This span, with a few positions allowed to be wrong in another way.

        A tensor gives them away if it is wrong at only a few positions, or far more wrong at a few than at the rest.
        """
        slack = min(max(_FEW, len(self.ids) // 32), len(self.ids) // 8)
        error = self.slots.error
        wrong = (
            (self.slots.over & (error > BOUNDS["slot"] * error.median(-1, keepdim=True).values)).any(2).flatten(0, 1)
        )
        strays = wrong[wrong.sum(1) <= slack].any(0).nonzero().flatten().tolist()
        return replace(self, slack=slack, strays=tuple(strays) if len(strays) <= slack else ())

    def is_wrong(self, slots: Slots) -> bool:
        """Whether these errors rule a cause out."""
        return bool(_without(slots, self._stragglers(slots)).off_tensors.any())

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
        live = self.live[layer][side].to(truth.dtype)
        if self.strays:
            live = live.index_copy(1, torch.tensor(self.strays), truth[:, self.strays])
        return live, truth

    def where(self, also: Iterable[tuple[int, int]] = ()) -> Statement:
        layers, sides = (sorted(set(axis)) for axis in zip(*self.off, *also, strict=True))
        return state("tensors", sides=[self.slots.sides[side] for side in sides], layers=layers, total=len(self.live))

    def accepts(self, change: Change) -> bool:
        if change.computes:  # the states in the middle of a prompt are not known, so no pass can start there
            lacks_states = self.shape.states and self.start and not states_of(self.oracle.earlier)
            return not (change.decoder_only or lacks_states)
        return bool(change.cache or change.undone_cache)

    @cached_property
    def error(self) -> Tensor:
        return self._first_error(self.oracle.kv)

    def residual(self, change: Change) -> Tensor:
        return self._first_error(self._computed(self.oracle, change, self.off[0][0] + 1))

    def least_fall(self, change: Change) -> float:
        """A change to stored values needs no pass, and is judged in full at once."""
        hidden = self.slack and not self.strays  # another fault may hold most of the error
        return 0 if not change.computes else 1 if hidden else _LEAST_FALL

    def remainder(self, change: Change) -> Remainder | None:
        if undone := change.undone_cache:
            live = mapped(self.live, lambda layer, side, _tensor: undone(layer, side))
            return self._against(live, self.oracle.kv, self.floor.kv)
        if not change.computes:
            assert change.cache
            return self._where_it_helps(change.cache)
        if (left := self._recomputed(change)) or not change.rounds:
            return left
        alike = resembles(change, self)
        return self._against(self.live, self.oracle.kv, self._computed(self.floor, change)) if alike else None

    def _recomputed(self, change: Change) -> Remainder | None:
        early = self.off[0][0] + 2
        if early < len(self.live):  # most hypotheses already fail in the first layers
            oracle, floor = (self._computed(side, change, early) for side in (self.oracle, self.floor))
            if self.is_wrong(self.errors(self.live, oracle, floor)):
                return None
        return self._against(self.live, self._computed(self.oracle, change), self._computed(self.floor, change))

    def undoing(self, restore: Callable[[int, int], Tensor]) -> Change:
        """The change in which `restore(layer, side)` stands in for each of live's tensors that is off."""
        return Change(undone_cache=lambda *at: restore(*at) if at in self.off else self.live[at[0]][at[1]])

    def _first_error(self, truth: KV) -> Tensor:
        """Live's error in the first wrong layer, in units of each head's floor."""
        layer, parts = self.off[0][0], []
        for side, (ours, theirs) in enumerate(zip(self.live[layer], truth[layer], strict=True)):
            error = (ours.double() - theirs) / rms(self.slots.floor[layer, side, : len(ours)])[:, None, None]
            parts.append(error.index_fill(1, torch.tensor(self.strays, dtype=torch.long), 0).flatten())
        return torch.cat(parts).nan_to_num(HUGE, HUGE, -HUGE)

    def _computed(self, side: Side, change: Change, layers: int | None = None) -> KV:
        ids = (*change.pads, *(change.ids or self.ids))
        kv = cache_of(Changed(side.model, change), ids, side.earlier, layers, scratch=self.scratch)
        if change.edit and any(len(own[0]) != len(side.kv[layer][0]) for layer, own in enumerate(kv)):
            raise UnrunnableError  # live has the model's own layers and heads
        kv, stored = span(kv, len(change.pads), None), change.cache
        return mapped(kv, lambda layer, index, own: stored(kv, layer, index) if len(own) else own) if stored else kv

    def _where_it_helps(self, change: CacheChange) -> Remainder | None:
        """The error left once `change` is made to the oracle and the floor, in the heads where it helps."""

        def layer(index: int) -> Slots:
            live, plain = [self.live[index]], self.slots.of_layer(index)
            if not len(live[0][0]):
                return plain
            changed = [
                [(change(side, index, 0), change(side, index, 1))] for side in (self.oracle.kv, self._wide_floor)
            ]
            after = self.errors(live, changed[0], changed[1], index)
            helps = (self._cost(after) < self._cost(plain))[..., None]
            error, floor, size = (torch.where(helps, *pair) for pair in zip(after.parts, plain.parts, strict=True))
            return replace(plain, error=error, floor=floor, size=size)

        return self._within(layer)

    def _against(self, live: KV, oracle: KV, floor: KV) -> Remainder | None:
        return self._within(lambda index: self.errors([live[index]], [oracle[index]], [floor[index]], index))

    @property
    def pad_ids(self) -> list[int]:
        """The tokens that an engine is likely to pad with."""
        return list(dict.fromkeys([self.oracle.model.pad_id, 0]))

    def first_layer(self, ids: Sequence[int], positions: Tensor) -> Tensor:
        """Layer 0's K and V, `[tokens, 2, kv_heads, head_dim]`. Each depends on its token and position alone."""
        parts = []
        for start in range(0, len(ids), 4096):
            here = positions[None, start : start + 4096]
            model = Changed(self.oracle.model, Change(positions=lambda _true, here=here: here))  # type: ignore[misc]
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

    def _cost(self, slots: Slots) -> Tensor:
        """Each head's squared error, without its worst positions as far as the slack goes."""
        squares = slots.error.square()
        return (squares.sort(-1).values[..., : -self.slack] if self.slack else squares).sum(-1)

    def _stragglers(self, slots: Slots) -> list[int]:
        """The positions that are over the bound, if they are few enough to be forgiven."""
        if not self.slack:
            return []
        wrong: list[int] = slots.over.flatten(0, 2).any(0).nonzero().flatten().tolist()
        return wrong if len(wrong) + len(self.strays) <= self.slack else []

    def _within(self, layer: Callable[[int], Slots]) -> Remainder | None:
        """What is left, if every layer is now within bounds. Layers that were off are looked at first."""
        done: dict[int, Slots] = {}
        strays = set(self.strays)
        for index in dict.fromkeys([*(index for index, _ in self.off), *range(len(self.live))]):
            slots = layer(index)
            strays.update(self._stragglers(slots))
            done[index] = _without(slots, strays)
            if len(strays) > self.slack or done[index].off_tensors.any() or done[index].floor.isnan().any():
                return None
        before = _without(self.slots, strays)
        if strays and before.over.flatten(0, 2).any(0).sum() < 2 * len(strays):
            return None  # a cause has to explain most of what is wrong
        if IMPROVEMENT * max(_excess(done[index]) for index, _ in self.off) > _excess(before):
            return None
        ratio = max(float(slots.by_head().max()) for slots in done.values())
        return Remainder(ratio, tuple(sorted(self.start + index for index in strays)))


def wrong_span(case: Case) -> Span | None:
    """The prompt's cache if that is off the floor, or else the decoder's own; None if neither is, or is seen."""
    live, oracle, floor = case.live, case.yardstick.oracle, case.yardstick.floor
    if not (live.kv and case.judgement.slots and oracle.kv and floor.kv):
        return None
    rest, models = (case.yardstick.numerics.compute, case.reference.scratch), case.models
    intact = live.readback is None or live.readback["exact"] == live.readback["total"]
    held = live.produced.kv if live.produced and intact else live.kv  # before the handover rounded it
    spans = [Span(case.request.ids, 0, held, Side(models[0], oracle.kv, None), Side(models[1], floor.kv, None), *rest)]
    if live.tokens and live.decoded_kv and has_heads(live.decoded_kv) and oracle.decoded_kv and floor.decoded_kv:
        sides = Side(models[0], oracle.decoded_kv, oracle.kv), Side(models[1], floor.decoded_kv, floor.kv)
        spans.append(Span(live.tokens[:-1], len(case.request.ids), live.decoded_kv, *sides, *rest))
    in_cache = any(ratio.beyond for ratio in case.judgement.ratios if ratio.name in ("layer", "slot"))
    drifts = case.yardstick.judge.drifting([span.slots for span in spans], leads=in_cache)
    return next((span for span, drift in zip(spans, drifts, strict=True) if drift and span.off), None)


def _without(slots: Slots, positions: Collection[int]) -> Slots:
    if not positions:
        return slots
    return replace(slots, error=slots.error.index_fill(-1, torch.tensor(list(positions)), 0))


def _excess(slots: Slots) -> float:
    return max(float(slots.peaks.max()) / BOUNDS["slot"], float(slots.by_head().max()) / BOUNDS["layer"])


def side_by_side(layer: Sequence[Tensor]) -> Tensor:
    """K and V as `[2, heads, tokens, head_dim]` in FP64. The narrower one is repeated to fill the other's width."""
    layer = [side if side.shape[2] else layer[0] for side in layer]  # a latent cache without RoPE has no second part
    width = max(side.shape[2] for side in layer)
    return torch.stack([side.double()[..., torch.arange(width) % side.shape[2]] for side in layer])
