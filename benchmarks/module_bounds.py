"""The largest ratios of single modules in healthy runs, which set the two bounds for modules.

    python -m benchmarks.module_bounds [NAME ...] [--requests 3]

Each request is judged with all of its activations, and again with only each layer's output. The prompts are `plain`.
"""

import argparse
import random
import re
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from benchmarks.false_alarms import PYTHIA, SMALL
from driftmatrix.checkpoint.locate import locate
from driftmatrix.explain.case import Case
from driftmatrix.explain.operators import inspect, stock_floors
from driftmatrix.plan.cell import Cell
from driftmatrix.reference.judging import judge_against
from driftmatrix.routes import make_route
from driftmatrix.session import Session

RUNS = {
    "eager": (SMALL, "bf16", {"prefill.attention": "eager"}),
    "graph": (SMALL, "bf16", {"prefill": "graph"}),
    "fp32-rounded": (SMALL, "bf16", {"engine": "examples/engine.py:Engine"}),
    "mlx-bf16": (SMALL, "bf16", {"engine": "examples/mlx_engine.py:Engine"}),
    "generate_batch": (SMALL, "bf16", {"engine": "examples/generate_batch_engine.py:Engine"}),
    "pythia-eager": (PYTHIA, "bf16", {"prefill.attention": "eager"}),
    "numpy-fp32": (SMALL, "fp32", {"engine": "examples/engine.py:Engine"}),
    "mlx-fp32": (SMALL, "fp32", {"engine": "examples/mlx_engine.py:Engine"}),
}


def inspections(name, requests, folder):
    (model, precision, keys), rng = RUNS[name], random.Random(name)
    session = Session.of(locate(model), folder, 256)
    plain = Cell(model).but(precision=precision, output=8, requests=24, **{"prefill.precision": precision}, **keys)
    for _ in range(requests):
        route = make_route(plain.but(input=rng.choice([2, 5, 17, 24, 40, 64]), width=rng.choice([16, 48])), session)
        request, reference = rng.choice(route.requests()), session.reference(route.cell)
        trace = route.observed(request)
        every = {k: x.bfloat16() if name == "fp32-rounded" else x for k, x in trace.activations.items()}
        judgement = judge_against(reference, request, trace, stepwise=False)
        for shown in (every, {k: x for k, x in every.items() if re.fullmatch(r"(.*layers\.|out)\d+", k)}):
            live = replace(trace, activations=shown)
            found = inspect(
                case := Case(route, reference, request, [request], live, judgement, live, {}), explain=False
            )
            for runner in list(stock_floors(case, found.readings.bench.numerics, None))[1:]:
                found.readings.reconsider(list(found.readings.by_site), runner)  # as is done for a site over a bound
            yield found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--requests", type=int, default=3)
    given = parser.parse_args()
    print("| run | requests | convictions | at the median token | at any token |")
    for name in given.names:
        largest, convictions = defaultdict(lambda: (0.0, "")), 0
        with tempfile.TemporaryDirectory() as folder:
            for inspection in inspections(name, given.requests, Path(folder)):
                convictions += bool(inspection.faults)
                for site, reading in inspection.readings.by_site.items():
                    for kind, ratio in enumerate((reading.least_typical, float(reading.peaks.max()))):
                        largest[kind] = max(largest[kind], (ratio, site.name))
        ratios = (f"{largest[key][0]:.1f} ({largest[key][1]})" for key in sorted(largest))
        print("|", " | ".join(map(str, (name, given.requests, convictions, *ratios))), "|", flush=True)


if __name__ == "__main__":
    main()
