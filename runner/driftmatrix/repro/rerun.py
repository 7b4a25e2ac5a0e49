"""Runs a cell again on other workloads, and keeps the smallest run that fails as the recorded one did."""

import json
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from driftmatrix.checking.cell import check_cell
from driftmatrix.checking.record import to_record
from driftmatrix.errors import describe
from driftmatrix.explain.operators import Inspection
from driftmatrix.plan.cell import Cell, digest
from driftmatrix.records.blank import error_record
from driftmatrix.records.types import PlannedCell, Record
from driftmatrix.repro.shrink import Prompt, Uncut, Workload
from driftmatrix.routes import make_route
from driftmatrix.session import Session


@dataclass(frozen=True)
class Run:
    record: Record
    inspection: Inspection | None = None


def run_once(cell: Cell, session: Session) -> Run:
    planned: PlannedCell = {"id": digest(values := cell.values()), "fingerprint": "", "cell": values}
    inspected: dict[str, Inspection] = {}  # by precision, since a cell may be checked at two
    started = time.perf_counter()
    try:
        result = check_cell(
            make_route(cell, session),
            inspected=lambda case, found: inspected.update({case.cell.floor_precision: found}),
        )
        return Run(
            to_record(planned, result, session.tokenizer, time.perf_counter() - started),
            inspected.get(result.provenance["precision"]["floor"]),
        )
    except Exception as error:
        return Run(error_record(planned, describe(error)))


def symptom(record: Record) -> tuple[object, ...]:
    """What two runs must share to fail the same way. Sizes and places may differ."""
    if record["verdict"] == "error":
        return "error", re.sub(r"\d+|(?<=for )\S+:|(?<=answer to )\S+", "", record["finding"].partition("\n")[0])[:80]
    if record["verdict"] == "drift":
        return "drift", record["cause"], record["operator"]
    return record["verdict"], record["tokens_equal"]


def as_prompt_file(prompts: Sequence[Prompt]) -> str:
    lines = (json.dumps({"name": f"prompt-{n}", **_entry(one)}) for n, one in enumerate(prompts, 1))
    return "".join(f"{line}\n" for line in lines)


def _entry(prompt: Prompt) -> dict[str, object]:
    return dict(json.loads(prompt.entry)) if isinstance(prompt, Uncut) else {"input_ids": list(prompt)}


def with_workload(cell: Cell, workload: Workload, prompts: str) -> Cell:
    sizes = {"concurrency": workload.concurrency, "output": workload.output, "requests": len(workload.prompts)}
    return cell.but(prompts=prompts, input=None, **sizes, **{"batch": workload.batch} if cell.applies("batch") else {})


@dataclass
class Rerunner:
    cell: Cell
    session: Session
    tell: Callable[[str], None]
    most: int
    """Reruns that are allowed, for the progress lines."""
    runs: int = 0
    kept: Run | None = field(default=None, repr=False)

    def run(self, workload: Workload) -> Run:
        self.runs += 1
        path = self.session.out / f"prompts-{self.runs}.jsonl"
        path.write_text(as_prompt_file(workload.prompts))
        return run_once(with_workload(self.cell, workload, str(path)), self.session)

    def fails(self, workload: Workload, like: Callable[[Record], bool] | None = None) -> bool:
        """`like` says whether a record fails the same way; by default, as the last that was kept."""
        run = self.run(workload)
        same = like(run.record) if like else self.kept is not None and symptom(run.record) == symptom(self.kept.record)
        self.kept = run if same else self.kept
        verdict = run.record["verdict"]
        outcome = "fails the same way" if same else f"{verdict}{', of another kind' * (verdict == 'drift')}"
        self.tell(f"Rerun {self.runs} of at most {self.most}: {described(workload)}: {outcome}")
        if verdict == "error" and not same:
            self.tell(f"  {run.record['finding'].splitlines()[0]}")
        return same


def described(workload: Workload) -> str:
    lengths = [len(prompt) for prompt in workload.prompts]
    sizes = str(lengths[0]) if len(set(lengths)) == 1 else f"{min(lengths)} to {max(lengths)}"
    parts = [
        f"{len(lengths)} prompt{'s' * (len(lengths) > 1)} of {sizes} token{'s' * (max(lengths) > 1)}",
        f"{workload.output} output token{'s' * (workload.output > 1)}",
        *(f"{key} {getattr(workload, key)}" for key in ("concurrency", "batch") if getattr(workload, key) > 1),
    ]
    return ", ".join(parts)
