"""One decode step on a long cache, paged against transformers' own: `python -m benchmarks.decode_step [TOKENS]`."""

import statistics
import sys
import time

import torch

from driftmatrix.checkpoint.locate import locate
from driftmatrix.kv.paged import PagedLanes
from driftmatrix.models.model import OwnCache
from driftmatrix.models.weights import Weights


def timed(step, *arguments):
    started = time.perf_counter()
    step(*arguments)
    return time.perf_counter() - started


def main(tokens):
    weights = Weights(locate("HuggingFaceTB/SmolLM2-135M-Instruct"))
    shape, reference, live = weights.shape, weights.reference("bf16", "cpu"), weights.live("bf16", "cpu")
    # A step's time does not depend on the values, so the prefill is skipped.
    kv = [tuple(torch.randn(2, shape.kv_heads, tokens, shape.head_dim).bfloat16()) for _ in range(shape.layers)]
    own, lanes = OwnCache(reference, kv), PagedLanes(shape, 1, tokens + 32, 16, live.dtype, live.device)
    lane, token = lanes.admit(kv), torch.tensor([[5]])

    def paged(position):
        live.forward(token, lanes.step([lane], [position]), torch.tensor([[position]]))

    pairs = [(timed(reference.forward, token, own), timed(paged, tokens + step)) for step in range(20)]
    theirs, ours = (statistics.median(times) for times in zip(*pairs, strict=True))
    print(f"{tokens} tokens: transformers {theirs * 1e3:.0f} ms, paged {ours * 1e3:.0f} ms, {theirs / ours:.2f} x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 8064)
