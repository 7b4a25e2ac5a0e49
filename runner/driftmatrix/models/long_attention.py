"""Attention over a long sequence, a block of queries at a time, so that no tensor has tokens × tokens values.

transformers would build the whole mask before the first layer. Here it gets a `LazyMask`, which makes rows on demand.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

LONG = 2**22
"""Queries times keys. Up to this, which is 2,048 tokens, attention runs just as transformers has it."""
_SCORES = {True: 2**24, False: 2**28}
"""The most scores of one block, on a CPU and on any other device. A kernel holds about three copies of them."""
_lazy = ContextVar("lazy", default=False)


class LazyMask(Tensor):
    """`[batch, 1, queries, keys]`. A model that computes attention itself gets the whole mask when it first uses it."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    rows: Callable[[int, int], Tensor]
    """The mask of the queries from a start up to a stop."""

    @classmethod
    def of(cls, rows: Callable[[int, int], Tensor], queries: int) -> Tensor:
        """A mask that is small is made at once."""
        first = rows(0, 1)
        if queries * first.shape[-1] <= LONG:
            return rows(0, queries)
        shape = (*first.shape[:2], queries, first.shape[-1])
        mask: LazyMask = Tensor._make_wrapper_subclass(cls, shape, dtype=first.dtype, device=first.device)
        mask.rows = rows
        return mask

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda mask: mask.rows(0, mask.shape[2]), (args, kwargs or {}))
        return func(*args, **kwargs)


def part_of(mask: Tensor | None, start: int, stop: int, keys: int) -> Tensor | None:
    """The mask of these queries over the first `keys` keys."""
    if not isinstance(mask, LazyMask):
        return None if mask is None else mask[..., start:stop, :keys]
    return LazyMask.of(lambda first, last: mask.rows(start + first, start + last)[..., :keys], stop - start)


def mask_by(own: Callable[..., Any], **given: Any) -> Any:
    """Takes the place of `own`, which is transformers' function that makes a kernel's mask."""
    queries, offset = given.get("q_length"), given.get("q_offset", 0)
    if not (_lazy.get() and isinstance(queries, int)):
        return own(**given)
    plain = given.get("mask_function").__name__ == "causal_mask_function" and given.get("attention_mask") is None  # type: ignore[union-attr]
    if own is _OWN["sdpa"] and plain and queries == given["kv_length"] and given.get("allow_is_causal_skip", True):
        return own(**given)  # which is None: the kernel is causal by itself

    def rows(start: int, stop: int) -> Tensor:
        whole = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        made: Tensor = own(**given | whole | {"q_length": stop - start, "q_offset": offset + start})
        return made

    return LazyMask.of(rows, queries)


_OWN = {name: ALL_MASK_ATTENTION_FUNCTIONS[name] for name in ("sdpa", "eager")}
ALL_MASK_ATTENTION_FUNCTIONS.update({name: partial(mask_by, own) for name, own in _OWN.items()})


@contextmanager
def lazy_masks() -> Iterator[None]:
    reset = _lazy.set(True)
    try:
        yield
    finally:
        _lazy.reset(reset)


def in_blocks(attend: Callable[..., Any], part: nn.Module, *given: Any, **named: Any) -> Any:
    """Takes the place of the kernel `attend`. Each block gets only the keys that it can see."""
    query, key, value = given[:3]
    mask = given[3] if given[3:] else named.pop("attention_mask", None)
    queries, keys = query.shape[2], key.shape[2]
    if queries * keys <= LONG or named.get("position_bias") is not None or (mask is None and _is_fused(query, value)):
        return attend(part, query, key, value, mask, *given[4:], **named)
    is_causal = getattr(part, "is_causal", True) if named.get("is_causal") is None else named["is_causal"]
    size = max(1, _SCORES[query.is_cpu] // (len(query) * query.shape[1] * keys))
    mixed = value.new_empty(len(query), queries, query.shape[1], value.shape[-1])
    for start in range(0, queries, size):
        stop, seen, block = min(start + size, queries), slice(keys), None
        if mask is not None:
            block = mask.rows(start, stop) if isinstance(mask, LazyMask) else mask[..., start:stop, :]
            seen = _seen(block)
            block = block[..., seen]
        elif is_causal:
            seen, columns = slice(stop), torch.arange(stop, device=query.device)
            block = (columns <= columns[start:, None])[None, None]
        parts = query[:, :, start:stop], key[:, :, seen], value[:, :, seen]
        mixed[:, start:stop] = attend(part, *parts, block, *given[4:], **named)[0]
    return mixed, None


def _is_fused(query: Tensor, value: Tensor) -> bool:
    """Whether torch surely has a kernel that never holds all scores. On CUDA, grouped heads in FP32 have none."""
    return query.shape[-1] == value.shape[-1] <= 256 and (query.is_cpu or (query.is_cuda and query.element_size() == 2))


def _seen(block: Tensor) -> slice:
    """From the first key that any query sees to the last."""
    best = (
        block.view(torch.uint8).amax((0, 1, 2)) > 0
        if block.dtype == torch.bool
        else block.amax((0, 1, 2)) > torch.finfo(block.dtype).min
    )
    columns = best.nonzero()
    return slice(int(columns[0]), int(columns[-1]) + 1) if len(columns) else slice(None)
