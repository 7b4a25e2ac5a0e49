"""Faults in the states of a hybrid or recurrent model: zero, stale, shifted, another request's, or on swapped axes.

Each fault is a way to compute the states that the decoder starts from. It is confirmed on live's own states where those
are shown to be wrong, and otherwise on the logits that follow from it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import combinations

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.causes.fit import Fit, Left
from driftmatrix.explain.causes.trying import with_logits
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.states import StateError, is_foreign, state_errors
from driftmatrix.kv.cache import KV, States, states_of, with_states
from driftmatrix.kv.shape import kind_of, layer_of, role_of
from driftmatrix.models.model import Model
from driftmatrix.reference.scoring import run_pass, score
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Prefilled, Trace

_PIECES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_FEW = 4
"""A state is sought up to this many tokens before the prompt's end, and as many after it."""
_NEIGHBOURS = 4


@dataclass(frozen=True)
class _Fault:
    cause: str
    kind: str
    fitted: dict[str, object]
    states: Callable[[Model, KV], States]
    """Computes the faulty states from a model and its healthy cache of the prompt."""

    def found(self, names: Sequence[str], case: Case) -> Statement:
        every = [one.name for one in case.reference.weights.shape.states if role_of(one.name) in map(role_of, names)]
        layers, total = ({layer_of(name) for name in some} - {None} for some in (names, every))
        which = state("states", kinds=list(dict.fromkeys(map(kind_of, names))), layers=sorted(layers), total=len(total))
        return state(self.kind, **self.fitted, states=which)


def starts_in_a_state(case: Case) -> bool:
    """Whether a state is off before any K or V is, so that those are wrong only because of it."""
    slots, prompt = case.judgement.slots, len(case.request.ids)
    off = [(one.final, layer_of(one.name) or 0) for one in case.judgement.states if one.off]
    in_prompt = slots.span(0, prompt).first_off() if slots else None
    first = in_prompt or (slots.first_off() if slots else None)
    return bool(off) and (first is None or min(off) < (in_prompt is None, first[0]))


def state_faults(case: Case) -> dict[str, Fit]:
    if not any(not one.whole for one in case.reference.weights.shape.states):
        return {}
    wrong = [one for one in case.judgement.states if one.off and not one.final]
    if wrong:
        return _in_states(case, wrong) if starts_in_a_state(case) or _kv_is_right(case) else {}
    return _not_updated(case) or (_in_output(case) if _kv_is_right(case) else {})


def _kv_is_right(case: Case) -> bool:
    slots = case.judgement.slots
    return not (slots and slots.span(0, len(case.request.ids)).first_off())


def _faults(case: Case) -> Iterator[_Fault]:
    """The faults to try, the cheapest first."""
    ids, cell, count = case.request.ids, case.cell, len(case.request.ids)

    def changed(change: Callable[[Tensor], Tensor]) -> Callable[[Model, KV], States]:
        return lambda _model, kv: {name: change(one) for name, one in states_of(kv).items()}

    def after(tokens: Sequence[int]) -> Callable[[Model, KV], States]:
        return lambda model, _kv: states_of(run_pass(model, tokens)[1])

    def further(tokens: Sequence[int]) -> Callable[[Model, KV], States]:
        return lambda model, kv: states_of(run_pass(model, tokens, kv)[1])

    def on_top_of(other: Sequence[int]) -> Callable[[Model, KV], States]:
        return after((*other, *ids))

    yield _Fault("state_zero", "state_zero", {}, changed(torch.zeros_like))
    for first, second in combinations(range(-3, 0), 2):
        for kept in (True, False):
            fitted: dict[str, object] = {"axes": [first, second]}
            yield _Fault("state_axes", "state_axes", fitted, changed(partial(_swapped, first, second, kept)))
    widths = [width for width in dict.fromkeys([cell.width, *cell.probe_widths, cell.block_size, *_PIECES]) if width]
    pad, own = case.models[0].pad_id, case.live.tokens or ()
    for pads in dict.fromkeys(-count % width for width in widths if width < 4 * count):
        for token in dict.fromkeys([pad, 0]) if pads else ():
            yield _Fault("state_shift", "state_shift.pads", {"pads": pads}, further([token] * pads))
    for shift in range(1, _FEW + 1):
        if shift < count:
            yield _Fault("state_shift", "state_shift", {"shift": -shift}, after(ids[:-shift]))
        if shift <= len(own):
            yield _Fault("state_shift", "state_shift", {"shift": shift}, further(own[:shift]))
    yield _Fault("state_shift", "state_shift.twice", {}, further(ids[-1:]))
    for edge in dict.fromkeys((count - 1) // width * width for width in widths if width < count):
        yield _Fault("state_stale", "state_stale", {"tokens": edge, "prompt": count}, after(ids[:edge]))
        yield _Fault("state_zero", "state_zero.piece", {"start": edge}, after(ids[edge:]))
    here = case.requests.index(case.request)
    others = sorted((one for one in enumerate(case.requests) if one[0] != here), key=lambda one: abs(one[0] - here))
    for _, other in others[:_NEIGHBOURS]:
        yield _Fault("state_foreign", "state_foreign", {"request": other.name}, after(other.ids))
        left = (*other.ids, *(case.reference.free(other).tokens or ())[:-1])
        yield _Fault("state_foreign", "state_foreign.left", {"request": other.name}, after(left))
        yield _Fault("state_stale", "state_stale.kept", {"request": other.name}, on_top_of(left))


def _swapped(first: int, second: int, written_so: bool, values: Tensor) -> Tensor:
    """The bytes of one order of axes, read in the other. The two ways are the same where the axes are equally long."""
    if values.ndim < -first:
        return values
    if written_so:
        return values.transpose(first, second).reshape(values.shape)
    return values.reshape(values.transpose(first, second).shape).transpose(first, second)


def _sides(case: Case) -> list[tuple[Model, Trace]]:
    return list(zip(case.models, (case.yardstick.oracle, case.yardstick.floor), strict=True))


def _in_states(case: Case, wrong: list[StateError]) -> dict[str, Fit]:
    """Tries the faults on the wrong states.

    A fault of the prefill spoils later layers, so explaining the first is enough.
    """
    live, dtype = states_of(case.live.kv), case.yardstick.numerics.compute
    first = [one for one in wrong if layer_of(one.name) == layer_of(wrong[0].name)]
    (oracle, truth), (floor, theirs) = _sides(case)
    assert truth.kv and theirs.kv
    for fault in _faults(case):
        faulty = fault.states(oracle, truth.kv)
        faulty = {
            one.name: faulty[one.name] for one in wrong if faulty[one.name].shape == states_of(truth.kv)[one.name].shape
        }
        near = {one.name: one.error.norm() for one in state_errors(live, faulty, faulty, dtype)}
        if all(one.name in near and 3 * near[one.name] < one.error.norm() for one in first):
            after = list(state_errors(live, faulty, fault.states(floor, theirs.kv), dtype))
            explained = {one.name: one.ratio for one in after if not one.off}
            if all(one.name in explained for one in first):
                return {fault.cause: Fit(fault.found(list(explained), case), Left(max(explained.values())))}
    if _looks_foreign(case, wrong):
        found = _Fault("", "state_foreign.unknown", {}, lambda *_: {}).found([one.name for one in wrong], case)
        return {"state_foreign": Fit(found)}
    return {}


def _looks_foreign(case: Case, wrong: list[StateError]) -> bool:
    """Whether the states seem to be another request's: the prefill's logits are right, and its states are not."""
    steps, live, truth = case.judgement.steps, states_of(case.live.kv), states_of(case.yardstick.oracle.kv)
    if steps is None or steps.index[0] or steps.error[0] > BOUNDS["logits"] * steps.floor.max():
        return False
    foreign = [is_foreign(one, live[one.name], truth) for one in wrong]
    return _kv_is_right(case) and len(wrong) > 1 and sum(foreign) > 0.7 * len(foreign)


def _not_updated(case: Case) -> dict[str, Fit]:
    """A state that the decoder never wrote to is, at the end, what it was after the prompt."""
    final = {
        one.name: states_of(case.live.decoded_kv)[one.name] for one in case.judgement.states if one.final and one.off
    }
    oracle, floor = (states_of(trace.kv) for _, trace in _sides(case))
    final = {name: one for name, one in final.items() if one.shape[:-1] == oracle[name].shape[:-1]}
    kept = [one for one in state_errors(final, oracle, floor, case.yardstick.numerics.compute) if not one.off]
    if not kept or layer_of(kept[0].name) != layer_of(next(iter(final))):
        return {}
    found = _Fault("", "state_stale.unwritten", {}, lambda *_: {}).found([one.name for one in kept], case)
    return {"state_stale": Fit(found, Left(max(one.ratio for one in kept)))}


def _in_output(case: Case) -> dict[str, Fit]:
    """Tries faults of the handover on live's output: in all states at once, and in all states of one kind."""
    before, tokens = case.judgement.steps, case.live.tokens or ()
    if (
        before is None
        or len(tokens) < 2
        or (not before.index[0] and before.error[0] > BOUNDS["position"] * before.floor.max())
    ):
        return {}
    names = [one.name for one in case.reference.weights.shape.states if not one.whole and None not in one.shape]
    kinds = [[name for name in names if kind_of(name) == kind] for kind in dict.fromkeys(map(kind_of, names))]
    sides = _sides(case)
    for fault in _faults(case) if names else ():

        @cache
        def faulty(side: int, fault: _Fault = fault) -> States:
            return fault.states(sides[side][0], sides[side][1].kv or [])

        def logits(side: int, chosen: list[str]) -> Tensor:
            model, healthy = sides[side]
            assert healthy.kv and healthy.logits is not None
            states = {**states_of(healthy.kv), **{name: faulty(side)[name] for name in chosen}}
            start = Prefilled(with_states(healthy.kv, states), healthy.logits[0])
            scored = score(model, case.request.ids, start, tokens).logits
            assert scored is not None
            return scored

        for chosen in [names, *kinds] if len(kinds) > 1 else [names]:
            if left := with_logits(case, logits(0, chosen), partial(logits, 1, chosen)):
                return {fault.cause: Fit(fault.found(chosen, case), left)}
    return {}
