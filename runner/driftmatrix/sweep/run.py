"""A whole run: check, write the plan, launch the groups, and merge what they left. Imports no torch."""

import os
import shutil
import socket
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from driftmatrix.audit.text import count, visible
from driftmatrix.errors import InputError, describe
from driftmatrix.paths import local
from driftmatrix.plan.build import Plan
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import PROMPT_SETS
from driftmatrix.plan.route_options import ROUTE_KEYS
from driftmatrix.records import store
from driftmatrix.records.schemas import PLAN_VERSION
from driftmatrix.records.types import PlanFile, PlannedCell
from driftmatrix.sweep import folder, hardware
from driftmatrix.sweep.bar import showing_progress
from driftmatrix.sweep.groups import group_cells
from driftmatrix.sweep.job import Job
from driftmatrix.sweep.worker import Worker, WorkerLostError


@dataclass(frozen=True)
class Launcher:
    launch: Callable[[Path, Sequence[Path]], None]
    """Runs `run_job` on each job file, given the run's folder."""
    workers: int = 1
    in_process: bool = True
    scheduled: bool = False
    """Jobs run on machines that a scheduler picks."""


def say(message: str) -> None:
    tqdm.write(visible(message), file=sys.stderr)


def run_plan(plan: Plan, launcher: Launcher, finish: Callable[[Path], int]) -> int:
    """`finish` is called with the folder once there is an audit to show, however the run ended."""
    planned = folder.planned_cells(plan.cells)
    out = local(plan.settings.out) if plan.settings.out else folder.default_folder(plan.name, list(planned.values()))
    with folder.holding(out):
        cells = list(planned.values())
        finished = [cell for cell in plan.cells if folder.finished_record(out, planned[cell], plan.settings.gate)]
        again = Counter(
            folder.why_again(out, planned[cell], plan.settings.gate) for cell in planned.keys() - {*finished}
        )
        for why in filter(None, again):
            say(f"Running {count(again[why], 'finished cell')} again: {why}.")

        def plan_file() -> PlanFile:
            reused, gate = [planned[cell]["id"] for cell in finished], plan.settings.gate
            return {"schema_version": PLAN_VERSION, "name": plan.name, "gate": gate, "cells": cells, "reused": reused}

        try:
            # The plan is written at once, so that a kill during the checks leaves no audit that says too much.
            with folder.provisional(out, plan_file()):
                if changed := _unconfirmed(plan, out, {cell: planned[cell] for cell in finished}):
                    say(
                        f"Running {count(len(changed), 'finished cell')} again: the server or prompts may have changed."
                    )
                    finished = [cell for cell in finished if cell not in changed]
                    store.write_plan(out, plan_file())
                kept = set(finished)
                pending = [cell for cell in plan.cells if cell not in kept]
                loads = check_cells(plan, pending, launcher.scheduled) if pending else {}
            if not launcher.in_process:
                Worker.dismiss()
            if moved := folder.make_room(out, cells, [planned[cell] for cell in pending]):
                say(f"{moved} records of an earlier plan are kept in {out / 'set-aside'}.")
            if done := len(planned) - len(pending):
                say(f"Resuming {out}: {done} of {len(planned)} cells are finished, and are not run again.")
            if pending:
                _launch(
                    plan,
                    [[planned[c] for c in group] for group in group_cells(pending, launcher.workers, loads)],
                    out,
                    launcher,
                )
        finally:
            Worker.dismiss()
        return finish(out)


def _unconfirmed(plan: Plan, out: Path, finished: Mapping[Cell, PlannedCell]) -> set[Cell]:
    """The finished cells whose server, or the reading of whose prompt file, cannot be shown to be as it was."""
    finished = {
        cell: planned
        for cell, planned in finished.items()
        if ROUTE_KEYS[cell.route].changes_unseen or cell.reference.server or cell.prompts not in PROMPT_SETS
    }
    if not finished:
        return set()
    # A record may come from anyone, so the plan says which programs are run.
    records = [{**(folder.finished_record(out, one) or {}), "cell": one["cell"]} for one in finished.values()]
    try:
        worker = Worker.shared(hardware.environment(plan.settings.threads))
        same = worker.call("recall", records, timeout=max(plan.settings.timeout, 600))
    except WorkerLostError:
        return set(finished)
    return {cell for cell, unchanged in zip(finished, same, strict=True) if not unchanged}


def check_cells(plan: Plan, cells: list[Cell], scheduled: bool, fetches: bool = True) -> Mapping[Cell, Hashable]:
    """Raises InputError for what cannot be run. Returns what each cell's route loads. See `preflight`."""
    worker = Worker.shared(hardware.environment(plan.settings.threads))
    try:
        found: dict[Cell, Hashable] | InputError = worker.call(
            "check", cells, not scheduled, fetches, timeout=max(plan.settings.timeout, 600)
        )
    except WorkerLostError as loss:
        say(f"The checks before the run did not finish. {loss}")  # each cell will meet the cause and record it
        return {}
    if isinstance(found, InputError):
        raise found
    return found


def _launch(plan: Plan, groups: list[list[PlannedCell]], out: Path, launcher: Launcher) -> None:
    settings, jobs = plan.settings, out.resolve() / ".jobs"
    slots = 0 if launcher.scheduled else min(launcher.workers, len(groups))
    shared = (
        str(out.resolve()),
        str(Path.cwd()),
        settings.timeout,
        settings.reuse_mb,
        settings.gate != "noise",
        settings.threads,
        slots,
    )
    try:
        jobs.mkdir(exist_ok=True)
        for index, cells in enumerate(groups):
            Job(cells, *shared, socket.gethostname(), os.getpid()).save(jobs / f"{index}.json")
        with showing_progress(plan, out, jobs):
            launcher.launch(out, [jobs / f"{index}.json" for index in range(len(groups))])
    except KeyboardInterrupt:
        say("Interrupted. The same command resumes.")
    except store.StoreError as error:
        say(f"driftmatrix: {error}")
    except Exception as error:
        say(f"A job failed, so some cells may be missing; the same command resumes. {describe(error)}")
    finally:
        shutil.rmtree(jobs, ignore_errors=True)
