"""RoPE whose frequencies depend on the length of the sequence: LongRoPE, and dynamic NTK scaling.

transformers picks the frequencies from the largest position in a call. That is right for one whole prompt, and for one
decode step. A piece of a prompt, a batch of several lengths and a forced pass need frequencies for each token: those of
the prompt's length for a prompt token, and those of its own position for a decoded one.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from driftmatrix.kv.shape import Switch

_prompts: ContextVar[Sequence[int] | None] = ContextVar("prompts", default=None)
_kept: ContextVar[int] = ContextVar("kept", default=1)


def switch_of(config: Any) -> Switch | None:
    """`config` is transformers' config of the text model."""
    stated = getattr(config, "rope_parameters", None) or {}
    for rope in (stated, *(one for one in stated.values() if isinstance(one, dict))):
        if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
            return Switch(rope["original_max_position_embeddings"], recomputes=True)
        if "dynamic" in str(rope.get("rope_type")):
            return Switch(config.max_position_embeddings, recomputes=False)
    return None


def with_switch(module: Any, switch: Switch | None) -> Any:
    for part in module.modules():
        if switch and any(kind in str(getattr(part, "rope_type", "")) for kind in ("longrope", "dynamic")):
            part.register_forward_hook(partial(_by_length, switch), with_kwargs=True)
    return module


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    reset = variable.set(value)
    try:
        yield
    finally:
        variable.reset(reset)


prompts_of = partial(_set, _prompts)
"""A context for passes over pieces of prompts. It takes each row's whole length."""
keeping = partial(_set, _kept)
"""A context for one pass. It takes the number of tokens that get logits, of which the first ends the prompt."""


def _by_length(switch: Switch, table: Any, args: Any, named: Any, own: Any) -> Any:
    given = inspect.signature(table.forward).bind(*args, **named).arguments
    axes, prompts = given["position_ids"].shape[:-2], _prompts.get()  # on text, M-RoPE's three axes are equal
    positions = given["position_ids"][(0,) * len(axes)]
    ends = positions.new_tensor(prompts) if prompts else positions[:, -min(_kept.get(), positions.shape[1])] + 1
    lengths = torch.maximum(positions + 1, ends[:, None]).clamp(min=switch.length)
    if lengths.max() == switch.length:
        return None

    def at(wanted: Tensor) -> Any:
        return table.forward(**given | {"position_ids": wanted.expand(*axes, 1, -1)})

    result, first = tree_map(Tensor.clone, own), positions.new_zeros(1)
    lengths = lengths.clamp(max=switch.length + 1) if switch.recomputes else lengths
    for length in lengths.unique():
        at(
            first
        )  # the module keeps the frequencies of the longest sequence that it has seen, until it sees a short one
        tables = at(torch.cat([positions[lengths == length], length[None] - 1]))
        for whole, part in zip(tree_leaves(result), tree_leaves(tables), strict=True):
            whole[lengths == length] = part[0, :-1]
    at(first)
    return result
