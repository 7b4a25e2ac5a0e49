"""Whether a converted weight is its source's, and if not, what became of it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from driftmatrix.statement import Statement, state

_LIMITS = {16: 0.02, 8: 0.1, 6: 0.15, 5: 0.3, 4: 0.5, 0: 0.8}
"""The relative RMS error allowed, by the checkpoint's fewest bits. benchmarks/README.md has healthy values."""
_FIT_ON = 4096  # rows


def apart(ours: Tensor, source: Tensor) -> float:
    return float(((ours - source).norm() / source.norm().clamp(min=1e-30)).nan_to_num(torch.inf))


def _flat(tensor: Tensor) -> Tensor:
    values = tensor.float().cpu().squeeze()
    return values.flatten(0, -2) if values.ndim > 1 else values.reshape(-1)


@dataclass(frozen=True)
class Pair:
    """A converted weight and its source, both in FP32. A matrix is `[rows, columns]`."""

    ours: Tensor
    source: Tensor
    bits: int
    experts: int = 1
    """How many matrices lie one above another in it."""

    @classmethod
    def of(cls, ours: Tensor, source: Tensor, bits: int) -> "Pair":
        return cls(_flat(ours), _flat(source), bits, source.squeeze().shape[:-2].numel())

    @property
    def error(self) -> float:
        return apart(self.ours, self.source)

    @property
    def _factor(self) -> float:
        return float((self.ours * self.source).sum() / self.source.square().sum())

    @property
    def limit(self) -> float:
        """The error allowed.

        It is higher under one scale for a whole matrix or row, where an outlier costs the rest their digits.
        """
        if self.source.ndim < 2 or self.bits >= 16:
            return _LIMITS[16]
        peak = self.source.abs().max() if self.bits == 8 else self.source.abs().amax(-1).square().mean().sqrt()
        even = float(peak / 2 ** (self.bits - 1) / 12**0.5 / self.source.square().mean().sqrt().clamp(min=1e-30))
        return min(0.8, max(1.5 * even, next(limit for bits, limit in _LIMITS.items() if self.bits >= bits)))

    @property
    def wrong(self) -> bool:
        """Whether the weight is wrong: as a whole, by one factor, or in a few rows of the usual size, such as one
        head's.

        Rounding is about unbiased, so a factor shows long before the error is over its limit.
        """
        if self.error > self.limit or abs(self._factor - 1) > 0.1 + apart(self.ours / self._factor, self.source) ** 2:
            return True
        if self.source.ndim < 2:
            return False
        sizes = self.source.norm(dim=1)
        lost = ((self.ours - self.source).norm(dim=1) > 0.95 * sizes) & (sizes > sizes.median() / 2)
        return int(lost.sum()) > len(sizes) // 200

    def near(self, candidate: Tensor) -> bool:
        return candidate.shape == self.ours.shape and apart(self.ours, candidate) <= self.limit

    @property
    def refitted(self) -> Tensor:
        """The source with the factor for each row and column that brings it nearest to ours.

        AWQ and SmoothQuant give weights such factors, and undo them in a neighbour, which leaves the model as it was.
        """
        if self.source.ndim < 2:
            return self.ours
        ours, fitted = (one.unflatten(0, (self.experts, -1)) for one in (self.ours, self.source))
        for axis in (1, 2) * 4:
            factors = (ours * fitted).sum(axis, keepdim=True) / fitted.square().sum(axis, keepdim=True)
            fitted = fitted * factors.nan_to_num(1).clamp(min=0)
        return torch.flatten(fitted, 0, 1)

    @property
    def rescaled(self) -> bool:
        return bool(self.ours.any()) and self.near(self.refitted)

    def explained(self, others: Mapping[str, Tensor], head_dim: int) -> Statement:
        """Says what became of a wrong weight. `others` are the source's other tensors of this shape."""
        return next(self._explanations(others, head_dim), state("converted.unknown"))

    def _explanations(self, others: Mapping[str, Tensor], head_dim: int) -> Iterator[Statement]:
        ours, source = self.ours, self.source
        if not ours.isfinite().all() or not ours.any():
            yield state("converted.blank", zero=not ours.any())
        for offset in (1, -1) if source.ndim == 1 else ():
            if self.near(source + offset):
                yield state("converted.offset", offset=offset)
        factor = self._factor
        if factor > 0 and self.near(source * factor) and apart(ours, source * factor) < apart(ours, source) / 2:
            yield state("converted.scaled", factor=factor)
        if source.ndim == 2 and self.near(source.T):
            yield state("converted.transposed")
        for halves in ((2, -1), (-1, 2)) if len(source) % head_dim == 0 and head_dim % 2 == 0 else ():
            moved = source.unflatten(0, (-1, head_dim)).unflatten(1, halves).transpose(1, 2).reshape(source.shape)
            if self.near(moved):
                yield state("converted.pairing")
        yield from (state("converted.other", name=name) for name, other in others.items() if self.near(_flat(other)))
        for axis in (0, 1) if source.ndim == 2 else ():
            if source.shape[axis] <= 8 * _FIT_ON:
                lines, known = (torch.nn.functional.normalize(x.movedim(axis, 0)[:, :_FIT_ON]) for x in (ours, source))
                order = torch.cat([(part @ known.T).argmax(1) for part in lines.split(1024)])
                if (moved := order != torch.arange(len(order))).any() and self.near(source.index_select(axis, order)):
                    yield state("converted.permuted", axis=axis, count=int(moved.sum()), total=len(order))
        large = source.abs() > source.square().mean().sqrt()
        same_signs = (ours * source > 0)[large].float().mean() > 0.98
        if same_signs and source.ndim == 2:
            yield state("converted.scales", factor=float(ours.norm() / source.norm()))
