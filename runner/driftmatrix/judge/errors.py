"""The one measure of error, for logits, K and V, states and modules. Each kind gives its `Rule`, as data."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from driftmatrix.judge.bounds import BOUNDS, BoundName
from driftmatrix.judge.ratio import rms, rounding

HUGE = 1e12
"""Errors are cut off here, so that their squares stay finite."""


class Rule(NamedTuple):
    worst: BoundName
    """The bound on the error of any one value of `Errors`."""
    least_size: float | None = None
    """Where sizes differ by orders of magnitude, each error counts as a share of its own values' size. This is the
    least size that counts, as a share of the median size."""
    never_blank: bool = False
    """No rounding leaves such values all zero, so zeros are off however wide the floor is."""


@dataclass(frozen=True)
class Errors:
    """RMS values along a last axis of positions, or of heads, that are held to one floor."""

    rule: ClassVar[Rule]
    error: Tensor
    """Live against the oracle; `HUGE` where live is not finite."""
    floor: Tensor
    """The reference against the oracle, and never less than the dtype's own rounding."""
    size: Tensor
    """The size of the oracle's values."""

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.error, self.floor, self.size

    @property
    def counted(self) -> Tensor:
        """`error`, less what is forgiven."""
        return self.error

    @property
    def peak_floor(self) -> Tensor:
        """The worst floor along the axis, since rounding that a model magnifies strikes positions by chance."""
        unit = 1 if self.rule.least_size is None else self.size.clamp(min=self._least_size)
        return unit * (self.floor / unit).amax(-1, keepdim=True)

    @cached_property
    def peaks(self) -> Tensor:
        """Each error over `peak_floor`. A blank one stands against its own floor, and is always over the bound."""
        peaks = self.counted / self.peak_floor
        if not self.rule.never_blank:
            return peaks
        own = torch.minimum(self.floor, self.size / (2 * BOUNDS[self.rule.worst]))
        return torch.where(self.blank, self.error / own, peaks)

    @property
    def over(self) -> Tensor:
        """Where the error is over its bound; or not finite, even if the reference overflows too."""
        return (self.peaks > BOUNDS[self.rule.worst]) | (self.error >= HUGE)

    @property
    def blank(self) -> Tensor:
        """Where live's values are all zero, and the reference's are not."""
        return (self.error == self.size) & (self.floor < self.size) & (self.size > self._least_size)

    @property
    def _least_size(self) -> float:
        return max(self.rule.least_size * float(self.size.median()), 1e-30) if self.rule.least_size else 0.0


def measure(error: Tensor, floor: Tensor, truth: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of `Errors`, from live's values and the reference's, each less `truth`, which is the oracle's.

    The last axis is that of channels. `dtype` is what live claims to keep the values in.
    """
    size = rms(truth)
    return rms(error).nan_to_num(nan=HUGE).clamp(max=HUGE), torch.maximum(rms(floor), rounding(size, dtype)), size
