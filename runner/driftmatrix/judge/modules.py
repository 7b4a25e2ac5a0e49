"""The error of one tensor inside the model, against what rounding costs in the operations that make it."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from driftmatrix.judge.bounds import BOUNDS, MAGNIFIED
from driftmatrix.judge.errors import HUGE, Errors, Rule, measure
from driftmatrix.judge.ratio import rounding


@dataclass(frozen=True)
class Reading(Errors):
    """The error of one site: RMS over the channels, for each token that live shows."""

    rule = Rule("module_token", least_size=0)
    rows: Tensor
    """The tokens' positions in the sequence."""
    prompt: int
    """The prompt's length. The prefill and the decoder have kernels of their own, so each is judged alone."""
    by_token: bool = True
    """False where a healthy router may have flipped unseen, so that one token proves nothing."""

    @property
    def ratios(self) -> Tensor:
        return self.error / self.floor

    @property
    def peak_floor(self) -> Tensor:
        return torch.where(self.rows == 0, MAGNIFIED, 1) * super().peak_floor

    @property
    def phases(self) -> list[Tensor]:
        return [part for part in (self.rows < self.prompt, self.rows >= self.prompt) if part.any()]

    @property
    def typical(self) -> float:
        return max(float(self.ratios[part].median()) for part in self.phases)

    def _least(self, part: Tensor) -> float:
        """The phase's median ratio, less what chance allows it, as for the verdict's own ratios."""
        tokens = int(part.sum())
        enough = tokens >= (3 if self.by_token else 8)
        return float(self.ratios[part].median()) / math.exp(tokens**-0.5) if enough else 0.0

    @property
    def least_typical(self) -> float:
        return max(map(self._least, self.phases))

    @cached_property
    def wrong(self) -> Tensor:
        """The tokens that are off, if the tensor is beyond a bound; otherwise none."""
        wrong = self.over & (self.by_token | (self.error >= HUGE))
        for part in self.phases:
            if self._least(part) > BOUNDS["module"]:
                wrong = wrong | (part & (self.ratios > BOUNDS["module"]))
        return wrong

    @property
    def off(self) -> bool:
        return bool(self.wrong.any())

    @property
    def ratio(self) -> float:
        """The error over the floor at a typical wrong token; or if none is wrong, at a typical token."""
        return float(self.ratios[self.wrong].median()) if self.off else self.typical

    def in_wrong_phase(self, rows: Tensor) -> Tensor:
        """Which of these positions are in the prefill, or the decoding, if that has a wrong token."""
        wrong = self.rows[self.wrong]
        return torch.where(rows < self.prompt, (wrong < self.prompt).any(), (wrong >= self.prompt).any())

    def at(self, rows: Tensor) -> float | None:
        """The median ratio at those of these positions that it has."""
        shared = torch.isin(self.rows, rows)
        return float(self.ratios[shared].median()) if shared.any() else None

    def with_floor(self, other: "Reading") -> "Reading":
        return replace(self, floor=torch.maximum(self.floor, other.floor))


def read(rows: Tensor, error: Tensor, floor: Tensor, truth: Tensor, dtype: torch.dtype, prompt: int) -> Reading:
    """`error` is live's and `floor` the reference's, each less `truth`, which is the oracle's: `[rows, channels]`.

    A token at which the oracle or the reference is not finite was fed a NaN, and counts as right.
    """
    ours, theirs, size = measure(error.double(), floor.double(), truth.double(), dtype)
    judged = size.isfinite() & theirs.isfinite()
    size = torch.where(judged, size, 1).clamp(min=1e-15)
    return Reading(torch.where(judged, ours, 0), torch.where(judged, theirs, rounding(size, dtype)), size, rows, prompt)
