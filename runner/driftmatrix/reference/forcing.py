"""The two passes that a verdict needs, for many requests at once: the oracle and the floor, along live's tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from driftmatrix.kv.cache import span
from driftmatrix.models.attention import around_attention, token_by_token
from driftmatrix.models.linear import rows_are_independent
from driftmatrix.models.lockstep import together
from driftmatrix.models.model import Model
from driftmatrix.reference import scoring
from driftmatrix.trace import Prefilled, Request, Trace

MOST_TOKENS, MOST_LOGITS = 4096, 2**27
"""The most that a batch of several requests holds. Its logits take 6 bytes each, for the oracle and a 16-bit floor."""
_MOST_REQUESTS, _MOST_THREADS = 64, 2048
"""Each of a request's two passes has a thread, and OpenMP gives each such thread workers of its own."""
_prompt: ContextVar[int | None] = ContextVar("prompt", default=None)
"""The length of the prompt, in a pass whose attention takes the later tokens one by one."""

Item = TypeVar("Item")


@dataclass(frozen=True)
class ForcedPass:
    model: Model
    ids: tuple[int, ...]
    tokens: tuple[int, ...]
    scratch: Path

    def run(self) -> Trace:
        """Runs the pass. Only the logits that chose an output token are computed."""
        model, prompt, steps = self.model, len(self.ids), len(self.tokens)
        if model.shape.states or model.shape.recomputes(
            prompt, steps
        ):  # the cache is also needed as the prompt left it
            prefilled = scoring.prefill(model, self.ids, self.scratch)
            trace = scoring.score(model, self.ids, prefilled, self.tokens, self.scratch)
            return Trace(trace.tokens, trace.logits, kv=trace.kv, decoded_kv=trace.decoded_kv, produced=prefilled)
        reset = _prompt.set(prompt if may_equal_decoding(model) else None)
        try:
            logits, kv = scoring.run_pass(model, (*self.ids, *self.tokens[:-1]), keep=steps, scratch=self.scratch)
        finally:
            _prompt.reset(reset)
        own, decoded = span(kv, 0, prompt), span(kv, prompt, None) if steps > 1 else None
        logits = logits.clone()  # or it would hold on to those of the whole batch
        return Trace(self.tokens, logits, kv=own, decoded_kv=decoded, produced=Prefilled(own, logits[0]))


def may_equal_decoding(model: Model) -> bool:
    """Whether a forced pass can have the very bits of stepwise decoding, which then need not be done."""
    return model.shape.plain and rows_are_independent(model.device, model.dtype)


def forced_together(passes: Sequence[ForcedPass]) -> list[Trace | Exception]:
    """A model that keeps a state in its own modules has one pass at a time."""
    with around_attention(_attend):
        return together([one.run for one in passes], alone=any(one.model.carrier.way != "store" for one in passes))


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
