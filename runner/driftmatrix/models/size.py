"""How large a model is, and whether it fits in a device's memory."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from driftmatrix.plan.sizes import host_memory

SPARE = 0.8
"""The share of free memory that weights may take. The rest is for activations, caches and logits."""


@dataclass(frozen=True)
class Size:
    """A model's size, counted in parameters."""

    total: int
    per_token: int
    """The parameters that one token is multiplied with. In a mixture of experts these are far fewer than all."""
    largest_part: int
    """The parameters of the largest layer, or of the largest matrix outside the layers."""


def size_of(module: Any) -> Size:
    config, parts, per_token = module.config.get_text_config(), Counter[str](), 0
    for name, weight in module.named_parameters():
        parts[next((step for step in name.split(".") if step.isdecimal()), name)] += weight.numel()
        chosen = getattr(config, "num_experts_per_tok", None) if weight.ndim == 3 and "experts" in name else None
        per_token += weight[0].numel() * chosen if isinstance(chosen, int) else weight.numel()
    return Size(parts.total(), per_token, max(parts.values()))


def fits(nbytes: int, device: str) -> bool:
    """Weights for a GPU pass through the host's memory too."""
    free = min(psutil.virtual_memory().available, host_memory() - psutil.Process().memory_info().rss)
    return nbytes <= SPARE * (min(free, torch.cuda.mem_get_info(device)[0]) if device.startswith("cuda") else free)
