"""A module or a branch that is skipped, dropped, scaled, or computed in a narrower dtype.

The modules are read off the model, so a new architecture needs nothing here.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.fitting import Setting
from driftmatrix.explain.hypothesis import Family, Hypothesis, Proposal
from driftmatrix.explain.places import Place, is_inside, joined, siblings
from driftmatrix.models.edits import narrowed, with_output
from driftmatrix.models.traits import is_norm
from driftmatrix.statement import state

_NARROW = {"FP16": torch.float16, "BF16": torch.bfloat16, "FP8": torch.float8_e4m3fn}


def skipped_norms(clues: Clues) -> Iterator[Hypothesis]:
    """A cache shows the norms of Q and K directly, so they are tried there too, where no module is blamed."""
    span = clues.span
    if span and span.off[0][0] not in span.shape.attending[:2]:
        return
    norms = [place for place in clues.places or (clues.every_place if span else ()) if is_norm(clues.part(place))]
    if span:
        inner = [place for place in norms if f"{place.path.rpartition('.')[0]}:query" in clues.case.layout.by_name]
        places = [*siblings(inner), *inner]
    else:
        places = [*siblings(_in_sublayers(clues, norms)), *norms, *_after_sublayers(clues, norms)]
    for place in places:
        names = [name.rpartition(".")[2].lower() for name in place.members or [place.name]]
        is_of_heads = all(name[0] in "qk" and "_a_" not in name for name in names)
        yield _skipped("qk_norm" if is_of_heads else "module", place)


def hypotheses(clues: Clues) -> Iterator[Proposal]:
    # In logprobs, a factor on the head or on the norm before it is a temperature, which `sampling` has tried.
    layout = clues.case.layout
    is_temperature = {one for one in clues.places if clues.brief and layout.layer_of(one.path) == layout.layers}
    clues = replace(clues, places=[place for place in clues.places if place not in is_temperature])
    branches = [place for place in clues.modules("attention", "other") if _is_branch(clues, place)]
    for place in branches:
        is_layer = place.path.rpartition(".")[0] == clues.case.layout.stack
        yield _skipped("module", place) if is_layer else _dropped(place)
    yield from map(_dropped, clues.modules("linear") if clues.effort >= Effort.GROSS else ())
    for place in (place for place in clues.modules("linear") if getattr(clues.part(place), "out_features", 0) == 1):
        opened = with_output(lambda *given: torch.full_like(given[-1], 1e4))  # of which a sigmoid makes 1
        yield place.edited("module", state("open_gate", paths=[place.name]), opened)
    depth = clues.case.layout.stack.count(".") + 2
    sublayers = [place for place in branches if place.path.count(".") == depth]
    inner = [place for place in branches if place.path.count(".") >= depth]
    for place in (*clues.modules("norm", "linear", "embedding"), *inner, *siblings(sublayers)):
        root = clues.case.layout.by_name[place.path].width ** 0.5 if place.kind == "embedding" else None
        starts = (1.05, 1 / root, root) if root else (1.05, 2, 0.5)
        yield Family(partial(_scaled, place), Setting(1.0, starts))


def narrower(clues: Clues) -> Iterator[Hypothesis]:
    """Healthy engines mix 16 and 32 bits, so 16 are a fault only where a finer precision is claimed."""
    own = torch.finfo(clues.case.reference.numerics.compute).eps
    types = {name: dtype for name, dtype in _NARROW.items() if torch.finfo(dtype).eps > own}
    linears = [place for place in clues.modules("linear") if is_inside(place.path, clues.case.layout.stack)]
    for name, dtype in types.items():
        if name == "FP8":
            places = [*siblings(linears), *([joined(linears)] if linears[1:] else linears)]
        else:
            leaves = clues.modules("norm", "linear", "activation", "attention")
            places = [] if clues.case.cell.finds_precision else [*leaves, *siblings(linears)]
        for place in places:
            found = state("narrow_module", paths=place.members or [place.name], dtype=name)
            yield place.edited("narrow_dtype", found, narrowed(dtype, place.kind), rounds=True)


def _skipped(cause: str, place: Place) -> Hypothesis:
    def passed_on(_model: object, _path: str, given: Tensor, own: Tensor) -> Tensor:
        return given if isinstance(given, Tensor) and given.shape == own.shape else own

    return place.edited(cause, state("skipped", paths=place.members or [place.name]), with_output(passed_on))


def _dropped(place: Place) -> Hypothesis:
    return place.edited("module", state("dropped", paths=[place.name]), with_output(lambda *given: given[-1] * 0))


def _scaled(place: Place, factor: float) -> Hypothesis:
    found = state("output_scale", paths=place.members or [place.name], factor=factor)
    return place.edited("output_scale", found, with_output(lambda *given: given[-1] * factor))


def _is_branch(clues: Clues, place: Place) -> bool:
    """Whether it is a layer, or a part of one that has weights."""
    has_weights = next(clues.part(place).parameters(), None) is not None
    return has_weights and is_inside(place.path, clues.case.layout.stack) and not is_norm(clues.part(place))


def _is_child_of_a_layer(place: Place, stack: str) -> bool:
    return place.path.rsplit(".", 2)[0] == stack


def _in_sublayers(clues: Clues, norms: list[Place]) -> list[Place]:
    """Those inside a sub-layer, such as the norms of Q and K, or of a scan's inputs. A port forgets them together."""
    stack = clues.case.layout.stack
    return [place for place in norms if is_inside(place.path, stack) and not _is_child_of_a_layer(place, stack)]


def _after_sublayers(clues: Clues, norms: list[Place]) -> list[Place]:
    """In a layer with a norm before and after each sub-layer, the second ones together."""
    around = [place for place in norms if _is_child_of_a_layer(place, clues.case.layout.stack)]
    return [joined(around[1::2])] if len(around) == 4 else []
