"""Findings with their probes' answers, each said once however many cells share it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from driftmatrix.audit.row import Row, leader_of, numbered, requests_of, tokens_differ
from driftmatrix.audit.text import spans
from driftmatrix.records.types import Parameters

Answer = tuple[str, str]
"""A probe's label, and its answer."""


@dataclass(frozen=True)
class Finding:
    cells: str  # their numbers, as in "1-3, 7"
    text: str
    probes: tuple[Answer, ...]


def findings(rows: Sequence[Row]) -> list[Finding]:
    groups: defaultdict[tuple[str, tuple[Answer, ...]], list[int]] = defaultdict(list)
    for number, live, probes in numbered(rows):
        groups[finding_text(live) + _other_stages(live), answers(probes)].append(number)
    return [Finding(spans(numbers), text, probes) for (text, probes), numbers in groups.items()]


@dataclass(frozen=True)
class Distinct:
    """One fault, or one way to pass. The first cell that has it speaks for the others, whose figures differ."""

    numbers: list[int]
    row: Row
    probes: tuple[Answer, ...]
    """Without those that ran unasked: the finding says what they showed."""


def distinct(rows: Sequence[Row]) -> list[Distinct]:
    groups: dict[object, Distinct] = {}
    for number, live, probes in numbered(rows):
        asked = answers(filter(_is_news, probes))
        alike = (
            _fault(live) if live.verdict == "drift" else _without_figures(f"{finding_text(live, brief=True)} {asked}")
        )
        groups.setdefault(
            (live.verdict, live.conflict, tokens_differ(live) and live.verdict != "drift", alike),
            Distinct([], live, asked),
        ).numbers.append(number)
    return list(groups.values())


def _fault(row: Row) -> object:
    leader, requests = leader_of(row), requests_of(row)
    cause = requests[leader]["cause"] if leader is not None and requests else None
    if cause and cause["name"] != "unexplained":
        return row.operator, row.cause, _without_figures(cause["detail"])
    return row.operator, row.cause, row.stage, row.suspects[:1]


def _without_figures(text: str) -> str:
    """A list of numbers goes whole, whatever its length. A layer's number stays, since it names a place."""
    return re.sub(r"\[[\d, .]*\]|(?<!layer )(?<!layers[ .])\b\d[\d.,]*", "", text)


def answers(probes: Iterable[Row]) -> tuple[Answer, ...]:
    return tuple((probe_label(row.probe, row.verdict), row.finding) for row in probes)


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
