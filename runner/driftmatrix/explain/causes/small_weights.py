"""A norm's weight, a bias, attention sinks or another small weight: not loaded, offset by one, or multiplied.

The weights are read off the model, so a new architecture needs nothing here.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import chain

import torch

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.fitting import Setting
from driftmatrix.explain.hypothesis import Family, Hypothesis, Proposal
from driftmatrix.explain.places import Place, is_inside, joined, modules_of
from driftmatrix.models.edits import with_small_weight
from driftmatrix.statement import state

_WAYS = {
    "zeros": torch.zeros_like,
    "ones": torch.ones_like,
    "plus": lambda own: own + 1,
    "minus": lambda own: own - 1,
    "absent": lambda own: torch.full_like(own, -1e4),  # as a logit, which then has no share of a softmax
    "exponent": lambda own: -own.exp(),
    "reversed": lambda own: own.flip(-1),
    "first_rank": lambda own: own[..., torch.arange(own.shape[-1]) % (own.shape[-1] // 2 or 1)],
    "halves": lambda own: torch.cat([own[..., ::2], own[..., 1::2]], -1),
    "pairs": lambda own: own[..., torch.cat([(at := torch.arange(own.shape[-1]))[::2], at[1::2]]).argsort()],
}


def hypotheses(clues: Clues) -> Iterator[Proposal]:
    for place, name in _weights(clues):
        is_norm = place.kind == "norm" and name == "weight"
        for way in _ways(place, name):
            cause = "norm_offset" if is_norm else "missing_bias" if "bias" in name and way == "zeros" else "weight"
            found = state("small_weight", paths=_paths(place, name), way=way)
            yield place.edited(cause, found, with_small_weight(name, _WAYS[way]))
        if not is_norm:  # which is the same as a factor on the norm's output
            yield Family(partial(_multiplied, place, name), Setting(1.0, (2.0, 0.5), least_change=1e-3))


def _ways(place: Place, name: str) -> list[str]:
    """A weight that was not loaded is zeros or ones, by its convention. Norms are not split over ranks."""
    if place.kind == "norm" or place.members:
        return ["zeros"] if "bias" in name else ["plus", "minus", "ones", "zeros"]
    if "conv" in f"{place.name}.{name}" and name.endswith("weight"):
        return ["reversed"]
    if "bias" in name:
        return ["zeros", "first_rank", *["halves", "pairs"] * ("gate_up" in f"{place.name}.{name}")]
    return ["plus", "minus", "ones", "zeros", "absent", "first_rank", *["exponent"] * ("log" in name)]


def _multiplied(place: Place, name: str, factor: float) -> Hypothesis:
    found = state("small_weight", paths=_paths(place, name), way="factor", factor=factor)
    return place.edited("weight", found, with_small_weight(name, lambda own: own * factor))


def _paths(place: Place, name: str) -> list[str]:
    return [f"{member}.{name}" for member in place.members or [place.name]]


def _weights(clues: Clues) -> Iterator[tuple[Place, str]]:
    """Each small weight by its place and its name there, and then the groups of them that one mistake would reach."""
    layout, groups = clues.case.layout, defaultdict[tuple[str, str, str], list[Place]](list)
    for place in clues.places:
        for name in _small_in(clues, place):
            yield place, name
            alike = type(clues.part(place)).__name__, ".".join(place.name.split(".")[-2:])
            in_layers = is_inside(place.path, layout.stack)
            for scope in (place.name.rpartition(".")[0], *alike, *["layers"] * in_layers, "all"):
                groups[scope, place.kind, name].append(place)
            if place.kind == "linear" and in_layers:  # with tensor parallelism, each rank adds an output's bias
                groups["outputs" if _is_last(clues, place) else "inputs", place.kind, name].append(place)
    distinct = dict.fromkeys((tuple(places), name) for (_, _, name), places in groups.items() if places[1:])
    yield from ((joined(places), name) for places, name in distinct)


def _small_in(clues: Clues, place: Place) -> Iterator[str]:
    """Those of the module itself, and of modules in it that are never called."""
    layout, root = clues.case.layout, clues.case.reference.floor_model().module
    called, inside = set(modules_of(layout)), is_inside(place.path, layout.stack)
    everywhere = set.intersection(*(set(root.get_submodule(path).state_dict()) for path in place.paths))
    part = root.get_submodule(place.path)
    for name, weight in chain(part.named_parameters(recurse=inside), part.named_buffers(recurse=inside)):
        steps = name.split(".")[:-1]
        is_own = not any(".".join([place.path, *steps[: depth + 1]]) in called for depth in range(len(steps)))
        is_small = "bias" in name or weight.numel() == max(weight.shape, default=1) or weight.shape[1:2] == (1,)
        is_small |= "log" in name
        if is_own and is_small and name in everywhere and weight.is_floating_point():
            yield name


def _is_last(clues: Clues, place: Place) -> bool:
    beside = [one for one in clues.modules("linear") if one.name.rpartition(".")[0] == place.name.rpartition(".")[0]]
    return place is beside[-1]
