"""Runs the command line in a process of its own, for the Python API."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from driftmatrix.audit.merge import Audit, load_audit
from driftmatrix.errors import InputError
from driftmatrix.paths import local
from driftmatrix.plan.shell import literal
from driftmatrix.verdict import BAD_INPUT


def spawned(
    words: Sequence[str], out: str, environment: Mapping[str, str] = {}, meanwhile: Callable[[], None] | None = None
) -> Audit:
    """`meanwhile` is called again and again until the run ends, and its progress is then passed on to `sys.stderr`."""
    command = [sys.executable, "-P", "-m", "driftmatrix", *words, f"out={literal(out)}"]
    with tempfile.TemporaryDirectory() as folder:
        results, messages = Path(folder, "results"), Path(folder, "messages")
        with (
            results.open("w") as stdout,
            messages.open("w") as stderr,
            messages.open(encoding="utf-8", errors="replace", newline="") as heard,
            subprocess.Popen(command, stdout=stdout, stderr=stderr, env={**os.environ, **environment}) as process,
        ):
            try:
                while meanwhile and process.poll() is None:
                    meanwhile()
                    sys.stderr.write(heard.read())
                process.wait()
            finally:
                process.send_signal(signal.SIGINT)  # if this process was interrupted, the run saves what it has
        said = messages.read_text(encoding="utf-8", errors="replace")
        if process.returncode == BAD_INPUT:
            raise InputError(said.rpartition("driftmatrix: ")[2].strip())
        if not results.stat().st_size:  # no audit was printed, so whatever is in `out` is an earlier run's
            raise RuntimeError(f"the run ended with code {process.returncode}: {said[-2000:]}")
    return load_audit([local(out)])
