"""What changed between two audits. Cells match when all their values do."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

from driftmatrix.audit.axes import axes_of
from driftmatrix.audit.coverage import provenances
from driftmatrix.audit.merge import Audit
from driftmatrix.audit.row import Row, is_weak, live_rows, tokens_differ
from driftmatrix.audit.text import count
from driftmatrix.verdict import VERDICTS

Kind = Literal["worse", "better", "changed", "only in new", "only in baseline"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Change:
    kind: Kind
    label: str  # the cell, by the keys that vary in either audit
    old: Row | None
    new: Row | None


@dataclass(frozen=True)
class Changes:
    cells: tuple[Change, ...]  # in the order of KINDS
    unchanged: int
    provenance: dict[str, tuple[list[str], list[str]]]  # each fact that changed: its old values, and its new
    summary: str  # one statement a line; the last is the new audit's gate


def compare(new: Audit, old: Audit) -> Changes:
    before, after = _by_cell(old), _by_cell(new)
    axes = axes_of([*after.values(), *before.values()])
    rows = before | after
    changes = [
        Change(kind, axes.label(rows[key]) or f"cell {rows[key].id}", before.get(key), after.get(key))
        for key in after | before
        if (kind := _kind(before.get(key), after.get(key)))
    ]
    changes.sort(key=lambda change: KINDS.index(change.kind))
    shared = [(before[key], after[key]) for key in after if key in before]
    recorded = [(was, now) for was, now in shared if was.record and now.record]
    provenance = _provenance(*zip(*recorded, strict=True)) if recorded else _provenance(old.rows, new.rows)
    unchanged = len(rows) - len(changes)
    lines = [*_summary(changes, unchanged, recorded, bool(shared), bool(provenance)), new.summary.splitlines()[0]]
    return Changes(tuple(changes), unchanged, provenance, "\n".join(lines))


def _by_cell(audit: Audit) -> dict[str, Row]:
    """Of conflicting records, the worst stands for the cell."""
    cells: dict[str, Row] = {}
    for row in live_rows(audit.rows):
        key = json.dumps(row.cell or row.id, sort_keys=True)
        cells[key] = min(cells.get(key, row), row, key=_standing)
    return cells


def _standing(row: Row) -> tuple[int, bool, int]:
    """Higher is better: by verdict, then equal tokens, then a later first difference."""
    return VERDICTS.index(row.verdict), not tokens_differ(row), row.first_difference or 0


def _kind(old: Row | None, new: Row | None) -> Kind | None:
    if old is None or new is None:
        return "only in new" if old is None else "only in baseline"
    if (
        new.verdict != old.verdict
        and new.verdict in ("error", "inconclusive")
        and old.verdict not in ("noise", "exact")
    ):
        return "changed"  # a fault that can no longer be checked has not been mended
    if _standing(new) != _standing(old):
        return "better" if _standing(new) > _standing(old) else "worse"
    return "changed" if (old.stage, old.cause, old.evidence) != (new.stage, new.cause, new.evidence) else None


def _provenance(old: Iterable[Row], new: Iterable[Row]) -> dict[str, tuple[list[str], list[str]]]:
    before, after = provenances(old), provenances(new)
    pairs = {key: (before.get(key, []), after.get(key, [])) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _summary(
    changes: list[Change], unchanged: int, recorded: list[tuple[Row, Row]], shared: bool, moved: bool
) -> Iterator[str]:
    counts = {kind: sum(change.kind == kind for change in changes) for kind in KINDS}
    listed = [f"{number:,} {kind}" for kind, number in counts.items() if number or kind in ("worse", "better")]
    yield f"Against the baseline: {', '.join(listed)}, {unchanged:,} unchanged."
    if not shared:
        yield "The two have no cell in common, so no result was compared."
    if other := sum(a.record["fingerprint"] != b.record["fingerprint"] for a, b in recorded if a.record and b.record):
        yield f"The weights, prompts or files are not the same in {count(other, 'cell')}."
    if not moved:
        yield "Provenance is the same."


def result(row: Row | None) -> str:
    """A live row in a few words."""
    if row is None:
        return "-"
    where = "" if row.first_difference is None else f" at {row.first_difference}"
    parts = [
        row.verdict + (" (weak)" if is_weak(row) else "") + (" (conflicting)" if row.conflict else ""),
        tokens_differ(row) and f"differs{where}",
        row.stage and f"stage {row.stage}",
        row.cause and f"cause {row.cause}",
    ]
    return ", ".join(part for part in parts if part)
