"""Paged lanes: a pool of blocks, and a block table for each lane."""

import random
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from driftmatrix.checkpoint.shape import Shape
from driftmatrix.kv.cache import KV, Layer, LazyKV

UNWRITTEN = 77.0
"""What the pool starts with. Zeros would let a read of an unwritten slot pass for a masked one."""


class PagedLanes:
    def __init__(
        self, shape: Shape, count: int, context: int, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.count, self.block_size = count, block_size
        self._blocks_per_lane = -(-context // block_size)
        self.capacity = self._blocks_per_lane * block_size
        blocks = count * self._blocks_per_lane + 1  # block 0 is never handed out, so no table is the identity
        size = (shape.layers, 2, shape.kv_heads, blocks, block_size, shape.head_dim)
        self.pool = torch.full(size, UNWRITTEN, dtype=dtype, device=device)
        self.tables: dict[int, Tensor] = {}
        self._free = deque(random.Random(0).sample(range(1, blocks), blocks - 1))
        self._gathered = self.pool.new_empty(count * 2 * shape.kv_heads * self.capacity, shape.head_dim)

    def admit(self, kv: KV) -> int:
        lane = min(set(range(self.count)) - set(self.tables))
        table = torch.tensor([self._free.pop() for _ in range(self._blocks_per_lane)], device=self.pool.device)
        self.tables[lane] = table
        for blocks, layer in zip(self.pool, kv, strict=True):
            both = torch.stack([side.to(self.pool) for side in layer])
            whole, rest = divmod(both.shape[2], self.block_size)
            cut = whole * self.block_size
            blocks[:, :, table[:whole]] = both[:, :, :cut].unflatten(2, (whole, self.block_size))
            if rest:
                blocks[:, :, table[whole], :rest] = both[:, :, cut:]
        return lane

    def release(self, lane: int) -> None:
        """The blocks keep their contents, and are the next to be handed out."""
        self._free.extend(self.tables.pop(lane).tolist())

    def _slots(self, lane: int, positions: Tensor) -> Tensor:
        return self.tables[lane][positions // self.block_size] * self.block_size + positions % self.block_size

    def read(self, lane: int, start: int, stop: int) -> KV:
        slots = self._slots(lane, torch.arange(start, stop, device=self.pool.device))

        def layer(index: int) -> Layer:
            both = self.pool[index].flatten(2, 3).index_select(2, slots).cpu()
            return both[0], both[1]

        return LazyKV(len(self.pool), layer)

    def step(self, lanes: Sequence[int], lengths: Sequence[int]) -> "_Step":
        past = max(lengths)
        columns = torch.arange(past + 1, device=self.pool.device)
        slots = [self._slots(lane, (columns - past + n).clamp(min=0)) for lane, n in zip(lanes, lengths, strict=True)]
        _, _, heads, blocks, block_size, _ = self.pool.shape
        planes = torch.arange(2 * heads, device=self.pool.device) * blocks * block_size
        rows = planes[None, :, None] + torch.stack(slots)[:, None, :]
        return _Step(self.pool.flatten(1, 4), rows, self._gathered[: rows.numel()], past)


class _Step:
    """Writes each lane's new slot, then gathers the lanes: the one copy of the cache that a step makes."""

    def __init__(self, pool: Tensor, rows: Tensor, gathered: Tensor, past: int) -> None:
        self.past = past
        self._pool, self._gathered = pool.unbind(), gathered
        self._rows, self._new = rows.flatten(), rows[:, :, -1].flatten()
        self._key, self._value = gathered.view(*rows.shape, -1).chunk(2, dim=1)

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        rows = self._pool[layer]
        rows.index_copy_(0, self._new, torch.cat([key, value], dim=1).flatten(0, 2).to(rows.dtype))
        torch.index_select(rows, 0, self._rows, out=self._gathered)
        return self._key, self._value
