"""One module's low-rank update, applied beside the module's own weight as peft applies it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from driftmatrix.models.numerics import widest
from driftmatrix.models.streaming import at_hand

LORA = "driftmatrix_lora"
"""The attribute under which an adapted module has its `Lora`. With None there, the update is left out."""
_KERNEL = "driftmatrix_kernel"


@dataclass(frozen=True, eq=False)
class Lora:
    down: Tensor
    """`[rank, inputs]` in FP32. An embedding's inputs are the tokens."""
    up: Tensor
    """`[outputs, rank]` in FP32."""
    alpha: float
    scale: float
    stored: Tensor
    """The module's own weight, as it was loaded."""
    transposed: bool
    """The module stores its weight as `[inputs, outputs]`."""
    bias: Tensor | None = None
    magnitude: Tensor | None = None
    """For DoRA, the length that each output's weights are given, after the update is added to them."""

    def __deepcopy__(self, _memo: Any) -> Self:
        return self

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def own(self) -> Tensor:
        """The module's own weight, as `[outputs, inputs]`."""
        return at_hand(self.stored).T if self.transposed else at_hand(self.stored)

    def merged(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The one weight `[outputs, inputs]` that does the same."""
        summed = self._summed(dtype)
        return summed if self.magnitude is None else summed * self._gains.to(dtype)[:, None]

    def _summed(self, dtype: torch.dtype) -> Tensor:
        return self.own.to(dtype) + self.scale * (self.up.to(dtype) @ self.down.to(dtype))

    @cached_property
    def _gains(self) -> Tensor:
        assert self.magnitude is not None
        wide = widest(self.up.device)
        with torch.inference_mode(False):  # a later pass may be one that a backward pass follows
            return self.magnitude / self._summed(wide).square().sum(1).sqrt()

    def added_to(self, own: Tensor, given: Tensor, part: Any) -> Tensor:
        """`own` is what the module `part` made of `given`. The update is computed in at least FP32."""
        wide = torch.promote_types(own.dtype, torch.float32)
        down, up, is_table = self.down.to(wide), self.up.to(wide), not given.is_floating_point()
        low = F.embedding(given, down.T) if is_table else F.linear(given.to(wide), down)
        update = F.linear(low, up, None if self.bias is None else self.bias.to(wide)) * self.scale
        update = update * getattr(part, "embed_scale", 1.0) if is_table else update  # as Gemma scales its rows
        if self.magnitude is not None:
            gains, bias = self._gains.to(wide), getattr(part, "bias", None)
            update = (gains - 1) * (own if bias is None else own - bias) + gains * update
        return (own + update).to(own.dtype)


def can_adapt(part: nn.Module) -> bool:
    return isinstance(part, nn.Linear | nn.Embedding | Conv1D)


def is_transposed(part: nn.Module) -> bool:
    return isinstance(part, nn.Embedding | Conv1D)


def attach(part: nn.Module, lora: Lora) -> None:
    vars(part).update({LORA: lora, _KERNEL: part.forward, "forward": partial(_forward, part)})


def set_kernel(part: nn.Module, kernel: Callable[[Tensor], Tensor]) -> None:
    """The module applies its own weight in this way from now on. Any update is still added to that."""
    vars(part)[_KERNEL if LORA in vars(part) else "forward"] = kernel


def loras_of(module: nn.Module) -> dict[str, Lora]:
    """Each adapted module's update, by the module's path."""
    return {path: lora for path, part in module.named_modules() if (lora := vars(part).get(LORA))}


def _forward(part: nn.Module, given: Tensor) -> Tensor:
    own: Tensor = vars(part)[_KERNEL](given)
    lora: Lora | None = vars(part)[LORA]
    return lora.added_to(own, given, part) if lora else own
