"""A GGUF file's RoPE settings, as transformers' `rope_parameters`."""

import math
from typing import Any

from driftmatrix.checkpoint.gguf_settings import Settings, unreadable

DIVISORS = "rope_freqs.weight"
"""The tensor that holds a divisor for each frequency."""
DEFAULT_BASE = 10_000.0
"""llama.cpp's base for a file that states none, whatever the architecture."""
_UNTURNED = 1e20


def rope_of(file: Settings, head_dim: int, partial: bool = False) -> dict[str, Any]:
    """`partial` says that transformers' model can turn a part of each head."""
    rope = {"rope_type": "default", "rope_theta": file.number("rope.freq_base", DEFAULT_BASE)}
    turned = file.count("rope.dimension_count", head_dim)
    if turned > head_dim or (turned < head_dim and not partial):
        raise file.refusal("rope.dimension_count")
    if partial:
        rope["partial_rotary_factor"] = _share(turned, head_dim)
    return rope | _scaling(file)


def _share(part: int, whole: int) -> float:
    """transformers multiplies the share out again and rounds down, which must not lose a dimension."""
    return part / whole if int(part / whole * whole) == part else math.nextafter(part / whole, 1)


def _scaling(file: Settings) -> dict[str, Any]:
    if file.has("rope_factors_long.weight"):
        # llama.cpp picks the long or the short factors by its context size, and transformers by the request's length.
        raise unreadable(file.header, "it has LongRoPE (rope_factors_long.weight), whose factors depend on the engine")
    file.only("rope.scaling.type", "none", "linear", "yarn")
    kind = file.take("rope.scaling.type") or "linear"
    factor = file.number("rope.scaling.factor", file.number("rope.scale_linear", 0)) or 1.0
    betas = {
        name: file.number(f"rope.scaling.yarn_{name}", usual) for name, usual in (("beta_fast", 32), ("beta_slow", 1))
    }
    if kind == "none" or factor == 1:
        return {}
    if factor < 1:
        raise file.refusal("rope.scaling.factor")
    if kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    original = file.count("rope.scaling.original_context_length", file.count("context_length"))
    gain = (1 + 0.1 * math.log(factor)) * file.number("rope.scaling.attn_factor", 1)
    yarn = {"factor": factor, "original_max_position_embeddings": original, "attention_factor": gain}
    # The file has no key for `truncate`. llama.cpp rounds the ends of the ramp for all models, gpt-oss too.
    return {"rope_type": "yarn", **yarn, **betas, "truncate": True}


def with_divisors(file: Settings, rope: dict[str, Any], head_dim: int) -> dict[str, Any]:
    """Llama 3 stores a divisor for each frequency, which is all that longrope is when its two lists are equal."""
    if not file.has(DIVISORS):
        return rope
    divisors = _divisors(file, rope, head_dim)
    lists = {"short_factor": divisors, "long_factor": divisors, "factor": 1.0, "attention_factor": 1.0}
    return rope | {"rope_type": "longrope", **lists, "original_max_position_embeddings": file.count("context_length")}


def proportional(file: Settings, rope: dict[str, Any], head_dim: int) -> dict[str, Any]:
    """Gemma 4 leaves its slowest frequencies unturned, and the file says so with huge divisors."""
    divisors = _divisors(file, rope, head_dim)
    turned = divisors.count(1)
    if any(one < _UNTURNED for one in divisors[turned:]):
        raise unreadable(file.header, f"its tensor {DIVISORS} does more than leave the slowest frequencies unturned")
    return rope | {"rope_type": "proportional", "partial_rotary_factor": _share(2 * turned, head_dim)}


def _divisors(file: Settings, rope: dict[str, Any], head_dim: int) -> list[float]:
    if rope["rope_type"] != "default":
        raise unreadable(file.header, f"it scales RoPE both by rope.scaling.factor and by the tensor {DIVISORS}")
    return file.vector(DIVISORS, head_dim // 2)
