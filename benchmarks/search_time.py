"""How much longer `driftmatrix traces` takes on a log that drifts than on a healthy one, start-up included.

    python -m benchmarks.search_time

Each log is SmolLM2 in BF16, with three requests of 128 + 32 tokens, which is the default size of a cell.
"""

import tempfile
import time
from pathlib import Path

from tests.cells import SMOLLM2, live_rows, requests_of, spawn
from tests.stock_engine import logged

LOGS = {
    "healthy": {},
    "every layer's attention scale": {"scale": 1.3},
    "one layer's attention scale": {"scale": 1.3, "layer": 16},
    "slight noise in the weights": {"nudge": 0.06},
    "gross noise in the weights": {"nudge": 0.5},
}


def main():
    prompts, healthy = [list(request.ids) for request in requests_of(SMOLLM2, input=128, requests=3)], None
    for name, fault in LOGS.items():
        with tempfile.TemporaryDirectory() as folder:
            log = logged(SMOLLM2, Path(folder, "log.jsonl"), "bfloat16", prompts=prompts, steps=32, **fault)
            started = time.perf_counter()
            spawn("traces", log, f"out={folder}/out")
            healthy, seconds = healthy or time.perf_counter() - started, time.perf_counter() - started
            (row,) = live_rows(f"{folder}/out")
        print(f"{name}: {seconds:.0f} s, {seconds / healthy:.1f} times", row["verdict"], row["cause"], row["suspects"])


if __name__ == "__main__":
    main()
