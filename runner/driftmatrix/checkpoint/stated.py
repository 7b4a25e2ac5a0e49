"""Sizes and limits that any model's config.json states, in its old and new spellings."""

import re
from typing import Any

from driftmatrix.checkpoint.locate import Checkpoint


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def size_in(config: dict[str, Any], *spellings: str) -> int | None:
    sizes = (config.get(name) for name in spellings)
    return next((size for size in sizes if type(size) is int and size > 0), None)


def rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """`rope_parameters`, or the same from the older `rope_theta` and `rope_scaling`."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = dict(stated) if isinstance(stated, dict) else {"rope_type": repr(stated)}
    newer = config.get("rope_parameters")
    for source in (newer if isinstance(newer, dict) else {}, config):
        for name in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings"):
            if source.get(name) is not None:
                settings.setdefault(name, source[name])
    settings["rope_type"] = settings.get("rope_type") or settings.get("type") or "default"
    return settings


def position_limit(checkpoint: Checkpoint) -> int | None:
    """The most tokens that one request may hold."""
    config = text_config(checkpoint.config)
    stated, rope = size_in(config, "max_position_embeddings", "n_positions", "max_seq_len"), rope_settings(config)
    limits = [stated or 0]
    for one in (rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict))):
        # These scalings stretch the length that the model was trained on, and config.json often keeps that length.
        if stated and one.get("rope_type") in ("linear", "dynamic", "yarn") and type(one.get("factor")) in (int, float):
            limits.append(int(one["factor"] * (size_in(one, "original_max_position_embeddings") or stated)))
    return max(limits) or None


def has_experts(checkpoint: Checkpoint) -> bool:
    names = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    return (size_in(text_config(checkpoint.config), *names) or 0) > 1


def stated_vocab(checkpoint: Checkpoint) -> int | None:
    """The size of the vocabulary; None where config.json leaves it to the defaults of transformers."""
    return size_in(text_config(checkpoint.config), "vocab_size")


def rotary_dim(checkpoint: Checkpoint, head_dim: int) -> int:
    """How many leading dimensions of a head RoPE turns; 0 for a model without RoPE."""
    config = text_config(checkpoint.config)
    rope, rotary = rope_settings(config), 0
    by_kind = [one for one in rope.values() if isinstance(one, dict)]  # as in Gemma 3, for each kind of layer
    if len({one.get("partial_rotary_factor") for one in by_kind}) == 1:
        rope = rope | by_kind[0]
    if "rope_theta" in rope or "rotary_pct" in config or config.get("model_type") == "llama":
        rotary = int(head_dim * (rope.get("partial_rotary_factor") or config.get("rotary_pct") or 1))
    return size_in(config, "rotary_dim") or rotary


def least_per_token(checkpoint: Checkpoint) -> int:
    """A low estimate of the values that a token adds to K and V, by which `plan` refuses sizes that cannot fit.

    It is 0 where config.json does not say it plainly. What is judged comes from a forward pass, and never from here.
    """
    config = text_config(checkpoint.config)
    heads = size_in(config, "num_attention_heads", "n_head")
    if not heads or any(re.search("mamba|ssm|conv|linear|kv_lora|kv_shar|multi_query", name) for name in config):
        return 0
    head_dim = size_in(config, "head_dim") or (size_in(config, "hidden_size", "n_embd") or 0) // heads
    return (
        2
        * (size_in(config, "num_hidden_layers", "n_layer") or 0)
        * (size_in(config, "num_key_value_heads") or heads)
        * head_dim
    )
