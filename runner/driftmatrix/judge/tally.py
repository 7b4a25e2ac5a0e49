"""The error of many rollouts, added up in memory that does not grow with their number."""

import math
from dataclasses import dataclass

from torch import Tensor

_SPREAD = 1.5
"""The ratio of two mean errors over n tokens is taken to vary by at least this over the root of n."""


@dataclass
class Tally:
    """Sums of absolute errors in nats. The tokens of one rollout are not independent, so its sums are one draw."""

    tokens: int = 0
    error: float = 0.0
    floor: float = 0.0
    mismatch: float = 0.0
    """Between the two sides."""
    _errors: float = 0.0
    _floors: float = 0.0
    _products: float = 0.0

    def add(self, error: Tensor, floor: Tensor, mismatch: Tensor) -> None:
        """Each has one value for each token of one rollout."""
        ours, theirs = float(error.sum()), float(floor.sum())
        self.tokens, self.mismatch = self.tokens + len(error), self.mismatch + float(mismatch.sum())
        self.error, self.floor = self.error + ours, self.floor + theirs
        self._errors, self._floors = self._errors + ours**2, self._floors + theirs**2
        self._products += ours * theirs

    @property
    def ratio(self) -> float:
        return self.error / max(self.floor, 1e-30)

    def least(self, sigmas: float) -> float:
        """The ratio, less so many of its standard errors."""
        ratio = self.ratio
        variance = self._errors - 2 * ratio * self._products + ratio**2 * self._floors
        spread = max(max(variance, 0) ** 0.5 / max(self.error, 1e-30), _SPREAD / self.tokens**0.5)
        return ratio * math.exp(-sigmas * spread)
