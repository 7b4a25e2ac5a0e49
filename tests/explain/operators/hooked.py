"""Trace files from stock transformers and plain forward hooks, as a user would write them."""

import re

import torch
from safetensors.torch import save_file

from tests.cells import audit, load, requests_of

PROMPT, STEPS = 24, 8


@torch.no_grad()
def run(model, harm=None, dtype=torch.bfloat16, **config):
    """A trace file's tensors without activations, and every module's output by its path."""
    module, ids = load(model, dtype, **config), list(requests_of(model, input=PROMPT)[0].ids)
    if harm:
        harm(module)
    while len(ids) < PROMPT + STEPS - 1:
        ids.append(int(module(torch.tensor([ids])).logits[0, -1].argmax()))
    shown = {}

    def keep(path, output):
        tensor = output[0] if isinstance(output, tuple) else output
        if isinstance(tensor, torch.Tensor) and ".experts." not in path and "rotary" not in path:
            shown[path] = tensor.reshape(len(ids), -1).clone()
        if path.endswith(".gate"):
            shown.update({f"{path}:1": output[1], f"{path}:2": output[2]})

    for path, part in module.named_modules():
        part.register_forward_hook(lambda _part, _given, output, path=path: keep(path, output))
    logits = module(torch.tensor([ids])).logits[0, PROMPT - 1 :]
    outputs = torch.tensor([*ids[PROMPT:], int(logits[-1].argmax())])
    return {"input_ids": torch.tensor(ids[:PROMPT]), "output_ids": outputs, "logits": logits}, shown


def only(shown, pattern):
    return {name: tensor for name, tensor in shown.items() if re.search(pattern, name)}


def saved(model, folder, tensors, shown):
    path = folder / "trace.safetensors"
    tensors = tensors | {f"activations.{name}": tensor for name, tensor in shown.items()}
    metadata = {"format": "driftmatrix-trace", "version": "1", "model": model}
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path


def judged(model, folder, tensors, shown, **keys):
    record = audit(model, file=str(saved(model, folder, tensors, shown)), recorded=True, **keys)
    assert "failed" not in record["finding"]
    return record


def passes(record):
    return record["verdict"] in ("noise", "exact")


def named(record):
    return [one["path"] for one in record["requests"][0]["operators"]]


def reweigh(path, change):
    def harm(module):
        part = module.get_submodule(path)
        part.weight = torch.nn.Parameter(change(part.weight.float()).to(part.weight.dtype))

    return harm


def after(path, change):
    return lambda module: module.get_submodule(path).register_forward_hook(lambda _part, _given, out: change(out))


def noisy(weight):
    return weight * (1 + 0.2 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))


def together(*harms):
    return lambda module: [harm(module) for harm in harms]
