"""What a loaded model is made of: its kinds of module, its RoPE and its norms."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from driftmatrix.models.model import Model

Kind = Literal["linear", "norm", "activation", "embedding", "attention", "other"]

_EPSILONS = ("variance_epsilon", "eps")
_ACTIVATIONS = tuple(entry[0] if isinstance(entry, tuple) else entry for entry in dict(ACT2CLS).values())


def kind_of(part: nn.Module | None) -> Kind:
    """An attention module has no class to be known by, so it is `other` here, and is told by the model's layout."""
    if isinstance(part, nn.Linear | Conv1D):
        return "linear"
    if isinstance(part, nn.Embedding):
        return "embedding"
    if is_norm(part) and getattr(part, "weight", None) is not None:
        return "norm"
    return "activation" if isinstance(part, (*_ACTIVATIONS, nn.GELU, nn.SiLU)) else "other"


def is_norm(part: nn.Module | None) -> bool:
    """Also true of a norm without a weight, whose kind is `other`."""
    return "Norm" in type(part).__name__


def paths_named(model: Model, *names: str) -> tuple[str, ...]:
    return tuple(path for path, _ in model.module.named_modules() if path.rpartition(".")[2] in names)


def weight_of(model: Model, path: str) -> Tensor:
    """A matrix is `[outputs, inputs]`, however the module stores it."""
    part = model.module.get_submodule(path)
    weight: Tensor = part.weight.T if isinstance(part, Conv1D) else part.weight
    return weight


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor
    """`[rotary_dim / 2]`, radians per position."""
    gain: float
    base: float
    path: str
    """The module that makes its table."""


def rope_of(model: Model) -> Rope | None:
    """The model's RoPE for text, where all of its layers share one."""
    tables = {path: model.module.get_submodule(path) for path in paths_named(model, "rotary_emb")}
    paths = [path for path, table in tables.items() if "Vision" not in type(table).__name__]
    base = (getattr(model.config, "rope_parameters", None) or {}).get("rope_theta")
    if len(paths) != 1 or not hasattr(table := tables[paths[0]], "inv_freq") or not base:
        return None
    return Rope(table.inv_freq.cpu(), float(getattr(table, "attention_scaling", 1.0)), float(base), paths[0])


def epsilon_name(part: nn.Module) -> str | None:
    """The attribute in which a norm keeps its epsilon."""
    return next((name for name in _EPSILONS if isinstance(getattr(part, name, None), float)), None)


def epsilons_of(model: Model) -> dict[str, float]:
    """The epsilon of each norm that text passes through, by its path."""
    decoder = model.module.get_decoder() if model.config is not model.module.config else model.module  # of a wrapper
    own = {part for part in decoder.modules() if is_norm(part)}
    parts = model.module.named_modules()
    return {path: getattr(part, name) for path, part in parts if part in own and (name := epsilon_name(part))}
