"""Whether sampled tokens could have come from the declared sampler on the oracle's logits.

The test is a likelihood ratio against the same sampler at other temperatures. Under the declared one, the mean of those
ratios has expectation 1 however the tokens depend on each other, so it passes 1 / a with probability at most a
(Ville's inequality). The ratios multiply over tokens, and so requests can be pooled.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.logits import leading_floor
from driftmatrix.sampler import Sampler
from driftmatrix.statement import Statement, state
from driftmatrix.verdict import Verdict

FALSE_ALARMS = 1e-4
"""The chance that a healthy cell's tokens, all together, are called drift."""
OFF = ("choices.outside", "choices.off")
"""The reasons for a drift that rests on sampled tokens."""
ALONE = 1e-9
"""The chance that one healthy request is called drift on its own. It is tiny, since a log may have very many."""

_FACTORS = tuple(2 ** (eighths / 8) for eighths in (-16, -8, -6, -4, -2, -1, 1, 2, 4, 6, 8, 16))
"""Other temperatures, as multiples of the declared one."""
_ENOUGH = 125.0
"""The summed variance of the tokens' logprobs, in nats squared, at which a temperature that is off by a factor of 1.5
is expected to give a ratio of 1,000."""
_LEAST_TOKENS, _PLENTY = 64, 1024
"""Fewer tokens than the first never pass. The second is enough even for a sampler so cold that it hardly varies."""


@dataclass(frozen=True)
class Choices:
    """What some sampled tokens show. Those of several requests add up."""

    tokens: int = 0
    evidence: tuple[float, ...] = (0.0,) * len(_FACTORS)
    """The logarithm of the likelihood ratio for each of `_FACTORS`."""
    information: float = 0.0
    temperatures: frozenset[float] = frozenset()

    def __add__(self, other: "Choices") -> "Choices":
        evidence = tuple(a + b for a, b in zip(self.evidence, other.evidence, strict=True))
        information, temperatures = self.information + other.information, self.temperatures | other.temperatures
        return Choices(self.tokens + other.tokens, evidence, information, temperatures)

    @property
    def against(self) -> float:
        """The evidence against the declared sampler: the logarithm of the mean likelihood ratio."""
        return float(torch.tensor(self.evidence).logsumexp(0)) - math.log(len(_FACTORS))

    def weigh(self, false_alarms: float) -> tuple[Verdict, Statement]:
        if self.against > -math.log(false_alarms):
            declared = next(iter(self.temperatures)) if len(self.temperatures) == 1 else None
            factor, at_edge = self._best_factor()
            fit = {"declared": declared, "factor": factor, "at_edge": at_edge}
            return "drift", state("choices.off", tokens=self.tokens, odds=round(1 / false_alarms), **fit)
        if self.tokens >= _PLENTY or (self.tokens >= _LEAST_TOKENS and self.information >= _ENOUGH):
            return "noise", state("choices.fit", tokens=self.tokens)
        needed = self.tokens * _ENOUGH / max(self.information, 1e-9)
        needed = min(_PLENTY, max(_LEAST_TOKENS, 10 * math.ceil(needed / 10)))
        return "inconclusive", state("choices.few", tokens=self.tokens, needed=needed)

    def _best_factor(self) -> tuple[float, bool]:
        """The top of a parabola through the best three factors, and whether the best is the last that was tried."""
        points = sorted([*zip(map(math.log, _FACTORS), self.evidence, strict=True), (0.0, 0.0)])
        best = max(range(len(points)), key=lambda index: points[index][1])
        if best in (0, len(points) - 1):
            return math.exp(points[best][0]), True
        (a, at_a), (b, at_b), (c, at_c) = points[best - 1 : best + 2]
        left, right = (b - a) * (at_b - at_c), (c - b) * (at_b - at_a)
        return math.exp(b - ((b - a) * left - (c - b) * right) / (2 * (left + right) or 1)), False


def choice_slack(oracle: Tensor, reference: Tensor, dtype: torch.dtype) -> float:
    """The most, in nats, by which rounding may raise one leading logit over another."""
    return BOUNDS["choice"] * float(leading_floor(oracle, reference, dtype))


def first_impossible(
    tokens: Sequence[int], sampler: Sampler, oracle: Tensor, reference: Tensor, dtype: torch.dtype
) -> Statement | None:
    """The first token that top-k or top-p rules out, even with its logit raised by as much as rounding may."""
    slack = choice_slack(oracle, reference, dtype)
    for step, (token, logits) in enumerate(zip(tokens, oracle, strict=False)):
        ahead = logits > logits[token] + slack
        # Some servers take top-p of the whole vocabulary and others of the top k. The first lets more through.
        mass = float((logits.double() / sampler.temperature).softmax(-1)[ahead].sum())
        mass *= math.exp(-slack / sampler.temperature * (1 - mass))
        if int(ahead.sum()) >= (sampler.top_k or len(logits)):
            return state("choices.outside", step=step, rank=int(ahead.sum()) + 1, key="top_k", value=sampler.top_k)
        if sampler.top_p < 1 and mass > sampler.top_p:
            return state("choices.outside", step=step, rank=int(ahead.sum()) + 1, key="top_p", value=sampler.top_p)
    return None


def choices_of(
    tokens: Sequence[int], sampler: Sampler, oracle: Tensor, reference: Tensor, dtype: torch.dtype
) -> Choices:
    temperature = sampler.temperature
    # Noise in the logits acts as extra heat (the probit rule), so only heat beyond the most that rounding gives counts.
    noise = BOUNDS["logits"] * float(leading_floor(oracle, reference, dtype))
    warmest = math.sqrt(temperature**2 + math.pi / 4 * noise**2)
    others = [factor * (warmest if factor > 1 else temperature) for factor in _FACTORS]
    heats = torch.tensor([temperature, warmest, *others], dtype=torch.float64)[:, None]
    likelihoods, information = torch.zeros(len(heats), dtype=torch.float64), 0.0
    for token, logits in zip(tokens, oracle, strict=False):
        kept = _kept(logits.double() - logits.max(), sampler)
        chosen = (logits[token].double() - logits.max()).clamp(min=kept.min())  # rounding may let in one just outside
        likelihoods += chosen / heats[:, 0] - (kept.float() / heats.float()).logsumexp(-1)
        logprobs = (kept / temperature).log_softmax(-1)
        information += float((logprobs.exp() * (logprobs - (logprobs.exp() * logprobs).sum()) ** 2).sum())
    evidence = (
        float(value - likelihoods[int(factor > 1)]) for factor, value in zip(_FACTORS, likelihoods[2:], strict=True)
    )
    return Choices(len(tokens), tuple(evidence), information, frozenset({temperature}))


def _kept(logits: Tensor, sampler: Sampler) -> Tensor:
    """The logits of the tokens that the sampler may choose."""
    logits = logits.clamp(min=-1e4)
    if sampler.top_k is None and sampler.top_p == 1:
        return logits
    best = logits.topk(min(sampler.top_k or len(logits), len(logits))).values
    chances = (best / sampler.temperature).softmax(-1)
    return best[(chances.cumsum(0) - chances < sampler.top_p) | (sampler.top_p == 1)]
