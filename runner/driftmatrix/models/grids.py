"""Values rounded to the grids that quantized weights and caches use."""

import torch
from torch import Tensor

_FLOATS = {"FP8 e4m3": torch.float8_e4m3fn, "FP8 e5m2": torch.float8_e5m2}
_LEVELS = {"INT8": 127, "INT4": 7, "UINT8": 255, "UINT4": 15}


def on_grid(values: Tensor, grid: str, group: int | None) -> Tensor:
    """`group` consecutive values share a scale, which their extremes set. With None, FP8 has no scale.

    `grid` is `FP8 e4m3`, `FP8 e5m2`, `INT8`, `INT4`, `UINT8`, `UINT4`, or llama.cpp's `Q4_0`.
    """
    rows = values.reshape(-1, group or 1)
    low = rows.amin(-1, keepdim=True) if grid.startswith("U") else rows.new_zeros(())
    reach = (rows - low).abs().amax(-1, keepdim=True).clamp(min=torch.finfo(rows.dtype).tiny * 512)
    if grid in _FLOATS:
        most = torch.finfo(_FLOATS[grid]).max
        step = reach / most if group else 1
        rounded = (rows / step).clamp(-most, most).to(_FLOATS[grid]).to(rows.dtype) * step
    elif grid == "Q4_0":  # the extreme value, whatever its sign, lands on -8
        step = reach * rows.gather(-1, rows.abs().argmax(-1, keepdim=True)).sign() / -8
        rounded = (rows / step).nan_to_num().round().clamp(-8, 7) * step
    else:
        step = reach / _LEVELS[grid]
        rounded = ((rows - low) / step).round() * step + low
    return rounded.reshape(values.shape)
