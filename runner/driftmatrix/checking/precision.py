"""Finds the precision to judge live against: the finest that its evidence supports.

A first reading comes from a few requests, before any is judged. A small error alone is no promise that every request
and every module is as precise, and a small fault makes a precise live look coarse. So the cell's own result can call
for one more check at another precision.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import torch

from driftmatrix.checking.result import CellResult
from driftmatrix.checking.serving import Served
from driftmatrix.checking.signs import Signs
from driftmatrix.checking.worst import KEPT
from driftmatrix.errors import InputError, RouteError
from driftmatrix.judge.bounds import ENOUGH, FINENESS
from driftmatrix.judge.fineness import beside_the_reference, grid_of, head_grid, level_of
from driftmatrix.judge.judgement import Judgement, has_heads
from driftmatrix.judge.ratio import excess, typical
from driftmatrix.models.support import check_fp64
from driftmatrix.plan.names import PRECISIONS, Precision
from driftmatrix.records.types import Judged, Provenance
from driftmatrix.reference.judging import judge_against
from driftmatrix.routes.route import Route
from driftmatrix.trace import Exchange, Request, Trace

Check = Callable[[Route, Signs], CellResult]

_STEPS, _REQUESTS = 48, 16
"""The first reading uses the leading requests, until they have `_STEPS` output tokens or there are `_REQUESTS`."""
_LONG, _SHORT = 256, 32
"""Where every prompt has over `_LONG` tokens, live also gets one of `_SHORT`, which a fault of long prompts spares."""
_REACH = {"fp32": 2 * 2**13, "fp16": 2 * 2**3}
"""Twice the factor by which the next coarser precision rounds more."""


def at_lives_precision(route: Route, served: Served, provenance: Provenance, check: Check) -> CellResult:
    """`check` is given the route with the precision to judge against, and is called again for each further reading."""
    first = _first_reading(route, served, provenance)

    def checked(judged: Judged) -> tuple[CellResult, Signs]:
        finds = route.cell.finds_precision and judged["basis"] not in ("given", "reported")
        cell = replace(route.cell, precision=judged["precision"], finds_precision=finds)
        result = check(route if cell == route.cell else replace(route, cell=cell), signs := Signs())
        return replace(result, judged={**judged, "precision": cell.floor_precision}), signs

    result, signs = checked(first)
    is_open = first["basis"] in ("error", "values", "assumed") and not _is_quantized(route)
    if not is_open or result.leader.verdict == "error":
        return result
    if first["basis"] == "assumed" and result.has_reason("other_text") and _can_judge(route, "fp32"):
        second, _ = checked({"precision": "fp32", "basis": "error"})  # text has no size of error, but may equal FP32's
        return second if second.passes else result
    is_settled = result.leader.verdict == "drift" and result.read > KEPT  # a long log is not read again for a label
    if not is_settled and (finer := signs.finer_than(first["precision"], result)) and _can_judge(route, finer):
        second, later = checked({"precision": finer, "basis": "fault"})
        if second.leader.verdict == "drift" and second.names_a_cause:
            return second
        if second.leader.verdict == "drift" and later.prove_the_precision and not result.names_a_cause:
            return replace(second, judged={"precision": finer, "basis": "layers"})
    if first["precision"] != "bf16" and _may_be_rounding(first, result, signs):
        second, _ = checked({"precision": "fp16" if first["precision"] == "fp32" else "bf16", "basis": "error"})
        if second.has_reason("no_floor") and first["precision"] == "fp32":  # the model overflows FP16
            second, _ = checked({"precision": "bf16", "basis": "error"})
        settles_a_doubt = result.leader.verdict != "drift" and not second.has_reason("no_floor")
        return second if second.passes or settles_a_doubt else result
    return result


def _may_be_rounding(first: Judged, result: CellResult, signs: Signs) -> bool:
    """Whether what keeps the cell from passing could be a part of live that rounds more coarsely than the rest."""
    if result.passes or result.names_a_cause or signs.prove_the_precision:
        return False
    # The next check runs the probes again, and must not lose a large fault that comes only now and then.
    is_in_reach = all(excess(one.ratios) < _REACH[first["precision"]] for one in result.requests if one.ratios)
    return is_in_reach and (first["basis"] == "error" or result.has_reason("no_floor"))


def _is_quantized(route: Route) -> bool:
    """Whether live declares a quantization, whose error is larger than any precision's."""
    return bool(route.session.weights.claimed_by(route.cell).claim)


def _can_judge(route: Route, precision: Precision) -> bool:
    try:
        if precision == "fp32":
            check_fp64("reference.device", route.cell.reference_device)
    except InputError:
        return False
    return True


@dataclass(frozen=True)
class _Sample:
    request: Request
    live: Trace
    judgement: Judgement
    """Against the floor of BF16."""


def _first_reading(route: Route, served: Served, provenance: Provenance) -> Judged:
    if not route.cell.finds_precision:
        return {"precision": route.cell.precision, "basis": "stated"}
    if own := route.own_precision(provenance):
        return {"precision": own[0] if own[1] != "error" or _can_judge(route, own[0]) else "fp16", "basis": own[1]}
    exchanges = _leading((request, trace) for request, runs in served.runs() for trace in runs.distinct[:1])
    if route.decodes_with_reference:
        exchanges = [(replace(request, output=1), replace(trace.head(1), logits=None)) for request, trace in exchanges]
    if any(
        "bf16" in (_cache_grid(live), grid_of([live.logits] if live.logits is not None else []))
        for _, live in exchanges
    ):
        return {"precision": "bf16", "basis": "values"}
    if _is_quantized(route):
        return {"precision": "bf16", "basis": "assumed"}
    if not (samples := list(_judged(route, exchanges))):
        return {"precision": "bf16", "basis": "assumed"}
    grids = {head_grid(one.live, oracle) for one in samples if (oracle := _oracle_logits(one)) is not None}
    if "bf16" in grids:
        return {"precision": "bf16", "basis": "values"}
    # A file's tensors may have been narrowed only to be saved.
    if "fp16" in grids and not (served.is_recording and any(_saved_narrow(one.live) for one in samples)):
        return {"precision": "fp16", "basis": "values"}
    level = _level(samples)
    if level != "fp32" and (short := _short_request(route, served, samples)):
        with suppress(RouteError):
            level = max(level, _level(list(_judged(route, list(route.serve([short]))))), key=PRECISIONS.index)
    return {"precision": level if _can_judge(route, level) else "fp16", "basis": "error"}


def _leading(exchanges: Iterable[Exchange]) -> list[Exchange]:
    taken: list[Exchange] = []
    for exchange in islice(exchanges, _REQUESTS):
        if sum(request.output for request, _ in taken) >= _STEPS:
            break
        taken.append(exchange)
    return taken


def _judged(route: Route, exchanges: Sequence[Exchange]) -> Iterator[_Sample]:
    """Those that show more than ids. One that cannot be judged gets its error when the cell is checked."""
    shown = [(one, live) for one, live in exchanges if live.logits is not None or any(live.top or ()) or live.kv]
    reference = route.session.reference(route.cell).for_tokens(0)
    reference = replace(reference, large=reference.forcing)  # so that nothing is decoded
    reference.look_ahead(shown)
    for request, live in shown:
        with suppress(Exception):
            judgement = judge_against(reference, request, live, stepwise=False, other_floors=False)
            yield from [_Sample(request, live, judgement)] * bool(judgement.steps or judgement.slots)


def _oracle_logits(sample: _Sample) -> torch.Tensor | None:
    return sample.judgement.yardstick.oracle.logits if sample.judgement.yardstick else None


def _cache_grid(live: Trace) -> Precision | None:
    return grid_of(side for layer in live.kv or () for side in layer) if has_heads(live.kv) else None


def _saved_narrow(live: Trace) -> bool:
    logprobs = torch.tensor([value for listed in live.top or () for value in listed.values()], dtype=torch.float64)
    return live.logits is not None or grid_of([logprobs]) is not None


def _level(samples: Sequence[_Sample]) -> Precision:
    """The precision that all samples meet together. One is enough for FP32, which nothing meets by chance."""
    if any(len(one.request.ids) >= ENOUGH and level_of(_share([one])) == "fp32" for one in samples):
        return "fp32"
    return level_of(_share(samples))


def _share(samples: Sequence[_Sample]) -> float:
    """Live's error as a share of the BF16 reference's, in the logits or the cache, whichever is larger."""
    shares, errors, floors, robust = [], [], [], False
    for one in samples:
        assert one.judgement.yardstick
        robust = one.judgement.yardstick.experts
        if slots := one.judgement.slots:
            shares.append(float(slots.by_head(robust).max()))
        if steps := beside_the_reference(one.live, one.judgement.yardstick):
            errors.append(steps.error)
            floors.append(steps.floor)
    if floors and (floor := float(typical(torch.cat(floors), robust))) > FINENESS.least_floor:
        shares.append(float(typical(torch.cat(errors), robust)) / floor)
    return max(shares, default=1.0)


def _short_request(route: Route, served: Served, samples: Sequence[_Sample]) -> Request | None:
    first = samples[0].request
    is_long = route.cell.edge or all(len(one.request.ids) > _LONG for one in samples)
    if not (is_long and route.reruns) or served.traffic or first.chat or first.pictures:
        return None
    return route.sendable(replace(first, ids=first.ids[:_SHORT], output=min(ENOUGH, first.output)))
