"""One row of the audit: a cell's live route, or one of its probes."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from driftmatrix.audit.packed import Packed, Unpacking
from driftmatrix.errors import InputError
from driftmatrix.paths import without_home
from driftmatrix.plan.cell import Cell, hidden_keys, route_of
from driftmatrix.plan.shell import repro_command, rerun_command
from driftmatrix.records.types import CellValues, ProbeRecord, Record, RequestRecord
from driftmatrix.verdict import Evidence, Gate, Stage, Verdict, fails_gate

LIVE = "live"

MISSING = "Missing: this cell never ran or did not finish. Run the same command again to resume."
STALE = (
    "Missing: the only record of this cell is from other weights, prompts or files than the plan's. "
    "Run the same command again to resume."
)


@dataclass(frozen=True)
class Row:
    """What one cell, or one probe of it, showed."""

    id: str
    """The cell's id, which its probes share."""
    cell: CellValues
    """Every axis under its config key. Empty for a damaged file that no plan describes."""
    probe: str
    """`live`, or the name of a probe."""
    verdict: Verdict
    finding: str
    """In plain words: for a probe its answer, and for an `error` the reason."""
    first_difference: int | None = None
    stage: Stage | None = None
    cause: str | None = None
    evidence: tuple[Evidence, ...] = ()
    conflict: str | None = None
    """Where records of this cell disagree, the folder that this one came from."""
    record: Record | None = field(default=cast(Any, Unpacking()), repr=False)
    """All that the cell left, or None where the record is missing or damaged. It is unpacked anew at each access."""
    reused: bool = False
    """The latest run into this folder did not run the cell, but took its record over from an earlier run."""
    missing: bool = False
    """The cell was planned, and has no record."""
    operator: str | None = None
    """The path in transformers of the smallest module that the evidence convicts."""
    suspects: tuple[str, ...] = ()
    """The paths that the evidence points to, the likeliest first. Only `operator` is a conviction."""
    folder: Path | None = field(default=None, compare=False)
    """The run's folder that holds the record."""

    @property
    def head(self) -> Record | None:
        """`record` without its requests and probes, which costs nothing to read."""
        packed: Packed | None = vars(self)["packed"]
        return packed.head if packed else None


def rows_of(packed: Packed, conflict: str | None = None, reused: bool = False, folder: Path | None = None) -> list[Row]:
    """A record's live row, then its probes' rows."""
    record = packed.head
    live = Row(
        record["id"],
        record["cell"],
        LIVE,
        record["verdict"],
        record["finding"],
        record["first_difference"],
        record["stage"],
        record["cause"],
        tuple(record["evidence"]),
        conflict,
        cast(Record, packed),
        reused,
        operator=record["operator"],
        suspects=tuple(record.get("suspects", ())),
        folder=folder,
    )
    probes = [
        Row(
            live.id,
            live.cell,
            probe["probe"],
            probe["verdict"],
            probe["answer"],
            probe["first_difference"],
            conflict=conflict,
            record=cast(Record, packed),
            reused=reused,
        )
        for probe in packed.probes()
    ]
    return [live, *probes]


def live_rows(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row.probe == LIVE]


def numbered(rows: Iterable[Row]) -> Iterator[tuple[int, Row, list[Row]]]:
    """Each live row with the number that every format gives it, and its probes' rows."""
    cells: list[tuple[Row, list[Row]]] = []
    for row in rows:
        if row.probe == LIVE:
            cells.append((row, []))
        else:
            cells[-1][1].append(row)
    return ((number, live, probes) for number, (live, probes) in enumerate(cells, 1))


def requests_of(row: Row) -> list[RequestRecord]:
    """The row's requests, without what only a cell's own page shows, such as the KV map."""
    packed: Packed | None = vars(row)["packed"]
    return packed.requests() if packed and row.probe == LIVE else []


def probes_of(row: Row) -> list[ProbeRecord]:
    packed: Packed | None = vars(row)["packed"]
    return packed.probes() if packed else []


def not_applied(row: Row) -> list[str]:
    """The keys that the cell's route cannot honour: as recorded, or for a cell that never ran, as planned."""
    if row.head:
        return row.head["not_applied"]
    return [key for key in hidden_keys(route_of(row.cell)) if key in row.cell]


def rerun_of(row: Row) -> str | None:
    """The command that runs just this cell, even if it never ran. A self-test's is known only from its record."""
    if row.head:
        return row.head["rerun"]
    with suppress(KeyError, TypeError, ValueError, InputError):  # the plan may be from another release, or edited
        return None if not row.cell or "planted" in row.cell else without_home(rerun_command(Cell.of(row.cell)))
    return None


def repro_of(row: Row, gate: Gate, absolute: bool = True) -> str | None:
    """The command that shrinks a failing cell and writes its reproducer. Unless `absolute`, it is to be run here."""
    if row.folder and fails(row, gate):
        with suppress(KeyError, TypeError, ValueError, InputError):
            folder = row.folder.absolute()
            if not absolute and folder.is_relative_to(Path.cwd()):
                folder = folder.relative_to(Path.cwd())
            return without_home(repro_command(Cell.of(row.cell), str(folder), row.id, gate))
    return None


def leader_of(row: Row) -> int | None:
    """The index of the request that set the verdict. A record of the first format does not say."""
    return row.head["leader"] if row.head and row.probe == LIVE else None


def shows_only_chosen(row: Row) -> bool:
    packed: Packed | None = vars(row)["packed"]
    return bool(packed and packed.only_chosen)


def is_weak(row: Row) -> bool:
    return row.probe == LIVE and row.head is not None and row.head["weak"]


def tokens_differ(row: Row) -> bool:
    return row.probe == LIVE and row.head is not None and row.head["tokens_equal"] is False


def fails(row: Row, gate: Gate) -> bool:
    """Whether the row is known to break the gate. A probe counts only through its cell's verdict."""
    return row.probe == LIVE and fails_gate(gate, row.verdict, tokens_differ(row))


def passes(row: Row, gate: Gate) -> bool:
    return row.verdict in ("noise", "exact") and not fails(row, gate)
