"""A norm of another kind: with or without the mean taken out, or over other groups of channels."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.explain.places import joined, siblings
from driftmatrix.models.edits import with_output
from driftmatrix.models.model import Model
from driftmatrix.models.traits import epsilon_name, is_norm
from driftmatrix.statement import state


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    layout = clues.case.layout
    norms = [place for place in clues.places if is_norm(clues.part(place))]
    norms = [place for place in norms if len(inspect.signature(clues.part(place).forward).parameters) == 1]  # no gate
    inner = [place for place in norms if f"{place.path.rpartition('.')[0]}:key" in layout.by_name]
    outer = [place for place in norms if place not in inner]
    for place in [joined(outer)] if outer[1:] and outer[0].paths[1:] else outer:
        for centred in (False, True):
            if centred == ("RMS" in type(clues.part(place)).__name__):
                found = state("norm_kind", paths=place.members or [place.name], centred=centred)
                yield place.edited("module", found, with_output(partial(_normed, partial(_plain, centred))))
    for place in siblings(inner) or inner:
        weight = getattr(clues.part(place), "weight", None)
        by_head = weight is not None and weight.numel() > layout.head_dim
        grouped = (
            partial(_by_head, layout.head_dim)
            if by_head
            else partial(_all_heads, getattr(layout.by_name.get(place.path), "axis", 1))
        )
        found = state("norm_groups", paths=place.members or [place.name], by_head=by_head)
        yield place.edited("qk_norm", found, with_output(partial(_normed, grouped)))


def _normed(
    normalise: Callable[[Tensor, float], Tensor], model: Model, path: str, given: Tensor, own: Tensor
) -> Tensor:
    """The module's own weight and bias on values that were normalised otherwise.

    They are read from its output for a known input, since some modules add 1 to the weight that they store.
    """
    part = model.module.get_submodule(path)
    epsilon = getattr(part, epsilon_name(part) or "", 0.0)
    known = given.new_ones(given.shape[-1])
    known[::2] = -1
    up, down = (part.forward(sign * 1024 * known.expand_as(given)) for sign in (1, -1))
    return (
        normalise(given.float(), epsilon) * (up - down) / 2 * known + (up + down) / 2
        if given.shape == own.shape
        else own
    )


def _plain(centred: bool, values: Tensor, epsilon: float) -> Tensor:
    values = values - values.mean(-1, keepdim=True) if centred else values
    return values * (values.square().mean(-1, keepdim=True) + epsilon).rsqrt()


def _by_head(size: int, values: Tensor, epsilon: float) -> Tensor:
    return (
        _plain(False, values.unflatten(-1, (-1, size)), epsilon).flatten(-2) if values.shape[-1] % size == 0 else values
    )


def _all_heads(tokens: int, values: Tensor, epsilon: float) -> Tensor:
    """`tokens` is the axis of the tokens."""
    axes = [axis for axis in range(1, values.ndim) if axis != tokens]
    return values * (values.square().mean(axes, keepdim=True) + epsilon).rsqrt()
