"""Peak resident memory of a whole run, by prompt length and by number of cells: `python -m benchmarks.memory`."""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

ONE = ["requests=1", "probes=[]", "prefill.matmul=widened"]
RUNS = {
    "80 tokens": ["input=80", "output=8"],
    "800 tokens": ["input=800", "output=8"],
    "8,000 tokens": ["input=8000", "output=8"],
    "10 cells": ["input=range(10,110,10)", "output=2"],
    "100 cells": ["input=range(1,101)", "output=2"],
}


def peak(words):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "driftmatrix", "-m", *ONE, *words, f"out={out}"]
        run, most = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
        while run.poll() is None:
            with suppress(psutil.Error):
                most = max(most, sum(process.memory_info().rss for process in [run, *run.children(recursive=True)]))
            time.sleep(0.05)
        return most, run.returncode


if __name__ == "__main__":
    for name, words in RUNS.items():
        most, code = peak(words)
        print(f"{name:14}{most / 2**20:7.0f} MiB  exit {code}", flush=True)
