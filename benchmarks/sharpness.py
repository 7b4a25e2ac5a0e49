"""Tests the figure that a pass gives for its sharpness, by planting a fault of just that size in stock transformers.

    python -m benchmarks.sharpness MODEL [--cells 4] [--ways NAME ...]

Each cell has two requests. It is audited healthy, then with the attention scores too large by the figure, and by a
quarter of it. The first must be found for the figure to be true. The second shows how cautious it is.
"""

import argparse
import random
import tempfile
from collections import Counter
from pathlib import Path

from driftmatrix.checking.cell import check_cell
from driftmatrix.checkpoint.locate import locate
from driftmatrix.plan.cell import Cell
from driftmatrix.routes import make_route
from driftmatrix.session import Session
from tests.cells import inline_engines

WAYS = {
    "bf16, 20 logprobs": ("Hidden", "bfloat16"),
    "bf16, 1 logprob": ("Chosen", "bfloat16"),
    "bf16, ids": ("Ids", "bfloat16"),
    "bf16, logits and KV": ("WithCache", "bfloat16"),
    "fp16, 20 logprobs": ("Hidden", "float16"),
    "fp32, 20 logprobs": ("Hidden", "float32"),
    "fp32, logits and KV": ("WithCache", "float32"),
}


def checked(session, cell, way, requests, scale):
    kind, dtype = WAYS[way]
    values = {"engine": f"tests.stock_engine:{kind}", "engine.options.dtype": dtype, "engine.options.scale": scale}
    with inline_engines():
        return check_cell(make_route(Cell.of(cell.values() | values), session), requests)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cells", type=int, default=4)
    parser.add_argument("--ways", nargs="*", default=list(WAYS))
    given = parser.parse_args()
    print("| live | cells | figures | found at the figure | found at a quarter of it |")
    for way in given.ways:
        rng, sizes, found = random.Random(way), [], Counter()
        with tempfile.TemporaryDirectory() as folder:
            session = Session.of(locate(given.model), Path(folder), 512)
            for _ in range(given.cells):
                keys = {"input": rng.choice([16, 32, 64]), "output": rng.choice([16, 24]), "requests": 24}
                cell = Cell(given.model).but(precision="auto", prompts="holdout", probes=(), **keys)
                requests = rng.sample(make_route(cell, session).requests(), 2)
                if sharpness := checked(session, cell, way, requests, 1.0).sharpness:
                    sizes.append(size := sharpness["size"])
                    for share in (1, 0.25):
                        found[share] += (
                            checked(session, cell, way, requests, 1 + share * size).leader.verdict == "drift"
                        )
        span = f"{100 * min(sizes):.2g} to {100 * max(sizes):.2g} %" if sizes else "none"
        print("|", " | ".join(map(str, (way, len(sizes), span, found[1], found[0.25]))), "|", flush=True)


if __name__ == "__main__":
    main()
