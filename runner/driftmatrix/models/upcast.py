"""Stored weights computed in a wider dtype, without a second copy of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from driftmatrix.models.architecture import derived_buffers
from driftmatrix.models.linear import ONLY_WIDENED
from driftmatrix.models.lora import LORA
from driftmatrix.models.model import Model
from driftmatrix.models.quantized.emulation import WeightGrid
from driftmatrix.models.streaming import converted


class _Widen(nn.Module):
    def __init__(self, dtype: torch.dtype, change: Callable[[Tensor], Tensor] | None) -> None:
        super().__init__()
        self.dtype, self._change = dtype, change

    def forward(self, stored: Tensor) -> Tensor:
        return (self._change(stored) if self._change else stored).to(self.dtype)


class _AllFp64(TorchFunctionMode):
    """transformers asks for FP32 in norms, RoPE and softmax whatever the model's dtype. This answers with FP64."""

    paused = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def widened(item: Any) -> Any:
            return torch.float64 if item is torch.float32 else item

        if self.paused:
            return func(*args, **kwargs or {})
        func = Tensor.double if func is Tensor.float else func
        return func(*map(widened, args), **{name: widened(item) for name, item in (kwargs or {}).items()})


@contextmanager
def _fp64(mode: _AllFp64) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with mode:
            yield
    finally:
        torch.set_default_dtype(before)


def _looked_up(table: Tensor, dtype: torch.dtype, ids: Tensor) -> Tensor:
    """Widens the rows that are needed, and not the whole table."""
    return nn.functional.embedding(ids, table).to(dtype)


def _saying_its_dtype(module: nn.Module, dtype: torch.dtype) -> None:
    """A vision model rounds pixels and features to its `dtype`, which would otherwise be that of the stored weights."""
    for part in module.modules():
        if isinstance(getattr(own := type(part), "dtype", None), property):
            part.__class__ = type(own.__name__, (own,), {"dtype": dtype, "__module__": own.__module__})


class Upcast(Model):
    """Each weight is widened when it is used and then dropped, which is bit-equal to widening all of them first.

    With a `grid`, each weight is first rounded to that.
    """

    def __init__(self, stored: Model, dtype: torch.dtype, grid: WeightGrid | None = None) -> None:
        module = stored.twin()
        changes = {
            (part, name): partial(self._on_grid, grid, transposed)
            for part, name, transposed in (grid.weights_in(module) if grid else ())
            if grid
        }
        self._mode = _AllFp64()
        self._precision: Callable[[], AbstractContextManager[None]] = nullcontext
        if dtype == torch.float64:
            self._precision = partial(_fp64, self._mode)
            module.config._experts_implementation = "eager"  # the grouped kernel has no FP64
        with self._precision():
            derived = derived_buffers(module)  # loading rounded them
        for name, buffer in list(module.named_buffers(remove_duplicate=False)):
            if buffer.is_floating_point():
                owner, _, leaf = name.rpartition(".")
                wide = derived[name].to(buffer.device, dtype) if name in derived else converted(buffer, dtype)
                module.get_submodule(owner)._buffers[leaf] = wide
        for part in list(module.modules()):
            if type(part) is nn.Embedding and (part, "weight") not in changes and LORA not in vars(part):
                part.forward = partial(_looked_up, part.weight, dtype)  # type: ignore[method-assign]
            if type(part) is nn.Linear and (part, "weight") not in changes:
                vars(part)[ONLY_WIDENED] = True
            for name, weight in list(part.named_parameters(recurse=False)):
                if weight.is_floating_point() and (weight.dtype != dtype or (part, name) in changes):
                    parametrize.register_parametrization(
                        part, name, _Widen(dtype, changes.get((part, name))), unsafe=True
                    )
        if module.config.get_text_config() is not module.config:
            _saying_its_dtype(module, dtype)
        super().__init__(module, dtype)

    def _on_grid(self, grid: WeightGrid, transposed: bool, weight: Tensor) -> Tensor:
        with self.aside():
            return grid.of_stored(transposed, weight)

    @contextmanager
    def computing(self) -> Iterator[None]:
        with torch.inference_mode(), self._precision():
            yield

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Reading FP32 bytes as FP64 would give other numbers, so nothing is widened meanwhile."""
        self._mode.paused = True
        try:
            yield
        finally:
            self._mode.paused = False
