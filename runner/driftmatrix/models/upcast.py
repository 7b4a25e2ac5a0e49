"""Stored weights computed in a wider dtype, without a second copy of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from driftmatrix.models.model import Model


class _Widen(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, stored: Tensor) -> Tensor:
        return stored.to(self.dtype)


class _AllFp64(TorchFunctionMode):
    """transformers asks for FP32 in norms, RoPE and softmax whatever the model's dtype. This answers with FP64."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def widened(item: Any) -> Any:
            return torch.float64 if item is torch.float32 else item

        func = Tensor.double if func is Tensor.float else func
        return func(*map(widened, args), **{name: widened(item) for name, item in (kwargs or {}).items()})


@contextmanager
def _fp64() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _AllFp64():
            yield
    finally:
        torch.set_default_dtype(before)


class Upcast(Model):
    """Each weight is widened when it is used and then dropped, which is bit-equal to widening all of them first."""

    def __init__(self, stored: Model, dtype: torch.dtype) -> None:
        module = stored.twin()
        self._precision = _fp64 if dtype == torch.float64 else nullcontext
        if dtype == torch.float64:
            module.config._experts_implementation = "eager"  # the grouped kernel has no FP64
        for part in list(module.modules()):
            for name, weight in list(part.named_parameters(recurse=False)):
                if weight.is_floating_point() and weight.dtype != dtype:
                    parametrize.register_parametrization(part, name, _Widen(dtype), unsafe=True)
            for name, buffer in list(part.named_buffers(recurse=False)):
                if buffer.is_floating_point():
                    setattr(part, name, buffer.to(dtype))
            if dtype == torch.float64 and hasattr(part, "config") and "Rotary" in type(part).__name__:
                with _fp64():  # the frequencies were rounded to FP32 when they were made
                    for name, buffer in type(part)(part.config).named_buffers():
                        setattr(part, name, buffer.to(stored.device))
        super().__init__(module, dtype)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.inference_mode(), self._precision():
            yield
