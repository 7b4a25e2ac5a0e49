"""A real llama-server on loopback, serving SmolLM2. Tests that need it skip where it is missing."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from tests.processes import free_port, running

TOOLS = Path(__file__).resolve().parents[1] / ".tools"
KINDS = ("f16", "bf16", "q8_0", "q4_0", "q4_k_m", "wrong_rope", "q8_0_wrong_rope")


def program(name):
    """From DRIFTMATRIX_LLAMA_BIN, else the checkout's .tools/llama/bin, else PATH."""
    if folder := os.environ.get("DRIFTMATRIX_LLAMA_BIN"):
        return shutil.which(name, path=folder) or pytest.fail(f"DRIFTMATRIX_LLAMA_BIN={folder} holds no {name}")
    found = shutil.which(name, path=TOOLS / "llama" / "bin") or shutil.which(name)
    return found or pytest.skip(f"{name} is missing: install llama.cpp, or set DRIFTMATRIX_LLAMA_BIN to its bin folder")


def gguf(kind):
    """SmolLM2 as a GGUF of one of KINDS, written once and kept under .tools/models."""
    assert kind in KINDS, f"{kind} is not one of {KINDS}"
    path = TOOLS / "models" / f"smollm2-{kind}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            partial = path.with_suffix(".partial")
            if kind.startswith("q"):
                source = gguf("wrong_rope" if kind.endswith("wrong_rope") else "f16")
                command = [program("llama-quantize"), source, partial, kind.removesuffix("_wrong_rope")]
                subprocess.run(command, check=True, capture_output=True)
            else:
                from tools.write_gguf import write_gguf  # Imports torch, which a cached file does not need.

                write_gguf(partial, "bf16" if kind == "bf16" else "f16", wrong_rope=kind == "wrong_rope")
            partial.replace(path)
    return path


@contextmanager
def serving(kind, slots=1, slot_folder=None, context=512, flags=()):
    """Yield the URL of a running server. `kind` may also be a file. `context` is in tokens a slot."""
    command = [
        program("llama-server"),
        "--model",
        gguf(kind) if kind in KINDS else kind,
        "--host",
        "127.0.0.1",
        "--offline",
    ]
    command += ["--port", (port := free_port()), "--parallel", slots, "--ctx-size", slots * context]
    # One thread: several spin against each other when other tests hold the cores.
    command += ["--threads", 1, "--no-warmup", *flags]
    if slot_folder:
        command += ["--slot-save-path", slot_folder]
    with running(command, port, "/health") as url:
        yield url
