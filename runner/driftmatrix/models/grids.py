"""Values rounded to the grids that quantized weights, activations and caches use."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Rule = Literal["peak", "span", "signed", "range", "offset", "zero_point", "signed_zero_point"]
"""How a group's scale is set. `peak`: its largest size is the highest level. `span`: that lies half a level higher,
as in compressed-tensors. `signed`: it is the lowest level, as in llama.cpp. With the others the levels run from its
least value to its greatest, and with a zero point one of them is 0. Otherwise they differ only in how ties fall."""
Group = int | Literal["row", "tensor", "block"] | None
"""What shares a scale: so many consecutive values, a row, the last two axes, or 128 by 128. FP8 can do without one."""

_NAMED: dict[str, tuple[int | torch.dtype, Rule]] = {
    "FP8 e4m3": (torch.float8_e4m3fn, "peak"),
    "FP8 e5m2": (torch.float8_e5m2, "peak"),
    "INT8": (8, "peak"),
    "INT4": (4, "peak"),
    "UINT8": (8, "offset"),
    "UINT4": (4, "offset"),
    "Q4_0": (4, "signed"),
}


@dataclass(frozen=True)
class Grid:
    """Rounding to the nearest level."""

    levels: int | torch.dtype
    """The bits of an integer, or an FP8 dtype."""
    group: Group
    rule: Rule = "peak"
    scales: torch.dtype = torch.float32
    """The dtype that scales are stored in."""

    @staticmethod
    def named(name: str, group: Group) -> "Grid":
        """The grid that a finding calls by this name."""
        levels, rule = _NAMED[name]
        return Grid(levels, group, rule)

    def rounded(self, values: Tensor, like: Tensor | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        """`values` is `[..., rows, columns]`. The arithmetic and the result are in `dtype`.

        With `like`, the scales are those of that tensor, and what lies beyond their reach is kept and not clipped.
        """
        groups, leading = (self._grouped(one.to(dtype)) for one in (values, values if like is None else like))
        done = self._on_levels(groups.flatten(-2), leading.flatten(-2), clips=like is None).reshape(groups.shape)
        whole = done.transpose(-3, -2).flatten(-4, -3).flatten(-2)
        return whole[..., : values.shape[-2], : values.shape[-1]].contiguous()

    def _grouped(self, values: Tensor) -> Tensor:
        """`[..., groups down, groups across, rows of a group, columns of a group]`, filled up with zeros."""
        rows, columns = values.shape[-2:]
        sizes: dict[Group, tuple[int, int]] = {"tensor": (rows, columns), "block": (128, 128)}
        down, across = (1, self.group) if isinstance(self.group, int) else sizes.get(self.group, (1, columns))
        if columns % across or rows % down:
            values = F.pad(values, (0, -columns % across, 0, -rows % down))
        return torch.unflatten(values.unflatten(-1, (-1, across)), -3, (-1, down)).transpose(-3, -2)

    def _on_levels(self, groups: Tensor, like: Tensor, clips: bool) -> Tensor:
        peak, low, high = like.abs().amax(-1, keepdim=True), like.amin(-1, keepdim=True), like.amax(-1, keepdim=True)
        if not clips:
            within = groups.clamp(-peak, peak) if self.rule in ("peak", "span", "signed") else groups.clamp(low, high)
            return self._on_levels(within, like, clips=True) + (groups - within)
        if isinstance(self.levels, torch.dtype):
            most = torch.finfo(self.levels).max
            step = self._stored(peak / most) if self.group else torch.ones_like(peak)
            return (groups / step).clamp(-most, most).to(self.levels).to(groups.dtype) * step
        half, top = 2 ** (self.levels - 1), 2**self.levels - 1
        if self.rule in ("peak", "span"):
            step = self._stored(peak / (half - 1 if self.rule == "peak" else half - 0.5))
            return (groups / step).round().clamp(-half, half - 1) * step
        if self.rule in ("signed", "range"):  # llama.cpp chooses the levels before it rounds the scale, and ties go up
            extreme = like.gather(-1, like.abs().argmax(-1, keepdim=True))
            step, low, first = (
                (extreme / -half, low * 0, half) if self.rule == "signed" else ((high - low) / top, low, 0)
            )
            levels = ((groups - low) * (1 / step).nan_to_num(0, 0, 0) + (first + 0.5)).floor().clamp(0, top)
            return torch.add((levels - first) * self._stored(step), low.to(self.scales).to(low.dtype))
        step = self._stored((high - low) / top)
        if self.rule == "offset":
            return ((groups - low) / step).round() * step + low
        if self.rule == "zero_point":
            zero = (-low / step).round()
            return (((groups / step).round() + zero).clamp(0, top) - zero) * step
        zero = (-half - low / step).round()
        return torch.mul((groups / step + zero).round().clamp(-half, half - 1) - zero, step)

    def _stored(self, scale: Tensor) -> Tensor:
        kept = scale.to(self.scales).to(scale.dtype)
        return torch.where(kept == 0, 1, kept)
