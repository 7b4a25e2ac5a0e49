"""Draws a module and a fault for it. Nothing here uses the code by which a module is judged or a fault explained."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Harm = Callable[[Any], None]
"""Changes one module of a copy of the model. It may replace a weight, but never write into one."""
Drawn = tuple[str, Harm] | None


@dataclass(frozen=True)
class ModuleFault:
    kind: str
    label: str
    paths: tuple[str, ...]
    """One module, or the same one in every layer."""
    harm: Harm


def _between(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _reweighted(make: Callable[[Tensor], Tensor]) -> Harm:
    def harm(part: Any) -> None:
        part.weight = nn.Parameter(make(part.weight.float()).to(part.weight.dtype), requires_grad=False)

    return harm


def _after(change: Callable[[Tensor, Tensor], Tensor]) -> Harm:
    """`change` gets the module's input and output."""

    def harm(part: Any) -> None:
        part.register_forward_hook(lambda _part, given, output: change(given[0], output))

    return harm


def _noise(rng: random.Random, _part: Any, _other: Any) -> Drawn:
    size, seed = _between(rng, 0.005, 0.5), rng.randrange(2**31)

    def noisy(weight: Tensor) -> Tensor:
        return weight * (1 + size * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed)).to(weight))

    return f"noise of {100 * size:.2g} % in its weight", _reweighted(noisy)


def _scale(rng: random.Random, _part: Any, _other: Any) -> Drawn:
    factor = 1 + rng.choice([1, -0.5]) * _between(rng, 0.01, 1)
    return f"its output times {factor:.3f}", _after(lambda _x, output: output * factor)


def _quantized(rng: random.Random, _part: Any, _other: Any) -> Drawn:
    bits, by_row = rng.choice([8, 8, 6, 4]), rng.random() < 0.5

    def rounded(weight: Tensor) -> Tensor:
        step = (weight.abs().amax(1, keepdim=True) if by_row else weight.abs().max()) / (2 ** (bits - 1) - 1)
        return torch.mul(torch.round(weight / step), step)

    return f"its weight in INT{bits}, scaled by {'row' if by_row else 'tensor'}", _reweighted(rounded)


def _shard(rng: random.Random, _part: Any, _other: Any) -> Drawn:
    count, axis = rng.choice([2, 4, 8, 16]), rng.randrange(2)
    lost = rng.randrange(count)

    def without(weight: Tensor) -> Tensor:
        shards = weight.chunk(count, axis)
        return torch.cat([shard * (index != lost % len(shards)) for index, shard in enumerate(shards)], axis)

    return f"shard {lost} of {count} lost along its weight's axis {axis}", _reweighted(without)


def _transposed(_rng: random.Random, part: Any, _other: Any) -> Drawn:
    square = part.weight.shape[0] == part.weight.shape[1]
    return ("its weight transposed", _reweighted(lambda weight: weight.T.contiguous())) if square else None


def _rolled(rng: random.Random, _part: Any, _other: Any) -> Drawn:
    shift = rng.choice([1, 8, 64])
    return f"its weight's rows moved by {shift}", _reweighted(lambda weight: weight.roll(shift, 0))


def _foreign(_rng: random.Random, _part: Any, other: Any) -> Drawn:
    return other and ("another layer's weight", _reweighted(lambda weight: other.weight.to(weight)))


def _short_sums(rng: random.Random, part: Any, _other: Any) -> Drawn:
    block = rng.choice([4, 16, 32])

    def harm(part: Any) -> None:
        def forward(x: Tensor) -> Tensor:
            total = x.new_zeros((), dtype=torch.bfloat16)
            for start in range(0, x.shape[-1], block):
                term = F.linear(x[..., start : start + block].float(), part.weight[:, start : start + block].float())
                total = total + term.bfloat16()
            return total.to(x.dtype) + (0 if part.bias is None else part.bias)

        part.forward = forward

    return (f"its sum in BF16, {block} terms at a time", harm) if isinstance(part, nn.Linear) else None


def _one_token(rng: random.Random, _part: Any, _other: Any) -> Drawn:
    column, factor = rng.randrange(1, 4), 1 + _between(rng, 0.02, 1)

    def raised(_x: Tensor, output: Tensor) -> Tensor:
        factors = torch.where(torch.arange(output.shape[1], device=output.device) == column, factor, 1)
        return (output * factors[:, None]).to(output.dtype) if output.ndim == 3 else output

    return f"column {column} of each piece times {factor:.3f}", _after(raised)


def _plus_one(_rng: random.Random, _part: Any, _other: Any) -> Drawn:
    return "its weight plus 1", _reweighted(lambda weight: weight + 1)


def _epsilon(rng: random.Random, _part: Any, _other: Any) -> Drawn:
    value = _between(rng, 1e-3, 10)

    def harm(part: Any) -> None:
        for name in {"variance_epsilon", "eps"} & vars(part).keys():
            setattr(part, name, value)

    return f"an epsilon of {value:.2g}", harm


def _activation(rng: random.Random, part: Any, _other: Any) -> Drawn:
    probe = torch.linspace(-3, 3, 61)
    others = [f for f in (F.gelu, F.relu, F.silu, F.mish, F.hardswish) if (f(probe) - part(probe)).abs().max() > 0.01]
    function = rng.choice(others)
    return f"{function.__name__} in its place", _after(lambda x, _output: function(x))


def _scores(rng: random.Random, _part: Any, _other: Any) -> Drawn:
    factor = 1 + rng.choice([1, -0.5]) * _between(rng, 0.02, 1)
    return f"its scores times {factor:.3f}", lambda part: setattr(part, "scaling", part.scaling * factor)


def _tiled(_rng: random.Random, part: Any, _other: Any) -> Drawn:
    """Query heads are shuffled so that head h meets KV head h mod their number, and shuffled back afterwards."""
    groups, dim = getattr(part, "num_key_value_groups", 1), getattr(part, "head_dim", 0)
    if groups == 1 or not hasattr(part, "q_proj") or hasattr(part, "q_norm") or part.o_proj.in_features == groups * dim:
        return None

    def shuffled(x: Tensor, *shape: int) -> Tensor:
        return torch.unflatten(x, -1, (*shape, dim)).transpose(-2, -3).flatten(-3)

    def harm(part: Any) -> None:
        # Plain attributes stand in front of the two submodules, whose hooks then lie outside the shuffles.
        q_proj, o_proj = part.q_proj, part.o_proj
        vars(part)["q_proj"] = lambda x: shuffled(q_proj(x), groups, -1)
        vars(part)["o_proj"] = lambda x: o_proj(shuffled(x, -1, groups))

    return "KV heads tiled and not repeated", harm


_KINDS: dict[str, tuple[tuple[str, ...], Callable[[random.Random, Any, Any], Drawn]]] = {
    "weight noise": (("linear", "norm", "embedding"), _noise),
    "scaled output": (("linear", "norm", "embedding"), _scale),
    "quantized weight": (("linear",), _quantized),
    "lost shard": (("linear",), _shard),
    "transposed weight": (("linear",), _transposed),
    "moved rows": (("linear",), _rolled),
    "another layer's": (("linear", "norm"), _foreign),
    "sums in BF16": (("linear",), _short_sums),
    "one token": (("linear", "norm"), _one_token),
    "norm weight + 1": (("norm",), _plus_one),
    "norm epsilon": (("norm",), _epsilon),
    "activation": (("activation",), _activation),
    "attention scale": (("attention",), _scores),
    "head mapping": (("attention",), _tiled),
}


def _sort_of(path: str, part: nn.Module) -> str | None:
    name = type(part).__name__
    if ".experts." in path:
        return None
    if name in ("Linear", "Conv1D"):
        return "linear"
    if isinstance(part, nn.Embedding):
        return "embedding"
    if "Norm" in name and getattr(part, "weight", None) is not None:
        return "norm"
    if name.endswith("Attention") and hasattr(part, "scaling"):
        return "attention"
    return "activation" if path.rpartition(".")[2] in ("act", "act_fn") else None


def draw(rng: random.Random, model: nn.Module, turn: int) -> ModuleFault | None:
    """The kinds take turns. One fault in eight is put in every layer. None if the model cannot have this kind."""
    kind = list(_KINDS)[turn % len(_KINDS)]
    sorts, make = _KINDS[kind]
    modules = {path: part for path, part in model.named_modules() if _sort_of(path, part) in sorts}
    for path in rng.sample(list(modules), len(modules)):
        alike = [other for other in modules if _without_layer(other) == _without_layer(path)]
        others = [modules[other] for other in alike if other != path]
        if drawn := make(rng, modules[path], rng.choice(others) if others else None):
            paths = tuple(alike) if others and make is not _foreign and rng.random() < 1 / 8 else (path,)
            return ModuleFault(kind, f"{path}{' and its like' * (len(paths) > 1)}: {drawn[0]}", paths, drawn[1])
    return None


def _without_layer(path: str) -> list[str]:
    return [name for name in path.split(".") if not name.isdigit()]
