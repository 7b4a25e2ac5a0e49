"""Live's error over the floor, with the range that chance allows it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from driftmatrix.judge.bounds import BOUNDS, RatioName
from driftmatrix.statement import Statement, state

_RESAMPLES = 200


@dataclass(frozen=True)
class Ratio:
    name: RatioName
    ratio: float
    low: float
    high: float
    where: Statement
    unrouted: bool = False
    """The error lies where no flip of a router could have caused it."""
    allowance: float = 1.0
    """The factor on its bound for a request that is one of very many."""

    @property
    def bound(self) -> float:
        return BOUNDS[self.name] * self.allowance

    @property
    def beyond(self) -> bool:
        """Whether even the low end of the range is over the bound."""
        return self.low > self.bound

    @property
    def within(self) -> bool:
        return self.ratio <= self.bound

    @property
    def stated(self) -> Statement:
        return state("ratio", ratio=self.ratio, where=self.where)


def excess(ratios: Iterable[Ratio]) -> float:
    """The largest ratio as a multiple of its own bound."""
    return max(ratio.ratio / ratio.bound for ratio in ratios)


def rms(x: Tensor) -> Tensor:
    """The root mean square over the last axis."""
    return x.square().mean(-1).sqrt()


def rounding(size: Tensor, dtype: torch.dtype) -> Tensor:
    """The RMS error of merely storing values of this RMS size: a step is 0.5 to 1 eps, and the error step / sqrt 12."""
    info = torch.finfo(dtype)
    return (size.clamp(min=max(info.tiny, 1e-15)) * info.eps) / 4


def typical(errors: Tensor, robust: bool) -> Tensor:
    """The typical error over the last axis: the RMS, or with `robust` the median, where a few wild positions are
    healthy.
    """
    return errors.median(-1).values if robust else rms(errors)


def _least_spread(positions: int) -> float:
    """Rounding strikes a position as a whole, so few positions measure the floor poorly however long each is."""
    return math.exp(1 / math.sqrt(positions))


def pooled(name: RatioName, error: Tensor, floor: Tensor, where: Statement, robust: bool = False) -> Ratio:
    """The ratio over all positions `[n]`.

    Its range comes from resampling them with a fixed seed, and has a least width.
    """
    error, floor = error.double(), floor.double()
    ratio = float(typical(error, robust) / typical(floor, robust))
    draws = torch.randint(len(error), (_RESAMPLES, len(error)), generator=torch.Generator().manual_seed(0))
    resampled = typical(error[draws], robust) / typical(floor[draws], robust)
    low, high = resampled.quantile(torch.tensor([0.025, 0.975], dtype=torch.float64)).tolist()
    spread = _least_spread(len(error))
    return Ratio(name, ratio, min(low, ratio / spread), max(high, ratio * spread), where)


def extreme(name: RatioName, ratio: float, positions: int, where: Statement, unrouted: bool = False) -> Ratio:
    """The ratio of the worst position to the worst floor.

    A maximum cannot be resampled, so the count sets its range.
    """
    spread = _least_spread(min(positions, 16))
    return Ratio(name, ratio, ratio / spread, ratio * spread, where, unrouted)
