"""The wrong states of a hybrid or recurrent model, as evidence."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.hypothesis import Remainder
from driftmatrix.judge.errors import HUGE
from driftmatrix.judge.states import StateError, state_errors
from driftmatrix.kv.cache import states_of
from driftmatrix.kv.shape import layer_of
from driftmatrix.models.change import Change

_LEAST_FALL = 3.0


@dataclass(frozen=True)
class WrongStates:
    """A fault of the prefill spoils later layers, so it is enough to explain the first layer that is wrong."""

    case: Case
    wrong: list[StateError]

    @property
    def final(self) -> bool:
        """Whether these are the states after the output, and those after the prompt are right or not shown."""
        return self.wrong[0].final

    def accepts(self, change: Change) -> bool:
        return change.states is not None

    @cached_property
    def error(self) -> Tensor:
        return torch.ones(len(self._first))

    def residual(self, change: Change) -> Tensor:
        """The share of each state's error that is left."""
        left = {one.name: float(one.error.norm()) for one in self._errors(change, with_floor=False)}
        return torch.tensor([left.get(one.name, HUGE) / float(one.error.norm()) for one in self._first])

    def least_fall(self, change: Change) -> float:
        return _LEAST_FALL

    def remainder(self, change: Change) -> Remainder | None:
        explained = {one.name: one.ratio for one in self._errors(change, with_floor=True) if not one.off}
        fits = all(one.name in explained for one in self._first)
        return Remainder(max(explained.values()), states=tuple(explained)) if fits else None

    @property
    def _first(self) -> list[StateError]:
        return [one for one in self.wrong if layer_of(one.name) == layer_of(self.wrong[0].name)]

    def _errors(self, change: Change, with_floor: bool) -> list[StateError]:
        assert change.states
        case = self.case
        live, true = (states_of(one.decoded_kv if self.final else one.kv) for one in (case.live, case.yardstick.oracle))
        oracle = change.states(case.models[0])
        names = [
            one.name for one in self.wrong if one.name in oracle and oracle[one.name].shape == true[one.name].shape
        ]
        floor = change.states(case.models[1]) if with_floor else oracle
        return list(state_errors(live, {name: oracle[name] for name in names}, floor, case.yardstick.numerics.compute))


def wrong_states(case: Case) -> WrongStates | None:
    """The wrong states after the prompt, unless wrong K or V spoilt them; or else those after the output."""
    if all(one.whole for one in case.reference.shape.states):
        return None
    off = [one for one in case.judgement.states if one.off]
    if first := [one for one in off if not one.final]:
        return WrongStates(case, first) if starts_in_a_state(case) or kv_is_right(case) else None
    return WrongStates(case, off) if off else None


def starts_in_a_state(case: Case) -> bool:
    """Whether a state is off before any K or V is, so that those are wrong only because of it."""
    slots, prompt = case.judgement.slots, len(case.request.ids)
    off = [(one.final, layer_of(one.name) or 0) for one in case.judgement.states if one.off]
    in_prompt = slots.span(0, prompt).first_off() if slots else None
    first = in_prompt or (slots.first_off() if slots else None)
    return bool(off) and (first is None or min(off) < (in_prompt is None, first[0]))


def kv_is_right(case: Case) -> bool:
    """Whether the prompt's K and V are within their bounds, as far as live shows them."""
    slots = case.judgement.slots
    return not (slots and slots.span(0, len(case.request.ids)).first_off())
