"""The places in a model that a fault can be blamed on."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from driftmatrix.explain.case import Case
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.change import Change, Edit
from driftmatrix.models.sites import Layout
from driftmatrix.models.traits import Kind, is_norm, kind_of, weight_of
from driftmatrix.statement import Statement


@dataclass(frozen=True)
class Place:
    """One module, the same module in every layer, or several modules that a fault would reach together."""

    name: str
    """Its path, with `*` for every layer."""
    paths: tuple[str, ...]
    kind: Kind
    members: tuple[str, ...] = ()
    """The names of the places that it is made of, if it is made of several."""

    fills_cache: bool = False
    """It computes attention's K or V, so most of a fault in it reaches a token through the tokens before."""

    @property
    def path(self) -> str:
        return self.paths[0]

    def edited(self, cause: str, found: Statement, edit: Edit, rounds: bool = False) -> Hypothesis:
        return Hypothesis(
            cause, found, Change(edit, self.paths, rounds=rounds, far=self.fills_cache), self.name or None
        )


def enclosing(paths: Iterable[str]) -> str:
    """The smallest module that holds all of these; empty for the model itself."""
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def is_inside(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")


def place_of(case: Case, *paths: str) -> Place:
    layout, part = case.layout, case.models[0].module.get_submodule(paths[0])
    name = layout.in_layer(paths[0], "*") if paths[1:] else paths[0]
    owner, _, own = paths[0].rpartition(".")
    is_last = f"{paths[0]}:input" in layout.by_name and kind_of(part) == "linear"
    fills = (
        f"{owner}:key" in layout.by_name and not is_last and not re.match(r"q(uery)?(_[ab])?(_(proj|\w*norm))?$", own)
    )
    return Place(
        name, paths, "attention" if f"{paths[0]}:query" in layout.by_name else kind_of(part), fills_cache=fills
    )


def joined(places: Sequence[Place]) -> Place:
    names = tuple(place.name for place in places)
    paths = tuple(path for place in places for path in place.paths)
    fills = any(place.fills_cache for place in places)
    return Place(enclosing(names), paths, places[0].kind, names, fills)


def siblings(places: Iterable[Place]) -> list[Place]:
    """Those that lie in the same module, joined."""
    groups: defaultdict[str, list[Place]] = defaultdict(list)
    for place in places:
        groups[place.name.rpartition(".")[0]].append(place)
    return [joined(group) for group in groups.values() if group[1:]]


def modules_of(layout: Layout) -> list[str]:
    """The modules that text passes through, in that order."""
    return list(dict.fromkeys(one.scope for one in layout.operations if one.scope))


def places_in_every_layer(case: Case) -> list[Place]:
    """All of the model's modules. Those that have the same role, and weights of the same shape, are one place."""
    alike: defaultdict[object, list[str]] = defaultdict(list)
    for path in modules_of(case.layout):
        kind = place_of(case, path).kind
        weight = weight_of(case.reference.floor_model(), path) if kind in ("linear", "norm") else None
        alike[case.layout.role(path), kind, None if weight is None else weight.shape].append(path)
    return [place_of(case, *paths) for paths in alike.values()]


def kinds_of_layer(case: Case) -> dict[str, list[int]]:
    """The layers of each kind that the config names, such as `sliding_attention`; none if all are of one kind."""
    kinds: defaultdict[str, list[int]] = defaultdict(list)
    for layer, kind in enumerate(getattr(case.models[0].config, "layer_types", None) or ()):
        kinds[str(kind)].append(layer)
    return kinds if len(kinds) > 1 else {}


def sublayer_of(path: str, layout: Layout) -> str:
    """The child of a layer that holds this module. A layer, or a module outside the layers, stands for itself."""
    return ".".join(path.split(".")[: layout.stack.count(".") + 3]) if is_inside(path, layout.stack) else path


def sublayers(case: Case) -> dict[str, str]:
    """For each module, the sub-layer that it serves: a layer's attention or its MLP, with the norms around it.

    A module outside the layers, such as the head, is its own.
    """
    layout, root = case.layout, case.reference.floor_model().module
    scopes = modules_of(layout)
    inner = (path for path in scopes if not is_inside(layout.stack, path) and path.rpartition(".")[0] != layout.stack)
    owners = {path: sublayer_of(path, layout) for path in inner}
    first = {one.scope: one for one in reversed(layout.operations)}

    def is_own_norm(path: str) -> bool:
        return is_inside(path, layout.stack) and is_norm(root.get_submodule(path))

    for path in (path for path, owner in owners.items() if path == owner and is_own_norm(path)):
        source = first[path]
        while source.inputs and source.scope in (None, path):
            source = layout.operations[source.inputs[0]]
        # A norm that reads a sub-layer's output belongs to that. Any other prepares the input of the next.
        nearest = (owners.get(scope or "") for scope in (source.scope, *scopes[scopes.index(path) :]))
        beside = (
            one for one in nearest if one and layout.layer_of(one) == layout.layer_of(path) and not is_own_norm(one)
        )
        owners[path] = next(beside, path)
    return owners
