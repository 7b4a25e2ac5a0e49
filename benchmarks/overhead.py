"""The audit of a healthy llama-server against one FP32 pass over its tokens: `python -m benchmarks.overhead`.

Both are new processes, so start-up counts on both sides. Each figure is CPU time, which leaves out the wait for the
server. The server's GGUF is F16. Any arguments are further keys for the audit.
"""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from driftmatrix import load_audit
from tests.cells import SMOLLM2
from tests.llama_server import serving

ONE_PASS = """
import json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
with torch.inference_mode():
    model(torch.tensor(json.load(open(sys.argv[2]))), logits_to_keep=128)
"""


def cpu_seconds(*words):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out, serving("f16") as url:
        keys = ["server=llamacpp", f"server.url={url}", "requests=8", "input=128", "output=128", *sys.argv[1:]]
        ours = cpu_seconds("-m", "driftmatrix", "-m", *keys, f"out={out}")
        row = load_audit(out).rows[0]
        tokens = [one["prompt_ids"] + one["live"]["ids"] for one in row.record["requests"]]
        Path(out, "tokens.json").write_text(json.dumps(tokens))
        plain = cpu_seconds("-c", ONE_PASS, SMOLLM2, Path(out, "tokens.json"))
    print(f"{row.verdict}; first differences {[one['first_difference'] for one in row.record['requests']]}")
    print(f"one FP32 pass {plain:.1f} s, the audit {ours:.1f} s: {ours / plain:.2f} x")
