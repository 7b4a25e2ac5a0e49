"""How every loaded model runs its linear layers: as transformers would, by the cheapest way to the same result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.overrides import has_torch_function

from driftmatrix.models.lockstep import Need, in_step, wait_for
from driftmatrix.models.shortcut import gives_same_bits, lacks_arithmetic, shortcut
from driftmatrix.models.streaming import at_hand, must_read

ONLY_WIDENED = "driftmatrix_only_widened"
"""The attribute that marks a layer of the oracle whose weight is the stored one, changed in no more than its dtype."""

_LEAST_ROWS, _LEAST_WEIGHTS = 12, 2**16
"""With fewer rows or weights than these, widening the weights costs more than the FP32 kernel saves."""
_PART = 2**23
"""The most weights that are widened at a time, and the most results. An output head may have 100 times as many."""
_HUGE = 2**28
"""The oracle never widens a matrix of more weights than this whole, since the copy would take over 1 GiB."""

_Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def with_own_linear(module: Any) -> Any:
    for part in module.modules():
        if type(part) is nn.Linear:
            part.forward = partial(_forward, part)  # type: ignore[method-assign]
    return module


def rows_are_independent(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether, in passes that run in step, a row's result has the same bits whatever other rows it is multiplied with.

    In FP16 the shortcut must compute so many results again that such passes do without it.
    """
    return dtype == torch.bfloat16 and lacks_arithmetic(device, dtype) and gives_same_bits(dtype)


def _forward(part: nn.Linear, x: Tensor) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _Refetching.apply(x, part)  # type: ignore[no-any-return, no-untyped-call]
    if in_step():
        serve, stored = partial(_for_all, part, part.bias), unwidened(part, "weight")
        is_plain = hasattr(part, ONLY_WIDENED) or not is_parametrized(part, "weight")
        same = (id(stored), id(unwidened(part, "bias"))) if is_plain else id(part)  # twins share their weights
        result: Tensor = wait_for(Need((same, x.dtype), x, serve, partial(must_read, stored)))
        return result
    watched = has_torch_function((x,))  # whoever intercepts torch's functions expects one call of `linear`
    if not watched and hasattr(part, ONLY_WIDENED) and part.in_features * part.out_features > _HUGE:
        return _for_all(part, part.bias, [x])[0]
    weight = part.weight
    fused = part.bias is None or x.is_contiguous()  # otherwise torch rounds the product before it adds the bias
    if not watched and fused and _is_worth_widening(x, weight) and gives_same_bits(x.dtype):
        return _in_parts(shortcut, x.flatten(0, -2), at_hand(weight), part.bias).view(*x.shape[:-1], -1)
    return (_of_oracle if hasattr(part, ONLY_WIDENED) and not watched else F.linear)(x, at_hand(weight), part.bias)


def unwidened(part: Any, name: str) -> Tensor:
    """A parameter before the oracle widens it or puts it on a grid, which would read a streamed one."""
    weight: Tensor = part.parametrizations[name].original if is_parametrized(part, name) else getattr(part, name)
    return weight


class _Refetching(torch.autograd.Function):
    """A linear layer whose backward pass fetches the weight again. torch's own would hold all widened weights."""

    @staticmethod
    def forward(context: Any, x: Tensor, part: nn.Linear) -> Tensor:
        context.part = part
        return _forward(part, x.detach()).clone()  # the model may write into it, which a view does not allow

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None]:
        return slope @ at_hand(context.part.weight), None


def _is_worth_widening(x: Tensor, weight: Tensor) -> bool:
    large = x.shape[:-1].numel() >= _LEAST_ROWS and weight.numel() >= _LEAST_WEIGHTS
    return large and x.dtype == weight.dtype and lacks_arithmetic(x.device, x.dtype)


def _for_all(part: nn.Linear, bias: Tensor | None, inputs: list[Tensor]) -> list[Tensor]:
    """One linear layer on the rows of all passes that run in step.

    The floor need not have torch's bits, if that is slow.
    """
    rows = torch.cat([x.reshape(-1, x.shape[-1]) for x in inputs])
    weight = at_hand(unwidened(part, "weight") if hasattr(part, ONLY_WIDENED) else part.weight)
    if _is_worth_widening(rows, weight):
        result = _in_parts(shortcut if rows_are_independent(rows.device, rows.dtype) else _widened, rows, weight, bias)
    elif hasattr(part, ONLY_WIDENED):
        result = (
            _of_oracle(rows, weight, bias) if rows.dtype == weight.dtype else _in_parts(_of_oracle, rows, weight, bias)
        )
    else:
        result = F.linear(rows, weight, bias) if rows.dtype == weight.dtype else _in_parts(_widened, rows, weight, bias)
    parts = result.split([x.shape[:-1].numel() for x in inputs])
    return [own.view(*x.shape[:-1], own.shape[-1]) for own, x in zip(parts, inputs, strict=True)]


def _of_oracle(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The oracle need not have the bits of torch's usual kernel. On an AMD CPU, oneDNN's is up to twice as fast."""
    weight, is_large = weight.to(x.dtype), weight.numel() >= _LEAST_WEIGHTS and x.numel()
    if not (is_large and x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()):
        return F.linear(x, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight.contiguous(), bias, "none", [], "")
    return product


def _widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    wide = torch.promote_types(x.dtype, torch.float32)
    return _of_oracle(x.to(wide), weight, None if bias is None else bias.to(wide)).to(x.dtype)


def _in_parts(kernel: _Kernel, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (size := max(16, _PART // max(x.shape))) >= len(weight):
        return kernel(x, weight, bias)
    result = x.new_empty(len(x), len(weight))
    for part in (slice(start, start + size) for start in range(0, len(weight), size)):
        result[:, part] = kernel(x, weight[part], None if bias is None else bias[part])
    return result
