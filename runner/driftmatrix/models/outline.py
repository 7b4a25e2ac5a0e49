"""Learns what a model keeps from token to token, by running it. That needs its config, but none of its weights."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.checkpoint.stated import has_experts, rotary_dim, stated_vocab
from driftmatrix.errors import InputError, describe
from driftmatrix.kv.shape import ABSENT, Shape, State
from driftmatrix.models.architecture import config_of, own_model, skeleton_of
from driftmatrix.models.carrier import HISTORY, Carrier, Path, in_store, leaves, replaced
from driftmatrix.models.model import CARRIER, Intercepted, Model, OwnCache
from driftmatrix.models.rope_switch import switch_of

_LENGTHS = (5, 19)
"""The lengths of the two trial passes, in tokens. What differs between them depends on the number of tokens."""
_KINDS = {
    "conv_states": "conv",
    "recurrent_states": "recurrent",
    "linear_cache": "recurrent",
    "compressed_states": "compressed",
    "compression_tails": "tail",
}
_ONLY_KV = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return input.new_zeros(*input.shape[:-1], len(weight))


class _Probe(Intercepted):
    """A model whose weights are all zero and take no memory, and whose matrix products take no time."""

    def __init__(self, module: Any) -> None:
        self.chooses, self.native = False, None
        self.indices: list[Tensor] = []
        replacements: dict[Any, Callable[..., Any]] = {
            F.linear: _linear,
            torch.addmm: lambda bias, x, weight: x.new_zeros(len(x), weight.shape[1]),
            F.embedding: self._embedding,
            Tensor.index_select: self._index_select,
            torch.topk: self._topk,
            Tensor.topk: self._topk,
        }
        super().__init__(Model(module, torch.bfloat16), replacements)

    def _embedding(self, indices: Tensor, table: Tensor, *_args: Any, **_named: Any) -> Tensor:
        self.indices.append(indices)
        return table.new_zeros(*indices.shape, table.shape[1])

    def _index_select(self, table: Tensor, dim: int, index: Tensor) -> Tensor:
        self.indices.append(index)
        return torch.index_select(table, dim, index)

    def _topk(self, *args: Any, **named: Any) -> Any:
        self.chooses = True
        return torch.topk(*args, **named)

    def keep(self, native: Any, store: Any) -> None:
        self.native = native


def learn_carrier(checkpoint: Checkpoint) -> Carrier:
    if not checkpoint.runs_with:
        history = (State(HISTORY, (None,), whole=True),)
        return Carrier(Shape(1, 0, 0, stated_vocab(checkpoint) or 0, 0, (), history, chooses=has_experts(checkpoint)))
    config, is_own = config_of(checkpoint), bool(own_model(checkpoint))
    try:
        module = skeleton_of(checkpoint, torch.bfloat16, experts_implementation="eager")
        for part in module.modules():
            for name, weight in list(part.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(part, name, nn.Parameter(torch.zeros((), dtype=weight.dtype).expand(weight.shape), False))
        # A checkpoint's own code was often written for another version's cache, and may misuse this one in silence.
        carrier = (_without_cache if is_own else _first_that_works)(module.eval())
    except Exception as error:
        raise InputError(
            f"model={checkpoint.name}: driftmatrix could not run it on token ids alone ({describe(error)[:300]}). "
            "If transformers generates text with this model, that is a fault in driftmatrix; please report it."
        ) from None
    shape = carrier.shape
    turned, chooses = rotary_dim(checkpoint, shape.head_dim), shape.chooses or has_experts(checkpoint)
    switch = switch_of(config.get_text_config())
    return replace(
        carrier, shape=replace(shape, rotary_dim=0 if shape.latent else turned, chooses=chooses, switch=switch)
    )


def _first_that_works(module: Any) -> Carrier:
    for start in (_in_store, lambda _module: Carrier(_layers_only(module), "own")):
        try:
            carrier = _learnt(module, start(module))
        except Exception:  # each model refuses a cache that does not suit it in a way of its own
            continue
        if carrier.shape.plain or ((carrier.places or carrier.shape.attending) and not _hides_states(module)):
            return carrier
    return _without_cache(module)


def _without_cache(module: Any) -> Carrier:
    carrier = _learnt(module, Carrier(_layers_only(module), "history"))
    shape = replace(carrier.shape, states=(State(HISTORY, (None,), whole=True),))
    return replace(carrier, shape=shape, takes_pieces=False, shares_steps=False)


def _hides_states(module: Any) -> bool:
    """Whether a pass leaves values in the modules themselves, as RecurrentGemma's does."""

    def held() -> list[Tensor]:
        values = (value for part in module.modules() for value in vars(part).values())
        return [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]

    before, probe = held(), _Probe(module)
    probe.forward(torch.full((1, _LENGTHS[0]), 3), OwnCache(probe))
    return list(map(id, before)) != list(map(id, held()))


def _layers_only(module: Any, count: int = 0) -> Shape:
    return Shape(count or getattr(module.config.get_text_config(), "num_hidden_layers", 1), 0, 0, 0, 0)


def _in_store(module: Any) -> Carrier:
    empty = DynamicCache(config=module.config.get_text_config(decoder=True))
    only_kv = all(type(layer).__name__ in _ONLY_KV for layer in empty.layers)
    for index, layer in enumerate(empty.layers):
        if isinstance(layer, DynamicLayer):
            empty.layers[index] = object.__new__(in_store(layer.__class__))
            vars(empty.layers[index]).update(vars(layer))
    return Carrier(_layers_only(module, len(empty.layers)), "store", None if only_kv else empty)


def _learnt(module: Any, start: Carrier) -> Carrier:
    setattr(module, CARRIER, start)
    probe, held = _Probe(module), []
    for tokens in _LENGTHS:
        probe.indices, cache = [], OwnCache(probe)
        logits = probe.forward(torch.full((1, tokens), 3), cache)
        held.append(dict(leaves(probe.native)) if start.way == "own" or start.empty is not None else {})
    pairs = [((key.shape[0], key.shape[2]), (value.shape[0], value.shape[2])) for key, value in cache.read()]
    if any(side.shape[1] != _LENGTHS[1] for layer in cache.read() for side in layer):
        raise ValueError("its K and V do not have one position for each token")
    heads, dim = next((pair[0] for pair in pairs if pair[0] != ABSENT), ABSENT)
    alike = heads and all(pair == ((heads, dim),) * 2 for pair in pairs)
    latent = (heads, dim) == (1, getattr(probe.config, "kv_lora_rank", None))
    shape = Shape(len(pairs), heads, dim, logits.shape[-1], 0, () if alike else tuple(pairs), (), latent, probe.chooses)
    carrier = _with_states(replace(start, shape=shape), probe.native, *held)
    carrier.first_position = _first_position(probe)
    if carrier.way != "history":  # it must also be able to go on from what it kept
        setattr(module, CARRIER, carrier)
        step = _Probe(module)
        cache.states.update(carrier.states_in(probe.native))
        step.forward(torch.full((1, 1), 3), cache)
    return carrier


def _with_states(carrier: Carrier, native: Any, short: dict[Path, Any], long: dict[Path, Any]) -> Carrier:
    states, places, counters = [], {}, []
    for layer in getattr(native, "layers", ()) if long else ():
        for attribute in ("visit", "added"):
            vars(layer).pop(attribute, None)
    kept = {path: value for path, value in long.items() if _is_state(short.get(path), value)}
    used = copy.deepcopy(native, {id(value): None for value in kept.values()}) if long else None
    for path, value in long.items():
        if path in kept:
            if len(value) != 1:
                raise ValueError("its state has no batch axis in front")
            name = _name(path)
            sizes = [a if a == b else None for a, b in zip(short[path].shape[1:], value.shape[1:], strict=True)]
            sizes[:1] = [None] if ".compressed" in name else sizes[:1]  # it may grow only once in many tokens
            states.append(State(name, tuple(sizes), value.dtype == torch.float32, not value.is_floating_point()))
            places[name], used = path, replaced(used, path, None)
        elif isinstance(value, int | Tensor) and int(value) != int(short[path]):
            if (int(short[path]), int(value)) != _LENGTHS:
                raise ValueError("its cache counts something other than tokens")
            counters.append(path)
    shape = replace(carrier.shape, states=tuple(states))
    return replace(carrier, shape=shape, used=used, places=places, counters=tuple(counters))


def _is_state(short: Any, long: Any) -> bool:
    """Given a value after each trial pass. xLSTM counts the whole batch's tokens in a tensor, which is no state."""
    if not isinstance(long, Tensor) or not long.ndim or not long.numel():
        return False
    return long.is_floating_point() or long.numel() > 1 or (int(short), int(long)) != _LENGTHS


def _name(path: Path) -> str:
    """`("layers", 3, "conv_states", 0)` is `layers.3.conv`, and a second such state `layers.3.conv.1`."""
    if path[0] == "layers":
        _, layer, kind, *rest = path
    elif len(path) > 1 and isinstance(path[0], str) and isinstance(path[1], int):
        kind, layer, *rest = path
    else:
        return ".".join(map(str, ("state", *path)))
    return ".".join(map(str, ("layers", layer, _KINDS.get(kind, kind), *([] if rest == [0] else rest))))


def _first_position(probe: _Probe) -> int:
    """A table of positions is read at other rows once positions are given, if the model has an offset."""
    own, probe.indices, native = probe.indices, [], probe.native
    probe.forward(torch.full((1, _LENGTHS[1]), 3), OwnCache(probe), torch.arange(_LENGTHS[1])[None])
    probe.native = native
    return max(
        (int(a.max() - b.max()) for a, b in zip(own, probe.indices, strict=False) if a.numel() and b.numel()), default=0
    )
