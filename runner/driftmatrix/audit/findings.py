"""Findings with their probes' answers, each said once however many cells share it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from driftmatrix.audit.row import Row, numbered
from driftmatrix.audit.text import spans
from driftmatrix.records.types import Parameters

Answer = tuple[str, str]
"""A probe's label, and its answer."""


@dataclass(frozen=True)
class Finding:
    cells: str  # their numbers, as in "1-3, 7"
    text: str
    probes: tuple[Answer, ...]


def findings(rows: Sequence[Row], brief: bool = False) -> list[Finding]:
    """`brief` leaves out the details, and the probes that ran unasked: the finding says what those showed."""
    groups: defaultdict[tuple[str, tuple[Answer, ...]], list[int]] = defaultdict(list)
    for number, live, probes in numbered(rows):
        shown = [row for row in probes if not brief or _is_news(row)]
        text = finding_text(live, brief) + _other_stages(live)
        groups[text, tuple((probe_label(row.probe, row.verdict), row.finding) for row in shown)].append(number)
    return [Finding(spans(numbers), text, probes) for (text, probes), numbers in groups.items()]


def probe_label(probe: str, verdict: str) -> str:
    """A probe's name for a heading.

    The verdict on its rerun is left out where it would seem to contradict its answer.
    """
    return f"{probe} ({verdict})" if verdict in ("error", "skipped") else probe


def _is_news(probe: Row) -> bool:
    asked = probe.cell.get("probes") != "auto" or probe.cell.get("probe.prefix") is not None
    return asked or probe.verdict == "error" or probe.probe == "compare"


def _other_stages(row: Row) -> str:
    others = row.head["other_stages"] if row.head else []
    effect = "The error is also beyond rounding" if row.verdict == "drift" else "Rounding also changes bits"
    return f" {effect} at the later stage{'s' * (len(others) > 1)} {' and '.join(others)}." if others else ""


def finding_text(row: Row, brief: bool = False) -> str:
    text = row.head["brief"] if brief and row.head else row.finding
    return f"Conflicting record, from {row.conflict}: {text}" if row.conflict else text


def renderings(parameters: Parameters) -> list[str]:
    """The model's rendering of a prompt and live's, if a cause or a probe's answer has the two."""
    edit = parameters.get("edit") if isinstance(parameters.get("edit"), dict) else parameters
    return [edit["ours"], edit["theirs"]] if edit and "ours" in edit else []
