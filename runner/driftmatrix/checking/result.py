"""What the check of a cell found, as data. `checking/record.py` writes it down."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from driftmatrix.checking.findings import Decision, Finding, decide
from driftmatrix.explain.probes.answer import Answer
from driftmatrix.judge.judgement import Judgement
from driftmatrix.judge.ratio import Ratio, excess
from driftmatrix.records.types import BatchRecord, EdgeRecord, Judged, Provenance, Sharpness
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request
from driftmatrix.verdict import VERDICTS, Evidence, Verdict

_DETAIL = (
    "oracle_picks",
    "unsettled",
    "from_shape",
    "in_modules",
    "note.rounding",
    "note.one_request",
    "note.converted",
)
_ONCE_NAMED = ("replay", "note.modules", "fault.prefill_shape", "fault.handover", "fault.decode", "fault.head")
_OF_A_PASS = ("note.modules", "note.sharpness")
_OF_A_BATCH = ("beneath.together", "within.batch", "beyond.batch", "sides.differ", "sides.declared", "sides.undecided")
Severity = tuple[int, bool, float]
"""A sort key that is larger for a worse request."""


@dataclass(frozen=True)
class RequestResult:
    """What the check of one request found. It holds no tensors."""

    request: Request
    findings: tuple[Finding, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    first_difference: int | None = None
    tokens_equal: bool | None = None
    answers: dict[str, Answer] = field(default_factory=dict)
    ratios: tuple[Ratio, ...] = ()
    severity: Severity = (0, False, 0.0)
    figures: dict[str, Any] = field(default_factory=dict)
    """The measurements, as fields of its record. Nothing is decided from them."""
    examined: bool = False
    """The searches of `checking/searches.py` were made on this request."""

    @cached_property
    def decision(self) -> Decision:
        return decide(self.findings)

    @property
    def verdict(self) -> Verdict:
        return self.decision.verdict

    def adding(self, *findings: Finding | None) -> "RequestResult":
        return replace(self, findings=(*self.findings, *filter(None, findings)))


def severity(judgement: Judgement) -> Severity:
    """Too little evidence counts as less than an error near a bound."""
    size = excess(judgement.ratios) if judgement.ratios else judgement.choices.against if judgement.choices else 0.0
    return -VERDICTS.index(judgement.verdict), judgement.reason.kind not in ("few_positions", "choices.few"), size


def urgency(one: RequestResult | Answer) -> tuple[int, float]:
    """Sorts the worst verdict first, and within it what differs first."""
    return VERDICTS.index(one.verdict), float("inf") if one.first_difference is None else one.first_difference


@dataclass(frozen=True)
class CellResult:
    requests: list[RequestResult]
    notes: tuple[Statement, ...]
    not_applied: tuple[str, ...]
    provenance: Provenance
    live_seconds: float
    read: int
    """How many requests were judged. Of a large log, `requests` has only the worst."""
    worst_first: bool = False
    """Whether `requests` are already sorted with the worst first."""
    edges: tuple[EdgeRecord, ...] = ()
    judged: Judged | None = None
    batch: BatchRecord | None = None
    saw_pictures: bool = False

    @property
    def passes(self) -> bool:
        return self.leader.verdict in ("noise", "exact")

    @property
    def names_a_cause(self) -> bool:
        return self.cause not in (None, "unexplained")

    def has_reason(self, kind: str) -> bool:
        """Whether any request has its verdict for a reason of this kind."""
        return any(one.decision.reason and one.decision.reason.kind == kind for one in self.requests)

    @property
    def sharpness(self) -> Sharpness | None:
        found = (finding.sharpness for one in self.requests for finding in one.findings if self.passes)
        return next(filter(None, found), None)

    @cached_property
    def leader(self) -> RequestResult:
        """The request whose finding is the cell's: one with the worst verdict, and among those, with a cause."""
        first = self.requests[0] if self.worst_first else min(self.requests, key=urgency)
        worst = [first, *(one for one in sorted(self.requests, key=urgency) if one.verdict == first.verdict)]
        # A penalty can fit one request's ids by chance, so ids alone name a cause only if it fits them all.
        named = [one for one in worst if one.decision.operator or one.decision.cause_name not in (None, "unexplained")]
        if len(named) < len(worst):
            named = [one for one in named if one.evidence != ("ids",) or one.decision.cause_name != "sampling"]
        candidates = named or [one for one in worst if one.decision.cause_name in (None, "unexplained")] or worst
        return next((one for one in candidates if one.examined), candidates[0])

    @property
    def explained(self) -> RequestResult:
        """The request that sets its stage: the leader, or if that has none, the one that differs first."""
        return self.leader if self.leader.decision.stage else min(self.requests, key=lambda one: urgency(one)[1])

    @property
    def cause(self) -> str | None:
        return self.leader.decision.cause_name

    @property
    def operator(self) -> str | None:
        return self.leader.decision.operator

    @property
    def suspects(self) -> tuple[str, ...]:
        """The leader's; or in a cell that passes, those of the request that was searched."""
        return next(filter(None, (one.decision.suspects for one in (self.leader, *self.requests))), ())

    @property
    def said(self) -> list[Statement]:
        """The leader's finding, then one note of each kind that only other requests have."""
        leader = self.leader
        others = {note.kind: (one, note) for one in reversed(self.requests) for note in one.decision.notes}
        for note in leader.decision.notes:
            others.pop(note.kind, None)
        named = [state("of_request", name=one.request.name, said=note) for one, note in others.values()]
        notable = self.worst_first or leader.first_difference is not None or leader.verdict in ("drift", "inconclusive")
        of_batch = bool(self.batch and leader.decision.reason and leader.decision.reason.kind in _OF_A_BATCH)
        whose = [state("in_request", name=leader.request.name)] * (notable and self.read > 1 and not of_batch)
        notes = [*leader.decision.notes, *named, *self.notes]
        notes += [state("note.sharpness", **self.sharpness)] if self.sharpness else []
        return [*whose, *leader.decision.said, *self._earliest(), *notes]

    def _earliest(self) -> list[Statement]:
        """Names the request that the table's first difference comes from, where that is not the leader."""
        first, own = min(self.requests, key=lambda one: urgency(one)[1]), urgency(self.leader)[1]
        if urgency(first)[1] < own and not first.request.sampler:
            return [state("earliest", name=first.request.name, index=first.first_difference, also=own < math.inf)]
        return []

    @property
    def brief(self) -> list[Statement]:
        """`said` without what a terminal can leave to the table and to the page."""
        leader = self.leader
        omitted = {*_DETAIL, *_ONCE_NAMED * self.names_a_cause, *_OF_A_PASS * self.passes}
        omitted |= {"differs", "earliest"} if leader.verdict == "drift" else set()
        if leader.decision.operator or (leader.decision.cause and leader.decision.cause.name != "unexplained"):
            omitted |= {"beyond"}  # the cause or the module says where, and the table has the size
        if self.passes:
            omitted |= {"in_request", "earliest"} if leader.first_difference is None else {"earliest"}
        elif not self.worst_first:
            omitted.add("in_request")  # of a log, it matters which line is meant
        return [
            one for one in self.said if (one.values["said"] if one.kind == "of_request" else one).kind not in omitted
        ]
