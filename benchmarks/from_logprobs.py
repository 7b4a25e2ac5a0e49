"""How often logprobs alone name the faults of `tests/ports`, which share no code with the catalogue.

    python -m benchmarks.from_logprobs [misread] [reported] [one_layer] [healthy] [real] [--only NAME ...] [--part 0/2]

`misread` and `reported` run on tiny random models in BF16, and `healthy` on the same checkpoints without the fault.
`real` has faults in every layer of SmolLM2, where hypotheses are screened on a few tokens.
`one_layer` puts each fault into a random layer of SmolLM2. Each log is audited with no options. With `--glance`, tiny
models are screened on a few tokens, as larger ones are.
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

from driftmatrix.explain import glance
from tests.cells import SMOLLM2, audit, load, requests_of
from tests.ports import misread, one_layer, reported, spoil
from tests.ports.port import save, write_log

_NORMS = ("input_layernorm.weight", "post_attention_layernorm.weight", "model.norm.weight")
REAL = [
    spoil.setting("base", "llama", {}, {"rope_parameters.rope_theta": 1e4}),
    spoil.setting("epsilon", "llama", {}, {"rms_norm_eps": 1e-2}),
    spoil.setting("gelu", "llama", {}, {"hidden_act": "gelu"}),
    spoil.setting("relu_in_decoding", "llama", {}, {"hidden_act": "relu"}, phase="decode"),
    spoil.weight("all_norms_offset", "llama", {}, _NORMS, lambda own: own + 1),
    spoil.weight("first_norms_not_loaded", "llama", {}, _NORMS[:1], torch.ones_like),
    spoil.weight("first_norms_offset_in_prefill", "llama", {}, _NORMS[:1], lambda own: own + 1, phase="prefill"),
    spoil.weight("final_norm_not_loaded", "llama", {}, _NORMS[2:], torch.ones_like),
    spoil.weight("keys_doubled", "llama", {}, ("k_proj.weight",), lambda own: own * 2),
    spoil.module("attention_summed_twice", "llama", {}, ("o_proj",), spoil.after(lambda own: own * 2)),
    spoil.module("embedding_scaled", "llama", {}, ("embed_tokens",), spoil.after(lambda own: own * 24)),
    spoil.module("second_norms_skipped", "llama", {}, ("post_attention_layernorm",), spoil.skip),
]


def audited(model, live, folder, **log):
    path, started = write_log(live, Path(folder, "log.jsonl"), **log), time.perf_counter()
    return audit(model, file=path, recorded=True), time.perf_counter() - started


def outcome_of(fault, record):
    """A name is right if the finding has a key or a path of the fault's, and claims no other phase than its own."""
    if record["verdict"] != "drift":
        return "missed"
    if record["cause"] == "unexplained":
        return "unexplained"
    finding = record["finding"]
    phase = "decode" if "decode steps only" in finding else "prefill" if "prefill only" in finding else None
    return (
        "named"
        if any(truth.removesuffix(".weight") in finding for truth in fault.truth) and phase in (None, fault.phase)
        else "other name"
    )


def on_tiny_models(faults, is_healthy):
    for fault in faults:
        with tempfile.TemporaryDirectory() as folder:
            model = save(fault, Path(folder, "model"))
            live = load(model, torch.bfloat16) if is_healthy else fault.load(model, torch.bfloat16)
            record, seconds = audited(model, live, folder)
        healthy = record["verdict"] + " with suspects" * bool(record["suspects"])
        yield (
            f"{fault.name} ({fault.model_type})",
            fault.kind,
            healthy if is_healthy else outcome_of(fault, record),
            record,
            seconds,
        )


def in_one_layer(names, seed):
    prompts = [list(request.ids) for request in requests_of(SMOLLM2, input=128, requests=12)]
    for name in names:
        (side, spoil), draw, live = (
            one_layer.FAULTS[name],
            random.Random(f"{seed}{name}"),
            load(SMOLLM2, torch.bfloat16),
        )
        with torch.no_grad():
            spoil(live.model.layers[layer := draw.randrange(1, 29)], live)
        with tempfile.TemporaryDirectory() as folder:
            record, seconds = audited(SMOLLM2, live, folder, prompts=draw.sample(prompts, 3), steps=32)
        norm = "input_layernorm" if side == "self_attn" else "post_attention_layernorm"
        true = tuple(f"model.layers.{layer}.{part}." for part in (side, norm))
        is_listed = any(f"{path}.".startswith(true) for path in record["suspects"][:3])
        if record["cause"] not in (None, "unexplained"):
            outcome = "convicted" if is_listed else "other name"
        else:
            outcome = (
                f"{record['verdict']}, {'among' if is_listed else 'not among' if record['suspects'] else 'no'} suspects"
            )
        yield f"{name} (layer {layer})", side, outcome, record, seconds


def in_every_layer(names):
    prompts = [list(request.ids) for request in requests_of(SMOLLM2, input=128, requests=3)]
    for fault in names:
        with tempfile.TemporaryDirectory() as folder:
            record, seconds = audited(SMOLLM2, fault.load(SMOLLM2, torch.bfloat16), folder, prompts=prompts, steps=32)
        yield fault.name, fault.kind, outcome_of(fault, record), record, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=["misread", "reported", "healthy", "real", "one_layer"])
    parser.add_argument("--only", nargs="*")
    parser.add_argument("--part", default="0/1")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--glance", action="store_true")
    given = parser.parse_args()
    first, step = map(int, given.part.split("/"))
    if given.glance:
        glance._CHEAP = 0

    def chosen(items, name=lambda fault: fault.name):
        return [item for item in items if not given.only or name(item) in given.only][first::step]

    runs = {
        "misread": on_tiny_models(chosen(misread.FAULTS), False),
        "reported": on_tiny_models(chosen(reported.FAULTS), False),
        "healthy": on_tiny_models(chosen([*misread.FAULTS, *reported.FAULTS]), True),
        "real": in_every_layer(chosen(REAL)),
        "one_layer": in_one_layer(chosen(one_layer.FAULTS, str), given.seed),
    }
    for name in given.sets:
        outcomes = Counter()
        for label, kind, outcome, record, seconds in runs[name]:
            outcomes["all" if name == "healthy" else kind, outcome] += 1
            print(f"{outcome} | {label} | {seconds:.1f} s | {record['stage']} | {record['finding']}", flush=True)
        print(name, sorted(outcomes.items()), flush=True)


if __name__ == "__main__":
    main()
