"""Real servers that take no token ids, on loopback, serving SmolLM2 or a wrong conversion of it.

Each yields the keys that audit it.
"""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.cells import SMOLLM2
from tests.llama_server import TOOLS, gguf
from tests.processes import free_port, running
from tools.write_gguf import folder_of, pair_adjacent

QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}


def checkpoint(folder, wrong):
    """`wrong`: the rows of q and k are in llama.cpp's order, as when a converter forgets to put them back."""
    source, target = folder_of(SMOLLM2), folder / "model"
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = load_file(source / "model.safetensors")
    for name, weight in weights.items():
        turned = wrong and name.endswith(("q_proj.weight", "k_proj.weight"))
        weights[name] = (pair_adjacent(weight, 64) if turned else weight).float()
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return target


@contextmanager
def ollama(folder, wrong=False, kind="q8_0"):
    program = shutil.which("ollama", path=TOOLS / "ollama" / "bin") or pytest.fail("Run `make ollama` first.")
    port = free_port()
    environment = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(folder), **QUIET}
    model = gguf("q8_0_wrong_rope" if wrong else kind)
    (folder / "Modelfile").write_text(f"FROM {model}\nPARAMETER num_thread 1\nPARAMETER num_ctx 512\n")
    with running([program, "serve"], port, "/api/version", **environment) as url:
        create = [program, "create", "smollm2", "-f", folder / "Modelfile"]
        subprocess.run(create, env=os.environ | environment, check=True, capture_output=True)
        yield {"server": "ollama", "server_url": url}


@contextmanager
def transformers_serve(folder, wrong=False, model=None):
    model, port = model or checkpoint(folder, wrong), free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--dtype", "float32", "--device", "cpu"]
    with running([*command, "--host", "127.0.0.1", "--port", port], port, "/health", **QUIET) as url:
        yield {"server": "openai", "server_url": url, "server_model": str(model), "precision": "fp32"}


@contextmanager
def mlx_server(folder, wrong=False):
    model, port = checkpoint(folder, wrong), free_port()
    command = [sys.executable, "-m", "mlx_lm", "server", "--model", model, "--host", "127.0.0.1", "--port", port]
    with running(command, port, "/health", **QUIET) as url:
        yield {"server": "openai", "server_url": url, "server_model": str(model), "precision": "fp32"}
