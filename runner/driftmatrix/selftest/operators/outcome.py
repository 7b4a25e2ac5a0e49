"""What is kept of a run that showed its activations."""

from dataclasses import dataclass

from driftmatrix.records.types import RequestRecord
from driftmatrix.selftest.operators.faults import ModuleFault
from driftmatrix.selftest.operators.size import size_of
from driftmatrix.selftest.operators.trials import ModuleTrial
from driftmatrix.selftest.running import Audited
from driftmatrix.session import Session
from driftmatrix.verdict import Verdict


@dataclass(frozen=True)
class Outcome:
    fault: ModuleFault | None
    way: str
    label: str
    record: RequestRecord
    end_to_end: Verdict
    """The verdict on the cache and the logits alone."""
    size: float = 0.0
    """The fault's effect over its module's rounding."""


def outcome_of(run: Audited[ModuleTrial], session: Session) -> Outcome:
    trial, case, size = run.trial, run.case, 0.0
    if trial.module_fault:
        model = session.weights.reference(trial.cell.precision, trial.cell.reference_device).twin()
        ids = [*case.request.ids, *(case.live.tokens or ())[:-1]]
        size = size_of(trial.module_fault, model, ids, trial.rows or slice(None))
    return Outcome(trial.module_fault, trial.way, trial.fault.label, run.record, case.judgement.verdict, size)
