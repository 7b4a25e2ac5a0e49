"""One model's healthy and damaged runs, audited on each kind of evidence so that every search for a cause runs."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.cells import audit, session
from tests.stock import damage, load_any, save_trace


def searched(model, scratch):
    """Yields a name and a record for each audit. Raises if the audit does not accept the model."""
    damaged = shutil.copytree(model, Path(scratch, "damaged"))
    damage(module := load_any(model, torch.bfloat16))
    module.save_pretrained(damaged)
    for health, live in (("healthy", model), ("damaged", str(damaged))):
        run = audit(live, input=20, output=16, requests=1, keep_traces="only", activations=True)
        if run["verdict"] == "error":
            raise ValueError(run["finding"])
        shown = load_file(session(live).out / run["requests"][0]["trace_files"][0])
        ids, best = shown.pop("input_ids").tolist(), shown["logits"].float().log_softmax(-1).topk(10)
        kinds = {
            "logprobs": {"output_ids": shown["output_ids"], "top_ids": best.indices, "top_logprobs": best.values},
            "cache": {name: tensor for name, tensor in shown.items() if not name.startswith("activations.")},
            "activations": shown,
        }
        for kind, tensors in kinds.items():
            yield f"{health} {kind}", audit(model, **save_trace(Path(scratch, "trace"), tensors, ids))


def failures_in(record):
    """The sentences of a record that say that it, or a part of a search, failed."""
    texts = [record["finding"], *(request["finding"] for request in record["requests"])]
    said = {text[text.index("failed") :][:300] for text in texts if "failed" in text}
    return sorted(said) or [record["finding"][:300]] * (record["verdict"] == "error")
