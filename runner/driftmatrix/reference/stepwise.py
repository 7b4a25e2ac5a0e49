"""The reference: unmodified transformers in a plain greedy loop, one request at a time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from driftmatrix.kv.spool import Spool
from driftmatrix.models.change import Change, Changed
from driftmatrix.models.model import Model, OwnCache
from driftmatrix.models.rope_switch import prompts_of
from driftmatrix.reference.scoring import last_logits
from driftmatrix.trace import Prefilled, Request, Trace


@dataclass(frozen=True)
class Stepwise:
    model: Model
    scratch: Path | None = None

    def prefill(self, ids: Sequence[int], width: int | None = None) -> Prefilled:
        """The whole prompt at once, or in pieces of `width`."""
        started = time.perf_counter()
        cache = OwnCache(self.model)
        for piece in torch.tensor([ids]).split((self.model.carrier.takes_pieces and width) or len(ids), dim=1):
            with prompts_of([len(ids)]):
                logits = self.model.forward(piece, cache)
        seconds = time.perf_counter() - started
        return Prefilled(Spool(self.scratch, cache.read()), logits[0, -1], seconds)

    def decode(
        self,
        request: Request,
        prefilled: Prefilled,
        forced: Sequence[int] = (),
        offset: int = 0,
        until: Callable[[list[int]], bool] = lambda _tokens: False,
    ) -> Trace:
        """Continues from any cache: along `forced` as far as that goes, then greedily, or `until` it is enough.

        `offset` is added to every position, for a cache whose positions do not count from 0.
        """
        started = time.perf_counter()
        shifted = Changed(self.model, Change(positions=lambda true: true + offset)) if offset else self.model
        logits = [last_logits(shifted, request.ids, prefilled)]
        cache = OwnCache(self.model, prefilled.kv)
        tokens: list[int] = []
        while True:
            tokens.append(forced[len(tokens)] if len(tokens) < len(forced) else int(logits[-1].argmax()))
            if request.finished(tokens) or until(tokens):
                break
            fed = tokens[-1:]
            if self.model.shape.recomputes(len(request.ids) + len(tokens) - 1, 2):
                cache, fed = OwnCache(self.model), [*request.ids, *tokens]
            positions = torch.arange(cache.past, cache.past + len(fed))[None] + offset if offset else None
            logits.append(self.model.forward(torch.tensor([fed]), cache, positions)[0, -1])
        goes_on = len(tokens) > 1 and not self.model.shape.recomputes(len(request.ids), len(tokens))
        return Trace(
            tuple(tokens),
            torch.stack(logits),
            kv=prefilled.kv,
            decoded_kv=Spool(self.scratch, cache.read(len(request.ids))) if goes_on else None,
            produced=prefilled,
            unread=prefilled.unread,
            seconds=prefilled.seconds + time.perf_counter() - started,
        )
