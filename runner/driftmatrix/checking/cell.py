"""The check of one cell, on any route. It writes nothing down."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import torch

from driftmatrix import progress
from driftmatrix.checking.batch import Batch
from driftmatrix.checking.findings import Finding, failure
from driftmatrix.checking.more import with_more_evidence
from driftmatrix.checking.placing import make_way, placed
from driftmatrix.checking.pool import Pool
from driftmatrix.checking.precision import at_lives_precision
from driftmatrix.checking.quantization import quantized, with_quantization
from driftmatrix.checking.request import Watch, check_request
from driftmatrix.checking.result import CellResult, RequestResult, urgency
from driftmatrix.checking.runs import Runs, run_live
from driftmatrix.checking.searches import Inspected, with_searches
from driftmatrix.checking.serving import Served, serve
from driftmatrix.checking.signs import Signs
from driftmatrix.checking.traffic import summed_up
from driftmatrix.checking.trusted import check_against_trusted
from driftmatrix.checking.worst import Kept, keep_worst, looking_ahead
from driftmatrix.checkpoint.edges import edges_of
from driftmatrix.errors import RouteError
from driftmatrix.explain.case import Case
from driftmatrix.explain.operators import Inspection
from driftmatrix.models.architecture import own_model
from driftmatrix.models.own_code import commit_of
from driftmatrix.models.support import device_name
from driftmatrix.records.provenance import this_machine
from driftmatrix.records.types import EdgeRecord, Provenance
from driftmatrix.reference.judging import judge_against
from driftmatrix.reference.reference import ModelReference
from driftmatrix.reference.weight_grid import with_live_grid
from driftmatrix.routes.abilities import HoldsRollouts, Observes
from driftmatrix.routes.route import Route
from driftmatrix.statement import state
from driftmatrix.trace import Request, Trace
from driftmatrix.trace.check import check_trace


def check_cell(
    route: Route,
    requests: Sequence[Request] | None = None,
    watch: Watch = lambda _case: None,
    inspected: Inspected = lambda _case, _inspection: None,
) -> CellResult:
    """`requests` take the place of the route's own. Raises only if the route cannot start, or cannot be read."""
    if route.cell.reference.server:
        return check_against_trusted(route, requests)
    make_way(route)
    progress.begin("running live")
    route.start(provenance := _provenance(_reference(route)))
    served = serve(route, requests, provenance)
    progress.begin("loading the reference")
    route = placed(
        route,
        lambda: (
            max((len(one.ids) + one.output for one, _ in served.runs()), default=0)
            if not route.offers(HoldsRollouts)
            else 0
        ),
    )
    provenance["devices"]["reference"] = device_name(route.cell.reference_device)

    def check(held: Route, signs: Signs) -> CellResult:
        # What the reference decodes from a file's cache depends on the precision.
        answers = serve(held, requests, provenance) if held is not route and held.decodes_with_reference else served
        return _checked(_Cases(held, _reference(held), watch, inspected, signs), answers, provenance)

    return at_lives_precision(route, served, provenance, check)


def _checked(cases: "_Cases", served: Served, provenance: Provenance) -> CellResult:
    """Judges and explains what was served, against the precision of the route's cell."""
    route = cases.route
    reference = _with_found_grid(cases.reference, route, served)
    batch = Batch(rollouts, reference, route.session) if (rollouts := route.offers(HoldsRollouts)) else None
    progress.begin("judging")
    kept = batch.kept if batch else keep_worst(served, reference, cases.pool)
    reference = replace(_sized(reference, route, kept), requests=kept.read)
    cases = replace(cases, reference=reference)

    results = [*kept.failed, *cases.checked(kept.runs)]
    results = with_more_evidence(route, results, cases.pool, cases.checked) if served.may_ask_for_more else results
    results = batch.judged(results) if batch else [cases.pool.added_to(result) for result in results]
    results, traffic_notes = summed_up(served.traffic, route, results, partial(judge_against, reference))
    progress.begin("searching")
    results = with_searches(
        results, cases.worst_runs, cases.judged, cases.saw_modules, batch.unlisted() if batch else ()
    )

    notes = [*route.notes(), *traffic_notes, *filter(None, [served.no_room])]
    notes += [state("note.streamed")] * reference.cannot_decode
    provenance = provenance | {"precision": provenance["precision"] | _precisions(reference) | quantized(reference)}
    provenance["precision"] |= {"first differences": "forced"} if reference.large and not reference.settles_ties else {}
    not_applied, read = (
        (*route.not_applied, *["input"] * bool(served.no_room)),
        len(results) + kept.others.total() + kept.unlisted,
    )
    result = CellResult(results, tuple(notes), not_applied, provenance, served.seconds, read, edges=_edges(route, kept))
    result = replace(result, saw_pictures=kept.pictured or any(request.pictures for request in kept.runs))
    return with_quantization(
        _listed(result, served, kept, batch or cases.pool), route.session, reference, cases.worst_runs
    )


@dataclass(frozen=True)
class _Cases:
    """Makes the cases of one cell's requests, and remembers each request's worst run for the searches."""

    route: Route
    reference: ModelReference
    watch: Watch
    inspected: Inspected
    signs: Signs
    pool: Pool = field(default_factory=Pool)
    worst_runs: dict[Request, Trace] = field(default_factory=dict)
    _sent_with: dict[Request, tuple[list[Request], dict[str, dict[Request, Trace]]]] = field(default_factory=dict)
    """For each request, all that were sent together with it, and the reruns that they share."""

    def judged(self, request: Request, trace: Trace) -> Case:
        judgement, own = judge_against(self.reference, request, trace), self.reference.expected(request, trace)
        requests, reruns = self._sent_with.get(request, ([request], {}))
        return Case(self.route, self.reference.for_request(request), request, requests, trace, judgement, own, reruns)

    def checked(self, runs: Mapping[Request, Runs]) -> list[RequestResult]:
        self._sent_with.update(dict.fromkeys(runs, (list(runs), {})))
        ahead = progress.counted(looking_ahead(self.reference, runs.items()), "request", len(runs))
        return [self._one_checked(*one) for one in ahead]

    def saw_modules(self, case: Case, inspection: Inspection) -> dict[str, object] | None:
        self.signs.see_modules(case, inspection)
        return self.inspected(case, inspection)

    def _one_checked(self, request: Request, runs: Runs) -> RequestResult:
        result = RequestResult(request)
        try:
            if runs.distinct:
                result = check_request(runs, partial(self.judged, request), self.pool, self._watched)
        except Exception as error:
            return result.adding(failure(error))
        return result.adding(failure(runs.failure) if runs.failure else None)

    def _watched(self, case: Case) -> dict[str, object] | None:
        self.worst_runs[case.request] = case.live
        self.signs.see_cache(case)
        return self.watch(case)


def _reference(route: Route) -> ModelReference:
    """The cell's reference. Copies of the weights that the cell does not need are let go."""
    cell, reference = route.cell, route.session.reference(route.cell)
    reference.weights.keep_only(
        cell.precision, cell.floor_precision, *[cell.prefill.precision] * cell.applies("prefill")
    )
    return reference


def _edges(route: Route, kept: Kept) -> tuple[EdgeRecord, ...]:
    edges = edges_of(route.session.weights.checkpoint)
    return tuple({"name": name, "length": length, "reached": kept.longest > length} for name, length in edges)


def _with_found_grid(reference: ModelReference, route: Route, served: Served) -> ModelReference:
    """The reference with live's own grid for `quant.weights`, if live's first answer shows which grid that is."""
    if reference.weights.claim.weights and not route.decodes_with_reference:
        for request, trace in islice(((one, trace) for one, runs in served.runs() for trace in runs.distinct), 1):
            with suppress(RouteError):  # an answer that is not whole gets its error when it is judged
                check_trace(trace, request, reference.shape)
                return with_live_grid(reference, request, trace)
    return reference


def _sized(reference: ModelReference, route: Route, kept: Kept) -> ModelReference:
    tokens = sum(len(request.ids) + request.output for request in kept.runs)
    return reference if route.decodes_with_reference else reference.for_tokens(tokens)


def _listed(result: CellResult, served: Served, kept: Kept, pool: Pool | Batch) -> CellResult:
    """Requests are listed as they were sent. A recording's are listed with the worst first, and counted."""
    if not served.is_recording:
        return result
    ranked = sorted(result.requests, key=lambda one: (-urgency(one)[0], one.severity), reverse=True)
    if isinstance(pool, Batch):
        notes = (*pool.notes(replace(result, requests=ranked, worst_first=True).leader), *result.notes)
        return replace(result, requests=ranked, notes=notes, worst_first=True, batch=pool.record())
    counts = [kept.counts([one.verdict for one in ranked], pool)] * (result.read > 1)
    return replace(result, requests=ranked, notes=(*counts, *result.notes), worst_first=True)


def record_cell(route: Route, keep: Callable[[int, Request, Trace], str]) -> CellResult:
    """Runs live and judges nothing, so no reference is loaded. `keep` saves a trace, and returns its path."""
    route.start(provenance := _provenance(route.session.reference(route.cell)))
    started, results = time.perf_counter(), []
    for index, (request, runs) in enumerate(run_live(route, route.requests()).items()):
        result = RequestResult(request)
        try:
            if index == 0 and route.cell.activations is True and runs.distinct and (able := route.offers(Observes)):
                runs.distinct[0] = able.observed(request)
            for trace in runs.distinct:
                check_trace(trace, request, route.session.weights.shape)
            if paths := [keep(index, request, trace) for trace in runs.distinct]:
                said = state(
                    "recorded_only", model=route.cell.model, adapter=route.cell.adapter, precision=route.cell.claim
                )
                result = RequestResult(
                    request, (Finding("inconclusive", said, (said,)),), figures={"trace_files": paths}
                )
        except Exception as error:
            runs.failure = error
        results.append(result.adding(failure(runs.failure) if runs.failure else None))
    seconds = time.perf_counter() - started
    return CellResult(results, tuple(route.notes()), route.not_applied, provenance, seconds, len(results))


def _provenance(reference: ModelReference) -> Provenance:
    cell, provenance = reference.cell, this_machine()
    provenance["revision"] = reference.weights.checkpoint.revision
    if own := own_model(reference.weights.checkpoint):
        provenance["packages"]["own code"] = commit_of(reference.weights.checkpoint, own)
    provenance["threads"] = torch.get_num_threads()
    provenance["devices"]["reference"] = device_name(cell.reference_device)
    provenance["precision"] = _precisions(reference)
    return provenance


def _precisions(reference: ModelReference) -> dict[str, str]:
    oracle = "fp64" if reference.oracle_dtype == torch.float64 else "fp32"
    return {"reference": reference.cell.precision, "floor": reference.cell.floor_precision, "oracle": oracle}
