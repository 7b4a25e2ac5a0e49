"""The search for a cause in logprobs alone, on a real llama-server: healthy, and started with a fault.

    python -m benchmarks.projection [NAME ...] [--cells 8] [--prompts plain]

Two more healthy runs are of stock transformers with eager attention. For a healthy route, every fault that can
hide under the bounds is tried on every request, whatever its ratio. The largest factor by which one cuts the error
sets `PROJECTION`. Each cell is also audited as a user's would be.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from benchmarks.false_alarms import PYTHIA, SMALL
from driftmatrix.checking.cell import check_cell
from driftmatrix.checkpoint.locate import locate
from driftmatrix.explain.causes import CATALOGUE
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.evidence.output import Projection
from driftmatrix.explain.hypothesis import Family, fall_of
from driftmatrix.plan.cell import Cell
from driftmatrix.routes import make_route
from driftmatrix.routes.paged.route import PagedRoute
from driftmatrix.session import Session
from driftmatrix.trace import Trace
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
    "kv-q8_0": ("f16", ["--cache-type-k", "q8_0", "--cache-type-v", "q8_0", "--flash-attn", "on"]),
    "weights-q4_k_m": ("q4_k_m", []),
    "weights-q4_0": ("q4_0", []),
}


STOCK = {"eager": SMALL, "pythia-eager": PYTHIA}


class LogprobsOnly(PagedRoute):
    """The built-in route, showing what a server would."""

    def serve(self, requests):
        for request, trace in super().serve(requests):
            best = trace.logits.float().log_softmax(-1).topk(10)
            pairs = zip(best.indices.tolist(), best.values.tolist(), strict=True)
            yield request, Trace(trace.tokens, top=tuple(dict(zip(*pair, strict=True)) for pair in pairs))


def measure(name, make, cells, prompts):
    rng, outcomes, falls, seconds = random.Random(name), Counter(), [], Counter()
    for _ in range(cells):
        keys = {"input": rng.choice([16, 32, 64, 96]), "output": rng.choice([16, 24, 32]), "requests": 24}
        route = make(prompts=prompts, probes=(), **keys)
        cases, marks = [], [time.perf_counter()]

        def watch(case, cases=cases, marks=marks):
            cases.append(case)
            marks.append(time.perf_counter())

        result = check_cell(route, rng.sample(route.requests(), 3), watch)
        seconds.update(verdict=marks[-1] - marks[0] - result.live_seconds, search=time.perf_counter() - marks[-1])
        outcomes[result.leader.verdict, result.cause] += 1
        print(f"  {keys['input']} + {keys['output']}: {words(*result.said)}", flush=True)
        for case in () if name in FAULTY else cases:
            clues = Clues(case, Projection(case), Effort.SLIGHT)
            tried = (one for cause in CATALOGUE if cause.effort == Effort.SLIGHT for one in cause.hypotheses(clues))
            tried = (each for one in tried for each in (clues.fitted(one) if isinstance(one, Family) else [one]))
            falls.append(max((fall_of(one.change, clues.evidence), words(one.found)) for one in tried))
    return dict(outcomes), max(falls, default=None), f"search / verdict: {seconds['search'] / seconds['verdict']:.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*HEALTHY, *STOCK, *FAULTY])
    parser.add_argument("--cells", type=int, default=4)
    parser.add_argument("--prompts", default="plain")
    parser.add_argument("--precision", default="bf16", help="for the servers; or auto")
    given = parser.parse_args()
    for name in given.names:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            session = Session.of(locate(model := STOCK.get(name, SMALL)), Path(folder), 512)
            if name in STOCK:
                cell, route = (
                    Cell(model).but(width=24, **{"prefill.attention": "eager", "prefill.precision": "bf16"}),
                    LogprobsOnly,
                )
            else:
                kind, flags = (HEALTHY | FAULTY)[name]
                url = stack.enter_context(serving(kind, flags=flags))
                cell, route = (
                    Cell(model).but(server="llamacpp", precision=given.precision, **{"server.url": url}),
                    make_route,
                )

            def make(cell=cell, route=route, session=session, **keys):
                return route(cell.but(**keys), session)

            print(name, *measure(name, make, given.cells, given.prompts), sep=" | ", flush=True)


if __name__ == "__main__":
    main()
