"""A model with one thing changed: how a cause is tried on the reference, and how the self-test plants one."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from driftmatrix.kv.lanes import Store
from driftmatrix.models.model import Model

EPSILONS = ("variance_epsilon", "eps")


@dataclass(frozen=True)
class Alteration:
    positions: Callable[[Tensor], Tensor] | None = None
    """Maps the true positions to the ones used."""
    angles: Callable[[Tensor], Tensor] | None = None
    """Maps positions `[...]` to RoPE angles `[..., rotary_dim / 2]`."""
    rope_gain: float | None = None
    """With `angles`: the factor on cosine and sine, where it is not the model's."""
    order: Tensor | None = None
    """A permutation of each head's dimensions, applied to Q and K before RoPE."""
    epsilon: float | None = None
    skip: tuple[str, ...] = ()
    """Norms left out: `q_norm`, `k_norm`."""
    visible: Callable[[Tensor, Tensor], Tensor] | None = None
    """Query and key columns to whether the one sees the other, in place of the model's mask."""
    stored: Callable[[Tensor], Tensor] | None = None
    """K or V, to what the cache makes of it and attention then reads."""


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    """`[rotary_dim / 2]`, radians per position."""
    gain: float
    base: float


def _named(model: Model, *names: str) -> list[Any]:
    return [part for path, part in model.module.named_modules() if path.rpartition(".")[2] in names]


def _tables(model: Model) -> list[Any]:
    """The modules that make RoPE's tables for text."""
    return [table for table in _named(model, "rotary_emb") if "Vision" not in type(table).__name__]


def rope_of(model: Model) -> Rope | None:
    """The model's RoPE, where all of its layers share one."""
    tables = _tables(model)
    base = (getattr(model.config, "rope_parameters", None) or {}).get("rope_theta")
    if len(tables) != 1 or not hasattr(tables[0], "inv_freq") or not base:
        return None
    return Rope(tables[0].inv_freq.cpu(), float(getattr(tables[0], "attention_scaling", 1.0)), float(base))


def _norms(model: Model) -> list[tuple[nn.Module, str]]:
    decoder = model.module.get_decoder() if model.config is not model.module.config else model.module  # of a wrapper
    parts = (part for part in decoder.modules() if "Norm" in type(part).__name__)
    return [(part, name) for part in parts for name in EPSILONS if isinstance(getattr(part, name, None), float)]


def epsilon_of(model: Model) -> float | None:
    return next((getattr(part, name) for part, name in _norms(model)), None)


def has_qk_norm(model: Model) -> bool:
    return bool(_named(model, "k_norm"))


def window_of(model: Model) -> int | None:
    window = getattr(model.config, "sliding_window", None)
    return window if isinstance(window, int) and window > 0 else None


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
        if not key.numel():
            return self.cache.update(layer, key, value)
        return self.cache.update(layer, self.stored(key), self.stored(value))


class Altered(Model):
    """The alteration holds only during this object's own forward passes."""

    def __init__(self, model: Model, alteration: Alteration) -> None:
        super().__init__(model.module, model.dtype)
        self._model, self._alteration = model, alteration

    def forward(
        self,
        ids: Tensor,
        cache: Store,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        keep: int | Tensor = 1,
    ) -> Tensor:
        change, columns = self._alteration, torch.arange(cache.past + ids.shape[1])
        if change.positions:
            positions = change.positions(columns[None, cache.past :] if positions is None else positions)
        if change.visible:
            seen = change.visible(columns[cache.past :, None], columns[None, :]).expand(1, 1, ids.shape[1], -1)
            mask = torch.zeros(seen.shape, dtype=self.dtype).masked_fill(~seen, torch.finfo(self.dtype).min)
        with self._applied():
            return self._model.forward(
                ids, _Storing(cache, change.stored) if change.stored else cache, positions, mask, keep
            )

    @contextmanager
    def _applied(self) -> Iterator[None]:
        change = self._alteration
        with ExitStack() as undo:
            if change.epsilon is not None:
                for part, name in _norms(self):
                    undo.callback(setattr, part, name, getattr(part, name))
                    setattr(part, name, change.epsilon)
            for part in _named(self, *change.skip) if change.skip else ():
                undo.enter_context(part.register_forward_hook(lambda _part, inputs, _output: inputs[0]))
            if change.angles:
                for part in _tables(self):
                    undo.enter_context(part.register_forward_hook(self._turn, with_kwargs=True))
            if change.order is not None:
                for part in _named(self, "q_norm", "k_norm") or _named(self, "q_proj", "k_proj"):
                    undo.enter_context(part.register_forward_hook(self._reorder))
            yield

    def _turn(self, table: Any, inputs: Any, named: Any, output: Any) -> Any:
        """Gives the module's cosines and sines, or its complex numbers, for other angles and in its own layout."""
        assert self._alteration.angles
        given = inspect.signature(table.forward).bind(*inputs, **named).arguments
        axes = given["position_ids"].shape[:-2]  # on text, M-RoPE's three axes are equal
        angles = self._alteration.angles(given["position_ids"][(0,) * len(axes)].cpu())
        # At position 1 a column's angle is its frequency, which tells the pair of dimensions that it serves.
        wide = {next(iter(given)): next(iter(given.values())).float()}
        first = table.forward(**given | wide | {"position_ids": given["position_ids"].new_ones(*axes, 1, 1)})
        shown = (first if isinstance(first, Tensor) else torch.complex(*first)).angle().flatten().cpu()
        pairs = (shown[:, None] - table.inv_freq.cpu()).abs().argmin(1)
        angles = angles[..., pairs].to(torch.promote_types(self.dtype, torch.float32))
        gain = self._alteration.rope_gain or getattr(table, "attention_scaling", 1.0)
        cosine, sine = angles.cos() * gain, angles.sin() * gain
        if isinstance(output, Tensor):
            return torch.complex(cosine, sine).to(output).expand_as(output)
        return cosine.to(output[0]).expand_as(output[0]), sine.to(output[0]).expand_as(output[0])

    def _reorder(self, _part: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        order = self._alteration.order
        assert order is not None
        return output.reshape(*output.shape[:-1], -1, len(order))[..., order].flatten(-2)
