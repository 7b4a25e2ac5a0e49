"""The check of one cell, on any route. It writes nothing down."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import torch

from driftmatrix.check.findings import Finding, failure
from driftmatrix.check.pool import Pool
from driftmatrix.check.quantization import quantized, with_quantization
from driftmatrix.check.request import Watch, check_request
from driftmatrix.check.result import CellResult, RequestResult, urgency
from driftmatrix.check.runs import Runs, run_live
from driftmatrix.check.searches import Inspected, with_searches
from driftmatrix.check.serving import Served, serve
from driftmatrix.check.traffic import summed_up
from driftmatrix.check.worst import Kept, keep_worst, looking_ahead
from driftmatrix.errors import RouteError
from driftmatrix.explain.case import Case
from driftmatrix.judge.bounds import PROJECTION
from driftmatrix.models.support import device_name
from driftmatrix.records.provenance import this_machine
from driftmatrix.records.types import Provenance
from driftmatrix.reference.judging import judge_against
from driftmatrix.reference.reference import ModelReference
from driftmatrix.reference.weight_grid import with_live_grid
from driftmatrix.routes.abilities import Observes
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
    cell, reference = route.cell, route.session.reference(route.cell)
    reference.weights.keep_only(
        cell.precision, cell.floor_precision, *[cell.prefill.precision] * cell.applies("prefill")
    )
    route.start(provenance := _provenance(reference))

    served = serve(route, requests)
    reference = _with_found_grid(reference, route, served)
    kept = keep_worst(served, reference, pool := Pool(pools_positions=served.is_recording))
    reference = _sized(reference, route, kept)

    cases = _Cases(route, reference, list(kept.runs), watch)
    results = [*kept.failed, *(cases.checked(*one, pool) for one in looking_ahead(reference, kept.runs.items()))]
    results = [pool.added_to(result) for result in results]
    results, traffic_notes = summed_up(served.traffic, route, results, partial(judge_against, reference))
    results = with_searches(results, cases.worst_runs, cases.judged, inspected)

    notes = [*route.notes(), *traffic_notes]
    notes += [state("note.streamed", ratio=PROJECTION.streamed_from_ratio)] * reference.cannot_decode
    provenance["precision"] |= quantized(reference)
    read = len(results) + kept.others.total()
    result = CellResult(results, tuple(notes), route.not_applied, provenance, served.seconds, read)
    return with_quantization(_listed(result, served, kept, pool), route.session, reference, cases.worst_runs)


@dataclass(frozen=True)
class _Cases:
    """Makes the cases of one cell's requests, and remembers each request's worst run for the searches."""

    route: Route
    reference: ModelReference
    requests: list[Request]
    watch: Watch
    worst_runs: dict[Request, Trace] = field(default_factory=dict)
    _reruns: dict[str, dict[Request, Trace]] = field(default_factory=dict)

    def judged(self, request: Request, trace: Trace) -> Case:
        judgement, own = judge_against(self.reference, request, trace), self.reference.expected(request, trace)
        return Case(self.route, self.reference, request, self.requests, trace, judgement, own, self._reruns)

    def checked(self, request: Request, runs: Runs, pool: Pool) -> RequestResult:
        result = RequestResult(request)
        try:
            result = (
                check_request(runs, partial(self.judged, request), pool, self._watched) if runs.distinct else result
            )
        except Exception as error:
            return result.adding(failure(error))
        return result.adding(failure(runs.failure) if runs.failure else None)

    def _watched(self, case: Case) -> dict[str, object] | None:
        self.worst_runs[case.request] = case.live
        return self.watch(case)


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


def _listed(result: CellResult, served: Served, kept: Kept, pool: Pool) -> CellResult:
    """Requests are listed as they were sent. A recording's are listed with the worst first, and counted."""
    if not served.is_recording:
        return result
    ranked = sorted(result.requests, key=lambda one: (-urgency(one)[0], one.severity), reverse=True)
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
                said = state("recorded_only", model=route.cell.model, precision=route.cell.floor_precision)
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
    provenance["threads"] = torch.get_num_threads()
    provenance["devices"]["reference"] = device_name(cell.reference_device)
    oracle = "fp64" if reference.oracle_dtype == torch.float64 else "fp32"
    provenance["precision"] = {"reference": cell.precision, "floor": cell.floor_precision, "oracle": oracle}
    return provenance
