"""Measures the ratios of healthy routes, which is where the bounds in `judge/bounds.py` come from.

    python -m benchmarks.calibrate MODEL PRECISION REQUESTS [PRODUCER ...]

It uses the `plain` prompts only, which leaves `holdout` for measuring error rates.
"""

import random
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import get_args

from driftmatrix.checkpoint.locate import locate
from driftmatrix.judge.bounds import BOUNDS, RatioName
from driftmatrix.models.support import check_supported
from driftmatrix.plan.cell import Cell
from driftmatrix.prompts.requests import make_requests
from driftmatrix.reference.judging import judge_against
from driftmatrix.routes.paged.route import PagedRoute
from driftmatrix.session import Session

LENGTHS = (1, 2, 5, 17, 40, 64, 64, 100, 129, 200)


def healthy(cell, producers, rng):
    producer = rng.choice(producers)
    cell = cell.but(prefill=producer, width=rng.choice([32, 48, 64]), padding=rng.choice(["right", "left"]))
    if producer == "transformers":
        cell = cell.but(**{"prefill.attention": rng.choice([None, "eager", "eager"]), "batch": rng.choice([1, 2])})
    elif producer != "graph":
        cell = cell.but(width=64)
    return cell.but(concurrency=2, **{"prefill.precision": "fp32" if rng.random() < 0.15 else cell.precision})


def main(model, precision, count, *producers):
    rng, checkpoint = random.Random(0), locate(model)
    check_supported(checkpoint)
    seen, verdicts = defaultdict(list), defaultdict(int)
    with tempfile.TemporaryDirectory() as name:
        session = Session.of(checkpoint, Path(name), 1024)
        for _ in range(int(count) // 2):
            cell = Cell(
                model, precision=precision, input=rng.choice(LENGTHS), output=rng.choice([1, 16, 16]), requests=48
            )
            cell = healthy(cell, producers or ["transformers"], rng)
            requests = rng.sample(make_requests(cell, session.tokenizer, session.weights.shape.vocab), 2)
            reference = session.reference(cell)
            for request, trace in PagedRoute(cell, session).serve(requests):
                judgement = judge_against(reference, request, trace)
                verdicts[judgement.verdict] += 1
                for ratio in judgement.ratios:
                    seen[ratio.name, cell.input + cell.output >= 16].append(ratio.ratio)
    print(model, precision, dict(verdicts))
    for name, bound in ((name, BOUNDS[name]) for name in get_args(RatioName)):
        long, short = (max(seen[name, enough], default=0) for enough in (True, False))
        print(f"  {name:9} largest {long:5.2f}   under 16 tokens {short:5.2f}   bound {bound}")


if __name__ == "__main__":
    main(*sys.argv[1:])
