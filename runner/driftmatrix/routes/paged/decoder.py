"""The live decoder: requests in lanes, sharing steps at different positions."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from driftmatrix.errors import RouteError
from driftmatrix.kv.cache import States, in_memory, states_of, with_states
from driftmatrix.kv.lanes import Lanes, read_back
from driftmatrix.models.model import Model
from driftmatrix.records.types import Readback
from driftmatrix.reference.scoring import last_logits
from driftmatrix.reference.stepwise import Stepwise
from driftmatrix.trace import Prefilled, Request, Trace


@dataclass(frozen=True)
class Admission:
    """A request on its way into a lane."""

    request: Request
    prefilled: Prefilled
    forced: tuple[int, ...] = ()
    """Tokens to take in place of the greedy ones, as far as they go."""
    cancel_after: int | None = None
    """Drop the request after this many tokens, as when a client goes away. It leaves no trace."""


@dataclass
class _Running:
    admission: Admission
    lane: int
    readback: Readback
    seconds: float
    states: States
    """The request's states, on the decoder's device."""
    tokens: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)

    @property
    def length(self) -> int:
        """Positions in the lane; the newest token is not there yet."""
        return len(self.admission.request.ids) + len(self.tokens) - 1


def _on_host(states: States) -> States:
    return {name: state.to("cpu", copy=True) for name, state in states.items()}


class Decoder:
    def __init__(self, model: Model, lanes: Lanes) -> None:
        self.model, self.lanes = model, lanes

    def run(self, admissions: Iterable[Admission]) -> Iterator[tuple[Request, Trace]]:
        """Traces as they finish. At most one request is admitted between two steps."""
        waiting = iter(admissions)
        running: list[_Running] = []
        while True:
            admission = next(waiting, None) if len(running) < self.lanes.count else None
            if admission is None and not running:
                return
            if admission is not None:
                running.append(self._admit(admission))
            yield from self._retire(running)
            if running:
                self._step(running)
                yield from self._retire(running)

    def choose(self, logits: Tensor, request: Request, tokens: list[int]) -> int:
        return int(logits.argmax())

    def _take(self, state: _Running, logits: Tensor) -> None:
        forced, step = state.admission.forced, len(state.tokens)
        state.logits.append(logits)
        state.tokens.append(
            forced[step] if step < len(forced) else self.choose(logits, state.admission.request, state.tokens)
        )

    def _admit(self, admission: Admission) -> _Running:
        prompt, started = len(admission.request.ids), time.perf_counter()
        if prompt + admission.request.output > self.lanes.capacity:
            raise RouteError(
                f"{prompt} + {admission.request.output} tokens do not fit a lane of {self.lanes.capacity}."
            )
        lane = self.lanes.admit(admission.prefilled.kv)
        logits = last_logits(self.model, admission.request.ids, admission.prefilled)
        seconds = admission.prefilled.seconds + time.perf_counter() - started
        sent = admission.prefilled.kv
        states = {name: held.to(self.model.device, copy=True) for name, held in states_of(sent).items()}
        held = with_states(self.lanes.read(lane, 0, prompt), _on_host(states))
        state = _Running(admission, lane, read_back(sent, held), seconds, states)
        self._take(state, logits)
        return state

    def _step(self, running: list[_Running]) -> None:
        started = time.perf_counter()
        lengths = [state.length for state in running]
        store = self.lanes.step([state.lane for state in running], lengths)
        positions = torch.tensor(lengths)[:, None]
        masked = len(set(lengths)) > 1 and self.model.shape.attending
        mask = torch.arange(store.past + 1) >= store.past - positions if masked else None
        store.states.update({name: torch.stack([one.states[name] for one in running]) for name in running[0].states})
        logits = self.model.forward(torch.tensor([state.tokens[-1:] for state in running]), store, positions, mask)
        for index, (state, row) in enumerate(zip(running, logits, strict=True)):
            state.states = {name: batch[index] for name, batch in store.states.items()}
            self._take(state, row[-1].clone())
            state.seconds += time.perf_counter() - started

    def _retire(self, running: list[_Running]) -> Iterator[tuple[Request, Trace]]:
        for state in list(running):
            finished = state.admission.request.finished(state.tokens)
            switches = not finished and self.model.shape.recomputes(state.length, 2)
            if finished or switches or len(state.tokens) == state.admission.cancel_after:
                trace = self._trace(state) if finished else self._past_the_switch(state) if switches else None
                running[:] = [other for other in running if other is not state]
                self.lanes.release(state.lane)
                if trace:
                    yield state.admission.request, trace

    def _past_the_switch(self, state: _Running) -> Trace:
        """LongRoPE outdates all that the lane holds, so the request is prefilled again and ends outside the pool."""
        request, start, alone = state.admission.request, self._trace(state), Stepwise(self.model)
        longer = replace(request, ids=(*request.ids, *state.tokens), output=request.output - len(state.tokens))
        rest = alone.decode(longer, alone.prefill(longer.ids), state.admission.forced[len(state.tokens) :])
        assert start.logits is not None and rest.logits is not None
        tokens, logits = (*state.tokens, *(rest.tokens or ())), torch.cat([start.logits, rest.logits])
        return replace(start, tokens=tokens, logits=logits, decoded_kv=None, seconds=start.seconds + rest.seconds)

    def _trace(self, state: _Running) -> Trace:
        prompt, sent = len(state.admission.request.ids), state.admission.prefilled.kv
        held = self.lanes.read(state.lane, 0, prompt)
        # Read again, since a neighbour may have written here meanwhile. An untouched lane need not be kept twice.
        last = read_back(sent, held)
        readback = min(state.readback, last, key=lambda count: count["exact"] - count["total"])
        first = next(iter(self.model.shape.attending), None)
        untouched = last["exact"] == last["total"] and (first is None or sent[first][0].dtype == held[first][0].dtype)
        decoded = with_states(self.lanes.read(state.lane, prompt, state.length), _on_host(state.states))
        return Trace(
            tuple(state.tokens),
            torch.stack(state.logits),
            kv=sent if untouched else with_states(list(held), states_of(sent)),
            decoded_kv=in_memory(decoded) if state.length > prompt else None,
            produced=state.admission.prefilled,
            readback=readback,
            unread=state.admission.prefilled.unread,
            seconds=state.seconds,
        )
