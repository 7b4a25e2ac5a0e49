"""Names the cause of a drift: chooses the evidence, searches the catalogue on it, and says what was confirmed."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from driftmatrix.explain import causes
from driftmatrix.explain.case import Case
from driftmatrix.explain.causes import Cause, noting, search
from driftmatrix.explain.causes.foreign_block import was_read
from driftmatrix.explain.causes.plugin import plugin_hypotheses
from driftmatrix.explain.causes.sampling import fitted_temperature
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.evidence.cache import Span, wrong_span
from driftmatrix.explain.evidence.other_floor import with_other_floor
from driftmatrix.explain.evidence.output import Output
from driftmatrix.explain.evidence.states import starts_in_a_state, wrong_states
from driftmatrix.explain.hypothesis import Evidence, Fit
from driftmatrix.explain.renderings import of_a_chat
from driftmatrix.judge.choices import OFF
from driftmatrix.judge.judgement import prompt_change
from driftmatrix.judge.onset import onset_in_decoding
from driftmatrix.statement import Statement, state
from driftmatrix.verdict import Stage

_RIVALS = 3
"""How many faults that fit equally well a finding spells out."""


@dataclass(frozen=True)
class Diagnosis:
    name: str
    """A cause's name, or `unexplained`."""
    detail: Statement
    also: tuple[str, ...] = ()
    """Other causes that fit."""
    stage: Stage | None = None
    """The stage that the cause itself lies in, for one that can lie in only one."""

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
        return _of_the_prompt(case, change)
    if case.live.misparsed and case.judgement.reason.kind == "misparsed":
        return Diagnosis("tool_parser", case.live.misparsed, stage="parser")
    if case.judgement.verdict != "drift" or not case.judgement.yardstick:
        return None
    if case.judgement.reason.kind in OFF:
        return of_choices(case.judgement.model_is_right)
    found = _searched(case)
    with suppress(Exception):  # what the first search found still stands
        if found.shortfall and (other := with_other_floor(case)):
            found = min(found, _searched(other), key=lambda one: one.shortfall)
    return found


def _of_the_prompt(case: Case, change: Statement) -> Diagnosis:
    thinking = case.route.thinking if case.route.reruns else None
    rendering = of_a_chat(case.request, case.live, case.reference.tokenizer, thinking) if case.request.chat else None
    detail = rendering or change
    return Diagnosis("prompt_ids", detail, stage="image_placement" if detail.kind == "placeholders" else None)


def _searched(case: Case) -> Diagnosis:
    failures: list[str] = []
    span = None
    with noting(failures):
        span = None if starts_in_a_state(case) else wrong_span(case)
    for evidence, tried in _attempts(case, span, failures):
        effort = Effort.DRIFT if isinstance(evidence, Span) else Effort.EVERY_REQUEST
        clues = Clues(case, evidence, effort, failures=failures)
        if fits := [fit for (fit,) in search(clues, tried)]:
            return _in_cache(case, fits, span, clues.span) if span and clues.span else named(fits)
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
    return named(fits, part=part, in_output=bool(whole.start), decoder_only=only)


def named(fits: Sequence[Fit], **where: Any) -> Diagnosis:
    """The first of `fits` as the cause. With `equal`, the others fit as well as it does, and are all given."""
    fit, left = fits[0], fits[0].remainder
    values = {"part": None, "in_output": False, "decoder_only": False, "module": fit.hypothesis.module, **where}
    values |= {"ratio": left and left.ratio, "other_positions": left.strays if left else ()}
    values |= {
        "layers": fit.hypothesis.layers,
        "prefill_only": bool((change := fit.hypothesis.change) and change.prefill_only),
    }
    rivals = [other for other in fits[1:] if values.get("equal") or other.hypothesis.key]
    values["equal"] = [state("equal", module=one.hypothesis.module, fit=one.found) for one in rivals[:_RIVALS]]
    values["more"] = len(rivals[_RIVALS:])
    others = dict.fromkeys(other.cause for other in fits if other.cause != fit.cause)
    return Diagnosis(
        fit.cause, state("fitted", name=fit.cause, fit=fit.found, **values), tuple(others), fit.hypothesis.stage
    )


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
