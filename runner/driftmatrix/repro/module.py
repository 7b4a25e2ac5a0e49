"""The faulty module on its own: its input, weights and outputs, and its arithmetic as plain torch code."""

import copy
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_map_only, tree_unflatten

from driftmatrix.explain.operators import Fault, Inspection
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.modules import Reading, read
from driftmatrix.models.lora import loras_of
from driftmatrix.models.model import Model
from driftmatrix.models.sites import outputs_of

_Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class ModuleCase:
    path: str
    kind: str
    """The module's class in transformers."""
    tensors: dict[str, Tensor]
    code: str | None
    """The body of a function of `inputs` and `weights` that gives `expected`, if the module could be traced."""
    from_live: bool
    """`actual` is live's own output, and was not computed from other tensors that live shows."""
    fails: bool
    """The test fails on `actual`."""


def module_case(inspection: Inspection, fault: Fault) -> ModuleCase:
    readings, path = inspection.readings, fault.path
    bench, layout, site = readings.bench, readings.bench.layout, fault.conviction.site
    own = layout.by_name[path]
    from_live = any(layout.maker(one) == layout.maker(own) for one in readings.by_site)
    inside = from_live or f"{site.path}.".startswith(f"{path}.")
    change = fault.explained[0].hypothesis.change if fault.explained and not inside else None
    seen: list[tuple[_Call, Tensor]] = []

    def note(_part: Any, args: Any, named: dict[str, Any], output: Any) -> None:
        plain = {name: None if hasattr(value, "update") else value for name, value in named.items()}  # no cache
        seen.append((tree_map_only(Tensor, Tensor.clone, (args, plain)), next(outputs_of(output))[1]))

    with bench.oracle.model.module.get_submodule(path).register_forward_hook(note, with_kwargs=True):
        bench.run(bench.oracle, own.layer, own.layer, bench.placed, change)
    ((call, output),) = seen

    def rows(tensor: Tensor) -> Tensor:
        return tensor.movedim(own.axis, 0).flatten(1).cpu().double()

    expected, floor = (_called(runner.model, path, call) for runner in (bench.oracle, readings.floor))
    positions, true = torch.arange(len(bench.ids))[-len(rows(expected)) :], rows(expected)
    reading = read(positions, rows(output) - true, rows(floor) - true, true, bench.numerics.compute, bench.prompt)
    shown = readings.by_site[site]
    judged = shown.in_wrong_phase(positions) & torch.isin(positions, shown.rows)
    part, dtype = readings.floor.model.module.get_submodule(path), expected.dtype
    stored = {f"weights.{name}": weight for name, weight in (*part.named_parameters(), *part.named_buffers())}
    tensors = {f"inputs.{name}": tensor for name, tensor in _inputs(call).items()} | stored
    tensors |= {"expected": true.to(dtype), "actual": rows(output).to(dtype), **_tolerances(reading, judged)}
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    error = reading.error[judged]
    fails = (error / tensors["tolerance"][judged]).median() > 1 or (error > tensors["limit"][judged]).any()
    code = _traced(part, call, own.axis, tensors)
    for inner, lora in loras_of(part).items():
        factors = {"lora_A": lora.down, "scaled_lora_B": lora.scale * lora.up, "lora_magnitude": lora.magnitude}
        for name, one in factors.items():
            tensors |= {} if one is None else {".".join(filter(None, ["weights", inner, name])): one.cpu().clone()}
    return ModuleCase(path, type(part).__name__, tensors, code, from_live, bool(fails))


def _called(model: Model, path: str, call: _Call) -> Tensor:
    args, named = tree_map_only(Tensor, lambda x: x.to(model.dtype, copy=True) if x.is_floating_point() else x, call)
    with model.computing():
        return next(outputs_of(model.module.get_submodule(path)(*args, **named)))[1]


def _tolerances(own: Reading, judged: Tensor) -> dict[str, Tensor]:
    return {
        "tolerance": (BOUNDS["module"] * own.floor).float(),
        "limit": (BOUNDS["module_token"] * own.peak_floor).float(),
        "judged": judged,
    }


def _inputs(call: _Call) -> dict[str, Tensor]:
    """The module's inputs by name. The first is `x`, and the others go by the names that the module gives them."""
    named = [(keystr(key[1:]), item) for key, item in tree_flatten_with_path(call)[0] if isinstance(item, Tensor)]
    words = ("_".join(re.findall(r"\w+", name)) for name, _ in named[1:])
    names = ["x", *(f"argument_{word}" if word[0].isdigit() else word for word in words)]
    return dict(zip(names, (tensor for _, tensor in named), strict=True))


def _traced(part: Any, call: _Call, axis: int, tensors: dict[str, Tensor]) -> str | None:
    """Code that holds for these shapes. It is kept only if running it gives `expected`."""
    given = {name: tensor for name, tensor in tensors.items() if name.startswith(("inputs.", "weights."))}
    (leaves, spec), copied = tree_flatten(call), copy.deepcopy(part, {id(x): x for x in part.parameters()})
    dtype = tensors["expected"].dtype
    wide = [tensor.to(dtype) if tensor.is_floating_point() else tensor for tensor in given.values()]

    def compute(*flat: Tensor) -> Tensor:
        values = dict(zip(given, flat, strict=True))
        inputs = iter(flat)
        args, named = tree_unflatten([next(inputs) if isinstance(x, Tensor) else x for x in leaves], spec)
        weights = {name.removeprefix("weights."): x for name, x in values.items() if name.startswith("weights.")}
        output = next(outputs_of(torch.func.functional_call(copied, weights, args, named)))[1]
        return output.movedim(axis, 0).flatten(1)

    try:
        graph = make_fx(compute, pre_dispatch=True)(*wide)
        error = (graph(*wide) - tensors["expected"]).square().mean(-1).sqrt()
    except Exception:  # a module whose shapes depend on its data, as experts do
        return None
    for node in graph.graph.nodes:
        if node.target is torch.ops.aten.to.dtype and node.args[0].meta["val"].dtype == node.args[1]:
            node.replace_all_uses_with(node.args[0])
    graph.graph.eliminate_dead_code()
    graph.recompile()
    if "self." in graph.code or not (error <= tensors["tolerance"]).all():
        return None
    places = (node.name for node in graph.graph.nodes if node.op == "placeholder")
    lookups = {place: '{}["{}"]'.format(*name.split(".", 1)) for place, name in zip(places, given, strict=True)}
    lines = [line.partition(";")[0] for line in graph.code.strip().splitlines()[1:] if line.strip()]
    return re.sub(r"\barg\d+_1\b", lambda found: lookups[found[0]], "\n".join(lines)).replace(
        "torch.ops.aten.", "aten."
    )
