"""One launcher job: a group of cells, each run in the worker and written as a record. Imports no torch."""

import json
import os
import socket
import threading
import time
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from driftmatrix.plan.cell import Cell
from driftmatrix.records.blank import error_record
from driftmatrix.records.store import write_record, write_text
from driftmatrix.records.types import PlannedCell
from driftmatrix.sweep import hardware
from driftmatrix.sweep.worker import Worker, WorkerLostError

SILENCE = 300
"""Seconds without a heartbeat after which a job on another machine takes the run for dead. It is long because
network file systems cache file times."""


@dataclass(frozen=True)
class Job:
    cells: list[PlannedCell]
    out: str
    cwd: str
    timeout: float
    reuse_mb: int
    tokens_count: bool
    threads: int | None
    slots: int
    """Jobs that share one machine at a time; 0 where a scheduler gives each its own resources."""
    host: str
    pid: int
    """The process id of the run that launched the job."""

    def save(self, path: Path) -> None:
        write_text(path, json.dumps(asdict(self)))


def run_job(path: Path) -> None:
    job = Job(**json.loads(path.read_bytes()))
    os.chdir(job.cwd)
    if (job.host, job.pid) != (socket.gethostname(), os.getpid()):
        threading.Thread(target=_die_with_run, args=(job, path.parent), daemon=True).start()
    cells = [Cell.of(planned["cell"]) for planned in job.cells]
    sources = [cell.prompt_source for cell in cells]
    last_uses = set({source: index for index, source in enumerate(sources)}.values())
    with hardware.free_slot(path.parent, job.slots) if job.slots > 1 else nullcontext(0) as slot:
        environment = hardware.environment(job.threads, slot, job.slots, max(map(_gpus_named, cells)))
        for index, planned in enumerate(job.cells):
            started = time.perf_counter()
            try:
                worker = Worker.shared(environment)
                record = worker.call(
                    "run", planned, job.out, job.reuse_mb, job.tokens_count, index in last_uses, timeout=job.timeout
                )
            except WorkerLostError as loss:
                record = error_record(planned, str(loss), time.perf_counter() - started)
            write_record(Path(job.out), record)


def _gpus_named(cell: Cell) -> int:
    """How many GPUs a worker must see for the cell's devices to exist."""
    devices = (cell.device, cell.prefill.device, cell.reference_device)
    return max((int(name.partition(":")[2]) + 1 for name in devices if name.startswith("cuda:")), default=1)


def _die_with_run(job: Job, folder: Path) -> None:
    """Ending this process closes the worker's lifeline, which ends the worker."""
    try:
        if job.host == socket.gethostname():
            run = psutil.Process(job.pid)
            while run.is_running() and run.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        else:
            seen = None
            while (beat := folder.stat().st_mtime_ns) != seen:
                seen = beat
                time.sleep(SILENCE)
    except (psutil.NoSuchProcess, FileNotFoundError):
        pass
    os._exit(3)
