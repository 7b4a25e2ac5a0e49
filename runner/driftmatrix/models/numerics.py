"""What a route claims about its arithmetic. The floor is taken in the same."""

from dataclasses import dataclass
from functools import cache

import torch

from driftmatrix.plan.names import Precision


@dataclass(frozen=True)
class Numerics:
    compute: torch.dtype
    """Of the layers, and so of the KV cache."""
    head: torch.dtype
    """Of the logits."""
    quantized: bool = False
    """The floor also holds the error of a declared quantization."""

    @property
    def in_fp32(self) -> bool:
        return self.compute == torch.float32 and not self.quantized


NUMERICS: dict[Precision, Numerics] = {
    "bf16": Numerics(torch.bfloat16, torch.bfloat16),
    "head_fp32": Numerics(torch.bfloat16, torch.float32),
    "fp16": Numerics(torch.float16, torch.float16),
    "fp32": Numerics(torch.float32, torch.float32),
}


@cache
def widest(device: torch.device) -> torch.dtype:
    """FP64, or FP32 on a device that lacks it, as `mps` does."""
    try:
        return torch.empty(1, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32
