"""The verdict on tensors that a user already holds."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from driftmatrix.errors import InputError
from driftmatrix.judge.logits import Steps, counted_columns, first_not_finite, floor_shares, logit_errors
from driftmatrix.judge.ratio import Ratio
from driftmatrix.judge.slots import Slots, slot_errors
from driftmatrix.judge.weighing import Judge, with_doubtful_slot
from driftmatrix.kv.cache import Layer, same_bits
from driftmatrix.models.numerics import NUMERICS
from driftmatrix.plan.names import Precision
from driftmatrix.statement import Statement, state
from driftmatrix.verdict import Verdict

Outcome = tuple[Verdict, list[Statement], dict[str, float]]
_ROLES = ("live", "reference", "oracle")
_LIVE_NOT_FINITE: Outcome = "drift", [state("given.not_finite")], {}
_NO_FLOOR: Outcome = "inconclusive", [state("given.no_floor")], {}


def judge_given_logits(live: Any, reference: Any, oracle: Any, precision: Precision) -> Outcome:
    tensors = [_tensor(role, x, 2, "[steps, vocab]") for role, x in zip(_ROLES, (live, reference, oracle), strict=True)]
    _check_alike([[tensor] for tensor in tensors])
    ours, theirs, truth = tensors
    broken = [first_not_finite(logits, truth) is not None for logits in tensors]
    if any(broken):
        return _LIVE_NOT_FINITE if broken[0] else _NO_FLOOR
    judge, dtype = Judge(NUMERICS[precision]), NUMERICS[precision].head
    unfit = judge.logits_over_ceiling(floor_shares(truth, theirs, dtype))
    if not unfit and len(masked := (~counted_columns(truth).gather(1, ours.argmax(-1, keepdim=True))).nonzero()):
        return "drift", [state("given.masked", step=int(masked[0, 0]))], {}
    steps = logit_errors(ours, truth, theirs, dtype)
    return _weighed(judge, steps.ratios(), steps, None, unfit, same_bits(ours, theirs))


def judge_given_kv(live: Any, reference: Any, oracle: Any, precision: Precision) -> Outcome:
    caches = [_layers(role, cache) for role, cache in zip(_ROLES, (live, reference, oracle), strict=True)]
    tensors = [[side for layer in cache for side in layer] for cache in caches]
    _check_alike(tensors)
    broken = [not all(tensor.double().isfinite().all() for tensor in role) for role in tensors]
    if any(broken):
        return _LIVE_NOT_FINITE if broken[0] else _NO_FLOOR
    ours, theirs, truth = caches
    judge, slots = Judge(NUMERICS[precision]), slot_errors(ours, truth, theirs, NUMERICS[precision].compute)
    # With no model to draw the floor again, a token that magnifies rounding cannot be told from a fault at it.
    ratios = with_doubtful_slot(slots.ratios()) if slots.odd_token() else slots.ratios()
    equal = all(map(same_bits, tensors[0], tensors[1]))
    return _weighed(judge, ratios, None, slots, judge.cache_over_ceiling(slots), equal)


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
    wanted = f"{role} must be a list with a pair (K, V) for each layer"
    try:
        # transformers' own caches add a third item to each layer, which is None or the size of its window.
        pairs = [[*layer[:2], *(item for item in layer[2:] if _is_array(item))] for layer in cache]
    except (TypeError, IndexError, KeyError):
        raise InputError(f"{wanted}.") from None
    for index, pair in enumerate(pairs):
        if len(pair) != 2:
            raise InputError(
                f"{wanted}, but its item {index} holds {len(pair)} arrays. "
                "If you have all keys and then all values, pass list(zip(keys, values))."
            )
    form = "[kv_heads, tokens, head_dim]"
    layers = [(_tensor(role, key, 3, form), _tensor(role, value, 3, form)) for key, value in pairs]
    if len({side.shape[:2] for layer in layers for side in layer}) != 1:
        raise InputError(f"{wanted}, all with the same heads and tokens.")
    return layers


def _is_array(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 1


def _check_alike(tensors: list[list[Tensor]]) -> None:
    shapes = [[list(tensor.shape) for tensor in role] for role in tensors]
    if not shapes[0] == shapes[1] == shapes[2]:
        seen = "; ".join(f"{role} has {len(shape)} of {shape[0]}" for role, shape in zip(_ROLES, shapes, strict=True))
        raise InputError(f"the three must have the same shapes, but {seen}. Compare the same positions.")
    if any(tensor.element_size() < 4 for tensor in tensors[2]):
        raise InputError(f"oracle is {tensors[2][0].dtype}. Compute it in FP32 or FP64, and pass it third.")


def _weighed(
    judge: Judge, ratios: list[Ratio], steps: Steps | None, slots: Slots | None, unfit: Statement | None, equal: bool
) -> Outcome:
    """`unfit` says how the reference is over the ceiling, if it is. `equal`: live has the reference's bits."""
    verdict, reason = judge.weigh(ratios, steps, slots)
    named: dict[str, float] = {ratio.name: ratio.ratio for ratio in ratios}
    if unfit and verdict != "drift":
        return "inconclusive", [state("given.far", why=unfit)], named
    if equal:
        return "exact", [state("exact")], {}
    blind = judge.blind_heads(slots) if slots and verdict == "noise" else None
    return verdict, [reason, *([blind] if blind else [])], named
