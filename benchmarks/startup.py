"""How soon the light commands answer, and how planning grows: `python -m benchmarks.startup RUN_FOLDER`."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "driftmatrix"]


def seconds(words):
    started = time.perf_counter()
    subprocess.run([*COMMAND, *words], capture_output=True, check=True)
    return time.perf_counter() - started


def until_first_cell(words):
    with tempfile.TemporaryDirectory() as out:
        started = time.perf_counter()
        run = subprocess.Popen([*COMMAND, *words, f"out={out}"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while not Path(out, "hydra", "0").exists() and run.poll() is None:  # Hydra makes this as the job begins
            time.sleep(0.02)
        waited = time.perf_counter() - started
        run.kill()
        run.wait()
        return waited


if __name__ == "__main__":
    thousand, ten_thousand = (["-m", "input=range(1,101)", f"output=range(1,{n + 1})"] for n in (10, 100))
    for words in (
        ["--help"],
        ["plan"],
        ["check-model", "smollm2"],
        ["audit", sys.argv[1]],
        ["plan", *thousand],
        ["plan", *ten_thousand],
    ):
        print(f"{min(seconds(words) for _ in range(3)):6.2f} s  {' '.join(words)}")
    print(f"{until_first_cell(thousand):6.2f} s  until the first of 1,000 cells starts")
