"""Attention kernels for live routes. The reference keeps the kernel that transformers chose."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from driftmatrix.models.model import Model

FOLD_FROM = 1024
"""A lone lane shorter than this uses transformers' own call: folding gains little there, and it changes bits,
so the plainest cell could never be `exact`."""


def _folded(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> Any:
    """A decode step with each group's query heads laid along the query axis: K and V are read once, never repeated."""
    batch, heads, tokens, _ = query.shape
    special = any(options.get(name) is not None for name in ("softcap", "position_bias", "s_aux"))
    per_head = attention_mask is not None and attention_mask.shape[1] > 1
    if tokens > 1 or special or per_head or (batch == 1 and key.shape[2] < FOLD_FROM):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped = query.reshape(batch, key.shape[1], heads // key.shape[1], -1)
    mixed = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return mixed.reshape(batch, 1, heads, -1), None


AttentionInterface.register("driftmatrix_sdpa", _folded)
AttentionMaskInterface.register("driftmatrix_sdpa", sdpa_mask)


def live_twin(model: Model, kernel: str | None = None) -> Model:
    """`model` for a live route: with the kernel asked for, or else with folded decode steps where it can have them."""
    module = model.twin()
    if kernel:
        module.set_attn_implementation(kernel)
    elif module.config._attn_implementation == "sdpa" and module._supports_attention_backend:
        module.config._attn_implementation = "driftmatrix_sdpa"
    return Model(module, model.dtype)
