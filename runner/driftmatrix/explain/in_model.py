"""The search for a fault in how the model is computed, and for its module, in logits or logprobs."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice

from driftmatrix.explain.causes import CATALOGUE, PACKING, PICTURES, Cause, noting
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.diagnosis import named
from driftmatrix.explain.evidence.output import Projection
from driftmatrix.explain.glance import Glance
from driftmatrix.explain.hypothesis import Fit, resembles
from driftmatrix.explain.in_one_layer import LayerScreen
from driftmatrix.explain.phase import first_token
from driftmatrix.explain.places import enclosing, is_inside, place_of, sublayers
from driftmatrix.explain.screening import Found, Phase, Screening, best_fitting, is_settled
from driftmatrix.explain.suspects import Pointing, pointing_of, slopes_of
from driftmatrix.explain.worst_output import (
    MANY,
    WITNESSES,
    Searched,
    WorstOutput,
    fall_under_the_bounds,
    may_be_finer,
    ratio_of,
)
from driftmatrix.judge.bounds import IMPROVEMENT, POINTING, PROJECTION
from driftmatrix.models.change import Change
from driftmatrix.models.sites import Layout, NoLayoutError

_GROSS = 0.15
"""From this share of the logits' spread on, an error is large enough to come from weights in the wrong place."""
_STEPS, _REQUESTS = 96, 16
"""The backward passes cover the worst requests, until those have so many steps or are so many."""
_TRIED, _LISTED = 3, 3
"""The suspects that hypotheses are tried in, and those that are reported."""

_CAUSES = [
    cause
    for cause in CATALOGUE
    if cause.effort > Effort.EVERY_REQUEST and not cause.pooled and cause not in (PACKING, PICTURES)
]
_ROUNDING = [cause for cause in _CAUSES if cause.last_resort and not cause.in_config]
_MISPLACED = [cause for cause in _CAUSES if cause.effort >= Effort.GROSS and cause not in _ROUNDING]
_USUAL = [cause for cause in _CAUSES if cause not in (*_ROUNDING, *_MISPLACED)]


def in_model(worst: WorstOutput, blames_modules: bool) -> Searched:
    return _Search(worst, blames_modules).run()


@dataclass(frozen=True)
class _Search:
    worst: WorstOutput
    blames_modules: bool

    @property
    def evidence(self) -> Projection:
        return self.worst.evidence

    def run(self) -> Searched:
        case, effort = self.evidence.case, self._effort()
        clues = Clues(case, self.evidence, effort, failures=self.worst.failures, brief=self._glance.left_by)
        clues = replace(clues, places=clues.every_place if effort > Effort.SLIGHT and self.blames_modules else ())
        found = self._in_every_layer(clues, _USUAL)
        if not any(one.fit.fall > PROJECTION.decisive for one in found):
            found += self._in_suspects(clues)
        for causes in (_MISPLACED, _ROUNDING):
            found += [] if any(is_settled(one.fit) for one in found) else self._in_every_layer(clues, causes)
        return self._convicted(found) or Searched(suspects=self._suspects(effort))

    def _in_every_layer(self, clues: Clues, causes: Iterable[Cause]) -> list[Found]:
        screening = Screening(clues, self.evidence, self._glance, self._glance.is_cheap, self._phases)
        return list(filter(self._is_clear, screening.search(causes)))

    @cached_property
    def _glance(self) -> Glance:
        return Glance(self.evidence, self.evidence.share > _GROSS, self._phases[0] == "decode")

    @cached_property
    def _pointing(self) -> Pointing | None:
        with noting(self.worst.failures), suppress(NoLayoutError):
            alike = (
                one
                for one in islice(self.worst.witnesses(), _REQUESTS)
                if 3 * ratio_of(one.case) > ratio_of(self.evidence.case)
            )
            return pointing_of(chain([self.evidence], alike), _STEPS)
        return None

    def _points(self, cautious: bool) -> bool:
        return self._pointing is not None and self._pointing.strength(cautious) > POINTING.clear

    def _effort(self) -> Effort:
        case = self.evidence.case
        if case.judgement.is_over:
            return Effort.GROSS if self.evidence.share > _GROSS else Effort.DRIFT
        stands_out = ratio_of(case) > PROJECTION.fall
        if (stands_out and self._glance.is_cheap) or ((stands_out or self._leans()) and self._points(not stands_out)):
            return Effort.POINTED
        return Effort.FINE if stands_out or may_be_finer(case) else Effort.SLIGHT

    def _leans(self) -> bool:
        """The cheap screen of a cell that passes: one backward pass, over one request's output."""
        with noting(self.worst.failures), suppress(NoLayoutError):
            if self.blames_modules and (slopes := slopes_of(self.evidence, random=0)):
                return Pointing([slopes]).strength(cautious=True) > POINTING.leans
        return False

    @cached_property
    def _phases(self) -> list[Phase]:
        case = self.evidence.case
        if len(case.live.tokens or ()) < 2:
            return [None]
        by_first_token: dict[str | None, list[Phase]] = {"wrong": [None, "prefill"], "right": ["decode", None]}
        return by_first_token.get(first_token(case), [None, "decode", "prefill"])

    def _in_suspects(self, clues: Clues) -> list[Found]:
        if not (clues.places and clues.effort >= Effort.POINTED and self._pointing):
            return []
        if not (self._glance.is_cheap or self._points(cautious=False)):
            return []
        case, layout = clues.case, clues.case.layout
        owners = [owner for owner in self._pointing.single if is_inside(owner, layout.stack)][:_TRIED]
        paths = [path for path, owner in sublayers(case).items() if owner in owners]
        layers = dict.fromkeys(f"{layout.stack}.{layout.layer_of(owner)}" for owner in owners)
        clues = replace(clues, places=[place_of(case, path) for path in (*paths, *layers)], brief=None)
        with suppress(NoLayoutError):
            screen = LayerScreen(self._pointing.slopes[0], case.layered)
            screening = Screening(clues, self.evidence, screen, self._glance.is_cheap, [None])
            found = screening.search([cause for cause in _CAUSES if cause.in_module])
            return list(filter(self._is_clear, found))
        return []

    def _suspects(self, effort: Effort) -> tuple[str, ...]:
        if not (self.blames_modules and effort >= Effort.POINTED and self._pointing):
            return ()
        passes = effort < Effort.DRIFT
        is_sure = self._pointing.strength(cautious=passes) > (POINTING.in_a_pass if passes else POINTING.clear)
        return tuple(self._pointing.ranked[:_LISTED]) if is_sure else ()

    def _is_clear(self, found: Found) -> bool:
        """Among so many modules and keys one resembles most faults. So it must cut the error far, or leave what
        rounding would: no more than a floor, and if live may be finer than the floor, not much less.
        """
        fit, cause = found.fit, found.candidate.cause
        if not (fit.hypothesis.module or (cause.effort >= Effort.POINTED and cause.in_config)):
            return True
        least = 1 / IMPROVEMENT if may_be_finer(self.evidence.case) else 0
        return fit.fall > PROJECTION.decisive or (
            fit.remainder is not None and least <= fit.remainder.ratio <= IMPROVEMENT
        )

    def _convicted(self, found: list[Found]) -> Searched | None:
        best = _simplest(found)
        if not best or not (change := best[0].hypothesis.change) or not self._holds(change, best[0].fall):
            return None
        only = change.decoder_only and self.evidence.spares_the_prefill(change)
        cause = named(best, in_output=only, decoder_only=only, fall=best[0].fall, equal=True)
        if not (blaming := [fit for fit in best if fit.hypothesis.module]):
            return Searched(cause)
        layout = self.evidence.case.layout
        modules = list(dict.fromkeys(_module(fit, layout) for fit in blaming))
        if (operator := enclosing(modules)) and not is_inside(layout.stack, operator):
            return Searched(cause, operator)
        # No module smaller than the model holds all that fit.
        return Searched(cause, suspects=tuple(one for one in modules if not is_inside(layout.stack, one))[:_LISTED])

    def _holds(self, change: Change, fall: float) -> bool:
        """The request was chosen as the worst, and the fault fitted to it, so others are the fairer test.

        With experts they are the only one: any small change may make the oracle's router flip as live's did.
        """
        evidence = self.evidence
        judgement, is_decisive = evidence.case.judgement, fall > PROJECTION.decisive
        if judgement.verdict == "drift" and (is_decisive or not change.rounds):
            return True
        witnesses = list(islice(self.worst.witnesses(), WITNESSES))
        if judgement.verdict == "drift":
            return (
                resembles(change, *witnesses) if witnesses else fall >= PROJECTION.fall and len(evidence.error) >= MANY
            )
        if fall < fall_under_the_bounds(evidence, bool(witnesses)):
            return False
        if not witnesses:
            return True
        before = sum(float(one.error.square().sum()) for one in witnesses)
        return sum(float(one.residual(change).square().sum()) for one in witnesses) * PROJECTION.again**2 <= before


def _simplest(found: Sequence[Found]) -> list[Fit]:
    """The fits that the evidence cannot tell apart, the simplest first, without mere variants of a simpler one."""
    kept = sorted(
        best_fitting(found),
        key=lambda one: (one.plainness[:2], CATALOGUE.index(one.candidate.cause), one.plainness, -one.fit.fall),
    )
    plainest: dict[object, tuple[bool, ...]] = {}
    for one in kept:
        plainest.setdefault(one.fit.hypothesis.subject, one.plainness)
    fits = [one.fit for one in kept if one.plainness == plainest[one.fit.hypothesis.subject]]
    said = [(fit.hypothesis.module, fit.found) for fit in fits]
    return [fit for index, fit in enumerate(fits) if said.index(said[index]) == index]


def _module(fit: Fit, layout: Layout) -> str:
    """`*` stands for every layer, so a fault in one kind of layer is put in the first of them."""
    module, change = fit.hypothesis.module, fit.hypothesis.change
    assert module and change
    return module.replace("*", str(layout.layer_of(change.paths[0]))) if fit.hypothesis.layers else module
