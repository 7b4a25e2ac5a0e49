"""What every record starts with, and the record of a cell that compared nothing."""

from datetime import UTC, datetime

from driftmatrix.plan.cell import Cell
from driftmatrix.plan.shell import rerun_command
from driftmatrix.records.provenance import this_machine
from driftmatrix.records.schemas import RECORD_VERSION
from driftmatrix.records.types import Heading, PlannedCell, Record
from driftmatrix.secret import scrubbed


def heading(planned: PlannedCell) -> Heading:
    return {
        "schema_version": RECORD_VERSION,
        "id": planned["id"],
        "fingerprint": planned["fingerprint"],
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "cell": planned["cell"],
        "rerun": scrubbed(rerun_command(Cell.of(planned["cell"]))),
    }


def error_record(planned: PlannedCell, reason: str, seconds: float = 0.0) -> Record:
    return {
        **heading(planned),
        "not_applied": list(Cell.of(planned["cell"]).hidden),
        "verdict": "error",
        "finding": scrubbed(reason),
        "brief": scrubbed(reason),
        "leader": None,
        "evidence": [],
        "weak": False,
        "first_difference": None,
        "tokens_equal": None,
        "stage": None,
        "other_stages": [],
        "cause": None,
        "operator": None,
        "suspects": [],
        "batch": None,
        "saw_pictures": None,
        "judged": None,
        "sharpness": None,
        "edges": [],
        "requests_read": 0,
        "requests": [],
        "probes": [],
        "provenance": this_machine(),
        "seconds": {"total": seconds, "live": 0.0},
        "extensions": {},
    }
