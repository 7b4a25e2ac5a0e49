"""A model with another attention kernel: one of transformers' own, or the one that live routes decode with."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from driftmatrix.models.long_attention import mask_by, part_of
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
AttentionMaskInterface.register("driftmatrix_sdpa", partial(mask_by, sdpa_mask))


def with_kernel(model: Model, kernel: str) -> Model:
    module = model.twin()
    module.set_attn_implementation(kernel)
    return Model(module, model.dtype)


def other_kernel(model: Model) -> Literal["eager", "sdpa"] | None:
    """The stock attention kernel that `model` could use and does not, if it has two."""
    if model.module.config._attn_implementation != "eager":
        return "eager"
    return "sdpa" if model.module._supports_sdpa else None


def live_twin(model: Model, kernel: str | None = None) -> Model:
    """`model` for a live route: with the kernel asked for, or else with folded decode steps where it can have them."""
    if kernel:
        return with_kernel(model, kernel)
    module = model.twin()
    if module.config._attn_implementation == "sdpa" and module._supports_attention_backend:
        module.config._attn_implementation = "driftmatrix_sdpa"
    return Model(module, model.dtype)


def token_by_token(
    prompt: int, attend: Callable[..., Any], part: nn.Module, *given: Any, **named: Any
) -> tuple[Tensor, None]:
    """Attention over a whole sequence in the calls that decoding makes: one for the prompt, then one for each token."""
    query, key, value, mask = (*given[:3], given[3] if given[3:] else named.pop("attention_mask", None))

    def rows(start: int, stop: int) -> Tensor:
        seen = part_of(mask, start, stop, stop)
        parts = query[:, :, start:stop], key[:, :, :stop], value[:, :, :stop]
        mixed: Tensor = attend(part, *parts, seen, *given[4:], **named)[0]
        return mixed

    return torch.cat([rows(0, prompt), *(rows(at, at + 1) for at in range(prompt, query.shape[2]))], dim=1), None
