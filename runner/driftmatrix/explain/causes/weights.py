"""Weights that were loaded wrongly: in another convention, another order or another place, or not at all."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, product

import torch
from torch import Tensor

from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.explain.places import Place
from driftmatrix.models.change import Change, Edit
from driftmatrix.models.edits import with_parameter, with_weight
from driftmatrix.models.model import Model
from driftmatrix.models.traits import kind_of, weight_of
from driftmatrix.statement import state

_SORTED_ROWS = 2**14
"""The widest output whose channels are each compared with all the others."""


def rearranged(clues: Clues) -> Iterator[Hypothesis]:
    for place in _wrecked(clues.modules("linear")):
        layout, (outputs, inputs) = clues.case.layout, weight_of(clues.model, place.path).shape
        ways = [lambda own: own.T.reshape(own.shape), lambda own: own.reshape(own.shape[::-1]).T]
        for way in ways[: 1 + (outputs != inputs)]:
            yield place.edited("weight_transposed", state("weight_transposed"), with_weight(way))
        if outputs % (dim := layout.head_dim) == 0 and f"{_owner(place.path)}:key" in layout.by_name:
            for order, pairs in (("adjacent", (2, dim // 2)), ("halves", (dim // 2, 2))):
                yield _permuted(place, torch.arange(outputs).reshape(-1, *pairs).mT.flatten(), order)
        if outputs <= _SORTED_ROWS and (seen := clues.outputs(place.path)):
            ours, theirs = (values.T.float().nan_to_num() for values in seen)
            yield _permuted(place, torch.cdist(ours, theirs).argmin(1))


def fused_halves(clues: Clues) -> Iterator[Hypothesis]:
    """One matrix for both the gate and the up projection, with the two in each other's place."""
    for place in clues.modules("linear", "other"):
        own = dict(clues.case.reference.floor_model().module.get_submodule(place.path).named_parameters(recurse=False))
        for name, weight in own.items():
            if "gate_up" in f"{_name(place.path)}.{name}" and "bias" not in name:
                axis = -1 if weight.shape[-2] == clues.case.layout.by_name[clues.case.layout.embedding].width else -2
                swapped = with_parameter(partial(_rolled, name, axis), name)
                yield place.edited(
                    "other_weight", state("other_weight.halves", paths=[f"{place.name}.{name}"]), swapped
                )


def _rolled(name: str, axis: int, model: Model, path: str) -> Tensor:
    weight: Tensor = getattr(model.module.get_submodule(path), name)
    return weight.roll(weight.shape[axis] // 2, axis)


def lost_shards(clues: Clues) -> Iterator[Hypothesis]:
    """A rank's share of a matrix; or in one layer, a head's."""
    in_layers = any(place.paths[1:] for place in clues.places)
    for place in _wrecked(clues.modules("linear")) if clues.effort >= Effort.GROSS or not in_layers else ():
        layout, sizes = clues.case.layout, weight_of(clues.model, place.path).shape
        cuts = list(product((2, 4, 8)[: 1 + max(0, clues.effort - Effort.GROSS)], (0, 1)))
        is_last = f"{place.path}:input" in layout.by_name and f"{_owner(place.path)}:key" in layout.by_name
        cuts += [(sizes[1] // layout.head_dim, 1)] if is_last and len(place.paths) == 1 else []
        for count, axis in (cut for cut in dict.fromkeys(cuts) if cut[0] > 1 and sizes[cut[1]] % cut[0] == 0):
            for shard in torch.arange(sizes[axis]).chunk(count):
                found = state("lost_shard", inputs=bool(axis), first=int(shard[0]), last=int(shard[-1]), shards=count)
                yield place.edited("lost_shard", found, with_weight(partial(_without, axis, shard)))


def _wrecked(places: list[Place]) -> list[Place]:
    """These faults are many, and so large that a few tokens show them even in K and V."""
    return [replace(place, fills_cache=False) for place in places]


def _without(axis: int, channels: Tensor, weight: Tensor) -> Tensor:
    return weight.index_fill(axis, channels.to(weight.device), 0)


def _permuted(place: Place, rows: Tensor, order: str | None = None) -> Hypothesis:
    """Output `i` is computed from the weight's row `rows[i]`. `order` names a pairing of RoPE."""
    moved = (rows != torch.arange(len(rows))).nonzero().flatten()
    found = state(
        "weight_permuted", order=order, moved=len(moved), rows=moved[:3].tolist(), sources=rows[moved[:3]].tolist()
    )
    return place.edited("weight_permuted", found, with_weight(lambda own: own[rows]))


def misplaced(clues: Clues) -> Iterator[Hypothesis]:
    """The weight of the same module in another layer, or of a sibling; or two siblings' in each other's place."""
    model = clues.model
    modules = dict(model.module.named_modules())

    def has_like(place: Place, source: Callable[[str], str]) -> bool:
        return all(
            source(path) != path
            and kind_of(modules.get(source(path))) == place.kind
            and weight_of(model, source(path)).shape == weight_of(model, path).shape
            for path in place.paths
        )

    for place in _wrecked(clues.modules("norm", "linear")):
        layer, layers = clues.case.layout.layer_of(place.path), clues.case.layout.layers
        others = range(layers) if clues.effort == Effort.ONE_SUSPECT else dict.fromkeys([layer - 1, layer + 1, 0])
        for step in (other - layer for other in others if 0 <= other < layers):
            if has_like(place, source := partial(_in_layer, clues, step)):
                yield place.edited("other_weight", state("other_weight", step=step, name=None), _taken_from(source))
        for name, _ in modules[_owner(place.path)].named_children():
            if has_like(place, source := partial(_beside, {_name(place.path): name})):
                yield place.edited("other_weight", state("other_weight", step=None, name=name), _taken_from(source))
    for one, other in combinations(clues.modules("linear", "norm"), 2):
        names = [_name(one.path), _name(other.path)]
        source = partial(_beside, dict([names, names[::-1]]))
        if _owner(one.name) == _owner(other.name) and has_like(one, source) and has_like(other, source):
            change = Change(_taken_from(source), (*one.paths, *other.paths))
            yield Hypothesis("other_weight", state("other_weight.swapped", names=names), change, _owner(one.name))


def _taken_from(source: Callable[[str], str]) -> Edit:
    return with_parameter(lambda model, path: weight_of(model, source(path)))


def _in_layer(clues: Clues, step: int, path: str) -> str:
    layout = clues.case.layout
    return layout.in_layer(path, (layout.layer_of(path) + step) % layout.layers)


def _beside(names: dict[str, str], path: str) -> str:
    return f"{_owner(path)}.{names[_name(path)]}"


def _owner(path: str) -> str:
    return path.rpartition(".")[0]


def _name(path: str) -> str:
    return path.rpartition(".")[2]
