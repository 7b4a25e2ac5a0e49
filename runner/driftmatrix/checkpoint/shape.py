"""The shape of a model's KV cache."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shape:
    layers: int
    kv_heads: int
    head_dim: int
    vocab: int
    rotary_dim: int
    """How many leading dimensions of a head RoPE turns; 0 for a model without RoPE."""
