"""Draws healthy and faulty runs that show their activations, and audits each as any cell is."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from tqdm import tqdm

from driftmatrix.plan.cell import Cell
from driftmatrix.records.types import RequestRecord
from driftmatrix.selftest.operators.faults import ModuleFault, draw
from driftmatrix.selftest.operators.showing import WAYS, ShowingRoute
from driftmatrix.selftest.operators.size import size_of
from driftmatrix.selftest.planted import Fault
from driftmatrix.selftest.running import audited, write_plan
from driftmatrix.selftest.trials import Trial, has_dense_graph, shuffled_prompts
from driftmatrix.session import Session
from driftmatrix.verdict import Verdict

_HEALTHY: dict[str, dict[str, Any]] = {
    "pieces": {"padding": "none"},
    "left padding": {"padding": "left"},
    "right padding": {"padding": "right"},
    "eager attention": {"prefill.attention": "eager"},
    "an FP32 producer": {"prefill.precision": "fp32"},
    "sums in another order": {"prefill.matmul": "widened"},
    "the graph": {"prefill": "graph"},
}


@dataclass(frozen=True)
class Outcome:
    fault: ModuleFault | None
    way: str
    label: str
    record: RequestRecord
    end_to_end: Verdict
    """The verdict on the cache and the logits alone."""
    size: float = 0.0
    """The fault's effect over its module's rounding."""


@dataclass(frozen=True)
class _Run:
    trial: Trial
    way: str
    fault: ModuleFault | None = None
    rows: slice | None = None


def run_operator_trials(
    cell: Cell, session: Session, healthy: int, faults: int, seed: int, command: str, only: int | None = None
) -> Iterator[Outcome]:
    runs = _design(cell, session, healthy, faults, random.Random(seed))
    planned = write_plan([run.trial for run in runs], session.out, only)
    for number, cell_planned in tqdm(planned.items(), desc="selftest", unit="run", smoothing=0):
        trial = (run := runs[number]).trial
        route = ShowingRoute(trial.cell, session, trial.fault, run.way)
        ((record, case),) = audited(cell_planned, route, trial.requests, f"{command} run={number + 1}")
        size = 0.0
        if run.fault:
            model = session.weights.reference(cell.precision, cell.reference_device).twin()
            size = size_of(
                run.fault, model, [*case.request.ids, *(case.live.tokens or ())[:-1]], run.rows or slice(None)
            )
        yield Outcome(run.fault, run.way, trial.fault.label, record, case.judgement.verdict, size)


def _design(cell: Cell, session: Session, healthy: int, faults: int, rng: random.Random) -> list[_Run]:
    prompts, runs = shuffled_prompts(cell, session, rng), []
    model = session.weights.reference(cell.precision, cell.reference_device).module
    plain = cell.but(requests=1, activations=True, width=None, padding="none")
    for fault in islice(filter(None, (draw(rng, model, turn) for turn in count())), faults):
        request, way = rng.choice(prompts), rng.choice(list(WAYS))
        where = "prefill" if fault.kind == "one token" else rng.choice(["both"] * 4 + ["prefill", "decode"])

        def edit(module: Any, fault: ModuleFault = fault) -> None:
            for path in fault.paths:
                fault.harm(module.get_submodule(path))

        label = f"{fault.label}{'' if where == 'both' else f', in the {where} only'}; shown: {way}"
        planted = Fault(
            label, producer=None if where == "decode" else edit, decoder=None if where == "prefill" else edit
        )
        rows = {"prefill": slice(len(request.ids)), "decode": slice(len(request.ids), None)}.get(where, slice(None))
        runs.append(_Run(Trial(fault.kind, planted, plain, [request]), way, fault, rows))
    variations = [name for name in _HEALTHY if name != "the graph" or has_dense_graph(session)]
    for turn in range(healthy):
        request, name = rng.choice(prompts), variations[turn % len(variations)]
        way = "every module" if name == "the graph" else rng.choice(list(WAYS))  # the graph has its own names
        shaped = plain.but(
            width=rng.randint(len(request.ids) // 4, 2 * len(request.ids) // (2 if name == "pieces" else 1))
        )
        runs.append(
            _Run(Trial(None, Fault(f"healthy: {name}; shown: {way}"), shaped.but(**_HEALTHY[name]), [request]), way)
        )
    return runs
