"""Draws healthy and faulty runs that show their activations."""

import random
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from driftmatrix.plan.cell import Cell
from driftmatrix.selftest.operators.faults import ModuleFault, draw
from driftmatrix.selftest.operators.showing import WAYS, ShowingRoute
from driftmatrix.selftest.planted import Fault
from driftmatrix.selftest.trials import Trial, has_dense_graph, shuffled_prompts
from driftmatrix.session import Session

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
class ModuleTrial(Trial):
    way: str
    """How live shows its activations: a key of `WAYS`."""
    module_fault: ModuleFault | None = None
    rows: slice | None = None
    """The tokens that the fault acts on."""

    def route(self, session: Session) -> ShowingRoute:
        return ShowingRoute(self.cell, session, self.fault, self.way)


def module_trials(cell: Cell, session: Session, healthy: int, faults: int, seed: int) -> list[ModuleTrial]:
    rng = random.Random(seed)
    prompts, trials = shuffled_prompts(cell, session, rng), []
    model = session.weights.reference(cell.precision, cell.reference_device).module
    plain = cell.but(requests=1, activations="auto", width=None, padding="none")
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
        trials.append(ModuleTrial(fault.kind, planted, plain, [request], way, fault, rows))
    variations = [name for name in _HEALTHY if name != "the graph" or has_dense_graph(session)]
    for turn in range(healthy):
        request, name = rng.choice(prompts), variations[turn % len(variations)]
        way = "every module" if name == "the graph" else rng.choice(list(WAYS))  # the graph has its own names
        shaped = plain.but(
            activations=True,  # or a run that is bit-equal to the reference would not be asked for them
            width=rng.randint(len(request.ids) // 4, 2 * len(request.ids) // (2 if name == "pieces" else 1)),
        )
        no_fault = Fault(f"healthy: {name}; shown: {way}")
        trials.append(ModuleTrial(None, no_fault, shaped.but(**_HEALTHY[name]), [request], way))
    return trials
