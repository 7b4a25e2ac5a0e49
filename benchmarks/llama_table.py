"""A real llama-server at four weight formats, each claimed as BF16: `python -m benchmarks.llama_table FOLDER`."""

import sys
from pathlib import Path

from driftmatrix import run_matrix
from tests.llama_server import serving

for kind in ("f16", "bf16", "q8_0", "q4_0", "wrong_rope"):
    with serving(kind) as url:
        words = ["server=llamacpp", f"server.url={url}", "input=64", "output=32", "probes=[]"]
        row = run_matrix(None, words, out=Path(sys.argv[1], kind)).rows[0]
    pooled = [r["ratio"] for request in row.record["requests"] for r in request["ratios"] if r["name"] == "logits"]
    firsts = [request["first_difference"] for request in row.record["requests"]]
    print(kind, row.verdict, row.cause, f"logprobs {min(pooled)}-{max(pooled)} x the floor", firsts, flush=True)
