"""The two passes that a verdict needs, for many requests at once: the oracle and the floor, along live's tokens."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from driftmatrix.judge.tokens import first_difference
from driftmatrix.kv.cache import KV, joined, span, token_count
from driftmatrix.kv.spool import Spool
from driftmatrix.models.around_attention import around_attention
from driftmatrix.models.attention import token_by_token
from driftmatrix.models.linear import rows_are_independent
from driftmatrix.models.lockstep import together
from driftmatrix.models.model import Model
from driftmatrix.models.streaming import is_streamed
from driftmatrix.reference import scoring
from driftmatrix.trace import Prefilled, Request, Trace

MOST_TOKENS, MOST_LOGITS = 4096, 2**27
"""The most that a batch of several requests holds. Its logits take 6 bytes each, for the oracle and a 16-bit floor."""
_MOST_REQUESTS, _MOST_THREADS = 64, 2048
"""Each of a request's two passes has a thread, and OpenMP gives each such thread workers of its own."""
_LEAST_SHARED = 16
"""Tokens. A shorter prefix is computed again."""
_prompt: ContextVar[int | None] = ContextVar("prompt", default=None)
"""The length of the prompt, in a pass whose attention takes the later tokens one by one."""

Item = TypeVar("Item")


@dataclass(frozen=True)
class ForcedPass:
    model: Model
    ids: tuple[int, ...]
    tokens: tuple[int, ...]
    scratch: Path
    start: KV | None = None
    """The cache of the prompt's first tokens, if an earlier pass has computed them."""

    def run(self) -> Trace:
        """Runs the pass. Only the logits that chose an output token are computed."""
        model, prompt, steps = self.model, len(self.ids), len(self.tokens)
        if model.shape.states or model.shape.recomputes(
            prompt, steps
        ):  # the cache is also needed as the prompt left it
            prefilled = scoring.prefill(model, self.ids, self.scratch)
            trace = scoring.score(model, self.ids, prefilled, self.tokens, self.scratch)
            return Trace(trace.tokens, trace.logits, kv=trace.kv, decoded_kv=trace.decoded_kv, produced=prefilled)
        reset = _prompt.set(prompt if may_equal_decoding(model) and not self.start else None)
        try:
            fed = (*self.ids, *self.tokens[:-1])[token_count(self.start) if self.start else 0 :]
            logits, kv = scoring.run_pass(model, fed, self.start, steps, self.scratch)
        finally:
            _prompt.reset(reset)
        kv = Spool(self.scratch, joined(self.start, kv)) if self.start else kv
        own, decoded = span(kv, 0, prompt), span(kv, prompt, None) if steps > 1 else None
        logits = logits.clone()  # or it would hold on to those of the whole batch
        return Trace(self.tokens, logits, kv=own, decoded_kv=decoded, produced=Prefilled(own, logits[0]))


def may_equal_decoding(model: Model) -> bool:
    """Whether a forced pass can have the very bits of stepwise decoding, which then need not be done."""
    return model.shape.plain and rows_are_independent(model.device, model.dtype)


class Prefixes:
    """The last few prompts that each model has computed, whose caches serve later prompts that start alike."""

    def __init__(self) -> None:
        self._known: defaultdict[Model, deque[tuple[tuple[int, ...], KV]]] = defaultdict(deque)

    def add(self, done: ForcedPass, trace: Trace) -> None:
        if trace.kv and _can_share(done) and all(ids != done.ids for ids, _ in self._known[done.model]):
            (known := self._known[done.model]).append((done.ids, trace.kv))
            while len(known) > 1 and sum(len(ids) for ids, _ in known) > MOST_TOKENS:
                known.popleft()

    def started(self, one: ForcedPass) -> ForcedPass:
        found = ((_shared(one, ids), kv) for ids, kv in (self._known[one.model] if _can_share(one) else ()))
        length, kv = max(found, key=lambda pair: pair[0], default=(0, None))
        return replace(one, start=span(kv, 0, length)) if kv and length >= _LEAST_SHARED else one


def _can_share(one: ForcedPass) -> bool:
    return not (one.model.shape.states or one.model.shape.switch or one.model.sight)


def _shared(one: ForcedPass, ids: Sequence[int]) -> int:
    """The prompt's last token is always computed, for its logits."""
    differs = first_difference(one.ids, ids)
    return min(len(one.ids) - 1, len(one.ids) if differs is None else differs)


def forced_together(passes: Sequence[ForcedPass], prefixes: Prefixes | None = None) -> list[Trace | Exception]:
    """With `prefixes`, a pass waits for another that has much of its prompt, unless the model is streamed."""
    outcomes: dict[int, Trace | Exception] = {}
    while waiting := [at for at in range(len(passes)) if at not in outcomes]:
        wave: dict[int, ForcedPass] = {}
        for at in waiting:
            one = prefixes.started(passes[at]) if prefixes else passes[at]
            if not (prefixes and any(_gains_from(one, other) for other in wave.values())):
                wave[at] = one
        # A model that keeps a state in its own modules has one pass at a time.
        alone = any(one.model.carrier.way != "store" for one in wave.values())
        with around_attention(_attend):
            outcomes |= zip(wave, together([one.run for one in wave.values()], alone), strict=True)
        for at, one in wave.items():
            if prefixes and isinstance(trace := outcomes[at], Trace):
                prefixes.add(one, trace)
    return [outcomes[at] for at in range(len(passes))]


def _gains_from(one: ForcedPass, other: ForcedPass) -> bool:
    if one.model is not other.model or not _can_share(one) or is_streamed(next(one.model.module.parameters())):
        return False
    return _shared(one, other.ids) >= _LEAST_SHARED + (token_count(one.start) if one.start else 0)


def _attend(attend: Callable[..., Any], *given: Any, **named: Any) -> Any:
    prompt = _prompt.get()
    whole = prompt is None or named.get("position_bias") is not None
    return (attend if whole else partial(token_by_token, prompt or 0, attend))(*given, **named)


def in_batches(items: Iterable[Item], request_of: Callable[[Item], Request], vocab: int) -> Iterator[list[Item]]:
    batch: list[Item] = []
    tokens = logits = 0
    most = max(1, min(_MOST_REQUESTS, _MOST_THREADS // (2 * torch.get_num_threads())))
    for item in items:
        request = request_of(item)
        more = len(request.ids) + request.output, request.output * vocab
        if batch and (tokens + more[0] > MOST_TOKENS or logits + more[1] > MOST_LOGITS or len(batch) == most):
            yield batch
            batch, tokens, logits = [], 0, 0
        batch.append(item)
        tokens, logits = tokens + more[0], logits + more[1]
    yield from [batch] * bool(batch)
