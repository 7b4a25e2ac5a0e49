"""A request is cancelled in mid-decode, and this one takes over its blocks. Does anything leak?"""

from dataclasses import replace

from driftmatrix.explain.case import Case
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.routes.abilities import ShowsLanes
from driftmatrix.statement import state


def probe(case: Case) -> Answer:
    route = case.needs(ShowsLanes).varied(case.cell.alone())
    reused = route.after_cancelled(case.request, case.produced)
    control = case.tried(reused, case.resumed(route, case.produced))
    answer = Answer.of(control, state("lane_reuse", leaks=control.changed_bits), reused)
    return replace(answer, verdict="inconclusive") if control.changed_bits and not control.drifts else answer
