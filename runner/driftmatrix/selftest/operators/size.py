"""How large a planted fault is, measured on the module alone and without the code that must find it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from driftmatrix.selftest.operators.faults import ModuleFault


class _ReachedError(Exception):
    """Ends the pass once the module's input is known."""


@torch.inference_mode()
def size_of(fault: ModuleFault, model: Any, ids: Sequence[int], rows: slice) -> float:
    """The fault's own effect over the healthy module's rounding error, at the median of the `rows` that it changes.

    `model` is plain transformers at the cell's precision. For a fault in every layer, it is the largest in any.
    """
    calls: dict[str, Any] = {}

    def note(path: str, args: Any, named: Any) -> None:
        calls[path] = args, named
        if len(calls) == len(fault.paths):
            raise _ReachedError

    hooks = [
        model.get_submodule(path).register_forward_pre_hook(
            lambda _part, args, named, path=path: note(path, args, named), with_kwargs=True
        )
        for path in fault.paths
    ]
    try:
        model(torch.tensor([ids], device=model.device), use_cache=False)
    except _ReachedError:
        pass
    finally:
        for hook in hooks:
            hook.remove()
    return max(_over_rounding(fault, model.get_submodule(path), calls[path], rows) for path in fault.paths)


def _over_rounding(fault: ModuleFault, part: Any, call: Any, rows: slice) -> float:
    args, named = call

    def widened(x: Tensor) -> Tensor:
        """On the CPU, since a device may lack FP64."""
        return x.cpu().double() if x.is_floating_point() else x.cpu()

    def output(module: Any, dtype: torch.dtype | None) -> Tensor:
        given = tree_map_only(Tensor, widened if dtype else lambda x: x, (args, named))
        result = module(*given[0], **given[1])
        tensor: Tensor = result[0] if isinstance(result, tuple) else result
        return tensor[0, rows].flatten(1).cpu().double()

    rounded, wide = output(part, None), copy.deepcopy(part).cpu().double()
    truth = output(wide, torch.float64)
    fault.harm(wide)
    effect, floor = ((other - truth).norm(dim=-1) for other in (output(wide, torch.float64), rounded))
    stored = truth.norm(dim=-1) * torch.finfo(next(part.parameters(), args[0] if args else truth).dtype).eps / 4
    changed = effect > 1e-3 * effect.max()
    return float((effect / torch.maximum(floor, stored))[changed].median()) if changed.any() else 0.0
