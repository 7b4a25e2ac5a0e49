"""The search for a cause in logprobs alone, on a real llama-server: healthy, and started with a fault.

    python -m benchmarks.projection [NAME ...] [--cells 8] [--prompts plain]

For a healthy server, every fault that can hide under the bounds is tried on every request, whatever its ratio. The
largest factor by which one cuts the error sets `PROJECTION`. Each cell is also audited as a user's would be.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.false_alarms import SMALL
from driftmatrix.check.cell import check_cell
from driftmatrix.checkpoint.locate import locate
from driftmatrix.explain.causes.projection import Projection
from driftmatrix.plan.cell import Cell
from driftmatrix.routes import make_route
from driftmatrix.session import Session
from driftmatrix.wording import words
from tests.llama_server import serving

HEALTHY = {"f16": ("f16", []), "bf16": ("bf16", []), "q8_0": ("q8_0", [])}
FAULTY = {
    "base-80000": ("f16", ["--rope-freq-base", 80000]),
    "base-10000": ("f16", ["--rope-freq-base", 10000]),
    "scaling-1.05": ("f16", ["--rope-scaling", "linear", "--rope-scale", 1.05]),
    "scaling-4": ("f16", ["--rope-scaling", "linear", "--rope-scale", 4]),
    "epsilon-0.001": ("f16", ["--override-kv", "llama.attention.layer_norm_rms_epsilon=float:0.001"]),
    "kv-q4_0": ("f16", ["--cache-type-k", "q4_0", "--cache-type-v", "q4_0", "--flash-attn", "on"]),
    "weights-q4_0": ("q4_0", []),
}


def measure(name, url, cells, prompts, session):
    rng, outcomes, falls, seconds = random.Random(name), Counter(), [], Counter()
    for _ in range(cells):
        keys = {"input": rng.choice([16, 32, 64, 96]), "output": rng.choice([16, 24, 32]), "requests": 24}
        route = make_route(
            Cell(SMALL).but(server="llamacpp", server_url=url, prompts=prompts, probes=(), **keys), session
        )
        cases, marks = [], [time.perf_counter()]

        def watch(case, cases=cases, marks=marks):
            cases.append(case)
            marks.append(time.perf_counter())

        result = check_cell(route, rng.sample(route.requests(), 3), watch)
        seconds.update(verdict=marks[-1] - marks[0] - result.live_seconds, search=time.perf_counter() - marks[-1])
        outcomes[result.leader.verdict, result.cause] += 1
        print(f"  {keys['input']} + {keys['output']}: {words(*result.said)}", flush=True)
        for projection in map(Projection, cases if name in HEALTHY else ()):
            falls.append(max((projection.fall(fault), words(fault.found)) for fault in projection.faults(gross=False)))
    return dict(outcomes), max(falls, default=None), f"search / verdict: {seconds['search'] / seconds['verdict']:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*HEALTHY, *FAULTY])
    parser.add_argument("--cells", type=int, default=8)
    parser.add_argument("--prompts", default="plain")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        session = Session.of(locate(SMALL), Path(folder), 512)
        for name in given.names:
            kind, flags = (HEALTHY | FAULTY)[name]
            with serving(kind, flags=flags) as url:
                print(name, *measure(name, url, given.cells, given.prompts, session), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
