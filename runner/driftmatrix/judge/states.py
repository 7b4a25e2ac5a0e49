"""The error of the states that a model keeps besides K and V, each against its own floor."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from driftmatrix.errors import RouteError
from driftmatrix.judge.errors import Errors, Rule, measure
from driftmatrix.judge.ratio import Ratio, extreme
from driftmatrix.kv.cache import States
from driftmatrix.kv.shape import layer_of, role_of
from driftmatrix.statement import Statement, state

_DRAWS = 4
"""A state is mostly its last few tokens, so its floor is measured about as well as that of this many positions."""


@dataclass(frozen=True)
class StateError(Errors):
    """RMS for each head of one state. A state with fewer than three axes counts as one head."""

    rule = Rule("state", least_size=0.1, never_blank=True)  # the smallest heads are mostly cancellation
    name: str
    final: bool
    """Whether this is the state after the output, and not after the prompt."""

    @property
    def ratio(self) -> float:
        return float(self.peaks.max())

    @property
    def off(self) -> bool:
        return bool(self.over.any())

    @property
    def share(self) -> float:
        """The floor as a share of the values."""
        return float((self.floor.norm() / self.size.norm()).nan_to_num(0, 0))

    @property
    def where(self) -> Statement:
        return state("where.state", state=named(self.name), final=self.final)


def named(name: str) -> Statement:
    return state("state", role=role_of(name), layer=layer_of(name))


def state_errors(
    live: States, oracle: States, reference: States, dtype: torch.dtype, final: bool = False
) -> Iterator[StateError]:
    """The error of each state that live shows, in the model's order."""
    for name, whole in oracle.items():
        if name not in live or name not in reference or not whole.is_floating_point() or not whole.numel():
            continue
        ours, theirs, truth = live[name], reference[name], whole
        if ours.shape[-1] == whole.shape[-1] - 1:  # a convolution's, without its oldest input
            theirs, truth = theirs[..., 1:], truth[..., 1:]
        if ours.shape != truth.shape:
            raise RouteError(f"Live's {name} has shape {list(ours.shape)}, and the model's has {list(whole.shape)}.")
        ours, theirs, truth = (x.double().reshape(len(x) if x.ndim > 2 else 1, -1) for x in (ours, theirs, truth))
        yield StateError(*measure(ours - truth, theirs - truth, truth, dtype), name, final)


def state_ratios(errors: tuple[StateError, ...]) -> list[Ratio]:
    """The ratio of the worst state. A state that is off, and that no choice of experts can have moved, goes first."""
    if not errors:
        return []
    sure = [one for one in errors if one.off and (one.blank.any() or layer_of(one.name) == 0)]
    worst = max(sure or errors, key=lambda one: one.ratio)
    return [extreme("state", worst.ratio, _DRAWS, worst.where, unrouted=bool(sure))]


def is_foreign(wrong: StateError, live: Tensor, oracle: States) -> bool:
    """Whether a state is of the model's usual size and spread, and yet is none of this prompt's values in any order.

    So no head may resemble a head of any true state, or another head of its own.
    """

    def heads(values: Tensor) -> Tensor:
        values = values[..., values.shape[-1] - live.shape[-1] :].double()
        return values.reshape(len(wrong.size), -1)

    ours, theirs = heads(live), heads(oracle[wrong.name])
    alike = [heads(other) for other in oracle.values() if other.shape == oracle[wrong.name].shape]
    units = torch.nn.functional.normalize(torch.cat([ours, *alike]), dim=1)
    resembles = (units[: len(ours)] @ units.T).fill_diagonal_(0).abs() > 0.99
    mine, usual = (values.flatten().abs().sort().values for values in (ours, theirs))
    moved = (mine - usual).norm() < 2 * wrong.share * usual.norm()
    marks = [len(mine) // 2, 9 * len(mine) // 10]
    sized = ((mine[marks] / usual[marks]).log().abs() < 0.7).all()
    unrelated = torch.cosine_similarity(ours.flatten(), theirs.flatten(), dim=0).abs() < 0.9
    return bool(sized and unrelated and not moved and not resembles.any())
