"""The script that one would write without driftmatrix: for each cell and repeat, load, decode both sides, score.

It is given every easy advantage: one process, concurrent requests in one lockstep batch, logits only where they are
needed, and a forced pass for the floor only where the tokens differ.
"""

import itertools
import time

import torch
from transformers import AutoModelForCausalLM, DynamicCache, logging

logging.disable_progress_bar()


def decode(model, prompts, output, width=None):
    """Tokens `[batch, output]`, their logits, and the cache. The cache is the model's fourth argument."""
    caches, logits = [], []
    for ids in prompts:
        caches.append(DynamicCache())
        for piece in torch.tensor([ids]).split(width or len(ids), dim=1):
            last = model(piece, None, None, caches[-1], logits_to_keep=1).logits[:, -1]
        logits.append(last)
    cache = DynamicCache()
    for index, layers in enumerate(zip(*(one.layers for one in caches), strict=True)):
        cache.update(torch.cat([x.keys for x in layers]), torch.cat([x.values for x in layers]), index)
    steps = [torch.cat(logits)]
    for _ in range(output - 1):
        steps.append(model(steps[-1].argmax(-1)[:, None], None, None, cache).logits[:, -1])
    steps = torch.stack(steps, dim=1)
    return steps.argmax(-1), steps, cache


def forced(model, ids, tokens):
    cache = DynamicCache()
    everything = torch.tensor([[*ids, *tokens[:-1].tolist()]])
    return model(everything, None, None, cache, logits_to_keep=len(tokens)).logits, cache


def error(logits, cache, row, truth, true_cache):
    keys = [(a.keys[row].float() - b.keys[0]).norm() for a, b in zip(cache.layers, true_cache.layers, strict=True)]
    values = [
        (a.values[row].float() - b.values[0]).norm() for a, b in zip(cache.layers, true_cache.layers, strict=True)
    ]
    return torch.stack([(logits[row].float() - truth[0]).norm(), *keys, *values])


@torch.inference_mode()
def run(name, prompts_by_input, outputs, concurrencies, repeats, width):
    """Returns the seconds spent in live, and the largest ratio of live's error to the reference's."""
    in_live, worst = 0.0, 0.0
    for prompts, output, lanes, _ in itertools.product(prompts_by_input, outputs, concurrencies, range(repeats)):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        oracle = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        for start in range(0, len(prompts), lanes):
            started = time.perf_counter()
            tokens, logits, cache = decode(model, prompts[start : start + lanes], output, width)
            in_live += time.perf_counter() - started
            for row, ids in enumerate(prompts[start : start + lanes]):
                own, *floor = decode(model, [ids], output)
                if not torch.equal(own[0], tokens[row]):
                    floor = forced(model, ids, tokens[row])
                truth = forced(oracle, ids, tokens[row])
                worst = max(worst, float((error(logits, cache, row, *truth) / error(*floor, 0, *truth)).max()))
    return in_live, worst
