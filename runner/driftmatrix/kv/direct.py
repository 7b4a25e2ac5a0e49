"""One contiguous lane: the importer to hold the paged one against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from driftmatrix.checkpoint.shape import Shape
from driftmatrix.kv.cache import KV


class DirectLane:
    count = 1

    def __init__(self, shape: Shape, context: int, dtype: torch.dtype, device: torch.device) -> None:
        self.capacity, self.past = context, 0
        size = (shape.layers, shape.kv_heads, context, shape.head_dim)
        self.keys = torch.full(size, torch.nan, dtype=dtype, device=device)
        self.values = torch.full(size, torch.nan, dtype=dtype, device=device)

    def admit(self, kv: KV) -> int:
        for layer, (key, value) in enumerate(kv):
            self.keys[layer, :, : key.shape[1]].copy_(key)
            self.values[layer, :, : value.shape[1]].copy_(value)
        return 0

    def release(self, lane: int) -> None:
        self.keys.fill_(torch.nan)
        self.values.fill_(torch.nan)

    def read(self, lane: int, start: int, stop: int) -> KV:
        keys, values = (side[:, :, start:stop].to("cpu", copy=True) for side in (self.keys, self.values))
        return list(zip(keys, values, strict=True))

    def step(self, lanes: Sequence[int], lengths: Sequence[int]) -> "DirectLane":
        (self.past,) = lengths
        return self

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        self.keys[layer, :, self.past] = key[0, :, 0]
        self.values[layer, :, self.past] = value[0, :, 0]
        return self.keys[None, layer, :, : self.past + 1], self.values[None, layer, :, : self.past + 1]
