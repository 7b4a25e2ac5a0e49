"""Peak memory for one long request on a tiny model: `python -m benchmarks.long_prompt TOKENS [FAULT...]`.

The model has two layers of two heads, and 256 bytes of KV cache a token in FP32. Stock transformers writes the log
in BF16. The figure is the peak resident memory of the audit's worker, of which about 0.45 GiB is Python and torch.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

from driftmatrix import load_audit
from tests.cells import COMMAND
from tests.stock_engine import logged
from tests.tiny import save_tiny

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
FAULTS = {"healthy": {}, "scale": {"scale": 1.5}, "noise": {"nudge": 0.5}}


def peak_gib(words):
    run, peak = psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while run.poll() is None:
        for status in (Path(f"/proc/{one.pid}/status") for one in run.children()):
            lines = status.read_text().split("VmHWM:")[1:] if status.exists() else []
            peak = max([peak, *(int(line.split()[0]) for line in lines)])
        time.sleep(0.2)
    return peak / 2**20


def main(tokens, *faults):
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(Path(folder, "model"), **SIZES, max_position_embeddings=2**18, initializer_range=0.15)
        prompt = torch.randint(3, 250, (1, int(tokens)), generator=torch.Generator().manual_seed(0)).tolist()
        for name in faults or FAULTS:
            log, out = (
                logged(model, Path(folder, "log.jsonl"), "bfloat16", prompts=prompt, **FAULTS[name]),
                Path(folder, name),
            )
            started, gib = time.perf_counter(), peak_gib([*COMMAND, "traces", log, f"model={model}", f"out={out}"])
            audit = load_audit(out)
            seconds = time.perf_counter() - started
            print(f"{tokens} {name}: {audit.verdict}, {audit.cause}, {gib:.2f} GiB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
