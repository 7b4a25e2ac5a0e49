"""Names the cause of a drift: chooses the evidence, searches the catalogue on it, and says what was confirmed."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from driftmatrix.explain import causes
from driftmatrix.explain.case import Case
from driftmatrix.explain.causes import Cause, noting, search
from driftmatrix.explain.causes.foreign_block import was_read
from driftmatrix.explain.causes.plugin import plugin_hypotheses
from driftmatrix.explain.causes.sampling import fitted_temperature
from driftmatrix.explain.clues import Clues, Effort, Place, places_in_every_layer
from driftmatrix.explain.evidence.cache import Span, wrong_span
from driftmatrix.explain.evidence.other_floor import with_other_floor
from driftmatrix.explain.evidence.output import Output, Projection
from driftmatrix.explain.evidence.states import starts_in_a_state, wrong_states
from driftmatrix.explain.hypothesis import Evidence, Fit, equally_best, resembles
from driftmatrix.judge.bounds import ENOUGH, IMPROVEMENT, PROJECTION
from driftmatrix.judge.choices import OFF
from driftmatrix.judge.fineness import head_grid
from driftmatrix.judge.judgement import prompt_change
from driftmatrix.judge.onset import onset_in_decoding
from driftmatrix.models.change import Change
from driftmatrix.models.sites import NoLayoutError
from driftmatrix.routes.abilities import Replays
from driftmatrix.statement import Statement, state

_WITNESSES = 2
"""Other requests on which a fault under the bounds must show too."""
MANY = 128
"""In so many values, no change resembles live's error by chance."""
_GROSS = 0.15
"""From this share of the logits' spread on, an error is large enough to come from weights in the wrong place."""


@dataclass(frozen=True)
class Diagnosis:
    name: str
    """A cause's name, or `unexplained`."""
    detail: Statement
    also: tuple[str, ...] = ()
    """Other causes that fit."""

    @property
    def is_named(self) -> bool:
        return self.name != "unexplained"

    @property
    def parameters(self) -> dict[str, Any]:
        """What was fitted; or for `unexplained`, where the error starts."""
        values = dict(self.detail.values)
        return {**values.pop("fit").values, **values} if "fit" in values else values

    @property
    def stated(self) -> Statement:
        return state("cause", name=self.name, detail=self.detail, also=self.also)

    @property
    def shortfall(self) -> float:
        """How many wrong positions the cause leaves unexplained; infinity without a cause."""
        return len(self.parameters.get("other_positions", ())) if self.is_named else math.inf


def of_choices(model_is_right: bool) -> Diagnosis:
    """The cause of sampled tokens that do not fit the declared sampler."""
    if model_is_right:
        return Diagnosis("sampling", state("sampling.declared"))
    return Diagnosis("unexplained", state("choices.unnamed"))


def unexplained_output() -> Diagnosis:
    return Diagnosis("unexplained", state("unexplained", where=None, cache=False, temperature=None, failure=None))


def diagnose(case: Case) -> Diagnosis | None:
    """The search that every request with a drift gets: in its states or its cache, or else briefly in its output."""
    if change := prompt_change(case.request, case.live):
        return Diagnosis("prompt_ids", change)
    if case.judgement.verdict != "drift" or not case.judgement.yardstick:
        return None
    if case.judgement.reason.kind in OFF:
        return of_choices(case.judgement.model_is_right)
    found = _searched(case)
    with suppress(Exception):  # what the first search found still stands
        if found.shortfall and (other := with_other_floor(case)):
            found = min(found, _searched(other), key=lambda one: one.shortfall)
    return found


def _searched(case: Case) -> Diagnosis:
    failures: list[str] = []
    span = None
    with noting(failures):
        span = None if starts_in_a_state(case) else wrong_span(case)
    for evidence, tried in _attempts(case, span, failures):
        effort = Effort.DRIFT if isinstance(evidence, Span) else Effort.EVERY_REQUEST
        clues = Clues(case, evidence, effort, failures=failures)
        if fits := [fit for (fit,) in search(clues, tried)]:
            return _in_cache(case, fits, span, clues.span) if span and clues.span else _named(fits)
    return Diagnosis("unexplained", _first_sign(case, span, next(iter(failures), None)))


def _attempts(case: Case, span: Span | None, failures: list[str]) -> Iterator[tuple[Evidence, Sequence[Cause]]]:
    """The evidence to search, the strictest view of it first, each with the causes to try on it."""
    if states := wrong_states(case):
        yield states, [causes.STATES]
    yield Output(case), [causes.STATES]
    if span:
        with noting(failures):
            yield from ((view, tried) for view, tried in _on_cache(span) if view.off)
    else:
        yield Output(case), _having(lambda _cause: True)
    yield span or Output(case), [Cause(hypotheses, Effort.EVERY_REQUEST) for hypotheses in plugin_hypotheses()]


def _on_cache(span: Span) -> Iterator[tuple[Span, Sequence[Cause]]]:
    if not span.finite:  # nothing can be fitted to a NaN
        yield span, _having(lambda cause: cause.in_nan)
        return
    usual = _having(lambda cause: not cause.last_resort)
    yield span, usual
    yield span.given_live, _having(lambda cause: cause.in_storage)
    if part := span.wrong_part():
        yield part, [cause for cause in usual if not cause.reaches_the_end]
    yield (forgiving := span.forgiving()), usual
    if forgiving.strays:
        yield replace(forgiving, strays=()), usual
    for view in (one for one in (span, forgiving) if one.off):
        yield view.given_live if was_read(view) else view, _having(lambda cause: cause.last_resort)


def _having(trait: Callable[[Cause], bool]) -> list[Cause]:
    return [cause for cause in causes.CATALOGUE if cause is not causes.STATES and trait(cause)]


def _in_cache(case: Case, fits: Sequence[Fit], whole: Span, view: Span) -> Diagnosis:
    part = view.positions.tolist() if len(view.ids) < len(whole.ids) else None
    only = bool(whole.start) and not part and onset_in_decoding(case.judgement, len(case.request.ids)) == 0
    return _named(fits, part=part, in_output=bool(whole.start), decoder_only=only)


def _named(fits: Sequence[Fit], **where: Any) -> Diagnosis:
    """The first of `fits` as the cause."""
    fit, left = fits[0], fits[0].remainder
    values = {"part": None, "in_output": False, "decoder_only": False, "module": fit.hypothesis.module, **where}
    values |= {"ratio": left and left.ratio, "other_positions": left.strays if left else ()}
    modules = (other.hypothesis.module for other in fits if other.cause == fit.cause)
    values["elsewhere"] = [module for module in dict.fromkeys(modules) if module != fit.hypothesis.module]
    others = dict.fromkeys(other.cause for other in fits if other.cause != fit.cause)
    return Diagnosis(fit.cause, state("fitted", name=fit.cause, fit=fit.found, **values), tuple(others))


def _first_sign(case: Case, span: Span | None, failure: str | None) -> Statement:
    if wrong := None if span else next((one for one in case.judgement.states if one.off), None):
        return state("unexplained.state", where=wrong.where, failure=failure)
    if not (span and (first := span.slots.first_off())):
        # A wrong model's greedy choices fit a temperature too, so with ids alone this is a hint and no cause.
        heat = fitted_temperature(case) if case.judgement.evidence == ["ids"] else None
        return state(
            "unexplained", where=None, cache="kv" in case.judgement.evidence, temperature=heat, failure=failure
        )
    layer, side, head, position = first
    # An error that goes on into later layers was computed, and a layer's K and V are the first things it computes.
    computed = layer > 0 and (span.off[-1][0] > layer or layer == span.shape.attending[-1])
    dtype = span.live[layer][0].dtype  # an engine or a file can hold another than its cell claims
    stored = str(dtype).removeprefix("torch.") if torch.finfo(dtype).eps > torch.finfo(span.dtype).eps else None
    where = span.slots.slot_place(layer, side, head, span.start + position)
    return state(
        "unexplained", where=where, layer=layer, computed=computed, stored=stored, temperature=None, failure=failure
    )


def diagnose_output(case: Case, others: Iterable[Case], blames_modules: bool, failures: list[str]) -> Diagnosis | None:
    """The longer search of a cell's worst request, in its logits or logprobs. `others` are its other requests."""
    if not output_may_tell(case):
        return None
    evidence = Projection(case)
    effort = _effort(case, evidence)
    places = _places(case) if effort > Effort.SLIGHT and blames_modules else ()
    clues = Clues(case, evidence, effort, places, failures=failures)
    fits: list[Fit] = []
    with case.reference.weights.staying_wide():
        for found in search(clues, _having(lambda cause: cause.effort > Effort.EVERY_REQUEST), every=True):
            fits += sorted(filter(_is_clear, found), key=lambda fit: -fit.fall)
            if any(fit.fall > PROJECTION.decisive for fit in fits):
                break
    best = equally_best(fits, lambda fit: 1 / fit.fall)
    if not best or not (change := best[0].hypothesis.change) or not _holds(change, best[0].fall, evidence, others):
        return None
    only = change.decoder_only and evidence.spares_the_prefill(change)
    return _named(best, in_output=only, decoder_only=only, fall=best[0].fall)


def output_may_tell(case: Case) -> bool:
    """Whether a cell's worst request gets the search in its logits or logprobs."""
    steps, verdict = case.judgement.steps, case.judgement.verdict
    if steps is None or not case.judgement.by_size or case.route.offers(Replays) is not None:
        return False
    if verdict == "drift":  # which a cache that is wrong explains better
        return not (wrong_span(case) or all(ratio.within for ratio in steps.ratios()))
    has_enough = len(steps.index) >= ENOUGH or (len(steps.index) > 1 and len(Projection(case).error) >= ENOUGH)
    return has_enough and (_may_be_finer(case) or steps.ratios()[0].ratio > PROJECTION.from_ratio)


def _may_be_finer(case: Case) -> bool:
    """Whether nothing shows that live rounds as coarsely as the floor does."""
    cell, oracle = case.cell, case.yardstick.oracle.logits
    assert oracle is not None
    return cell.finds_precision and cell.precision != "fp32" and head_grid(case.live, oracle) != cell.precision


def _effort(case: Case, evidence: Projection) -> Effort:
    assert case.judgement.steps
    if case.judgement.verdict == "drift" or not all(ratio.within for ratio in case.judgement.ratios):
        return Effort.GROSS if evidence.share > _GROSS else Effort.DRIFT
    stands_out = case.judgement.steps.ratios()[0].ratio > PROJECTION.fall
    return Effort.FINE if stands_out or _may_be_finer(case) else Effort.SLIGHT


def _places(case: Case) -> Sequence[Place]:
    with suppress(NoLayoutError):
        return places_in_every_layer(case)
    return ()


def _is_clear(fit: Fit) -> bool:
    """Among so many modules one resembles most faults, so it must cut the error far, or leave no more than a floor."""
    is_at_the_floor = fit.remainder is not None and fit.remainder.ratio <= IMPROVEMENT
    return not fit.hypothesis.module or fit.fall > PROJECTION.decisive or is_at_the_floor


def fall_under_the_bounds(evidence: Projection, has_witnesses: bool) -> float:
    """The factor by which a fault must cut an error that is no drift by its size. In few values, chance can do much."""
    case = evidence.case
    assert case.judgement.steps
    if case.reference.shape.chooses and not has_witnesses:
        return math.inf
    is_thin = len(case.judgement.steps.index) < ENOUGH or not (has_witnesses or len(evidence.error) >= MANY)
    return PROJECTION.decisive if is_thin else PROJECTION.fall


def _holds(change: Change, fall: float, evidence: Projection, others: Iterable[Case]) -> bool:
    """The request was chosen as the worst, and the fault fitted to it, so others are the fairer test.

    With experts they are the only one: any small change may make the oracle's router flip as live's did.
    """
    judgement, is_decisive = evidence.case.judgement, fall > PROJECTION.decisive
    if judgement.verdict == "drift" and (is_decisive or not change.rounds):
        return True
    usable = (Projection(other) for other in others if other.judgement.steps and other.judgement.by_size)
    witnesses = list(islice(usable, _WITNESSES))
    if judgement.verdict == "drift":
        return resembles(change, *witnesses) if witnesses else fall >= PROJECTION.fall and len(evidence.error) >= MANY
    if fall < fall_under_the_bounds(evidence, bool(witnesses)):
        return False
    if not witnesses:
        return True
    before = sum(float(one.error.square().sum()) for one in witnesses)
    return sum(float(one.residual(change).square().sum()) for one in witnesses) * PROJECTION.again**2 <= before
