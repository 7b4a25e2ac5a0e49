"""The whole cell once more. Does live agree with itself?"""

from driftmatrix.explain.case import Case
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.judge.tokens import first_difference
from driftmatrix.statement import state


def probe(case: Case) -> Answer:
    route = case.rerunning
    trace = case.together("repeat", lambda: route.serve(case.requests))
    control = case.tried(trace, case.live)
    moved = first_difference(trace.tokens or (), case.live.tokens or ())
    said = state("repeat", changed=control.changed_bits, moved=moved)
    if not control.changed_bits:
        return Answer.of(control, said, trace, steady=True)
    facts = {"erratic": True} if case.far_from(trace, control.verdict) else {}
    return Answer.of(control, said, trace, unsteady=True, **facts)
