"""The searches that cost too much for every request, and so are made once for a cell, on its worst."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from driftmatrix.check.result import RequestResult
from driftmatrix.errors import InputError, RouteError, describe
from driftmatrix.explain.case import Case
from driftmatrix.explain.causes import Diagnosis
from driftmatrix.explain.causes.projection import project, worth_projecting
from driftmatrix.explain.operators import Inspection, inspect, report, site_layout
from driftmatrix.explain.undeclared import undeclared
from driftmatrix.judge.judgement import same_trace
from driftmatrix.models.sites import NoLayoutError
from driftmatrix.secret import scrubbed
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request, Trace

Judged = Callable[[Request, Trace], Case]
Inspected = Callable[[Case, Inspection], dict[str, object] | None]
"""Called with the run whose modules were judged. It may return more fields for the request's record."""

_OUTSIDE_THE_MODEL = ("sampling", "prompt_ids")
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


def closer_look(
    ranked: Sequence[RequestResult], runs: Mapping[Request, Trace], judged: Judged, inspected: Inspected
) -> RequestResult | None:
    """The first of `ranked`, which is the worst, with what the searches add. One that shows activations is preferred.

    A search that fails leaves a note, and the verdict as it was. But a bad `activation.map` is an error.
    """
    if not (ranked := [one for one in ranked if one.verdict != "error"]):
        return None
    shown = [one for one in ranked if runs[one.request].activations]
    result = replace(next((one for one in shown if one.verdict == ranked[0].verdict), ranked[0]), examined=True)
    request = result.request
    try:
        case = judged(request, runs[request])
        if result.cause_name in (None, "unexplained") and worth_projecting(case):
            others = (judged(one.request, runs[one.request]) for one in ranked if one.request != request)
            result = _from_logprobs(result, case, others)
        try:
            result = _from_modules(result, case, partial(judged, request), inspected)
        except NoLayoutError as why:
            result = result.noting(state("note.no_layout", why=str(why)))
        if case.judgement.verdict == "drift" and result.cause:
            result = result.noting(undeclared(case, result.cause.name, result.cause.parameters.get("grid")))
    except InputError as error:
        return result.after(error)
    except Exception as error:
        return result.noting(state("failed.closer", error=scrubbed(describe(error))))
    passed_over = sum(one.request != request for one in shown) * (case.cell.activations is not False)
    return result.noting(state("note.one_request", count=passed_over) if passed_over else None)


def _from_logprobs(result: RequestResult, case: Case, others: Iterable[Case]) -> RequestResult:
    if not (cause := project(case, others)):
        return result
    stage = "decode" if cause.parameters["decoder_only"] else result.stage if result.verdict == "drift" else None
    assert case.judgement.steps
    beneath = state("beneath", ratio=case.judgement.steps.ratios()[0].ratio, fall=cause.parameters["fall"])
    return replace(_convicted(result, beneath, [cause.stated]), cause=cause, stage=stage or "unexplained")


def _convicted(result: RequestResult, reason: Statement, found: list[Statement]) -> RequestResult:
    """The result with the fault that a search `found`, in place of "cause not found", and with `reason` in place of a
    pass.
    """
    if result.verdict != "drift":
        kept = [one for one in result.said if one.kind == "differs"]
        return replace(result, verdict="drift", said=(*kept, reason, *found), reason=reason, other_stages=())
    outdated = ("cause", "unsettled") if result.cause_name == "unexplained" else ()
    return replace(result, said=(*(one for one in result.said if one.kind not in outdated), *found))


def _from_modules(
    result: RequestResult, first: Case, judged: Callable[[Trace], Case], inspected: Inspected
) -> RequestResult:
    result, case = _with_activations(result, first, judged)
    cause = result.cause_name
    if case.recomputes or not (case.live.activations or (cause == "unexplained" and case.judgement.slots)):
        return result
    stored = bool(case.live.kv or case.reference.weights.shape.states) and cause in (*_ONLY_STORED, *_MAYBE_STORED)
    inspection = inspect(case, with_cache=not stored, explain=cause in (None, "unexplained"))
    if inspection.faults:
        result = _with_faults(result, inspection)
    elif first.judgement.verdict == "drift" and case.judgement.verdict != "drift":
        result = result.noting(state("note.not_again"))
    elif result.verdict == "inconclusive" and same_trace(case.live, first.live) and _settles(result, inspection):
        passed = state("within.modules", output=case.live.tokens is not None)
        result = replace(result, verdict="noise", said=(passed,), reason=passed)
    if case.live.activations:
        result = result.noting(report.summary(inspection))
        result.figures["modules"] = report.modules(inspection)
    result.figures.update(inspected(case, inspection) or {})
    return result


def _with_activations(result: RequestResult, case: Case, judged: Callable[[Trace], Case]) -> tuple[RequestResult, Case]:
    """The run whose modules are to be judged: this one if it shows activations, or else a rerun that does."""
    asked, cause = case.cell.activations, result.cause_name
    if asked is False or cause in _OUTSIDE_THE_MODEL or case.recomputes:
        unread = state("note.unread", names=["activations"]) if case.live.activations else None
        return result.noting(unread), replace(case, live=replace(case.live, activations={}))
    if case.live.activations or (asked == "auto" and (result.verdict != "drift" or cause in _ONLY_STORED)):
        return result, case
    if not case.can("observe"):
        return result.noting(state("note.no_activations", route=case.route.label) if asked is True else None), case
    if asked == "auto" and (size := _bytes(case)) > _MOST_BYTES:
        return result.noting(state("note.many_activations", gib=size / 2**30)), case
    try:
        again = judged(case.route.observed(case.request))
    except RouteError as error:  # hooks may not suit an engine, and its cache can still be searched
        return result.noting(state("note.not_observed", error=scrubbed(str(error)))), case
    if again.judgement.verdict == "drift" and result.verdict != "drift":
        reason = state("observed_drifts", first=result.verdict, reason=again.judgement.reason)
        result = replace(_convicted(result, reason, []), cause=Diagnosis("unexplained", reason), stage="unexplained")
    return result.noting(None if again.live.activations else state("note.none_recorded")), again


def _bytes(case: Case) -> int:
    return 4 * (len(case.request.ids) + case.request.output) * sum(site.width for site in site_layout(case).sites)


def _with_faults(result: RequestResult, inspection: Inspection) -> RequestResult:
    placed = result.verdict == "drift" and result.stage not in (None, "unexplained")
    cause = report.diagnosis(inspection) if result.cause_name in (None, "unexplained") else result.cause
    reason = state("in_modules", verdict=result.verdict, output=bool(result.evidence))
    result = _convicted(result, reason, [*report.findings(inspection), state("note.repro")])
    result.figures["operators"] = report.operators(inspection)
    operator = next((fault.path for fault in inspection.faults if fault.path), None)
    return replace(result, cause=cause, operator=operator, stage=result.stage if placed else report.stage(inspection))


def _settles(result: RequestResult, inspection: Inspection) -> bool:
    """Whether modules that are all at their floor answer what the verdict left open."""
    readings, kind = inspection.readings, result.reason.kind if result.reason else None
    if kind == "no_output":  # a tensor that resembles nothing may be a faulty one
        doubtful = any(why.kind not in report.HARMLESS for why in inspection.matching.unmatched.values())
        layout = readings.bench.layout
        last = layout.maker(layout.between(0, layout.layers - 1)[-1])
        return any(site.node >= last for site in readings.by_site) and not doubtful and not inspection.stored
    followed = len(readings.routed) == len(readings.bench.layout.routers) > 0
    whole = any(site.port == "logits" for site in readings.by_site) and not readings.contradicted
    return (
        kind in ("maybe_router", "near_bound")
        and followed
        and whole
        and all(r.by_token for r in readings.by_site.values())
    )
