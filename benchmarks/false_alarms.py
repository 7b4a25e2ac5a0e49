"""Counts false alarms over healthy requests: stock transformers on three models, real engines and real servers.

    python -m benchmarks.false_alarms [NAME ...] [--prompts plain] [--share 0.5] [--vllm URL]

Each cell is checked in full, as a user's is. Live's precision is not stated unless live is given it. It also prints the
largest ratios. The `holdout` prompts had no part in setting any bound or rule; `plain` did.
"""

import argparse
import random
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import get_args

from driftmatrix.checking.cell import check_cell
from driftmatrix.checkpoint.locate import locate
from driftmatrix.judge.bounds import RatioName
from driftmatrix.models.support import check_supported
from driftmatrix.plan.cell import Cell
from driftmatrix.prompts.sources import load_prompts
from driftmatrix.routes import make_route
from driftmatrix.session import Session
from driftmatrix.wording import words
from tests import text_servers
from tests.llama_server import gguf, serving

SMALL, LARGER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
LENGTHS = (1, 2, 5, 12, 17, 40, 48, 64, 100, 129)


@dataclass(frozen=True)
class Run:
    model: str
    precision: str
    requests: int
    engine: str | None = None
    """An adapter in `examples`; or else a server, or the built-in route."""
    keys: dict = field(default_factory=dict)
    server: Callable | None = None
    """Takes a folder, starts the server, and yields the keys that audit it."""


@contextmanager
def llama(kind, _folder):
    with serving(kind, slots=2) as url:
        yield {"server": "llamacpp", "server_url": url} | ({"model": str(gguf(kind))} if kind == "q4_k_m" else {})


RUNS = {
    "pythia-bf16": Run(PYTHIA, "bf16", 30),
    "pythia-fp32": Run(PYTHIA, "fp32", 20),
    "360m-bf16": Run(LARGER, "bf16", 10),
    "onnxruntime-fp32": Run(SMALL, "fp32", 10, keys={"prefill": "onnxruntime", "width": 64, "batch": 1}),
    "numpy": Run(SMALL, "auto", 10, ""),
    "mlx-fp32": Run(SMALL, "fp32", 10, "mlx_"),
    "mlx-bf16": Run(SMALL, "auto", 10, "mlx_"),
    "ctranslate2": Run(SMALL, "auto", 20, "ctranslate2_"),
    "generate_batch-fp32": Run(SMALL, "fp32", 10, "generate_batch_"),
    "generate_batch-bf16": Run(SMALL, "auto", 20, "generate_batch_"),
    "llama-f16": Run(SMALL, "auto", 20, server=partial(llama, "f16")),
    "llama-bf16": Run(SMALL, "auto", 20, server=partial(llama, "bf16")),
    "llama-q8_0": Run(SMALL, "auto", 20, server=partial(llama, "q8_0")),
    "llama-q4_k_m": Run(SMALL, "auto", 20, server=partial(llama, "q4_k_m")),
    "ollama-q8_0": Run(SMALL, "auto", 20, server=text_servers.ollama),
    "mlx-server": Run(SMALL, "auto", 10, server=text_servers.mlx_server),
    "transformers-serve": Run(SMALL, "auto", 10, server=text_servers.transformers_serve),
}


def varied(run, cell, rng):
    if run.server:
        return cell.but(
            concurrency=rng.choice([1, 2]), eos="continue" if cell.server.name in ("llamacpp", "vllm") else "stop"
        )
    if run.engine is not None:
        return cell.but(engine=f"examples/{run.engine}engine.py:Engine", concurrency=2, width=32)
    cell = cell.but(width=rng.choice([32, 48, 64]), padding=rng.choice(["right", "left", "none"]), concurrency=2)
    cell = cell.but(**{"prefill.precision": run.precision})
    if run.keys:
        return cell.but(padding=rng.choice(["right", "left"]), **run.keys)
    return cell.but(**{"prefill.attention": rng.choice([None, "eager", "eager"]), "batch": rng.choice([1, 2])})


def results(name, run, prompts, share, folder):
    """Cells of two requests. Every one has its tokenizer or its activations checked, where live offers that."""
    with run.server(folder) if run.server else nullcontext({}) as served:
        keys = {key.replace("_", "."): value for key, value in served.items() if key != "precision"}
        plain = Cell(run.model).but(precision=run.precision, prompts=prompts, output=16, **keys)
        check_supported(checkpoint := locate(plain.model))
        session, rng = Session.of(checkpoint, folder, 1024), random.Random(name)
        for _ in range(round(run.requests * share / 2)):
            cell = varied(run, plain.but(input=rng.choice(LENGTHS), requests=len(load_prompts(prompts))), rng)
            (route := make_route(cell, session)).start({"devices": {}, "precision": {}})
            yield check_cell(route, rng.sample(route.requests(), 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--prompts", default="holdout")
    parser.add_argument("--share", type=float, default=1.0)
    parser.add_argument("--vllm", help="the address of a vLLM that serves SmolLM2-135M-Instruct, for the name vllm")
    given = parser.parse_args()
    vllm = Run(SMALL, "auto", 20, server=lambda _folder: nullcontext({"server": "vllm", "server_url": given.vllm}))
    print("| run | verdicts | judged against |", " | ".join(get_args(RatioName)), "|")
    for name in given.names:
        verdicts, judged, largest = Counter(), Counter(), defaultdict(float)
        with tempfile.TemporaryDirectory() as folder:
            for result in results(name, (RUNS | {"vllm": vllm})[name], given.prompts, given.share, Path(folder)):
                verdicts.update(one.verdict for one in result.requests)
                judged[" ".join(result.judged.values())] += 1
                for ratio in (ratio for one in result.requests for ratio in one.ratios):
                    largest[ratio.name] = max(largest[ratio.name], ratio.ratio)
                if not result.passes or "failed" in words(*result.said):
                    print(f"  {len(result.leader.request.ids)} tokens: {words(*result.said)}")
        ratios = (f"{largest[ratio]:.1f}" if ratio in largest else "-" for ratio in get_args(RatioName))
        print("|", " | ".join(map(str, (name, dict(verdicts), dict(judged), *ratios))), "|", flush=True)


if __name__ == "__main__":
    main()
