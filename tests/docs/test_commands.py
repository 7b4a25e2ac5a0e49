"""Runs every command of the manual as it is written, on a tiny model, in a folder with the files that it names."""

import json
import shutil
import subprocess

import pytest
import torch

import driftmatrix
from tests import rl, stock_engine, vision
from tests.cells import ROOT, load, plain_pass
from tests.docs.pages import MANUAL, blocks, commands, filled, run
from tests.routes.tiny_server import tiny_server

pytestmark = pytest.mark.slow
ON_REAL_WEIGHTS = ("make ", "driftmatrix -m server=llamacpp")
"""test_samples.py runs these lines of the README, and the walk-through. `make test` is the suite itself."""


def save_dumps(model, folder):
    ids = list(range(40, 64))
    logits, kv = plain_pass(load(model, torch.bfloat16), ids)
    exec(blocks("docs/kv-files.md", "python")[0], names := {})
    names["save_kv"](folder / "cache.safetensors", model, ids, kv, logits[-1])
    paged = []
    for layer in kv:
        tokens = torch.nn.functional.pad(torch.stack(layer), (0, 0, 0, 8)).transpose(1, 2)
        paged.append(torch.stack([tokens[:, 16:], torch.zeros_like(tokens[:, 16:]), tokens[:, :16]], dim=1))
    torch.save(paged, folder / "dump.pt")
    (folder / "ids.json").write_text(json.dumps(ids))


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    """What the manual supposes that its reader has."""
    folder, model = tmp_path_factory.mktemp("reader"), tiny(max_position_embeddings=2**14)
    stock_engine.logged(model, folder / "requests.jsonl", "bfloat16")
    stock_engine.logged(model, folder / "int8.jsonl", "bfloat16", weights="int8")
    policy = load(model, torch.bfloat16)
    rl.write_log(folder / "rollouts.jsonl", rl.train(policy, rl.sample(policy, rl.random_prompts(16))))
    rl.write_log(folder / "my-prompts.jsonl", [{"text": f"Count up from {number}:"} for number in range(10)])
    save_dumps(model, folder)
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copy(ROOT / "examples" / "engine.py", folder / "my_engine.py")
    (folder / "my_vision_engine.py").write_text(
        f"import sys\nsys.path.append({str(ROOT)!r})\nfrom tests.vision import Engine\n"
    )
    (folder / "my-conf" / "prefill").mkdir(parents=True)
    (folder / "my-conf" / "prefill" / "my_npu.yaml").write_text(
        filled(blocks("docs/config.md", "yaml")[1], {"npu-prefill": "python"})
    )
    return folder, model


def commit_a_fault(folder):
    """Three commits, of which the last reverses the engine's prompts."""

    def git(*words):
        settings = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *settings, *words], cwd=folder, capture_output=True, check=True)

    git("init")
    fault = "Engine.generate = lambda self, prompts, steps: own(self, [ids[::-1] for ids in prompts], steps)"
    for line in ("", "own = Engine.generate", fault):
        with (folder / "my_engine.py").open("a") as file:
            print(line, file=file)
        git("add", "my_engine.py")
        git("commit", "-m", line or "first")
    return "HEAD~2"


@pytest.mark.parametrize(
    "page", [page for page in MANUAL if commands(page) and page.name != "walkthrough.md"], ids=lambda page: page.name
)
def test_a_pages_commands_run_in_order(page, files, tmp_path):
    folder, model = shutil.copytree(files[0], tmp_path / "reader"), files[1]
    with tiny_server(model, "vllm") as live, tiny_server(model, "vllm") as trusted:
        placeholders = {"MODEL": model, "http://127.0.0.1:8000": live.url, "http://127.0.0.1:8001": trusted.url}
        placeholders["VISION_MODEL"] = vision.save_vision(tmp_path / "vision", "llava")
        if any("GOOD_COMMIT" in command for command in commands(page)):
            placeholders["GOOD_COMMIT"] = commit_a_fault(folder)
        for command in commands(page):
            if not command.startswith(ON_REAL_WEIGHTS):
                done = run(command, folder, placeholders)
                assert "bisect run" not in command or "Engine.generate = lambda" in done.stdout.split("first bad")[1]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_a_pages_python_runs(page, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(filled("".join(blocks(page, "python")), {"MODEL": tiny()}), names := {"model": load(tiny(), torch.bfloat16)})
    assert names["audit"].passed


def test_the_training_loops_call_writes_a_log_that_passes(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    policy = load(tiny(), torch.bfloat16)
    lines = rl.train(policy, rl.sample(policy, rl.random_prompts(16)))
    names = {"prompts": "prompt_ids", "responses": "output_ids", "response_mask": "loss_mask"}
    names |= {"rollout_log_probs": "logprobs", "old_log_probs": "trainer_logprobs"}
    batch = {name: torch.tensor([line[field] for line in lines]) for name, field in names.items()}
    batch["attention_mask"] = torch.ones_like(torch.cat([batch["prompts"], batch["responses"]], dim=1))
    exec(blocks("docs/rollouts.md", "python")[0], {"driftmatrix": driftmatrix, "batch": batch})
    assert "trainer" in run(commands("docs/rollouts.md")[0], tmp_path, {"MODEL": tiny()}).stdout
