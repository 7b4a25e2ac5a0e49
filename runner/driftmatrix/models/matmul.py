"""Linear layers that sum in another order than torch's own kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from driftmatrix.models.lora import set_kernel
from driftmatrix.models.model import Intercepted, Model

FASTER_FROM = 8
"""With fewer rows than this, widening the weights costs more than the faster kernel saves."""


def _widened(layer: Any, least_rows: int, x: Tensor) -> Tensor:
    """Inputs and result are 16-bit and the sum FP32, as in the native kernel; only the order of the sum differs."""
    if x.shape[:-1].numel() < least_rows:
        native: Tensor = type(layer).forward(layer, x)
        return native
    weight = layer.weight.float() if isinstance(layer, nn.Linear) else layer.weight.float().T
    return F.linear(x.float(), weight, None if layer.bias is None else layer.bias.float()).to(x.dtype)


def with_widened_matmul(model: Model, least_rows: int = FASTER_FROM) -> Model:
    """16-bit linear layers through the FP32 kernel, which is faster on CPUs that emulate 16-bit arithmetic."""
    module = model.twin()
    for part in module.modules():
        if type(part) in (nn.Linear, Conv1D):
            set_kernel(part, partial(_widened, part, least_rows))
    return Model(module, model.dtype)


def with_native_matmul(model: Model) -> Model:
    """Every linear layer through torch's own kernel, with no shortcut."""
    module = model.twin()
    for part in module.modules():
        if type(part) is nn.Linear:
            set_kernel(part, partial(nn.Linear.forward, part))
    return Model(module, model.dtype)


def with_running_totals(model: Model) -> Model:
    """An FP32 model whose linear layers and norms add one term at a time, as a plain loop does.

    torch keeps many partial sums, which is more exact. MLX on a CPU has the error of this, within a tenth.
    """
    replacements: dict[Any, Callable[..., Any]] = {
        F.linear: _linear,
        torch.addmm: lambda bias, x, weight: _product(x, weight, bias),
        Tensor.mean: _mean,
        F.layer_norm: _layer_norm,
    }
    return Intercepted(model, replacements)


def with_running_attention(model: Model) -> Model:
    """A model with eager attention, whose scores and weighted values are running totals too, as MLX's are on a CPU."""

    def product(left: Tensor, right: Tensor) -> Tensor:
        total = left[..., :1] * right[..., :1, :]
        for term in range(1, left.shape[-1]):
            total.addcmul_(left[..., term : term + 1], right[..., term : term + 1, :])
        return total

    return Intercepted(model, {torch.matmul: product})


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product(x, weight.T, bias)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight + bias`."""
    total = x.new_zeros(x.shape[:-1].numel(), weight.shape[1])
    for column, row in zip(x.reshape(len(total), -1).split(1, dim=1), weight.contiguous().split(1), strict=True):
        total.addmm_(column, row)
    return (total if bias is None else total + bias).reshape(*x.shape[:-1], -1)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    if dim != -1 or options:
        return torch.mean(x, dim, keepdim, **options)
    total = torch.from_numpy(x.cpu().numpy().cumsum(-1)[..., -1:]).to(x.device)  # torch would sum in FP64
    return (total if keepdim else total[..., 0]) / x.shape[-1]


def _layer_norm(
    x: Tensor, shape: Any, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    if len(shape) != 1:
        return F.layer_norm(x, shape, weight, bias, eps)
    centred = x - _mean(x, -1, True)
    unit = centred * (_mean(centred.square(), -1, True) + eps).rsqrt()
    scaled = unit if weight is None else unit * weight
    return scaled if bias is None else scaled + bias
