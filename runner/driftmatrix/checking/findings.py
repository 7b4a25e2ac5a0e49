"""What was found about a request, and the one function that turns all of it into a verdict.

Each measurement, probe and search adds a finding. None is ever edited or removed, but `decide` may set a doubt aside
for later evidence that settles it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from driftmatrix.errors import describe
from driftmatrix.explain.diagnosis import Diagnosis
from driftmatrix.records.types import Sharpness
from driftmatrix.secret import scrubbed
from driftmatrix.statement import Statement, state
from driftmatrix.verdict import Stage, Verdict, worst


@dataclass(frozen=True)
class Finding:
    verdict: Verdict | None = None
    """What it shows by itself. None for a finding that only adds to what others show."""
    reason: Statement | None = None
    """Why it has that verdict."""
    said: tuple[Statement, ...] = ()
    """Its sentences, usually with the reason among them."""
    notes: tuple[Statement, ...] = ()
    """What qualifies it."""
    settles: tuple[str, ...] = ()
    """The kinds of reason that it has more evidence than. An earlier finding with one of them no longer counts."""
    stage: Stage | None = None
    other_stages: tuple[Stage, ...] = ()
    cause: Diagnosis | None = None
    operator: str | None = None
    suspects: tuple[str, ...] = ()
    """The modules that the evidence points to without convicting one, the likeliest first."""
    sharpness: Sharpness | None = None
    measures: bool = False
    """It is the measurement of one run of live. If a rerun was measured too, the record describes the rerun."""
    explains: bool = False
    """It says where a drift comes from, so no other finding's "the cause was not found" is worth saying."""


def note(*notes: Statement | None) -> Finding:
    return Finding(notes=tuple(filter(None, notes)))


def failure(error: Exception) -> Finding:
    reason = state("text", text=scrubbed(describe(error)))
    return Finding("error", reason, (reason,))


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: Statement | None
    said: tuple[Statement, ...]
    notes: tuple[Statement, ...] = ()
    stage: Stage | None = None
    other_stages: tuple[Stage, ...] = ()
    cause: Diagnosis | None = None
    operator: str | None = None
    suspects: tuple[str, ...] = ()

    @property
    def cause_name(self) -> str | None:
        return self.cause.name if self.cause else None


def decide(findings: Sequence[Finding]) -> Decision:
    """The worst verdict among the findings that no later one settles. So a drift stands whatever fails after it."""
    counted = [one for index, one in enumerate(findings) if one.verdict and not _is_settled(one, findings[index + 1 :])]
    verdict = worst(one.verdict for one in counted if one.verdict)
    # A faulty conversion comes before all that live does with it.
    deciding = sorted((one for one in counted if one.verdict == verdict), key=lambda one: one.stage != "conversion")
    if verdict == "error":
        return Decision(verdict, None, deciding[0].said if deciding else ())
    failed = [state("failed.later", error=one.reason) for one in counted if one.verdict == "error"]
    measured = next((one for one in reversed(findings) if one.measures), deciding[0])
    described = [one for one in findings if one is measured or not one.measures]
    notes = tuple({one.kind: one for finding in described for one in finding.notes}.values())
    # Without a drift, a stage says where the tokens begin to differ, which only the measurement looks at.
    staged = min(deciding, key=_vagueness) if verdict == "drift" else measured
    causes = [one.cause for one in deciding if one.cause]
    cause = next((one for one in causes if one.is_named), causes[-1] if causes else None)
    operator = next((one.operator for one in deciding if one.operator), None)
    said = _said(deciding, measured, findings)
    if cause and cause.stage:  # the probes know only the language model's stages
        staged = Finding(stage=cause.stage)
        said = tuple(one for one in said if not one.kind.startswith("fault."))
    if staged.stage != "unexplained":
        said = tuple(one for one in said if one.kind != "unsettled")
    # A suspect is listed only until a module is convicted.
    suspects = (operator,) if operator else next((one.suspects for one in reversed(findings) if one.suspects), ())
    notes = tuple(one for one in notes if one.kind != "suspects" or not (operator or (cause and cause.is_named)))
    stages = staged.stage, staged.other_stages
    return Decision(verdict, deciding[0].reason, said, (*notes, *failed), *stages, cause, operator, suspects)


def _vagueness(finding: Finding) -> int:
    """Sorts first the finding with the surest stage. A fault that fits the decoder alone is surer than a probe."""
    if finding.stage == "conversion":
        return 0
    return (
        1
        if finding.explains and finding.cause and finding.cause.parameters.get("decoder_only")
        else 2
        if finding.stage not in (None, "unexplained")
        else 3
    )


def _is_settled(finding: Finding, later: Sequence[Finding]) -> bool:
    return finding.verdict not in ("drift", "error") and any(
        finding.reason and finding.reason.kind in one.settles for one in later
    )


def _said(deciding: Sequence[Finding], measured: Finding, findings: Sequence[Finding]) -> tuple[Statement, ...]:
    """The first deciding finding in full, and what the others add to its reason."""
    first, *others = deciding
    if first.stage == "conversion":  # which quotes the rest
        return first.said
    added = [one for finding in others for one in finding.said if one is not finding.reason]
    said = [*first.said, *(one for finding in findings if not finding.verdict for one in finding.said), *added]
    if not any(one.kind == "differs" for one in said):
        said[:0] = [one for one in measured.said if one.kind == "differs"]
    explained = any(finding.explains for finding in deciding) and not (first.cause and first.cause.is_named)
    return tuple(one for one in said if not (explained and _gives_up(one)))


def _gives_up(statement: Statement) -> bool:
    return statement.kind == "unsettled" or (statement.kind == "cause" and statement.values["name"] == "unexplained")
