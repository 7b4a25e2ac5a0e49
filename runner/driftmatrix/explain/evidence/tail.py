"""A few of a request's steps, computed again from the healthy oracle's cache of all that comes before them.

Such a pass costs the same after a prompt of any length. It shows what a change does to those tokens directly, and not
what it would have done to the cache.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.kv.cache import KV, joined, mapped, span
from driftmatrix.models.change import Change, Changed
from driftmatrix.models.model import Model
from driftmatrix.reference.scoring import run_pass

_EXCERPT = 10


@dataclass(frozen=True)
class Tail:
    steps: range
    fed: tuple[int, ...]
    earlier: KV | None
    positions: tuple[int, ...] = ()
    """Those of `fed`, if they do not follow one another."""

    @staticmethod
    def of(case: Case, steps: range, whole: bool = False) -> "Tail":
        """With `whole`, the pass starts from the first token, as it must where the cache cannot be cut."""
        oracle, prompt, shape = case.yardstick.oracle, len(case.request.ids), case.reference.shape
        ids, start = (*case.request.ids, *(case.live.tokens or ())), prompt - 1 + steps.start
        can_cut = start == prompt if shape.states else start and not shape.switch
        if whole or not (can_cut and oracle.kv):
            return Tail(steps, ids[: start + len(steps)], None)
        kv = joined(oracle.kv, oracle.decoded_kv) if start > prompt and oracle.decoded_kv else oracle.kv
        return Tail(steps, ids[start : start + len(steps)], span(kv, 0, start))

    @staticmethod
    def excerpt(case: Case, steps: range) -> "Tail":
        """The first steps, after just the prompt's first token, which is attention's sink, and its last few."""
        prompt, ids = len(case.request.ids), (*case.request.ids, *(case.live.tokens or ()))
        kept = (0, *range(max(1, prompt - _EXCERPT), prompt - 1 + len(steps)))
        return Tail(steps, tuple(ids[at] for at in kept), None, kept)

    def logits(self, change: Change, model: Model) -> Tensor:
        stored, kv = change.stored, self.earlier
        kv = mapped(kv, lambda _layer, _side, own: stored(own) if own.numel() else own) if kv and stored else kv
        change = replace(change, positions=lambda _own: torch.tensor([self.positions])) if self.positions else change
        return run_pass(Changed(model, change), self.fed, kv, len(self.steps))[0]
