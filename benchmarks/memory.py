"""Peak resident memory of a run's worker, by prompt length and by number of cells: `python -m benchmarks.memory`."""

import os
import subprocess
import sys
import tempfile

ONE = ["requests=1", "probes=[]", "prefill.matmul=widened"]
RUNS = {
    "80 tokens": ["input=80", "output=8"],
    "800 tokens": ["input=800", "output=8"],
    "8,000 tokens": ["input=8000", "output=8"],
    "10 cells": ["input=range(10,110,10)", "output=2"],
    "100 cells": ["input=range(1,101)", "output=2"],
}


def peak(words):
    """Bytes at the kernel's own high-water mark, in the run's largest process. Sampling would miss brief peaks."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "driftmatrix", "-m", *ONE, *words, f"out={out}"]
        run = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(run.pid, 0)
        return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    for name, words in RUNS.items():
        most, code = peak(words)
        print(f"{name:14}{most / 2**20:7.0f} MiB  exit {code}", flush=True)
