"""Merges the records of one or many folders into the audit."""

import hashlib
import html
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from driftmatrix.audit.findings import finding_text
from driftmatrix.audit.folder import Folder, read_folder
from driftmatrix.audit.packed import Packed
from driftmatrix.audit.row import LIVE, MISSING, STALE, Row, fails, live_rows, rows_of, tokens_differ
from driftmatrix.audit.summary import summarise
from driftmatrix.audit.text import visible
from driftmatrix.errors import InputError, suggest
from driftmatrix.paths import without_home
from driftmatrix.records.store import Damaged
from driftmatrix.records.types import CellValues, PlannedCell
from driftmatrix.verdict import GATES, HOLDS, Gate, Verdict, exit_code, worst

__all__ = ["Audit", "Row", "load_audit"]


@dataclass(frozen=True, repr=False)
class Audit:
    """All records merged. It is true only if the gate holds, so that `assert audit` can fail."""

    name: str
    """The matrix's name; those of several, joined."""
    gate: Gate
    exit_code: int
    """0: the gate holds. 1: it does not. 3: it could not be checked."""
    summary: str
    """What was found, in plain words: one statement a line, the gate's first."""
    rows: tuple[Row, ...]
    """Failures first, and otherwise in the plan's order; each cell's probes follow its live row."""
    earlier_failures: tuple[Row, ...]
    """Failed attempts that a later run replaced. They set no exit code."""
    folders: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def passed(self) -> bool:
        return self.exit_code == HOLDS

    @property
    def verdict(self) -> Verdict:
        """This and the next three are those of the worst cell."""
        return worst(row.verdict for row in live_rows(self.rows))

    @property
    def finding(self) -> str:
        return next((row.finding for row in self.rows), self.summary)

    @property
    def cause(self) -> str | None:
        return next((row.cause for row in self.rows), None)

    @property
    def operator(self) -> str | None:
        return next((row.operator for row in self.rows), None)

    @property
    def page(self) -> Path | None:
        """The audit.html that the run left. Several runs that are merged have none."""
        pages = [folder.resolve() / "audit.html" for folder in self.folders]
        return pages[0] if len(pages) == 1 and pages[0].is_file() else None

    @property
    def report(self) -> str:
        """The verdict, the worst finding and the page's path, as the message of an assert."""
        worst = [finding_text(row, brief=True) for row in self.rows[:1]]
        page = [f"The evidence is in {self.page}"] * bool(self.page)
        return visible("\n".join([self.summary.splitlines()[0], *worst, *page]))

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """pytest shows only the two ends of a long one, so the finding comes first and the path last."""
        headline, _, rest = self.report.partition("\n")
        return f"{headline.partition(':')[0]}: {rest}"

    def _repr_html_(self) -> str:
        """For a notebook: the page, in a frame that keeps its script and its style to itself."""
        from driftmatrix.audit.to_html import pieces

        # Without a base of its own, a link within the page would load the notebook into the frame.
        page = html.escape("".join(pieces(self)).replace("<head>", '<head><base href="about:srcdoc">', 1))
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:640px;border:0" srcdoc="{page}"></iframe>'


def load_audit(folders: Sequence[Path], gate: Gate | None = None) -> Audit:
    """The audit of the runs in `folders`, under `gate` or else the strictest gate that any of them planned."""
    if gate is not None and gate not in GATES:
        raise InputError(f"gate={gate} is not a gate. {suggest(str(gate), GATES)}")
    if not folders:
        raise InputError("no folder to audit. Give the `out` folder of at least one run.")
    runs = [read_folder(path) for path in {Path(path).resolve(): Path(path) for path in folders}.values()]
    plans = [run.plan for run in runs if isinstance(run.plan, dict)]
    chosen = gate or max((plan["gate"] for plan in plans), key=GATES.index, default=GATES[0])
    planned = {cell["id"]: cell for plan in plans for cell in plan["cells"]}

    cells = sorted(_cells(runs, planned), key=lambda rows: min(_urgency(row, chosen) for row in live_rows(rows)))
    rows = tuple(row for rows in cells for row in rows)
    earlier = _earlier_failures(runs, planned, chosen)
    code = exit_code(chosen, ((row.verdict, tokens_differ(row)) for row in live_rows(rows)))
    name = ", ".join(dict.fromkeys(plan["name"] for plan in plans))
    return Audit(
        name, chosen, code, summarise(rows, chosen, code, len(earlier)), rows, earlier, tuple(run.path for run in runs)
    )


def _cells(runs: list[Folder], planned: dict[str, PlannedCell]) -> list[list[Row]]:
    """The rows of each cell, in the plans' order, then those of cells that no plan lists."""
    found: defaultdict[str, dict[object, tuple[Packed, Folder]]] = defaultdict(dict)
    damaged: defaultdict[str, list[Row]] = defaultdict(list)
    stale: set[str] = set()
    for run in runs:
        wanted = {cell["id"]: cell["fingerprint"] for cell in run.plan["cells"]} if isinstance(run.plan, dict) else {}
        for item in [run.plan, *run.records] if isinstance(run.plan, Damaged) else run.records:
            if isinstance(item, Damaged):
                row = _damaged(item, run, planned, several=len(runs) > 1)
                damaged[row.id].append(row)
            elif wanted.get(item.head["id"], item.head["fingerprint"]) != item.head["fingerprint"]:
                stale.add(item.head["id"])
            else:
                found[item.head["id"]].setdefault(_outcome(item), (item, run))

    cells = []
    for cell_id in dict.fromkeys([*planned, *found, *damaged]):
        versions = found[cell_id].values()
        rows = damaged[cell_id] + [
            row
            for record, run in versions
            for row in rows_of(record, run.label if len(versions) > 1 else None, cell_id in run.reused, run.path)
        ]
        reason = STALE if cell_id in stale else MISSING
        cells.append(rows or [Row(cell_id, planned[cell_id]["cell"], LIVE, "error", reason, missing=True)])
    return cells


def _outcome(packed: Packed) -> object:
    """What two records of one cell must share to count as one. Timings and machines may differ."""
    outputs = tuple(
        (tuple(output["ids"]), output["text"])
        for request in packed.requests()
        for output in (request["live"], request["reference"])
    )
    record, digest = packed.head, hashlib.sha256(ascii(outputs).encode()).digest()
    return record["verdict"], record["first_difference"], record["tokens_equal"], record["fingerprint"], digest


def _damaged(file: Damaged, run: Folder, planned: dict[str, PlannedCell], *, several: bool) -> Row:
    cell_id = file.path.stem.split(".")[0] if file.path.parent.name == "history" else file.path.stem
    cell: CellValues = planned[cell_id]["cell"] if cell_id in planned else {}
    name = file.path if several else file.path.relative_to(run.path)
    loss = " Without it, missing cells cannot be seen." if file is run.plan else ""
    return Row(cell_id, cell, LIVE, "error", without_home(f"Damaged file {name}: {file.reason.rstrip('.')}.{loss}"))


def _earlier_failures(runs: list[Folder], planned: dict[str, PlannedCell], gate: Gate) -> tuple[Row, ...]:
    failures: dict[object, Row] = {}
    for run in runs:
        for attempt, item in enumerate(run.history):
            row = _damaged(item, run, planned, several=False) if isinstance(item, Damaged) else rows_of(item)[0]
            if row.verdict == "error" or fails(row, gate):
                failures[attempt, row.id, row.finding, row.head and row.head["finished"]] = row
    return tuple(failures.values())


def _urgency(row: Row, gate: Gate) -> int:
    if fails(row, gate):
        return 0 if row.verdict == "drift" else 1
    return {"error": 2, "inconclusive": 3}.get(row.verdict, 4)
