"""The logprobs that a trace is judged on: which of them, and taken before or after the sampler's settings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from driftmatrix.sampler import Sampler
from driftmatrix.trace import Trace

Logprobs = Sequence[Mapping[int, float]]
"""For each output token, logprobs in nats by token id."""
LEADING = 20
"""As many logprobs as a server is asked for by default."""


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

    def undone(self, top: Logprobs, oracle: Tensor) -> Logprobs:
        """The raw logprobs that have the same error against the oracle's logits `[steps, vocab]` as `top` has."""
        steps: list[Mapping[int, float]] = []
        for listed, row in zip(top, oracle, strict=False):
            scaled, values = (
                row.double() / self.sampler.temperature,
                torch.tensor([*listed.values()], dtype=torch.float64),
            )
            totals = self._totals(scaled)
            total = totals[(totals - (scaled[list(listed)] - values).mean().nan_to_num()).abs().argmin()]
            raw = (values + total) * self.sampler.temperature - row.double().logsumexp(0)
            steps.append(dict(zip(listed, raw.tolist(), strict=True)))
        return steps

    def _totals(self, scaled: Tensor) -> Tensor:
        """The logarithm of softmax's denominator, for each number of tokens that a healthy cut may keep."""
        if not self.cut:
            return scaled.logsumexp(0, keepdim=True)
        sampler, slack = self.sampler, self.slack / self.sampler.temperature
        best = scaled.sort(descending=True).values
        totals, least = best.logcumsumexp(0), min(sampler.top_k or len(best), len(best))
        most = int((best >= best[least - 1] - slack).sum())  # some samplers keep all that tie with the last
        if sampler.top_p < 1:
            # Some samplers take top-p of the top k, which keeps fewer, and others of the whole vocabulary.
            odds, goal = (totals - totals[[least - 1, -1], None]).exp().logit(), torch.tensor(sampler.top_p).logit()
            least = min(least, int((odds[0] < goal - slack).sum()) + 1)
            most = min(most, int((odds[1] < goal + slack).sum()) + 1)
        return totals[least - 1 : max(least, most)]


def processings(sampler: Sampler, slack: float) -> Iterator[Processing]:
    """The points after which a sampler's logprobs can be taken, besides the raw ones."""
    if sampler.temperature not in (0, 1):
        yield Processing(sampler, False, slack)
    if sampler.temperature and (sampler.top_k or sampler.top_p < 1):
        yield Processing(sampler, True, slack)
