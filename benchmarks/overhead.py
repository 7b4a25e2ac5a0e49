"""The audit of a healthy server or log against one FP32 pass over its tokens.

python -m benchmarks.overhead server|log [key=value ...]

`server` is llama-server with an F16 file, on 8 requests of 128 + 128 tokens. `log` is 128 requests of 48 + 24
tokens with 20 logprobs each, from transformers in BF16. Both sides are new processes, so start-up counts on both. Each
figure is CPU time, which leaves out the wait for the server.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from driftmatrix import load_audit
from tests.cells import SMOLLM2, load, session
from tests.llama_server import TOOLS, serving
from tests.rl import write_log

ONE_PASS = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.inference_mode():
    for batch in torch.tensor(json.load(open(sys.argv[2]))).split(32):
        model(batch, logits_to_keep=int(sys.argv[3]))
"""


def cpu_seconds(*words):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def healthy_log():
    """Written once, and kept under .tools."""
    from driftmatrix.prompts.sources import load_prompts

    if not (path := TOOLS / "models" / "smollm2-bf16-128.jsonl").exists():
        text = session(SMOLLM2).tokenizer.encode(" ".join(one.text for one in load_prompts("plain")))
        prompts = torch.tensor(text[: 128 * 48]).view(128, 48)
        options = {"max_new_tokens": 24, "eos_token_id": None, "do_sample": False, "output_logits": True}
        made = load(SMOLLM2, torch.bfloat16).generate(prompts, **options, return_dict_in_generate=True)
        best = [logits.float().log_softmax(-1).topk(20) for logits in made.logits]
        tops = [
            [dict(zip(step.indices[row].tolist(), step.values[row].tolist(), strict=True)) for step in best]
            for row in range(128)
        ]
        lines = zip(made.sequences.tolist(), tops, strict=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_log(path, [{"prompt_ids": ids[:48], "output_ids": ids[48:], "top_logprobs": top} for ids, top in lines])
    return path


def audited(kind, keys, out):
    """The audit's seconds, and each request's prompt and output."""
    if kind == "log":
        lines = [json.loads(line) for line in healthy_log().read_text().splitlines()]
        seconds = cpu_seconds("-m", "driftmatrix", "traces", healthy_log(), *keys, f"out={out}")
        return seconds, [(line["prompt_ids"], line["output_ids"]) for line in lines]
    with serving("f16") as url:
        keys = ["server=llamacpp", f"server.url={url}", "requests=8", "input=128", "output=128", *keys]
        seconds = cpu_seconds("-m", "driftmatrix", "-m", *keys, f"out={out}")
    return seconds, [(one["prompt_ids"], one["live"]["ids"]) for one in load_audit(out).rows[0].record["requests"]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        ours, requests = audited(sys.argv[1], sys.argv[2:], out)
        Path(out, "tokens.json").write_text(json.dumps([prompt + output for prompt, output in requests]))
        plain = cpu_seconds("-c", ONE_PASS, SMOLLM2, Path(out, "tokens.json"), len(requests[0][1]))
        verdict = load_audit(out).verdict
    print(f"{sys.argv[1]}: {verdict}; one FP32 pass {plain:.1f} s, the audit {ours:.1f} s: {ours / plain:.2f} x")
