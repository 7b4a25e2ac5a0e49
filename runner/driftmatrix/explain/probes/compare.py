"""The same requests on a second server, such as the unsplit one. How does each stand against the oracle?"""

from dataclasses import replace

from driftmatrix.explain.case import Case, DoesNotApplyError
from driftmatrix.explain.probes.answer import Answer, Table
from driftmatrix.judge.tokens import first_difference
from driftmatrix.reference.judging import judge_against
from driftmatrix.routes.abilities import HasSecond
from driftmatrix.statement import state


def probe(case: Case) -> Answer:
    second = case.needs(HasSecond).second()
    if second is None:
        raise DoesNotApplyError(state("compare.none"))
    if case.cell.workload != "single":
        raise DoesNotApplyError(state("compare.workload"))
    trace = case.together("compare", lambda: second.serve(case.requests))
    ours, theirs = case.judgement, judge_against(case.reference, case.request, trace)
    table: Table = [["server", "verdict", "against the oracle"]]
    table += [["server.url", ours.verdict, ours.reason], ["server.compare_url", theirs.verdict, theirs.reason]]
    between = {
        "apart": first_difference(trace.tokens or (), case.live.tokens or ()),
        "same_text": trace.text == case.live.text,
    }
    said = state("compare", first=ours.verdict, second=theirs.verdict, reason=theirs.reason, **between)
    return replace(Answer.of(case.tried(trace, case.live), said), table=table)
