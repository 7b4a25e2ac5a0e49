"""16-bit linear layers through the FP32 kernel, for CPUs that have no 16-bit arithmetic and emulate it slowly."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from driftmatrix.models.model import Model

_ROWS = 8
"""With fewer, widening the weights costs more than the faster kernel saves."""


def _widened(layer: nn.Linear, x: Tensor) -> Tensor:
    """Inputs and result are 16-bit and the sum FP32, as in the native kernel; only the order of the sum differs."""
    if x.shape[:-1].numel() < _ROWS:
        return F.linear(x, layer.weight, layer.bias)
    return F.linear(x.float(), layer.weight.float(), None if layer.bias is None else layer.bias.float()).to(x.dtype)


def with_widened_matmul(model: Model) -> Model:
    module = model.twin()
    for part in module.modules():
        if type(part) is nn.Linear:
            part.forward = partial(_widened, part)  # type: ignore[method-assign]
    return Model(module, model.dtype)
