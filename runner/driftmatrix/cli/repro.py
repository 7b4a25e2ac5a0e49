"""`driftmatrix repro`."""

import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from driftmatrix.audit.merge import Audit, load_audit
from driftmatrix.audit.row import Row, live_rows, passes
from driftmatrix.audit.text import visible
from driftmatrix.cli.invocation import Invocation, read_invocation
from driftmatrix.cli.output import show, tell
from driftmatrix.cli.planning import plan_alone
from driftmatrix.errors import InputError
from driftmatrix.paths import HELD, local, without_home
from driftmatrix.plan.cell import CELL_KEYS, Cell
from driftmatrix.plan.declare import Key
from driftmatrix.plan.keys import KEYS, read_choice
from driftmatrix.plan.kinds import whole
from driftmatrix.plan.matrix import Axes
from driftmatrix.plan.route_options import OPTION_PREFIX, EngineOptions
from driftmatrix.plan.shell import guarded_keys, literal
from driftmatrix.plan.weights import checkpoint_of
from driftmatrix.records.types import Record
from driftmatrix.repro.folder import PROMPTS, Reproducer, check_folder, write_reproducer
from driftmatrix.repro.make import as_recorded, prompts_in, shrunk
from driftmatrix.repro.rerun import as_prompt_file, run_once
from driftmatrix.routes import make_route
from driftmatrix.routes.engine.process import EngineProcess
from driftmatrix.session import Session
from driftmatrix.sweep.folder import default_folder
from driftmatrix.verdict import HOLDS, Gate

_RERUNS = Key(whole(0, 10_000), 24, "the most times that live is run again")
_WORKLOAD = ("prompts", "input", "requests", "thinking")
"""Keys that a reproducer does not carry over, since the recorded token ids take their place."""
_USAGE = "Use: driftmatrix repro DIR [CELL] [key=value ...]"


def repro(words: Sequence[str]) -> int:
    keys = {name: spec for name, spec in KEYS.items() if name not in (*_WORKLOAD, "timeout", "workers")}
    invocation = read_invocation(words, keys | {"reruns": _RERUNS})
    if not 1 <= len(invocation.names) <= 2 or invocation.shows:
        raise InputError(f"repro takes a run's folder, and may take a cell's number. {_USAGE}")
    if several := [key for key, values in invocation.shell.items() if len(values) > 1]:
        raise InputError(f"{several[0]} has several values, and repro takes one.")
    given = dict(invocation.shell)
    reruns, gate, folder = (given.pop(key, [None])[0] for key in ("reruns", "gate", "out"))
    audit = load_audit([local(invocation.names[0])], gate)
    record = _chosen(audit, *invocation.names[1:])
    out = local(folder) if folder else default_folder("repro")
    check_folder(out)
    if threads := given.get("threads", [None])[0]:
        torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            given_again = replace(invocation, shell=given)
            found = _from_files(record, given_again, Path(scratch)) or _rerun(
                record, given_again, audit.gate, reruns, out, Path(scratch)
            )
        finally:
            EngineProcess.stop()
    write_reproducer(out, found)
    show(visible((out / "README.md").read_text(encoding="utf-8")))
    tell(f"The reproducer is in {out}.")
    return HOLDS


def _chosen(audit: Audit, name: str | None = None) -> Record:
    """The cell with this number in the audit's table, or this id; by default the first, which is the worst."""
    rows = live_rows(audit.rows)
    named: list[Row] = [row for number, row in enumerate(rows, 1) if name in (None, str(number))]
    named = named or [row for row in rows if name and len(name) >= 4 and row.id.startswith(name)]
    if not named:
        raise InputError(f"there is no cell {name}. Give a number from the audit's table, 1 to {len(rows)}, or an id.")
    if passes(row := named[0], audit.gate):
        which = f"cell {name} passes" if name else "every cell passes"
        raise InputError(
            f"{which} gate={audit.gate}, so there is nothing to reproduce. For other tokens, add gate=tokens."
        )
    if row.record is None:
        raise InputError(f"cell {name or 1} has no record to start from. {row.finding}")
    return row.record


def _from_files(record: Record, invocation: Invocation, scratch: Path) -> Reproducer | None:
    """For a live that cannot be run again. A model object's run keeps the trace in which its module was convicted."""
    recorded = Cell.of(record["cell"])
    if not (recorded.file or recorded.engine.is_held or "planted" in record["cell"]):
        return None
    cell = recorded.but(**{key: invocation.shell[key][0] for key in invocation.shell if key in CELL_KEYS})
    source = replace(cell, engine=EngineOptions()) if record["operator"] else None
    if source and cell.engine.is_held:
        kept = [name for request in record["requests"] if request["operators"] for name in request["trace_files"]]
        has_weights = not (cell.quant.source or str(cell.adapter).startswith(HELD))
        file = str(local(invocation.names[0]) / kept[-1]) if kept and has_weights else None
        source = replace(source, file=file, recorded=True).but(precision=record["provenance"]["precision"]["floor"])
    if recorded.file or (source and source.file):
        _guarded(replace(recorded, engine=EngineOptions()), invocation)
    is_there = source and source.file and local(source.file).exists()
    run = run_once(source, Session.of(checkpoint_of(source), scratch)) if source and is_there else None
    return as_recorded(record, cell, run, tell)


def _rerun(
    record: Record, invocation: Invocation, gate: Gate, reruns: int | None, out: Path, scratch: Path
) -> Reproducer:
    recorded = Cell.of(record["cell"])
    axes = _axes(recorded, invocation)
    if prompts := prompts_in(record):
        (scratch / PROMPTS).write_text(as_prompt_file(prompts))
        axes |= {"prompts": [str(scratch / PROMPTS)], "input": [None], "requests": [len(prompts)]}
    plan = plan_alone(replace(invocation, shell=axes), None)
    (cell,) = plan.cells
    session = Session.of(checkpoint_of(cell), scratch, plan.settings.reuse_mb)
    route = make_route(cell, session)
    route.check(here=True)
    prompts = prompts or tuple(request.ids for request in route.requests())
    cell = cell.but(prompts=without_home(str((out / PROMPTS).absolute())))
    return shrunk(record, cell, prompts, session, _RERUNS.default if reruns is None else reruns, gate, tell)


def _axes(recorded: Cell, invocation: Invocation) -> Axes:
    """The recorded cell's keys, and those that were given."""
    values, guarded = recorded.values(), _guarded(recorded, invocation)
    kept = (key for key in values if recorded.applies(key) and key not in guarded)
    return {
        key: [values[key] if key.startswith(OPTION_PREFIX) else read_choice(key, values[key])]
        for key in kept
        if key in CELL_KEYS or key.startswith(OPTION_PREFIX)
    } | invocation.shell


def _guarded(recorded: Cell, invocation: Invocation) -> list[str]:
    """The cell's guarded keys, once it is sure that they were given again."""
    values, guarded = recorded.values(), guarded_keys(recorded)
    if needed := [key for key in guarded if key not in invocation.shell and key != "engine.python"]:
        words = shlex.join(f"{key}={literal(values[key])}" for key in guarded if key not in invocation.shell)
        raise InputError(f"{needed[0]} is never taken from a record. If you trust it, give it again: add {words}")
    return guarded
