"""False alarms and faults found with a trusted server as the reference: two real llama.cpp servers on SmolLM2.

python -m benchmarks.trusted [REQUESTS]

Each line is one live server against the trusted one, on prompts of 48 tokens with 24 output tokens. It gives the
requests' verdicts, and the median and the largest RMS difference of the 20 best logprobs, in nats.
"""

import sys
from collections import Counter
from statistics import median

from tests.cells import SMOLLM2, audit
from tests.llama_server import serving

HEALTHY = {
    "the same flags": ("f16", []),
    "no flash attention": ("f16", ["--flash-attn", "off"]),
    "pieces of 16": ("f16", ["--ubatch-size", 16]),
    "an FP32 cache": ("f16", ["--cache-type-k", "f32", "--cache-type-v", "f32"]),
    "BF16 weights and cache": ("bf16", ["--cache-type-k", "bf16", "--cache-type-v", "bf16"]),
}
WRONG = {
    "RoPE base 10,000": ("f16", ["--rope-freq-base", 10000]),
    "RoPE base 90,000": ("f16", ["--rope-freq-base", 90000]),
    "RoPE scale 0.9": ("f16", ["--rope-freq-scale", 0.9]),
    "a Q4_0 cache": ("f16", ["--cache-type-k", "q4_0", "--cache-type-v", "q4_0"]),
}


def main(requests=8):
    with serving("f16") as trusted:
        for name, (kind, flags) in (HEALTHY | WRONG).items():
            with serving(kind, flags=flags) as live:
                servers = {
                    "server": "llamacpp",
                    "server_url": live,
                    "reference_server": "llamacpp",
                    "reference_url": trusted,
                }
                record = audit(SMOLLM2, **servers, input=48, output=24, requests=requests)
            found = record["requests"]
            nats = [one["ratios"][0]["ratio"] * max(filter(None, one["step_floor"])) for one in found]
            verdicts = dict(Counter(one["verdict"] for one in found))
            print(f"{name:24} {median(nats):.4f} {max(nats):.4f} {verdicts}  {record['finding']}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
