"""What a fault is, the healthy checkpoint that it runs on, and the log that it leaves."""

import json
import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import transformers

from tests.any_model import build
from tests.tiny import byte_tokenizer


@dataclass(frozen=True)
class Fault:
    """One bug in a port of one architecture."""

    name: str
    model_type: str
    settings: dict
    """Changes to the tiny config that put the feature to use."""
    load: Callable[[str, torch.dtype], transformers.PreTrainedModel]
    """Loads a healthy checkpoint with the bug."""
    kind: Literal["setting", "weight", "module", "other"]
    truth: tuple[str, ...]
    """Config keys, or tails of weight and module paths. A right diagnosis mentions at least one."""
    phase: Literal["prefill", "decode"] | None = None
    source: str | None = None


def save(fault, folder) -> str:
    """Write the healthy BF16 checkpoint."""
    model = build(fault.model_type, **deepcopy(fault.settings))
    _vary_small_weights(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def _vary_small_weights(model):
    """Give what starts at or near a constant the spread that training would."""
    random = torch.Generator().manual_seed(1)
    for name, weight in model.state_dict().items():
        if name.endswith(("dt_bias", "dt_proj.bias")):
            step = weight.uniform_(math.log(0.01), math.log(0.5), generator=random).exp()
            weight.copy_(step.expm1().log())
        elif name.endswith("bias"):
            weight.normal_(0, 0.2, generator=random)
        elif name.endswith("sinks"):
            weight.normal_(2, 1, generator=random)
        elif name.endswith(".D"):
            weight.normal_(1, 0.3, generator=random)


def write_log(model, path, prompts=None, steps=24, top=20) -> str:
    """Decode greedily with the model's own cache, and write one JSON line for each prompt."""
    if prompts is None:
        prompts = torch.randint(3, 250, (3, 40), generator=torch.Generator().manual_seed(0)).tolist()
    Path(path).write_text("".join(json.dumps(_decode(model, prompt, steps, top)) + "\n" for prompt in prompts))
    return str(path)


@torch.no_grad()
def _decode(model, prompt, steps, top):
    output_ids, top_logprobs = [], []
    fed, cache = list(prompt), None
    for step in range(steps):
        # Unless it is given positions, as `generate` does, Bamba decodes every token at position 0.
        is_lost = step and model.config.model_type == "bamba"
        given = {"position_ids": torch.tensor([[len(prompt) + step - 1]])} if is_lost else {}
        result = model(input_ids=torch.tensor([fed], device=model.device), cache=cache, use_cache=True, **given)
        logprobs, ids = result.logits[0, -1].float().log_softmax(-1).topk(top)
        fed, cache = [ids[0].item()], result.cache
        output_ids += fed
        top_logprobs.append(dict(zip(ids.tolist(), logprobs.tolist(), strict=True)))
    return {"prompt_ids": list(prompt), "output_ids": output_ids, "top_logprobs": top_logprobs}
