"""One thing done otherwise than the model does it: what a hypothesis claims of live."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from driftmatrix.kv.cache import KV, States
from driftmatrix.kv.lanes import Store
from driftmatrix.models.long_attention import LazyMask
from driftmatrix.models.model import Model
from driftmatrix.models.parts import NOT_FOR_TEXT
from driftmatrix.models.sight import Sight
from driftmatrix.trace import Trace

Edit = Callable[[Model, str], AbstractContextManager[Any]]
"""Makes the module at a path compute in another way, for as long as a `with` block lasts."""
CacheChange = Callable[[KV, int, int], Tensor]
"""Takes a cache, a layer and a side, and returns that tensor as it would be with the fault."""


@dataclass(frozen=True)
class Change:
    """With no field set, the model is as it was. Two are equal if they hold the same functions."""

    # To the model.
    edit: Edit | None = None
    paths: tuple[str, ...] = ()
    """The modules that `edit` is made to."""
    decoder_only: bool = False
    """The prefill is computed as it should be."""
    prefill_only: bool = False
    """The decode steps are computed as they should be, from the cache that the faulty prefill left."""
    prefix: Callable[[int], int] | None = None
    """Maps a prompt's length to the length of the cached prefix that alone is computed with the change."""

    far: bool = False
    """It acts on a token through the K and V of those before it, or over a distance, so a few tokens do not show it."""
    rounds: bool = False
    """It rounds to a coarse grid. Live's own rounding moves some values to the next level, so live may only resemble
    the model with this change."""

    # To its input.
    ids: tuple[int, ...] | None = None
    """The tokens that are run in place of the true ones."""
    pads: tuple[int, ...] = ()
    """Tokens in front of the others, which attention can see."""
    positions: Callable[[Tensor], Tensor] | None = None
    """Maps the true positions to the ones used."""
    visible: Callable[[Tensor, Tensor], Tensor] | None = None
    """Maps query and key columns to whether the one sees the other, in place of the model's mask."""
    sight: Callable[[Sight], Sight] | None = None
    """Maps what the model is shown of the prompt's pictures to what live was shown."""

    # To the values that it keeps or returns.
    stored: Callable[[Tensor], Tensor] | None = None
    """Maps K or V to what the cache makes of it, which attention then reads."""
    cache: CacheChange | None = None
    """A change to the finished cache, which attention has not read."""
    states: Callable[[Model], States] | None = None
    """The states that a model's decoder starts from, in place of those that its prefill left."""
    logits: Callable[[Tensor], Tensor] | None = None

    # To live's own values, for a fault that is easier to undo than to repeat.
    undone_cache: Callable[[int, int], Tensor] | None = None
    """Takes a layer and a side, and returns live's tensor without the fault."""
    undone_output: Trace | None = field(default=None, hash=False)
    """Live's logits or logprobs without the fault."""

    @property
    def computes(self) -> bool:
        """Whether the model has to be run again to see what this change does."""
        return any(
            (self.edit, self.decoder_only, self.ids, self.pads, self.positions, self.visible, self.stored, self.sight)
        )

    @contextmanager
    def edited(self, model: Model) -> Iterator[None]:
        with ExitStack() as undo:
            for path in self.paths:
                assert self.edit
                undo.enter_context(self.edit(model, path))
            yield


class Changed(Model):
    """`model` with a change's edit, positions, mask and stored values, during this object's own forward passes."""

    def __init__(self, model: Model, change: Change) -> None:
        super().__init__(model.module, model.dtype)
        if model.sight and change.sight:
            model = model.seeing(change.sight(model.sight), model.viewer)
        if model.sight and any(NOT_FOR_TEXT.search(f"{path}.") for path in change.paths):
            model = model.seeing(model.sight, None)  # so that the edited tower runs, and its output is not kept
        self._model, self._change, self.sight = model, change, model.sight

    def forward(
        self,
        ids: Tensor,
        cache: Store,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        keep: int | Tensor = 1,
    ) -> Tensor:
        change, columns = self._change, torch.arange(cache.past + ids.shape[1])
        if change.positions:
            positions = change.positions(columns[None, cache.past :] if positions is None else positions)
        if change.visible:
            mask = LazyMask.of(partial(self._mask_of, change.visible, columns, cache.past), ids.shape[1])
        store = _Storing(cache, change.stored) if change.stored else cache
        with change.edited(self._model):
            return self._model.forward(ids, store, positions, mask, keep)

    def _mask_of(
        self, visible: Callable[[Tensor, Tensor], Tensor], keys: Tensor, past: int, start: int, stop: int
    ) -> Tensor:
        seen = visible(keys[past + start : past + stop, None], keys[None, :]).to(self.device)
        hidden = torch.full((), torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device)
        return hidden.where(~seen, 0).expand(1, 1, stop - start, len(keys))


@dataclass(frozen=True)
class _Storing:
    cache: Store
    stored: Callable[[Tensor], Tensor]

    @property
    def past(self) -> int:
        return self.cache.past

    @property
    def states(self) -> dict[str, Tensor]:
        return self.cache.states

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        key, value = (self.stored(side) if side.numel() else side for side in (key, value))
        return self.cache.update(layer, key, value)
