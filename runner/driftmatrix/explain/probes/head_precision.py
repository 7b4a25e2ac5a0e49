"""Both sides decode freely with an FP32 output head. Is that a general fix?"""

from driftmatrix.explain.case import Case, DoesNotApplyError
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.judge.tokens import first_difference
from driftmatrix.reference.judging import judge_against
from driftmatrix.routes.abilities import Replays, Varies
from driftmatrix.statement import state
from driftmatrix.trace import Prefilled


def probe(case: Case) -> Answer:
    cell, produced = case.cell, case.produced
    if cell.precision != "bf16":
        raise DoesNotApplyError(state("head_precision.not_bf16", precision=cell.precision))
    producer = "head_fp32" if cell.prefill.precision == "bf16" else cell.prefill.precision
    wider = cell.but(precision="head_fp32", **{"prefill.precision": producer})
    reference = case.reference.varied(wider)
    if case.route.offers(Replays):
        trace = reference.stepwise().decode(case.request, Prefilled(produced.kv, None))
    else:
        route = case.needs(Varies).varied(wider)
        trace = case.together("head_precision", lambda: route.serve(case.requests))
    before = case.difference
    after = first_difference(trace.tokens or (), reference.free(case.request).tokens or ())
    said = state("head_precision", before=before, after=after, output=case.request.output)
    verdict = judge_against(reference, case.request, trace).verdict
    return Answer(said, verdict, True, after, [["head", "first difference"], ["bf16", before], ["fp32", after]])
