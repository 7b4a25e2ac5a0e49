"""The lengths at which a model starts to compute in another way, so that a shorter request leaves that way untested."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.checkpoint.stated import position_limit, rope_settings, size_in, text_config

_WINDOWS = ("sliding_window", "sliding_window_size", "attention_window_size", "window_size")
_CHUNKS = ("chunk_size", "mamba_chunk_size", "block_size")
"""The keys for the number of tokens that a recurrent layer scans at once."""
_DELTA_CHUNK = 64
"""The chunk of a gated delta rule, which is fixed in its kernels and so is in no config."""
_LONGEST, _COST = 4096, 2**43
"""An edge is crossed unasked if it lies within so many tokens, and if its tokens times the model's parameters are
within this cost. That admits 4,096 tokens for two billion parameters."""


class Edge(NamedTuple):
    name: str
    """Its key in config.json, where it has one."""
    length: int
    """The most tokens that a sequence can have without crossing it."""


def edges_of(checkpoint: Checkpoint) -> list[Edge]:
    """The edges that a request can cross, the nearest first. Of several at one length, only the first is listed."""
    limit, found = position_limit(checkpoint), dict[int, str]()
    for name, length in _stated(text_config(checkpoint.config)):
        if length and (not limit or length + 1 < limit):
            found.setdefault(length, name)
    return [Edge(name, length) for length, name in sorted(found.items())]


def affordable_length(checkpoint: Checkpoint) -> int:
    """The furthest edge that is crossed unasked, in tokens."""
    config = text_config(checkpoint.config)
    layers, width = size_in(config, "num_hidden_layers", "n_layer"), size_in(config, "hidden_size", "n_embd", "d_model")
    parameters = 12 * (layers or 1) * (width or 1) ** 2  # that a token meets in a plain transformer of these sizes
    return min(_LONGEST, _COST // parameters)


def _stated(config: dict[str, Any]) -> Iterator[tuple[str, int | None]]:
    kinds = str(config.get("layer_types") or config.get("attention_layers") or "")
    if config.get("use_sliding_window") is not False and (
        not kinds or any(w in kinds for w in ("slid", "local", "compr"))
    ):
        yield from ((name, size_in(config, name)) for name in _WINDOWS)
    yield from ((name, size_in(config, name)) for name in ("attention_chunk_size", "index_topk"))
    if config.get("attn_temperature_tuning"):
        yield "floor_scale", size_in(config, "floor_scale")

    rope = rope_settings(config)
    for one in (rope, *(by_layer for by_layer in rope.values() if isinstance(by_layer, dict))):
        if one.get("rope_type") in ("longrope", "su") or one.get("llama_4_scaling_beta"):
            yield "original_max_position_embeddings", size_in(rope | one, "original_max_position_embeddings")
        if one.get("rope_type") == "dynamic":
            yield "max_position_embeddings", size_in(config, "max_position_embeddings")

    scans = [name for name in _CHUNKS if size_in(config, name) and (name != "block_size" or "linear" in kinds)]
    yield from ((name, config[name]) for name in scans)
    if not scans and any(name.startswith("linear_") for name in config) and "linear" in (kinds or "linear"):
        yield "linear_attention", _DELTA_CHUNK
