"""The searches that cost too much for every request, and so are made once for a cell, on its worst."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, starmap

from driftmatrix.checking.findings import Finding, failure, note
from driftmatrix.checking.result import RequestResult, urgency
from driftmatrix.errors import InputError, RouteError, describe
from driftmatrix.explain.case import Case
from driftmatrix.explain.causes.settings import OTHERS
from driftmatrix.explain.diagnosis import Diagnosis
from driftmatrix.explain.from_output import search_output
from driftmatrix.explain.operators import Inspection, inspect, report
from driftmatrix.explain.phase import phase_of
from driftmatrix.explain.sharpness import sharpness
from driftmatrix.explain.tower import after_the_tower, inspect_tower
from driftmatrix.explain.undeclared import undeclared
from driftmatrix.explain.worst_output import Searched
from driftmatrix.judge.bounds import PROJECTION
from driftmatrix.models.sites import NoLayoutError
from driftmatrix.routes.abilities import Observes
from driftmatrix.secret import scrubbed
from driftmatrix.statement import state
from driftmatrix.trace import Exchange, Request, Trace
from driftmatrix.trace.sites import same_trace
from driftmatrix.verdict import Stage

Judged = Callable[[Request, Trace], Case]
Inspected = Callable[[Case, Inspection], dict[str, object] | None]
"""Called with the run whose modules were judged. It may return more fields for the request's record."""

_IN_NO_MODULE: tuple[str, ...] = ("sampling", "prompt_ids", "weight_quantized", "adapter", "stale_weights")
_IN_NO_MODULE += ("image_processing", "foreign_image", "tool_parser")
"""Causes that, once they are named without activations, lie outside the model or in all of its matrices."""
_ONLY_STORED: tuple[str, ...] = (
    "missing_slots",
    "dtype_bits",
    "layer_order",
    "layout",
    "token_shift",
    "foreign_block",
    "kv_quantized",
)
_ONLY_STORED += ("state_zero", "state_stale", "state_shift", "state_foreign", "state_axes")
_MAYBE_STORED = ("scale", "head_order", "rope_pairing")
_MOST_BYTES = 2**32
"""Unless `activations=true`, live is not asked for activations that would take more bytes than this in FP32."""
_PER_PIXEL = 512
"""About the bytes of a vision tower's activations for each value that it is given, as in SmolVLM."""
_STAGED = 5
"""The most requests whose first tokens give the stage."""
_MOST_TOKENS = 256
"""Of a longer prompt that passes, only so many tokens are run again for their activations."""


def with_searches(
    results: Sequence[RequestResult],
    runs: Mapping[Request, Trace],
    judged: Judged,
    inspected: Inspected,
    unlisted: Iterable[Exchange] = (),
) -> list[RequestResult]:
    """The results, with what the searches add to the worst. Among equals, one with activations is preferred.

    `unlisted` are further requests, which a search may take as evidence.
    """
    ranked = sorted((one for one in results if one.verdict != "error" and one.request in runs), key=_rank)
    if not ranked:
        return list(results)
    shown = [one for one in ranked if runs[one.request].activations]
    worst = next((one for one in shown if one.verdict == ranked[0].verdict), ranked[0])
    result = replace(worst, examined=True)
    failures: list[str] = []

    def from_output(blames_modules: bool) -> Finding | None:
        others = starmap(
            judged, chain(((one.request, runs[one.request]) for one in ranked if one is not worst), unlisted)
        )
        is_open = result.decision.cause_name in (None, "unexplained") and not result.decision.operator
        return _from_output(case, search_output(case, others, blames_modules, failures)) if is_open else None

    try:
        case = judged(worst.request, runs[worst.request])
        # Where live shows more than its output, each module is judged by itself, which also finds the layer.
        may_show = case.cell.activations is not False and bool(case.live.activations or case.route.offers(Observes))
        result = result.adding(from_output(not (may_show or case.judgement.slots)))
        try:
            observed, observing = _with_activations(result, case, judged)
            result = result.adding(observing)
            observed, in_tower = _from_the_tower(result, observed)
            result = result.adding(in_tower)
            for finding in () if in_tower and in_tower.verdict else _from_modules(result, case, observed, inspected):
                result = result.adding(finding)
        except NoLayoutError as why:
            observed, result = None, result.adding(note(state("note.no_layout", why=str(why))))
        has_failed = case.judgement.verdict in ("drift", "inconclusive") and result.verdict != "noise"
        if may_show and observed and not case.judgement.slots and has_failed:
            result = result.adding(from_output(True))
        has_phases = case.cell.side != "trainer" and not case.judgement.slots  # a trainer makes one pass
        if result.verdict == "drift" and result.decision.stage == "unexplained" and has_phases:
            alike = (one for one in ranked if one is not worst and one.verdict == worst.verdict)
            cases = [case, *(judged(one.request, runs[one.request]) for one in islice(alike, _STAGED - 1))]
            result = result.adding(_staged(result, cases))
        if result.decision.cause_name == "unexplained" and not result.decision.operator and _needs_a_picture(ranked):
            result = result.adding(note(state("note.only_pictures")))
        if cause := result.decision.cause:
            result = result.adding(note(undeclared(case, cause)))
        if result.verdict in ("noise", "exact") and not case.request.given:  # one rollout says little of its batch
            result = result.adding(Finding(sharpness=sharpness(case)))
        if (passed_over := sum(one is not worst for one in shown)) and case.cell.activations is not False:
            result = result.adding(note(state("note.one_request", count=passed_over)))
    except InputError as error:  # a bad `activation.map`
        result = result.adding(failure(error))
    except Exception as error:  # the verdict does not rest on a search
        failures.append(scrubbed(describe(error)))
    result = result.adding(note(state("failed.search", error=failures[0]) if failures else None))
    return [result if one is worst else one for one in results]


def _needs_a_picture(results: Sequence[RequestResult]) -> bool:
    without = [one.verdict for one in results if not one.request.pictures]
    return bool(without) and set(without) <= {"noise", "exact"}


def _rank(result: RequestResult) -> tuple[object, ...]:
    """The worst verdict first, and within it the largest error."""
    return urgency(result)[0], *(-value for value in result.severity)


def _from_output(case: Case, searched: Searched) -> Finding | None:
    cause, suspects = searched.cause, searched.suspects
    if not cause:
        pointed = state("suspects", paths=suspects, passes=case.judgement.verdict != "drift")
        return Finding(notes=(pointed,), suspects=suspects) if suspects else None
    assert case.judgement.steps
    ratio, fall = case.judgement.steps.ratios()[0].ratio, cause.parameters["fall"]
    reason = state("beneath", ratio=ratio, fall=fall) if fall >= PROJECTION.fall else state("beneath.together")
    said, stage, operator = (reason, cause.stated), _stage_of(case, cause, searched.operator), searched.operator
    return Finding("drift", reason, said, stage=stage, cause=cause, operator=operator, suspects=suspects, explains=True)


def _stage_of(case: Case, cause: Diagnosis, operator: str | None) -> Stage:
    """The stage that follows from a fault's own place."""
    if cause.parameters["decoder_only"] or cause.parameters["prefill_only"]:
        return "decode" if cause.parameters["decoder_only"] else "producer"
    site = case.layout.by_name.get(operator) if operator and not cause.stage else None
    return "head" if site and site.layer == case.layout.layers else "unexplained"


def _staged(result: RequestResult, cases: Sequence[Case]) -> Finding | None:
    found = None if result.decision.cause_name in ("sampling", "prompt_ids", "token_shift") else phase_of(cases)
    return Finding("drift", found[1], (), (found[1],), stage=found[0]) if found else None


def _from_modules(result: RequestResult, first: Case, case: Case, inspected: Inspected) -> Iterator[Finding]:
    """`case` is the run whose modules are judged, which may be a rerun of `first`."""
    cause = result.decision.cause_name
    # A setting that the cache has named may still be placed in a module.
    is_setting = bool(result.decision.cause and result.decision.cause.parameters.get("key") and cause in OTHERS)
    is_open = cause == "unexplained" or is_setting
    if case.recomputes or not (case.live.activations or (is_open and case.judgement.slots)):
        return
    stored = bool(case.live.kv or case.reference.shape.states) and cause in (*_ONLY_STORED, *_MAYBE_STORED)
    inspection = inspect(case, with_cache=not stored, explains=cause is None or is_open)
    if case.request.pictures:  # live's embeddings may have the pictures' features in them already
        inspection = replace(inspection, faults=[one for one in inspection.faults if one.path != case.layout.embedding])
    yield note(state("failed.search", error=inspection.failures[0]) if inspection.failures else None)
    if inspection.faults:
        result.figures["operators"] = report.operators(inspection)
        convicting = _convicting(result, inspection)
        yield replace(convicting, said=()) if is_setting and not case.live.activations else convicting
    elif first.judgement.verdict == "drift" and case.judgement.verdict != "drift":
        yield note(state("note.not_again"))
    elif (doubt := result.decision.reason) and doubt.kind in _settled(inspection) and same_trace(case.live, first.live):
        reason = state("within.modules", doubt=doubt.kind)
        yield Finding("noise", reason, (reason,), settles=(doubt.kind,))
    if case.live.activations:
        result.figures["modules"] = report.modules(inspection)
        yield note(report.summary(inspection))
    result.figures.update(inspected(case, inspection) or {})


def _from_the_tower(result: RequestResult, case: Case) -> tuple[Case, Finding | None]:
    """The case with only the language model's activations, and what those of the vision tower show."""
    if not (case.reference.sight and case.live.activations):
        return case, None
    tower = inspect_tower(case, drifts=result.verdict == "drift")
    case = after_the_tower(case, tower)
    if not tower.wrong:
        return case, note(state("note.tower", count=tower.judged) if tower.judged else None)
    reason = state("tower.wrong", path=tower.wrong, ratio=tower.ratio, is_first=tower.is_first)
    stage: Stage = "image_input" if tower.is_first else "vision_tower"
    cause = result.decision.cause if result.decision.cause_name not in (None, "unexplained") else None
    cause = cause or Diagnosis("unexplained", reason, stage=stage)
    operator = None if tower.is_first else tower.wrong
    return case, Finding(
        "drift", state("in_tower"), (reason,), stage=stage, cause=cause, operator=operator, explains=True
    )


def _with_activations(result: RequestResult, case: Case, judged: Judged) -> tuple[Case, Finding]:
    """The run whose modules are to be judged, which is a rerun unless this one shows activations; and what came of
    asking for them."""
    asked, cause = case.cell.activations, result.decision.cause_name
    if asked is False or cause in _IN_NO_MODULE or case.recomputes:
        unread = state("note.unread", names=[*case.live.unread, "activations"]) if case.live.activations else None
        return replace(case, live=replace(case.live, activations={})), note(unread)
    request, passes = case.request, asked == "auto" and result.verdict == "noise"
    is_cleared = passes and case.route.session.cleared.has_modules(case.cell, len(request.ids) + request.output)
    if (
        case.live.activations
        or is_cleared
        or (asked == "auto" and (result.verdict == "exact" or cause in _ONLY_STORED))
    ):
        return case, note()
    if not (route := case.route.offers(Observes)):
        return case, note(state("note.no_activations", route=case.route.label) if asked is True else None)
    if passes and len(request.ids) > _MOST_TOKENS and not request.pictures:
        request = replace(request, ids=request.ids[:_MOST_TOKENS], chat=None)
    size = 4 * (len(request.ids) + request.output) * sum(site.width for site in case.layered.sites)
    size += _PER_PIXEL * sum(one.numel() for one in case.reference.sight.inputs.values()) if case.reference.sight else 0
    if asked == "auto" and size > _MOST_BYTES:
        return case, note(state("note.many_activations", gib=size / 2**30))
    try:
        again = judged(request, route.observed(request))
    except RouteError as error:  # hooks may not suit an engine, and its cache can still be searched
        return case, note(state("note.not_observed", error=scrubbed(str(error))))
    finding = note(None if again.live.activations else state("note.none_recorded"))
    if again.judgement.verdict == "drift" and result.verdict != "drift":
        reason = state("observed_drifts", first=result.verdict, reason=again.judgement.reason)
        unexplained = Diagnosis("unexplained", reason)
        finding = Finding("drift", reason, (reason,), finding.notes, stage="unexplained", cause=unexplained)
    return again, finding


def _convicting(result: RequestResult, inspection: Inspection) -> Finding:
    reason = state("in_modules", verdict=result.verdict, output=bool(result.evidence))
    return Finding(
        "drift",
        reason,
        (reason, *report.findings(inspection)),
        stage=report.stage(inspection),
        cause=report.diagnosis(inspection),
        operator=next((fault.path for fault in inspection.faults if fault.path), None),
        explains=True,
    )


def _settled(inspection: Inspection) -> tuple[str, ...]:
    """The kinds of doubt that modules which are all at their floor put to rest."""
    readings, layout = inspection.readings, inspection.readings.bench.layout
    last = layout.maker(layout.between(0, layout.layers - 1)[-1])
    reach_the_end = any(view.name and site.node >= last for view, site in readings.bench.placed.items())
    as_claimed = reach_the_end and not inspection.stored
    # A tensor that resembles nothing may be a faulty one, and without an output nothing after it would show that.
    all_matched = all(why.kind in report.HARMLESS for why in inspection.matching.unmatched.values())
    followed = len(readings.routed) == len(layout.routers) > 0 and all(
        one.by_token for one in readings.by_site.values()
    )
    with_logits = any(site.port == "logits" for site in readings.by_site) and not readings.contradicted
    return (
        *["no_output", "few_positions"] * (as_claimed and all_matched),
        *["maybe_router", "near_bound"] * (followed and with_logits),
        *["off_the_grid"] * (as_claimed and all_matched and len(readings.by_site) > 4 * layout.layers),
    )
