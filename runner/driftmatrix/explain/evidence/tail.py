"""A few of a request's steps, computed again from the healthy oracle's cache of all that comes before them.

Such a pass costs the same after a prompt of any length. It shows what a change does to those tokens directly, and not
what it would have done to the cache.
"""

from dataclasses import dataclass

from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.kv.cache import KV, joined, mapped, span
from driftmatrix.models.change import Change, Changed
from driftmatrix.models.model import Model
from driftmatrix.reference.scoring import run_pass


@dataclass(frozen=True)
class Tail:
    steps: range
    fed: tuple[int, ...]
    earlier: KV | None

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

    def logits(self, change: Change, model: Model) -> Tensor:
        stored, kv = change.stored, self.earlier
        kv = mapped(kv, lambda _layer, _side, own: stored(own) if own.numel() else own) if kv and stored else kv
        return run_pass(Changed(model, change), self.fed, kv, len(self.steps))[0]
