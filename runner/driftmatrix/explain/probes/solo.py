"""The request alone, at batch 1 and concurrency 1. Do its neighbours matter?"""

from driftmatrix.explain.case import Case, DoesNotApplyError
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.statement import state


def probe(case: Case) -> Answer:
    if min(len(case.requests), max(case.cell.batch, case.cell.concurrency)) == 1:
        raise DoesNotApplyError(state("solo.already"))
    trace = case.alone(case.rerunning)
    control = case.tried(trace, case.live)
    same = trace.tokens == case.live.tokens
    said = state("solo", changed=control.changed_bits, same_tokens=same, gives=control.gives, outcome=control.outcome)
    return Answer.of(control, said, trace, solo=control)
