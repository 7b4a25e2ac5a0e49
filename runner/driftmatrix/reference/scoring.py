"""Forward passes that hold one layer of the cache at a time: how the oracle and the floor score given tokens."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from driftmatrix import progress
from driftmatrix.kv.cache import KV, States, joined, span, states_of, token_count
from driftmatrix.kv.spool import Spool
from driftmatrix.models.model import Model, OwnCache
from driftmatrix.trace import Prefilled, Trace


class _EnoughError(BaseException):
    """Ends a pass once the layers that were asked for are in hand. It is no failure, so no edit may catch it."""


class _Pass:
    def __init__(self, earlier: KV | None, made: Spool, layers: int | None, seen: KV | None) -> None:
        self.past = token_count(earlier) if earlier else 0
        self.states = {name: state[None] for name, state in states_of(earlier).items()}
        self._earlier, self._made, self._layers, self._seen = earlier, made, layers, seen

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        self._made.append((key[0], value[0]))
        progress.within(f"layer {layer}")
        if layer + 1 == self._layers:
            raise _EnoughError
        parts = [self._earlier[layer]] if self._earlier and self.past else []
        parts.append(self._seen[layer] if self._seen and len(self._seen[layer][0]) else (key[0], value[0]))
        keys, values = ([side.to(key) for side in sides] for sides in zip(*parts, strict=True))
        return torch.cat(keys, dim=1)[None], torch.cat(values, dim=1)[None]


def run_pass(
    model: Model, ids: Sequence[int], earlier: KV | None = None, keep: int = 1, scratch: Path | None = None
) -> tuple[Tensor, KV]:
    """The logits `[keep, vocab]` at the last tokens of `ids`, and the cache that `ids` add to `earlier`.

    If the model is prefilled again among those tokens, the cache is the one from before that.
    """
    if not earlier and (switch := model.shape.switch) and model.shape.recomputes(len(ids) - keep + 1, keep):
        later = len(ids) - switch.length
        logits, kv = run_pass(model, ids[: switch.length], keep=keep - later, scratch=scratch)
        return torch.cat([logits, run_pass(model, ids, keep=later, scratch=scratch)[0]]), kv
    if not earlier and (sight := model.sight) and sight.placeholder in ids[(prompt := len(sight.ids)) :]:
        logits, kv = run_pass(model, ids[:prompt], keep=max(1, keep - len(ids) + prompt), scratch=scratch)
        more, decoded = run_pass(model, ids[prompt:], kv, len(ids) - prompt, scratch)  # in which it is just a token
        return torch.cat([logits, more])[-keep:], joined(kv, decoded)
    if earlier and len(ids) > 1 and not model.carrier.takes_pieces:
        logits, kv = in_steps(model, ids, earlier, scratch)
        return logits[-keep:], kv
    store = _Pass(earlier, made := Spool(scratch), None, None)
    logits = model.forward(torch.tensor([ids]), store, keep=keep)[0]
    made.states = {name: state[0].cpu() for name, state in store.states.items()}
    return logits, made


def in_steps(
    model: Model, ids: Sequence[int], earlier: KV, scratch: Path | None, narrow: bool = False
) -> tuple[Tensor, KV]:
    """As `run_pass`, one token at a time. With `narrow`, each state is stored in the model's dtype between them."""
    cache, rows = OwnCache(model, earlier), []
    for token in ids:
        cache.states.update(narrowed(cache.states, model.dtype) if narrow else {})
        rows.append(model.forward(torch.tensor([[token]]), cache)[0, -1])
    return torch.stack(rows), Spool(scratch, cache.read(token_count(earlier)))


def narrowed(states: States, dtype: torch.dtype) -> States:
    return {name: state.to(dtype) if state.is_floating_point() else state for name, state in states.items()}


def cache_of(
    model: Model,
    ids: Sequence[int],
    earlier: KV | None = None,
    layers: int | None = None,
    seen: KV | None = None,
    scratch: Path | None = None,
) -> KV:
    """The cache of `ids`, in the first `layers` layers. With `seen`, attention reads that in place of it."""
    made = Spool(scratch)
    with suppress(_EnoughError):
        decoded = len(ids) if earlier and model.shape.switch else 1  # each of those has frequencies of its own
        model.forward(torch.tensor([ids]), _Pass(earlier, made, layers, seen), keep=decoded)
    return made


def prefill(model: Model, ids: Sequence[int], scratch: Path | None = None) -> Prefilled:
    logits, kv = run_pass(model, ids, scratch=scratch)
    return Prefilled(kv, logits[0])


def score(
    model: Model,
    ids: Sequence[int],
    prefilled: Prefilled,
    tokens: Sequence[int],
    scratch: Path | None = None,
    narrow: bool = False,
) -> Trace:
    """`model` forced along `tokens` after the prompt `ids`; with `narrow`, as `in_steps` does it."""
    assert prefilled.logits is not None
    logits, decoded = prefilled.logits[None], None
    if model.shape.recomputes(len(ids), len(tokens)):
        logits = torch.cat([logits, run_pass(model, (*ids, *tokens[:-1]), keep=len(tokens), scratch=scratch)[0][1:]])
    elif len(tokens) > 1:
        rest, decoded = (
            in_steps(model, tokens[:-1], prefilled.kv, scratch, narrow)
            if narrow
            else run_pass(model, tokens[:-1], prefilled.kv, len(tokens) - 1, scratch)
        )
        logits = torch.cat([logits, rest])
    return Trace(tuple(tokens), logits, kv=prefilled.kv, decoded_kv=decoded)


def last_logits(model: Model, ids: Sequence[int], prefilled: Prefilled) -> Tensor:
    """The producer's own, or else those of the last prompt token run once more over the cache before it.

    A state cannot be taken back by a token, so a model with states runs the whole prompt for them.
    """
    if prefilled.logits is not None:
        return prefilled.logits
    if model.shape.states:
        return run_pass(model, ids)[0][0]
    return run_pass(model, ids[-1:], span(prefilled.kv, 0, len(ids) - 1))[0][0]
