"""The logprobs that a trace is judged on: which of them, and taken before or after the sampler's settings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from driftmatrix.sampler import Sampler
from driftmatrix.trace import Trace

Logprobs = Sequence[Mapping[int, float]]
"""For each output token, logprobs in nats by token id."""
LEADING = 20
"""As many logprobs as a server is asked for by default."""
_ROWS = 64
"""Rows of logits that are widened at a time."""
_USUALLY_KEPT = 1024
"""A cut is first looked for among so many of the best tokens, which spares sorting the vocabulary."""


@dataclass(frozen=True)
class Excerpt:
    """A part of live's logits or logprobs. An error in a few leading tokens vanishes in an average over all of them."""

    of_logits: bool
    tokens: int | None = None
    """How many a step: None for all, `LEADING` for the best ones, and 1 for the chosen one."""


def excerpts(live: Trace) -> Iterator[Excerpt]:
    """Each part that a route with less to show might have shown, the fullest first."""
    if live.logits is not None:
        yield from (Excerpt(True, tokens) for tokens in (None, LEADING, 1))
    if any(live.top or ()):
        yield Excerpt(False)
        yield from [Excerpt(False, 1)] * any(len(listed) > 1 for listed in live.top or ())


def logprobs_of(live: Trace, excerpt: Excerpt) -> Logprobs:
    tokens = live.tokens or ()
    if not excerpt.of_logits:
        pairs = zip(tokens, live.top or (), strict=False)
        return (
            [{token: top[token]} if token in top else {} for token, top in pairs] if excerpt.tokens else live.top or ()
        )
    steps = []
    for token, row in zip(tokens, () if live.logits is None else live.logits, strict=False):
        ids = [token] if excerpt.tokens == 1 else row.topk(min(LEADING, len(row))).indices.tolist()
        steps.append(dict(zip(ids, row.double().log_softmax(-1)[ids].tolist(), strict=True)))
    return steps


@dataclass(frozen=True)
class Processing:
    """Logprobs are taken after the sampler's temperature, and with `cut`, also after its top-k and top-p."""

    sampler: Sampler
    cut: bool
    slack: float
    """How far rounding may move a logit, in nats, and so move a token across the cut."""

    RAW: ClassVar["Processing"]

    def undone(self, top: Logprobs, oracle: Tensor) -> Logprobs:
        """The raw logprobs that have the same error against the oracle's logits `[steps, vocab]` as `top` has."""
        steps: list[Mapping[int, float]] = []
        for listed, row in zip(top, oracle, strict=False):
            ids, values = (
                torch.tensor([*listed], dtype=torch.long),
                torch.tensor([*listed.values()], dtype=torch.float64),
            )
            raw = row.double().log_softmax(-1)[ids] + self.error(row, ids, values) if listed else values
            steps.append(dict(zip(listed, raw.tolist(), strict=True)))
        return steps

    def error(self, logits: Tensor, ids: Tensor, values: Tensor) -> Tensor:
        """The error of one step's logprobs of these ids, in units of its raw logits `[vocab]`."""
        scaled = logits.double() / self.sampler.temperature
        total = self._totals(scaled[None], (scaled[ids] - values).mean()[None])
        return (values - scaled[ids] + total) * self.sampler.temperature

    def logprobs(self, logits: Tensor, tokens: Tensor, near: Tensor | None = None) -> Tensor:
        """Each token's logprob under its own row of `logits`. Where a cut leaves a doubt, the one closest to `near`."""
        parts = []
        for start in range(0, len(tokens), _ROWS):
            scaled, rows = (
                logits[start : start + _ROWS].double() / self.sampler.temperature,
                slice(start, start + _ROWS),
            )
            chosen = scaled.gather(1, tokens[rows, None])[:, 0]
            exact = self if near is not None else replace(self, slack=0)
            parts.append(chosen - exact._totals(scaled, chosen if near is None else chosen - near[rows]))
        return torch.cat(parts)

    def _totals(self, scaled: Tensor, wanted: Tensor) -> Tensor:
        """For each row, the logarithm of softmax's denominator: of those that a healthy cut may give, the nearest."""
        sampler, slack, whole = self.sampler, self.slack / self.sampler.temperature, scaled.logsumexp(-1, keepdim=True)
        if not self.cut:
            return whole[:, 0]
        vocab = scaled.shape[-1]
        for count in (min(vocab, max(_USUALLY_KEPT, 2 * (sampler.top_k or 0))), vocab):
            best = scaled.topk(count).values
            totals, k = best.logcumsumexp(-1), min(sampler.top_k or vocab, count)
            least = torch.full((len(best),), k)
            most = (best >= best[:, k - 1 : k] - slack).sum(-1)  # some samplers keep all that tie with the last
            if sampler.top_p < 1:
                # Some samplers take top-p of the top k, which keeps fewer, and others of the whole vocabulary.
                goal, of_top_k = (
                    math.log(sampler.top_p / (1 - sampler.top_p)),
                    totals[:, k - 1 : k] if sampler.top_k else whole,
                )
                least = least.minimum(((totals - of_top_k).exp().logit() < goal - slack).sum(-1) + 1)
                most = most.minimum(((totals - whole).exp().logit() < goal + slack).sum(-1) + 1)
            if most.max() < count:
                break
        kept = torch.arange(1, count + 1)
        allowed = (kept >= least[:, None]) & (kept <= least.maximum(most)[:, None])
        apart = (totals - wanted.nan_to_num()[:, None]).abs().clamp(max=1e30).masked_fill(~allowed, torch.inf)
        return totals.gather(1, apart.argmin(-1, keepdim=True))[:, 0]


Processing.RAW = Processing(Sampler(1.0), False, 0.0)


def processings(sampler: Sampler, slack: float) -> Iterator[Processing]:
    """The points after which a sampler's logprobs can be taken, besides the raw ones."""
    if sampler.temperature not in (0, 1):
        yield Processing(sampler, False, slack)
    if sampler.temperature and (sampler.top_k or sampler.top_p < 1):
        yield Processing(sampler, True, slack)
