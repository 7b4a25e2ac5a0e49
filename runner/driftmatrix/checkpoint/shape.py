"""Sizes and limits that any model's config.json states, in its old and new spellings."""

from dataclasses import dataclass
from typing import Any

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.errors import InputError


@dataclass(frozen=True)
class Shape:
    layers: int
    kv_heads: int
    head_dim: int
    vocab: int
    rotary_dim: int
    """How many leading dimensions of a head RoPE turns; 0 for a model without RoPE."""


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    inner = config.get("text_config")
    return inner if isinstance(inner, dict) else config


def _size(config: dict[str, Any], *spellings: str) -> int | None:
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
    config = _text_config(checkpoint.config)
    rope = rope_settings(config)
    if rope["rope_type"] == "longrope":
        # Past this length the frequencies switch, so a cache depends on how its prompt was cut into pieces.
        return _size(rope, "original_max_position_embeddings")
    return _size(config, "max_position_embeddings", "n_positions", "max_seq_len")


def has_experts(checkpoint: Checkpoint) -> bool:
    names = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    return (_size(_text_config(checkpoint.config), *names) or 0) > 1


def kv_shape(checkpoint: Checkpoint) -> Shape:
    config = _text_config(checkpoint.config)
    layers = _size(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    heads = _size(config, "num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads")
    hidden = _size(config, "hidden_size", "n_embd", "n_embed", "d_model")
    vocab = _size(config, "vocab_size")
    if not (layers and heads and hidden and vocab):
        raise InputError(
            f"model={checkpoint.name}: config.json does not give layers, attention heads, hidden size and vocabulary. "
            "Use a causal language model with a plain KV cache."
        )
    head_dim = _size(config, "head_dim") or hidden // heads
    shared = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if shared else _size(config, "num_key_value_heads") or heads
    rope = rope_settings(config)
    rotary = 0
    if "rope_theta" in rope or "rotary_pct" in config or config.get("model_type") == "llama":
        rotary = int(head_dim * (rope.get("partial_rotary_factor") or config.get("rotary_pct") or 1))
    return Shape(layers, kv_heads, head_dim, vocab, _size(config, "rotary_dim") or rotary)
