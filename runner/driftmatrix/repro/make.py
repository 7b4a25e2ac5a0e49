"""From a recorded cell to its reproducer: shrunk where the route can run again, and as recorded where it cannot."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from driftmatrix.chat import Chat
from driftmatrix.errors import InputError
from driftmatrix.judge.bounds import ENOUGH
from driftmatrix.picture import read_pictures
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import PROMPT_SETS
from driftmatrix.plan.shell import rerun_command
from driftmatrix.records.types import Record, RequestRecord
from driftmatrix.repro.folder import Reproducer, worst_request
from driftmatrix.repro.module import ModuleCase, module_case
from driftmatrix.repro.rerun import Rerunner, Run, symptom, with_workload
from driftmatrix.repro.shrink import Prompt, Shrinker, Uncut, Workload
from driftmatrix.secret import scrubbed
from driftmatrix.session import Session
from driftmatrix.verdict import Gate

Tell = Callable[[str], None]

_BY_A_PROBE = ("rerun_drifts", "front_end")
"""Kinds of statement that say that a probe found the drift."""


def prompts_in(record: Record) -> tuple[Prompt, ...]:
    """The prompts of a record; none where its requests were made by a workload, or for a chat-only server."""
    cell = Cell.of(record["cell"])
    made = cell.workload != "single" or (cell.server.name == "openai" and cell.prompts in PROMPT_SETS)
    is_shown = any(request.get("pictures") for request in record["requests"])
    return () if made and not is_shown else tuple(map(_prompt, record["requests"]))


def _prompt(request: RequestRecord) -> Prompt:
    ids, chat = tuple(request["prompt_ids"]), request.get("chat")
    urls = [one["data"] for one in request.get("pictures", ())]
    if None in urls:
        raise InputError("the cell passed, so its record holds only small copies of the pictures.")
    if chat:
        entry = Chat.of(chat["messages"], chat["tools"], chat["options"], read_pictures(urls, Path())).body()
        return Uncut(ids, json.dumps(entry))
    return Uncut(ids, json.dumps({"input_ids": ids, "images": urls})) if urls else ids


def as_recorded(record: Record, cell: Cell, again: Run | None, tell: Tell) -> Reproducer:
    """`again` is its file judged once more, for the tensors of the faulty module."""
    request, module = worst_request(record), _module(again, tell) if again else None
    workload = request and Workload((_prompt(request),), 1, 1, request["live"]["asked"])
    why = "A recording cannot be run again" if cell.file else "The self-test planted this fault"
    why = "The object was in another process" if cell.engine.is_held else why
    return Reproducer(
        record, cell, record["rerun"], workload, workload, 0, f"{why}, so it was not shrunk.", False, module
    )


def shrunk(
    record: Record, cell: Cell, prompts: tuple[Prompt, ...], session: Session, reruns: int, gate: Gate, tell: Tell
) -> Reproducer:
    """`cell.prompts` is where the reproducer's prompts will be. Probes run only if one of them found the drift."""
    original = Workload(prompts, cell.concurrency, cell.batch, cell.output)
    request = worst_request(record)
    by_probe = request is not None and any(said["kind"] in _BY_A_PROBE for said in request["statements"])
    found_by = tuple(probe["probe"] for probe in record["probes"] if by_probe and probe["verdict"] == "drift")
    cell = cell.but(probes=found_by, keep_kv=False, keep_traces=False)
    rerunner = Rerunner(cell, session, tell, reruns)
    shrinker = Shrinker(original, rerunner.fails, reruns - 1, [size for size in (cell.width, cell.block_size) if size])
    # An earlier release may have named less, so the first rerun need only have the verdict.
    same = slice(1 if record["verdict"] == "drift" else None)
    if reruns and rerunner.fails(original, lambda now: symptom(now)[same] == symptom(record)[same]):
        assert rerunner.kept
        first, request = rerunner.kept.record, worst_request(rerunner.kept.record)
        worst = first["requests"].index(request) * len(prompts) // len(first["requests"]) if request else 0
        differs = first["first_difference"]
        shrinker.shrink(worst, least := _least_output(first, cell), [] if differs is None else [differs + 1])
        note = f"This is the smallest workload that failed the same way in {rerunner.runs} reruns."
        note += " With fewer output tokens, a mended route might have too little evidence to pass." * (
            shrinker.smallest.output == least > 1
        )
        note += " More reruns (reruns=) may find a smaller one." * shrinker.exhausted
    else:
        note = "It did not fail the same way when it was run again" if reruns else "It was not run again"
        note += ", so this is the cell as it was recorded."
    final = with_workload(cell, shrinker.smallest, cell.prompts)
    command = scrubbed(rerun_command(final)) + f" gate={gate}" * (gate != "noise" and record["verdict"] != "drift")
    found = Reproducer(record, final, command, original, shrinker.smallest, rerunner.runs, note, True)
    return replace(found, record=kept.record, module=_module(kept, tell)) if (kept := rerunner.kept) else found


def _least_output(record: Record, cell: Cell) -> int:
    """The reproducer has to prove the fix too, and without a cache a pass needs some positions."""
    if cell.temperature and record["weak"]:
        return cell.output
    if "kv" in record["evidence"] or record["weak"] or record["verdict"] == "error":
        return 1
    return ENOUGH // 2 if "logits" in record["evidence"] else ENOUGH


def _module(run: Run, tell: Tell) -> ModuleCase | None:
    """The faulty module, if it can be tested alone. A whole list of layers, or the model itself, cannot."""
    for fault in run.inspection.faults if run.inspection else ():
        assert run.inspection
        layout = run.inspection.readings.bench.layout
        if fault.path in layout.by_name and not f"{layout.stack}.".startswith(f"{fault.path}."):
            try:
                return module_case(run.inspection, fault)
            except Exception as error:
                tell(f"{fault.path} could not be run on its own ({type(error).__name__}: {error}), so it has no test.")
    return None
