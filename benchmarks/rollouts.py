"""Batches of RL rollouts: how near healthy ones come to the bounds, how slight a stale update is found, and the memory.

python -m benchmarks.rollouts healthy|stale|memory [MODEL]
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from driftmatrix.explain.evidence.many import Many
from driftmatrix.prompts.sources import prompt_path
from tests import rl
from tests.cells import SMOLLM2, audit, load, spawn
from tests.tiny import save_tiny

BF16 = torch.bfloat16


def prompts_for(model, count):
    tokenizer = AutoTokenizer.from_pretrained(model)
    lines = prompt_path("plain").read_text().splitlines()
    ids = [tokenizer(json.loads(line)["prompt"])["input_ids"][:24] for line in lines]
    return torch.tensor([ids[number % len(ids)] for number in range(count)])


def judged(model, folder, lines, side, **keys):
    record = audit(model, file=rl.write_log(folder / "log.jsonl", lines), recorded=True, side=side, **keys)
    whole = record["batch"]["shares"][0]
    return record["cause"] or record["verdict"], whole["error"] / whole["floor"]


def in_bf16_throughout(logits, temperature=1.0):
    """As trainers do that divide and normalise the logits without widening them."""
    return (logits / temperature).log_softmax(-1).float()


def healthy(folder, model):
    """Each way is a stock one to compute the model. An update that was never applied is offered as `earlier`."""
    leans, lean = [], Many.lean
    Many.lean = lambda *given, **named: (leans.append(found := lean(*given, **named)), found)[1]
    earlier, plain = [rl.save_moved(model, folder / "earlier", 0.001)], load(model, BF16)
    lines = rl.sample(plain, prompts_for(model, 32), 32)
    ways = {
        "decoding in a batch": ("rollout", lambda: lines),
        "one pass": ("trainer", lambda: rl.train(plain, lines)),
        "eager attention": ("trainer", lambda: rl.train(load(model, BF16, attn_implementation="eager"), lines)),
        "autocast": ("trainer", lambda: torch.autocast("cpu", BF16)(rl.train)(load(model), lines)),
        "softmax in BF16": ("trainer", lambda: rl.train(plain, lines, process=in_bf16_throughout)),
        "top-p": ("rollout", lambda: rl.sample(plain, prompts_for(model, 32), 32, {"temperature": 1.0, "top_p": 0.9})),
    }
    for name, (side, make) in ways.items():
        leans.clear()
        verdict, ratio = judged(model, folder, make(), side, earlier=earlier)
        print(
            f"{name:22} {verdict:12} {ratio:.2f} x the floor, {max(one.along for one in leans):.1f} sigmas", flush=True
        )


def stale(folder, model):
    for share in (0.001, 0.002, 0.005, 0.01):
        earlier = rl.save_moved(model, folder / f"earlier{share}", share)
        lines = rl.sample(load(earlier, BF16), prompts_for(model, 64), 32)
        (alone, ratio), (named, _) = (
            judged(model, folder, lines, None, **keys) for keys in ({}, {"earlier": [earlier]})
        )
        print(f"weights moved by {share:.1%}: {ratio:.2f} x the floor; {alone}; with earlier=, {named}", flush=True)


def memory(folder, model):
    plain = load(model, BF16)
    lines = rl.train(plain, rl.sample(plain, prompts_for(model, 100), 32))
    for count in (100, 1000):
        file = rl.write_log(folder / f"{count}.jsonl", [{**lines[at % 100], "id": at} for at in range(count)])
        started = time.perf_counter()
        done = spawn("traces", file, f"model={model}", f"out={folder / str(count)}")
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        print(
            f"{count} rollouts: exit {done.returncode}, {time.perf_counter() - started:.0f} s, {peak:.2f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        name = sys.argv[2] if sys.argv[2:] else SMOLLM2
        model = save_tiny(Path(scratch, "model"), name.removeprefix("tiny:")) if name.startswith("tiny:") else name
        {"healthy": healthy, "stale": stale, "memory": memory}[sys.argv[1]](Path(scratch), model)
