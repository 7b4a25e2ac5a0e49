"""Finds the sampler's settings that chosen tokens' logprobs come after, and those that the tokens were drawn with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from driftmatrix.judge.bounds import BOUNDS, IMPROVEMENT, PROJECTION
from driftmatrix.sampler import Sampler

RAW = Sampler(1.0)
_TOP_K = (None, 50, 20, 40, 64, 100, 10, 200, 128, 80, 60, 32, 30, 25, 16, 15, 8, 5, 4, 3, 2, 1)
_TOP_P = (1.0, 0.95, 0.9, 0.8, 0.99, 0.98, 0.97, 0.92, 0.85, 0.75, 0.7, 0.6, 0.5)
_CUTS = tuple(product(_TOP_K, _TOP_P))
_BEST, _BINS, _BIN = 256, 512, 0.05
"""Of each row, so many of the best logits are kept. The rest are counted in so many bins, each so many nats wide."""
_SLACK = 0.4
"""Nats by which rounding may lift a token into a cut."""
_OUTSIDE, _JUST_OUTSIDE = 8.0, 3.0
"""Nats that a token outside a cut costs, and one within `_SLACK` of it. One stray token must not rule a cut out."""
_SIGMAS = 4.0
_FOR_A_CUT = 3.0
"""Nats of likelihood that tokens must gain from a cut that nothing else shows, since one of many fits by chance."""


@dataclass(frozen=True)
class Rows:
    """The oracle's logits at some sampled tokens, in a form that is cheap to try settings on."""

    values: Tensor
    """`[tokens, columns]`, falling from 0."""
    counts: Tensor
    """How many tokens of the vocabulary each of `values` stands for."""
    chosen: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor) -> "Rows":
        logits = (logits.double() - logits.amax(-1, keepdim=True)).nan_to_num(-1e4).clamp(min=-1e4)
        best, ids = logits.topk(min(_BEST, logits.shape[-1]))
        rest = torch.ones_like(logits).scatter(1, ids, 0)
        bins = ((best[:, -1:] - logits) / _BIN).long().clamp(0, _BINS - 1)
        empty = logits.new_zeros(len(logits), _BINS if rest.any() else 0)
        counts, sums = (empty.scatter_add(1, bins, one) if rest.any() else empty for one in (rest, rest * logits))
        means = torch.where(counts > 0, sums / counts, -1e4)
        chosen = logits.gather(1, tokens[:, None])[:, 0]
        return cls(torch.cat([best, means], 1), torch.cat([torch.ones_like(best), counts], 1), chosen)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls(*(torch.cat([getattr(one, name) for one in parts]) for name in ("values", "counts", "chosen")))

    def logprobs(self, temperature: float, cuts: Sequence[tuple[int | None, float]]) -> tuple[Tensor, Tensor]:
        """The chosen tokens' logprobs, and how many nats each lies under the cut. Both are `[cuts, tokens]`."""
        mass = (self.counts * (self.values / temperature).exp()).cumsum(1)
        columns = mass.shape[1]
        last = torch.tensor([k - 1 if k and k <= min(_BEST, columns) else columns - 1 for k, _ in cuts])
        shares = torch.tensor([p for _, p in cuts], dtype=torch.float64)
        kept = torch.where(shares < 1, torch.searchsorted(mass, mass[:, last] * shares).minimum(last), last)
        under = (self.values.gather(1, kept) - self.chosen[:, None]).clamp(min=0) * (kept < columns - 1)
        logprobs = self.chosen[:, None] / temperature - mass.gather(1, kept).log()
        return logprobs.T, under.T

    def errors(self, values: Tensor, temperature: float, cuts: Sequence[tuple[int | None, float]]) -> Tensor:
        """How far each of `values` is from its token's logprob. One that is not finite counts for nothing."""
        logprobs, under = self.logprobs(temperature, cuts)
        return ((logprobs - values).abs() + (under > _SLACK)).nan_to_num(0, 0, 0)

    def likelihood(self, sampler: Sampler, any_cut: bool = False) -> tuple[float, Sampler]:
        """The logarithm of the tokens' probability. With `any_cut`, under the top-k and top-p that suit them best."""
        cuts = [(sampler.top_k, sampler.top_p), *_CUTS * any_cut]
        logprobs, under = self.logprobs(sampler.temperature, cuts)
        costs = torch.where(under > _SLACK, _OUTSIDE, _JUST_OUTSIDE * (under > 0))
        sums = (logprobs.clamp(max=0) - costs).sum(1) - _FOR_A_CUT * (torch.arange(len(cuts)) > 0)
        return float(sums.max()), Sampler(sampler.temperature, *cuts[int(sums.argmax())])

    def likeliest(self) -> tuple[float, Sampler]:
        """The usual settings under which the tokens are most probable."""
        return self.likelihood(Sampler(_descent(lambda heat: -self.likelihood(Sampler(heat), True)[0], 0.05)), True)


@dataclass(frozen=True)
class Fitted:
    sampler: Sampler
    share: float
    """The mean error that is left with it, as a share of what BF16 gives."""

    @property
    def is_settled(self) -> bool:
        return self.share <= BOUNDS["logits"]


def fit_logprobs(rows: Rows, values: Tensor, floor: float, expected: Sequence[Sampler]) -> Fitted:
    """The plainest settings that `values` come after. `floor` is the mean error of a raw logprob in BF16, in nats.

    A fault in the model resembles a small change of temperature. So where no settings leave only rounding, one of the
    `expected` is kept unless others are far better.
    """

    def errors(sampler: Sampler) -> Tensor:
        return rows.errors(values, sampler.temperature, [(sampler.top_k, sampler.top_p)])[0]

    def fitted(sampler: Sampler) -> Fitted:
        return Fitted(sampler, float(errors(sampler).mean()) * min(sampler.temperature, 1) / max(floor, 1e-30))

    def is_settled(sampler: Sampler) -> bool:
        return fitted(sampler).is_settled

    def best_at(heat: float, cuts: Sequence[tuple[int | None, float]] = _CUTS) -> Sampler:
        return Sampler(heat, *cuts[int(rows.errors(values, heat, cuts).sum(1).argmin())])

    def error_at(cut: Sampler, heat: float) -> float:
        return float(errors(replace(cut, temperature=heat)).sum())

    usual = _descent(lambda heat: float(errors(best_at(heat)).sum()), 0.05)
    one_cut = [(k, p) for k, p in _CUTS if k is None or p == 1]
    known = [*expected, RAW]
    best = known[0]

    def take_if_better(other: Sampler, factor: float) -> None:
        nonlocal best
        before, after = errors(best), errors(other)
        gain = float((before - after).sum()) / max(float((before - after).norm()), 1e-30)
        if (gain > _SIGMAS or before.sum() > PROJECTION.decisive * after.sum()) and before.sum() > factor * after.sum():
            best = other

    for other in (*known[1:], Sampler(usual), best_at(usual, one_cut), best_at(usual)):
        take_if_better(other, 1 if is_settled(other) else 2 if expected else 1.1)
    for step in (0.01, 0.001, 0.0001):
        cut = best_at(best.temperature if is_settled(best) else usual)
        heat = _descent(partial(error_at, cut), step, cut.temperature)
        for other in (replace(best, temperature=heat), best_at(heat)):
            take_if_better(other, IMPROVEMENT if is_settled(other) else math.inf)
    return fitted(best)


def _descent(cost: Callable[[float], float], step: float, start: float | None = None) -> float:
    """The temperature at which `cost` has a minimum, going downhill from `start` or from a coarse grid's best."""
    costs: dict[float, float] = {}

    def at(heat: float) -> float:
        return costs[heat] if heat in costs else costs.setdefault(heat, cost(heat) if heat > 0 else math.inf)

    best = start or min((1.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 1.2, 1.5, 2.0), key=at)
    for _ in range(40):
        if (nearest := min((best, round(best - step, 6), round(best + step, 6)), key=at)) == best:
            break
        best = nearest
    return best
