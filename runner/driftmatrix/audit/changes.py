"""What changed between two audits."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal, get_args

from driftmatrix.audit.axes import axes_of, show
from driftmatrix.audit.coverage import provenances
from driftmatrix.audit.figures import error_of
from driftmatrix.audit.merge import Audit
from driftmatrix.audit.row import Row, is_weak, live_rows, requests_of, tokens_differ
from driftmatrix.audit.text import count, one_line
from driftmatrix.plan.cell import route_of
from driftmatrix.plan.route_options import OPTION_PREFIX
from driftmatrix.records.types import Value
from driftmatrix.verdict import VERDICTS

Kind = Literal["worse", "better", "changed", "only in new", "only in baseline"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_WHERE = (
    "server.url",
    "server.compare_url",
    "server.api_key_env",
    "reference.url",
    "engine",
    "engine.python",
    "prefill.command",
)
_HOW = (*_WHERE, "server.model", "model.revision", "file", "activations", "activation.map")
_OVERLOOKED = (_WHERE, _HOW, (*_HOW, OPTION_PREFIX))
"""Keys that say which build ran and not what it was asked, in the order in which they are overlooked."""


@dataclass(frozen=True)
class Change:
    kind: Kind
    label: str  # the cell, by the keys that vary in either audit
    old: Row | None
    new: Row | None


@dataclass(frozen=True)
class Pair:
    """A cell that both runs have, whether or not its result changed."""

    label: str
    errors: tuple[float | None, float | None]  # before and after, in times the floor
    is_compared: bool  # the two runs have the output of some prompt in common
    parts_at: int | None  # the first output token at which the two runs' own outputs differ


@dataclass(frozen=True)
class Changes:
    cells: tuple[Change, ...]  # in the order of KINDS
    unchanged: int
    pairs: tuple[Pair, ...]
    provenance: dict[str, tuple[list[str], list[str]]]  # each fact that changed: its old values, and its new
    differing: dict[str, tuple[list[str], list[str]]]  # the same for the keys in which matched cells differ
    summary: str  # one statement a line; the last is the new audit's gate


def compare(new: Audit, old: Audit) -> Changes:
    after = _by_cell(new)
    before = _paired(_by_cell(old), after)
    axes = axes_of([*after.values(), *(row for key, row in before.items() if key not in after)])
    rows = before | after
    changes = [
        Change(kind, axes.label(rows[key]) or f"cell {rows[key].id}", before.get(key), after.get(key))
        for key in after | before
        if (kind := _kind(before.get(key), after.get(key)))
    ]
    changes.sort(key=lambda change: KINDS.index(change.kind))
    shared = [(before[key], after[key]) for key in after if key in before]
    recorded = [(was, now) for was, now in shared if was.head and now.head]
    provenance = _provenance(*zip(*recorded, strict=True)) if recorded else _provenance(old.rows, new.rows)
    unchanged = len(rows) - len(changes)
    lines = [*_summary(changes, unchanged, recorded, bool(shared), bool(provenance)), new.summary.splitlines()[0]]
    differing = _differing(shared)
    lines[1:1] = [
        one_line(f"Matched although {key} differs: it was {' or '.join(was)}, and is now {' or '.join(now)}.")
        for key, (was, now) in differing.items()
    ]
    pairs = tuple(_pair(axes.label(now), was, now) for was, now in recorded)
    return Changes(tuple(changes), unchanged, pairs, provenance, differing, "\n".join(lines))


def _pair(label: str, old: Row, new: Row) -> Pair:
    """An output that is only longer has not parted, and a sampled one cannot be compared."""
    was, now = (
        {
            tuple(one["prompt_ids"]): one["live"]["ids"]
            for one in reversed(requests_of(row))
            if one["live"]["ids"] and not one["sampler"]
        }
        for row in (old, new)
    )
    both = [zip(was[prompt], now[prompt], strict=False) for prompt in was.keys() & now.keys()]
    parts = min((at for pairs in both for at, (one, other) in enumerate(pairs) if one != other), default=None)
    return Pair(label, (error_of(old), error_of(new)), bool(both), parts)


def _by_cell(audit: Audit) -> dict[str, Row]:
    """Each cell's live row. Where records of a cell conflict, the worst is taken."""
    cells: dict[str, Row] = {}
    for row in live_rows(audit.rows):
        key = json.dumps(row.cell or row.id, sort_keys=True)
        cells[key] = min(cells.get(key, row), row, key=_standing)
    return cells


def _paired(before: dict[str, Row], after: dict[str, Row]) -> dict[str, Row]:
    """`before`, with each cell that is another build of a cell in `after` moved under that cell's key.

    The partner that differs in the fewest keys wins, and a cell with two equally good partners gets neither.
    """
    for overlooked in _OVERLOOKED:
        groups: defaultdict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        for side, (own, other) in enumerate(((before, after), (after, before))):
            for key in (key for key in own if key not in other and own[key].cell):
                kept = {name: _kept(name, value, overlooked) for name, value in own[key].cell.items()}
                rest = {name: value for name, value in kept.items() if value is not None}
                groups[json.dumps([route_of(own[key].cell), rest], sort_keys=True)][side].append(key)
        renamed = {was[0]: now[0] for was, now in groups.values() if len(was) == len(now) == 1}
        before = {renamed.get(key, key): row for key, row in before.items()}
    return before


def _kept(key: str, value: Value, overlooked: tuple[str, ...]) -> Value:
    if key == "precision" and value == "auto":
        return "bf16"  # the default of the releases that did not find it
    if key == "reference.device" and value == "cpu":
        return None  # which now looks for a GPU first
    if key == "file" and key not in overlooked:
        return PurePath(str(value)).name
    return None if key in overlooked or (OPTION_PREFIX in overlooked and key.startswith(OPTION_PREFIX)) else value


def _differing(shared: list[tuple[Row, Row]]) -> dict[str, tuple[list[str], list[str]]]:
    found: dict[str, tuple[list[str], list[str]]] = {}
    for old, new in shared:
        for key in (key for key in new.cell | old.cell if old.cell.get(key) != new.cell.get(key)):
            for values, row in zip(found.setdefault(key, ([], [])), (old, new), strict=True):
                if (value := show(key, row.cell[key]) if key in row.cell else "not set") not in values:
                    values.append(value)
    return found


def _standing(row: Row) -> tuple[int, bool, int]:
    """A sort key that is higher for a better result: by verdict, then equal tokens, then a later first difference."""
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
    return "changed" if _blame(old) != _blame(new) else None


def _blame(row: Row) -> object:
    return row.stage, row.cause, row.operator, row.evidence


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
    if other := sum(a.head["fingerprint"] != b.head["fingerprint"] for a, b in recorded if a.head and b.head):
        yield f"The weights, prompts or files are not the same in {count(other, 'cell')}."
    if not moved:
        yield "Packages, devices and servers are the same."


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
        row.operator and f"operator {row.operator}",
    ]
    return ", ".join(part for part in parts if part)
