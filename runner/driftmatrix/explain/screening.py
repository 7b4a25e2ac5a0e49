"""Searches many hypotheses in logprobs: each gets a cheap look, and only the most promising get a pass of their own."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Literal, Protocol

from driftmatrix.errors import UnrunnableError
from driftmatrix.explain.causes import Cause, noting, tried
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.evidence.output import Projection
from driftmatrix.explain.hypothesis import Family, Fit, Hypothesis, Proposal, equally_best
from driftmatrix.explain.places import is_inside, kinds_of_layer, sublayer_of
from driftmatrix.judge.bounds import IMPROVEMENT, PROJECTION
from driftmatrix.models.change import Change
from driftmatrix.progress import counted
from driftmatrix.statement import Statement, state

Phase = Literal["prefill", "decode"] | None

_LEAST = 0.25
"""A hypothesis gets a pass if it promises to explain this share of the squared error. It must then explain 0.56."""
_EQUAL = 0.75
"""Once a hypothesis is confirmed, others may be its equals if they promised this share of what it did."""
_TRIALS = {True: (24, 12), False: (10, 3)}
"""By whether passes are cheap, the most hypotheses that are tried, and the most families. In a phase that is not the
likeliest, a third of those are."""


class Screen(Protocol):
    def look_ahead(self, changes: Sequence[Change]) -> None:
        """Does the work for all of these."""

    def promise(self, change: Change, any_size: bool) -> float:
        """The share of live's squared error that the change seems to explain; with `any_size`, any multiple of it."""


@dataclass(frozen=True)
class Candidate:
    cause: Cause
    proposal: Proposal
    phase: Phase = None

    def confined(self, layers: Statement | None = None, phase: Phase = None, **fields: Any) -> "Candidate":
        """The same fault in one kind of layer, or in one phase. `fields` are set in each of its changes."""

        def vary(own: Hypothesis) -> Hypothesis:
            assert own.change
            return replace(own, change=replace(own.change, **fields), layers=layers or own.layers)

        own = self.proposal
        made = replace(own, member=lambda x: vary(own.member(x))) if isinstance(own, Family) else vary(own)
        return replace(self, proposal=made, phase=phase)


@dataclass(frozen=True)
class Found:
    candidate: Candidate
    fit: Fit

    @property
    def plainness(self) -> tuple[bool, bool, bool]:
        """Sorts first a fault that is confined to no phase or kind of layer, and has no fitted number."""
        one = self.candidate
        return bool(one.phase), bool(self.fit.hypothesis.layers), isinstance(one.proposal, Family)


@dataclass(frozen=True)
class Screening:
    clues: Clues
    evidence: Projection
    screen: Screen
    is_cheap: bool
    phases: Sequence[Phase]
    """The phases that a fault may be confined to, the likeliest first. None stands for both."""

    def search(self, causes: Iterable[Cause]) -> list[Found]:
        """The confirmed hypotheses of these causes."""
        with self.clues.case.reference.weights.staying_wide():
            candidates = [one for cause in causes for one in self._candidates(cause)]
            found = self._in_each_phase(candidates)
            with noting(self.clues.failures):
                found += self._equals(found, [one for one in candidates if one.cause.in_module])
            return found

    def _equals(self, found: list[Found], candidates: list[Candidate]) -> Iterator[Found]:
        """The best fault, in each other module of its sub-layer where it fits too.

        A factor on V has the same effect as one on the output's projection, yet a glance may rank them far apart.
        """
        equal = best_fitting(found)
        best = min(equal, key=lambda one: one.plainness, default=None)
        if not (best and (module := best.fit.hypothesis.module)):
            return
        if (sublayer := sublayer_of(module, self.clues.case.layout)) == module:
            return  # blaming a whole sub-layer is right, whichever of its modules has the fault
        known = [(one.fit.hypothesis.module, one.fit.found) for one in equal]
        for one in filter(None, (self._in_phase(one, best.candidate.phase) for one in candidates)):
            same = _same_fault(one.proposal, best.fit)
            if same and same.module and is_inside(same.module, sublayer) and (same.module, same.found) not in known:
                yield from (Found(one, fit) for fit in tried(self.clues, same))

    def _in_each_phase(self, candidates: list[Candidate]) -> list[Found]:
        found: list[Found] = []
        for phase in self.phases:
            varied = {self._in_phase(one, phase): one for one in candidates}
            ranked = self._ranked([one for one in varied if one])
            is_cheap = self.is_cheap and not self.clues.case.reference.weights.streamed
            counts = [count if phase == self.phases[0] else math.ceil(count / 3) for count in _TRIALS[is_cheap]]
            kinds = ([pair for pair in ranked if isinstance(pair[1].proposal, kind)] for kind in (Hypothesis, Family))
            best = sorted(chain(*map(islice, kinds, counts)), key=lambda pair: -pair[0])
            found += self._trials([(promise, one, varied[one]) for promise, one in best])
            if any(one.fit.fall > PROJECTION.decisive for one in found):
                break
            if self.clues.effort < Effort.DRIFT:  # a slight fault of one phase is a part of the same fault in both
                candidates = [varied[one] for _, one in ranked]
        return found

    def _candidates(self, cause: Cause) -> Iterator[Candidate]:
        with noting(self.clues.failures):
            for proposal in cause.hypotheses(self.clues) if cause.effort <= self.clues.effort else ():
                one = Candidate(cause, proposal)
                if (changes := self._changes(one)) and self.evidence.accepts(changes[0]):
                    yield one
                    yield from self._in_kinds_of_layer(one, changes[0])
                elif changes and self._in_phase(one, "decode"):
                    yield one

    def _in_kinds_of_layer(self, one: Candidate, change: Change) -> Iterator[Candidate]:
        """RoPE's table is made outside the layers, and has keys of its own for each kind."""
        case, is_plain = self.clues.case, change.edit and not change.rounds and not (change.far and one.cause.in_config)
        if self.clues.effort < Effort.POINTED or not is_plain or not self.clues.every_place:
            return
        layout = case.layout
        every = [f"{layout.stack}.{layer}" for layer in range(layout.layers)] if one.cause.in_config else change.paths
        for kind, layers in kinds_of_layer(case).items():
            paths = tuple(path for path in every if path and layout.layer_of(path) in layers)
            if 0 < len(paths) < len(every):
                yield one.confined(state("in_layers", kind=kind, layers=layers), paths=paths)

    def _in_phase(self, one: Candidate, phase: Phase) -> Candidate | None:
        """Only an edit of the model can be confined to a phase. Any other change has its own, and is tried once."""
        if not self._changes(one)[0].edit:
            return one if phase == self.phases[0] else None
        varied = one.confined(None, phase, decoder_only=phase == "decode", prefill_only=phase == "prefill")
        return varied if self.evidence.accepts(self._changes(varied)[0]) else None

    def _changes(self, one: Candidate) -> list[Change]:
        """Those that stand for a candidate on the screen. A far larger error may need a value far from the model's."""
        own = one.proposal
        if isinstance(own, Hypothesis):
            return [own.change] if own.change else []
        try:
            return list(map(own.change, self._starts(own)))
        except UnrunnableError:
            return []

    def _starts(self, family: Family) -> tuple[float, ...]:
        starts = family.setting.starts
        if self.clues.effort < Effort.GROSS:
            return starts[:1]
        # The first is next to the model's value. A whole pass shows so small a change truly, and an excerpt does not.
        return starts[:3] if self.is_cheap or family.change(starts[0]).far else starts[1:3]

    def _ranked(self, candidates: list[Candidate]) -> list[tuple[float, Candidate]]:
        """Those with promise, the most promising first. A family is made to start from its best value."""
        changes = [change for one in candidates for change in self._changes(one)]
        size = 1 if self.clues.case.reference.weights.stays_wide else 64
        for start in counted(range(0, len(changes), size), "known fault" if size == 1 else "batch of known faults"):
            with noting(self.clues.failures):
                self.screen.look_ahead(changes[start : start + size])
        ranked = []
        for one in candidates:
            with noting(self.clues.failures):
                any_size = isinstance(one.proposal, Family)
                ranked += [(max(self.screen.promise(change, any_size) for change in self._changes(one)), one)]
        least = _LEAST / 3 if self.clues.effort >= Effort.GROSS else _LEAST  # where a glance is least reliable
        return sorted((pair for pair in ranked if pair[0] >= least), key=lambda pair: -pair[0])

    def _trials(self, ranked: list[tuple[float, Candidate, Candidate]]) -> list[Found]:
        """Each item has a promise, a candidate, and the same candidate in both phases."""
        found: list[Found] = []
        least = 0.0
        if not self.clues.case.reference.weights.stays_wide:
            self.evidence.look_ahead(self._changes(one)[0] for _, one, _ in ranked)
        for promise, one, unconfined in counted(ranked, "likely fault"):
            if promise < least:
                break
            with noting(self.clues.failures):
                fits = [Found(one, fit) for fit in tried(self.clues, self._from_best_start(one))]
                if fits and one.phase:  # which may fit only because the fault has no effect in the other phase
                    fits += [Found(unconfined, fit) for fit in tried(self.clues, unconfined.proposal)]
                found += fits
                if any(is_settled(fit.fit) for fit in fits):  # only its equals are still of interest
                    least = max(least, _EQUAL * promise)
        return found

    def _from_best_start(self, one: Candidate) -> Proposal:
        own = one.proposal
        if isinstance(own, Hypothesis) or (self.is_cheap and self.clues.effort >= Effort.DRIFT):
            return own
        best = sorted(self._starts(own), key=lambda start: -self.screen.promise(own.change(start), True))
        kept = best[:1] if own.setting.own else [*dict.fromkeys([*best, *own.setting.starts])][:2]
        return replace(own, setting=replace(own.setting, starts=tuple(kept)))


def best_fitting(found: Sequence[Found]) -> list[Found]:
    """Those that leave about the least of live's error."""
    fits = equally_best([one.fit for one in found], lambda fit: 1 / fit.fall)
    return [one for one in found if any(one.fit is fit for fit in fits)]


def _same_fault(proposal: Proposal, fit: Fit) -> Hypothesis | None:
    """The hypothesis of `proposal` that does what `fit` does, in the same layers, but to a module of its own."""
    if isinstance(proposal, Family):
        factor = fit.found.values.get("factor")
        same = proposal.member(factor) if factor and proposal.setting.own == 1 else None
    else:
        said, elsewhere = proposal.found, {"paths": None}
        is_alike = (
            isinstance(said, Statement)
            and said.kind == fit.found.kind
            and said.values | elsewhere == fit.found.values | elsewhere
        )
        same = proposal if is_alike else None
    return same if same and same.layers == fit.hypothesis.layers else None


def is_settled(fit: Fit) -> bool:
    """Whether no other fault could fit much better."""
    return fit.fall > PROJECTION.decisive or (fit.remainder is not None and fit.remainder.ratio <= IMPROVEMENT)
