"""What a run shows of the verdict and of the rival rules. A fault that was not found is tried again in FP32."""

from dataclasses import dataclass, replace

from driftmatrix.explain.case import Case
from driftmatrix.judge.logits import first_not_greedy
from driftmatrix.records.types import RequestRecord
from driftmatrix.selftest.rivals import RIVALS
from driftmatrix.selftest.running import Audited, Runner
from driftmatrix.selftest.trials import Trial, in_fp32


@dataclass(frozen=True)
class Result:
    """What the audit made of one request of a trial."""

    kind: str | None
    label: str
    record: RequestRecord
    alarms: dict[str, bool]
    """Whether each rival rule raised an alarm."""
    retry: RequestRecord | None = None
    """A fault that was not found, tried again in FP32."""
    under_floor: bool = False
    """The fault's whole effect, seen in FP32, is no larger than this precision's rounding."""


def result_of(run: Audited[Trial], runner: Runner) -> Result:
    trial, case = run.trial, run.case
    alarms = {name: rule(case.live, case.expected) for name, rule in RIVALS.items()}
    result = Result(trial.kind, trial.fault.label, run.record, alarms)
    if trial.kind and run.record["verdict"] != "drift" and trial.cell.precision != "fp32":
        (retry,) = runner.audit(run.number, in_fp32(trial))
        return replace(result, retry=retry.record, under_floor=_under_floor(retry.case, case))
    return result


def _under_floor(wide: Case, coarse: Case) -> bool:
    """The error in FP32 is the fault alone. It must be within the coarse floor in every head and in the logits,
    and must have changed no choice."""
    effect, floor, live = wide.judgement, coarse.judgement, wide.live
    if not (effect.slots and floor.slots and effect.steps and floor.steps):
        return False
    in_cache = (effect.slots.error.amax(-1) <= floor.slots.floor.amax(-1)).all()
    in_logits = effect.steps.error.max() <= floor.steps.floor.max()
    return bool(in_cache and in_logits) and first_not_greedy(live) is None
