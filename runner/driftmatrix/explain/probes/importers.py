"""Live's cache goes through a KV file and both importers into the same decoder. Did it arrive intact?"""

from driftmatrix.explain.case import Case
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.kv.lanes import read_back
from driftmatrix.records.types import Readback
from driftmatrix.routes.abilities import ShowsLanes
from driftmatrix.statement import state
from driftmatrix.trace.sites import same_trace


def probe(case: Case) -> Answer:
    route, produced = case.needs(ShowsLanes).varied(case.cell.alone()), case.produced
    direct, paged = route.imported(case.request, produced)
    counts = [read_back(produced.kv, trace.kv or []) for trace in (direct, paged)]
    readback: Readback = {"exact": sum(c["exact"] for c in counts), "total": sum(c["total"] for c in counts)}
    equal, control = same_trace(direct, paged), case.tried(paged, direct)
    intact = readback["exact"] == readback["total"]
    verdict = "exact" if intact and equal else control.verdict if intact and control.verdict != "exact" else "drift"
    return Answer(state("importers", equal=equal, **readback), verdict, not equal, readback=readback)
