"""Declared quantization put into a model: values are rounded to their grid, and computed on as usual."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from driftmatrix.models.grids import Grid, Group
from driftmatrix.models.model import STORED, Model
from driftmatrix.models.streaming import changed

_FORMATS = {"fp8_e4m3": "FP8 e4m3", "fp8_e5m2": "FP8 e5m2", "int8": "INT8", "q8_0": "INT8", "q4_0": "Q4_0"}


@dataclass(frozen=True)
class WeightGrid(Grid):
    """A grid for a model's weights. `quant.weights` gives its levels and its group, and engines differ in the rest."""

    ends: Literal["neither", "head", "both"] = "neither"
    """Whether the output head is quantized too, and the embedding as well."""

    @classmethod
    def of(cls, text: str) -> "WeightGrid":
        kind, _, group = text.partition(":g")
        levels = torch.float8_e4m3fn if kind == "fp8" else int(kind.removeprefix("int"))
        return cls(levels, int(group) if group else "row")

    @property
    def key(self) -> str:
        """The value of `quant.weights` that declares it."""
        kind = f"int{self.levels}" if isinstance(self.levels, int) else "fp8"
        return f"{kind}:g{self.group}" if isinstance(self.group, int) else kind

    def weights_in(self, module: Any) -> Iterator[tuple[nn.Module, str, bool]]:
        """Each weight that it rounds: its module, its name, and whether it is stored as `[inputs, outputs]`."""
        head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
        for part in _in_layers(module):
            for name, weight in part.named_parameters(recurse=False):
                if weight.ndim == (2 if isinstance(part, nn.Linear | Conv1D) else 3):
                    yield part, name, isinstance(part, Conv1D) or bool(getattr(part, "is_transposed", False))
        for part in {"neither": [], "head": [head], "both": [head, embedding]}[self.ends]:
            yield part, "weight", False

    def of_stored(self, transposed: bool, weight: Tensor) -> Tensor:
        return self.rounded(weight.mT).mT.contiguous() if transposed else self.rounded(weight)


@dataclass(frozen=True)
class Quantization:
    """What live claims to quantize as it runs. `kv` and `activations` are values of the `quant` keys."""

    weights: WeightGrid | None = None
    kv: str | None = None
    activations: str | None = None
    settled: bool = False
    """Live was found to have this very grid for its weights, so the oracle has it too."""
    per_tensor: bool = False
    """INT8 values have one scale for a whole tensor, and not one for each token."""

    def __bool__(self) -> bool:
        return bool(self.weights or self.kv or self.activations)

    @property
    def widens_floor(self) -> bool:
        return bool(self.kv or self.activations or (self.weights and not self.settled))

    def coarser(self) -> "Quantization":
        """The coarsest that engines do under the same names."""
        grid = self.weights
        if grid and not self.settled:
            grid = replace(grid, ends="both", group="tensor" if (grid.levels, grid.group) == (8, "row") else grid.group)
        return replace(self, weights=grid, per_tensor="int8" in (self.kv, self.activations))


def emulated(model: Model, claim: Quantization) -> Model:
    module = model.twin()
    for part, name, transposed in list(claim.weights.weights_in(module)) if claim.weights else ():
        assert claim.weights
        weight = getattr(part, name)
        setattr(part, name, changed(weight, partial(claim.weights.of_stored, transposed), weight.dtype))
    for part in (*_in_layers(module), module.get_output_embeddings()) if claim.activations else ():
        part.register_forward_pre_hook(partial(_with_rounded_input, claim))
    if claim.kv:
        setattr(module, STORED, partial(_rounded, claim.kv, claim.per_tensor, False))
    return Model(module, model.dtype)


def _in_layers(module: Any) -> Iterator[nn.Module]:
    """Linear layers and fused experts. Engines leave routers, and a wrapper's vision tower gets no input."""
    for path, part in module.named_modules():
        name = path.rpartition(".")[2]
        kind = isinstance(part, nn.Linear | Conv1D) or (name == "experts" and not isinstance(part, nn.ModuleList))
        if kind and name not in ("gate", "router") and any(step.isdigit() for step in path.split(".")):
            yield part


def _with_rounded_input(claim: Quantization, _part: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
    assert claim.activations
    return (_rounded(claim.activations, claim.per_tensor, True, given[0]), *given[1:]) if given else given


def _rounded(name: str, per_tensor: bool, scaled: bool, values: Tensor) -> Tensor:
    """FP8 has the same relative error under any scale that fits, and a cache of it usually has none."""
    group: Group = 32 if name in ("q8_0", "q4_0") else "tensor" if per_tensor and name == "int8" else "row"
    grid = Grid.named(_FORMATS[name], group if scaled or not name.startswith("fp8") else None)
    return grid.rounded(values.reshape(-1, values.shape[-1])).reshape(values.shape).to(values.dtype)
