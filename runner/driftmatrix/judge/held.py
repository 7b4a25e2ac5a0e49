"""The verdict on tensors that a user already holds."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from driftmatrix.errors import InputError
from driftmatrix.judge.judgement import weigh
from driftmatrix.judge.logits import Steps, logit_errors
from driftmatrix.judge.slots import Slots, slot_errors
from driftmatrix.kv.cache import Layer, same_bits
from driftmatrix.models.model import DTYPES, logit_dtype
from driftmatrix.plan.names import Precision
from driftmatrix.verdict import Verdict

Outcome = tuple[Verdict, str, dict[str, float]]
_ROLES = ("live", "reference", "oracle")


def judge_held_logits(live: Any, reference: Any, oracle: Any, precision: Precision) -> Outcome:
    tensors = [_tensor(role, x, 2, "[steps, vocab]") for role, x in zip(_ROLES, (live, reference, oracle), strict=True)]
    ours, theirs, truth = tensors
    early = _settled([[tensor] for tensor in tensors])
    return early or _weighed(logit_errors(ours, truth, theirs, logit_dtype(precision)), None)


def judge_held_kv(live: Any, reference: Any, oracle: Any, precision: Precision) -> Outcome:
    caches = [_layers(role, cache) for role, cache in zip(_ROLES, (live, reference, oracle), strict=True)]
    ours, theirs, truth = caches
    early = _settled([[side for layer in cache for side in layer] for cache in caches])
    return early or _weighed(None, slot_errors(ours, truth, theirs, DTYPES[precision]))


def _tensor(role: str, value: Any, axes: int, form: str) -> Tensor:
    try:
        tensor = torch.as_tensor(value).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{role} is a {type(value).__name__}. Give a tensor or array of {form}.") from None
    tensor = tensor[0] if tensor.ndim == axes + 1 and len(tensor) == 1 else tensor  # a batch of one
    if tensor.ndim != axes or not tensor.numel() or not tensor.is_floating_point():
        raise InputError(f"{role} is {tensor.dtype} of shape {list(tensor.shape)}. Give floats, as {form}.")
    return tensor


def _layers(role: str, cache: Iterable[Sequence[Any]]) -> list[Layer]:
    form = "[kv_heads, tokens, head_dim]"
    try:
        layers = [(_tensor(role, layer[0], 3, form), _tensor(role, layer[1], 3, form)) for layer in cache]
    except (TypeError, IndexError, KeyError):
        layers = []
    if len({side.shape[:2] for layer in layers for side in layer}) != 1:
        raise InputError(f"{role} must be a list of (K, V) for each layer, all with the same heads and tokens.")
    return layers


def _settled(tensors: list[list[Tensor]]) -> Outcome | None:
    """What needs no floor."""
    live, reference, oracle = tensors
    shapes = [[list(tensor.shape) for tensor in role] for role in tensors]
    if not shapes[0] == shapes[1] == shapes[2]:
        seen = "; ".join(f"{role} has {len(shape)} of {shape[0]}" for role, shape in zip(_ROLES, shapes, strict=True))
        raise InputError(f"the three must have the same shapes, but {seen}. Compare the same positions.")
    if any(tensor.element_size() < 4 for tensor in oracle):
        raise InputError(f"oracle is {oracle[0].dtype}. Compute it in FP32 or FP64, and pass it third.")
    if not all(tensor.double().isfinite().all() for tensor in live):
        return "drift", "Live has NaN or infinity.", {}
    if not all(tensor.double().isfinite().all() for tensor in (*reference, *oracle)):
        return "inconclusive", "The reference or the oracle has NaN or infinity, so there is no floor.", {}
    return ("exact", "Bit-equal to the reference.", {}) if all(map(same_bits, live, reference)) else None


def _weighed(steps: Steps | None, slots: Slots | None) -> Outcome:
    ratios = [*(steps.ratios() if steps else ()), *(slots.ratios() if slots else ())]
    return *weigh(ratios, steps, slots, experts=False), {ratio.name: ratio.ratio for ratio in ratios}
