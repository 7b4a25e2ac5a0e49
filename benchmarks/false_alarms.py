"""Counts false alarms over healthy requests: stock transformers on three models, and engines with their own kernels.

    python -m benchmarks.false_alarms [NAME ...] [--prompts plain] [--share 0.5]

It also prints the largest ratios. The `holdout` prompts had no part in setting any bound or rule; `plain` did.
"""

import argparse
import random
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from driftmatrix.checkpoint.locate import locate
from driftmatrix.judge.bounds import RatioName
from driftmatrix.models.support import check_supported
from driftmatrix.plan.cell import Cell
from driftmatrix.prompts.requests import make_requests
from driftmatrix.prompts.sources import load_prompts
from driftmatrix.reference.judging import judge_against
from driftmatrix.routes import make_route
from driftmatrix.session import Session

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
LENGTHS = (1, 2, 5, 12, 17, 40, 48, 64, 100, 129)


@dataclass(frozen=True)
class Run:
    model: str
    precision: str
    requests: int
    engine: str | None = None
    """An adapter in `examples`; or else the built-in route."""
    keys: dict = field(default_factory=dict)


RUNS = {
    "pythia-bf16": Run(PYTHIA, "bf16", 60),
    "pythia-fp32": Run(PYTHIA, "fp32", 30),
    "360m-bf16": Run(LARGER, "bf16", 30),
    "360m-fp32": Run(LARGER, "fp32", 10),
    "onnxruntime-fp32": Run(SMALL, "fp32", 40, keys={"prefill": "onnxruntime", "width": 64, "batch": 1}),
    "mlx-fp32": Run(SMALL, "fp32", 40, "mlx"),
    "mlx-bf16": Run(SMALL, "bf16", 20, "mlx"),
    "ctranslate2-fp32": Run(SMALL, "fp32", 40, "ctranslate2"),
    "generate_batch-fp32": Run(SMALL, "fp32", 40, "generate_batch"),
    "generate_batch-bf16": Run(SMALL, "bf16", 30, "generate_batch"),
}


def varied(run, cell, rng):
    if run.engine:
        return cell.but(engine=f"examples/{run.engine}_engine.py:Engine", concurrency=2)
    cell = cell.but(width=rng.choice([32, 48, 64]), padding=rng.choice(["right", "left", "none"]), concurrency=2)
    if run.keys:
        return cell.but(padding=rng.choice(["right", "left"]), **run.keys)
    return cell.but(**{"prefill.attention": rng.choice([None, "eager", "eager"]), "batch": rng.choice([1, 2])})


def judgements(name, prompts, share, folder):
    run, rng = RUNS[name], random.Random(name)
    check_supported(checkpoint := locate(run.model))
    session = Session.of(checkpoint, folder, 1024)
    _ = session.weights.shards  # fetches them
    plain = Cell(run.model).but(
        precision=run.precision, prompts=prompts, output=16, **{"prefill.precision": run.precision}
    )
    for _ in range(round(run.requests * share / 2)):
        cell = plain.but(input=rng.choice(LENGTHS), requests=len(load_prompts(prompts)))
        requests = rng.sample(make_requests(cell, session.tokenizer, session.weights.shape.vocab), 2)
        route = make_route(varied(run, cell, rng), session)
        for request, trace in route.serve(requests):
            yield request, judge_against(session.reference(cell), request, trace)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--prompts", default="holdout")
    parser.add_argument("--share", type=float, default=1.0)
    given = parser.parse_args()
    print("| run | requests | drift | inconclusive | other floors used |", " | ".join(get_args(RatioName)), "|")
    for name in given.names:
        verdicts, floors, largest = Counter(), Counter(), defaultdict(float)
        with tempfile.TemporaryDirectory() as folder:
            for request, judgement in judgements(name, given.prompts, given.share, Path(folder)):
                verdicts[judgement.verdict] += 1
                floors[judgement.yardstick.rounding] += 1
                for ratio in judgement.ratios:
                    largest[ratio.name] = max(largest[ratio.name], ratio.ratio)
                if judgement.verdict not in ("noise", "exact"):
                    print(f"  {request.name}, {len(request.ids)} tokens: {judgement.verdict}. {judgement.reason}")
        others = ", ".join(f"{way} {count}" for way, count in floors.items() if way) or "-"
        ratios = (f"{largest[ratio]:.1f}" if ratio in largest else "-" for ratio in get_args(RatioName))
        row = (name, verdicts.total(), verdicts["drift"], verdicts["inconclusive"], others, *ratios)
        print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    main()
