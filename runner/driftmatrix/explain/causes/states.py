"""Faults in the states of a hybrid or recurrent model: zero, stale, shifted, another request's, or on swapped axes.

Each fault is a way to compute the states that the decoder starts from.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.clues import Clues
from driftmatrix.explain.evidence.states import WrongStates, kv_is_right
from driftmatrix.explain.hypothesis import Hypothesis, Remainder
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.states import StateError, is_foreign
from driftmatrix.kv.cache import KV, States, states_of
from driftmatrix.kv.shape import kind_of, layer_of, role_of
from driftmatrix.models.change import Change
from driftmatrix.models.model import Model
from driftmatrix.reference.scoring import run_pass
from driftmatrix.statement import Statement, state

_FEW = 4
"""A state is sought up to this many tokens before the prompt's end, and as many after it."""
_NEIGHBOURS = 4


@dataclass(frozen=True)
class _Fault:
    kind: str
    """The phrase that describes it, which begins with the cause's name."""
    fitted: dict[str, object]
    states: Callable[[Model, KV], States]
    """Computes the faulty states from a model and its healthy cache of the prompt."""


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    case, evidence = clues.case, clues.evidence
    if not isinstance(evidence, WrongStates):
        groups = _handed_over(case)
        yield from (one for fault in (_faults(clues) if groups else ()) for one in _in_groups(case, fault, groups))
    elif evidence.final:  # a state that the decoder never wrote to is still what it was after the prompt
        yield from _in_groups(case, _Fault("state_stale.unwritten", {}, lambda _model, kv: states_of(kv)), [None])
    else:
        yield from (one for fault in _faults(clues) for one in _in_groups(case, fault, [None]))
        if _looks_foreign(case, evidence.wrong):
            which = _which(case, [one.name for one in evidence.wrong])
            yield Hypothesis("state_foreign", state("state_foreign.unknown", states=which), None)


def _in_groups(case: Case, fault: _Fault, groups: Sequence[Sequence[str] | None]) -> Iterator[Hypothesis]:
    """The fault in each of these groups of states. None stands for those that it explains."""

    @cache
    def faulty(model: Model) -> States:
        healthy = case.yardstick.oracle if model is case.models[0] else case.yardstick.floor
        return fault.states(model, healthy.kv or [])

    def states(names: Sequence[str] | None, model: Model) -> States:
        return {name: faulty(model)[name] for name in names} if names else faulty(model)

    def found(names: Sequence[str] | None, left: Remainder) -> Statement:
        return state(fault.kind, **fault.fitted, states=_which(case, names or left.states))

    for names in groups:
        yield Hypothesis(fault.kind.partition(".")[0], partial(found, names), Change(states=partial(states, names)))


def _which(case: Case, names: Sequence[str]) -> Statement:
    every = [one.name for one in case.reference.shape.states if role_of(one.name) in map(role_of, names)]
    layers, total = ({layer_of(name) for name in some} - {None} for some in (names, every))
    return state("states", kinds=list(dict.fromkeys(map(kind_of, names))), layers=sorted(layers), total=len(total))


def _handed_over(case: Case) -> list[list[str]]:
    """If the prefill seems right, the states that a handover may have got wrong together: all, or all of one kind."""
    steps = case.judgement.steps
    names = [one.name for one in case.reference.shape.states if not one.whole and None not in one.shape]
    if not names or steps is None or len(case.live.tokens or ()) < 2 or (not steps.index[0] and steps.over[0]):
        return []
    if not kv_is_right(case) or any(one.off and not one.final for one in case.judgement.states):
        return []
    kinds = [[name for name in names if kind_of(name) == kind] for kind in dict.fromkeys(map(kind_of, names))]
    return [names, *kinds] if len(kinds) > 1 else [names]


def _faults(clues: Clues) -> Iterator[_Fault]:
    """The faults to try, the cheapest first."""
    case, ids, count = clues.case, clues.case.request.ids, clues.prompt

    def changed(change: Callable[[Tensor], Tensor]) -> Callable[[Model, KV], States]:
        return lambda _model, kv: {name: change(one) for name, one in states_of(kv).items()}

    def after(tokens: Sequence[int]) -> Callable[[Model, KV], States]:
        return lambda model, _kv: states_of(run_pass(model, tokens)[1])

    def further(tokens: Sequence[int]) -> Callable[[Model, KV], States]:
        return lambda model, kv: states_of(run_pass(model, tokens, kv)[1])

    yield _Fault("state_zero", {}, changed(torch.zeros_like))
    for first, second in combinations(range(-3, 0), 2):
        for kept in (True, False):
            yield _Fault("state_axes", {"axes": [first, second]}, changed(partial(_swapped, first, second, kept)))
    pad, own = clues.model.pad_id, case.live.tokens or ()
    for pads in dict.fromkeys(-count % width for width in clues.widths if width < 4 * count):
        for token in dict.fromkeys([pad, 0]) if pads else ():
            yield _Fault("state_shift.pads", {"pads": pads}, further([token] * pads))
    for shift in range(1, _FEW + 1):
        if shift < count:
            yield _Fault("state_shift", {"shift": -shift}, after(ids[:-shift]))
        if shift <= len(own):
            yield _Fault("state_shift", {"shift": shift}, further(own[:shift]))
    yield _Fault("state_shift.twice", {}, further(ids[-1:]))
    for edge in dict.fromkeys((count - 1) // width * width for width in clues.widths if width < count):
        yield _Fault("state_stale", {"tokens": edge, "prompt": count}, after(ids[:edge]))
        yield _Fault("state_zero.piece", {"start": edge}, after(ids[edge:]))
    here = case.requests.index(case.request)
    others = sorted((one for one in enumerate(case.requests) if one[0] != here), key=lambda one: abs(one[0] - here))
    for _, other in others[:_NEIGHBOURS]:
        yield _Fault("state_foreign", {"request": other.name}, after(other.ids))
        left = (*other.ids, *(case.reference.free(other).tokens or ())[:-1])
        yield _Fault("state_foreign.left", {"request": other.name}, after(left))
        yield _Fault("state_stale.kept", {"request": other.name}, after((*left, *ids)))


def _swapped(first: int, second: int, written_so: bool, values: Tensor) -> Tensor:
    """The bytes of one order of axes, read in the other. The two ways are the same where the axes are equally long."""
    if values.ndim < -first:
        return values
    if written_so:
        return values.transpose(first, second).reshape(values.shape)
    return values.reshape(values.transpose(first, second).shape).transpose(first, second)


def _looks_foreign(case: Case, wrong: list[StateError]) -> bool:
    """Whether the states seem to be another request's: the prefill's logits are right, and its states are not."""
    steps, live, truth = case.judgement.steps, states_of(case.live.kv), states_of(case.yardstick.oracle.kv)
    if steps is None or steps.index[0] or steps.peaks[0] > BOUNDS["logits"]:
        return False
    foreign = [is_foreign(one, live[one.name], truth) for one in wrong]
    return kv_is_right(case) and len(wrong) > 1 and sum(foreign) > 0.7 * len(foreign)
