"""Bugs in one sub-layer of a Llama with grouped queries. Each spoils the decoder layer that it is given, in place."""

from collections.abc import Callable

import torch
from torch import nn

from tests.ports.spoil import after, before, each, keywords, quantize, reload, swap, window, zero_tail


def _in(sublayer, edit):
    """A fault from an edit that needs only the sub-layer."""
    return sublayer, lambda layer, model: edit(getattr(layer, sublayer))


def _rotation(change):
    """Replace RoPE's tables by `change(cos, sin)`."""
    return keywords(lambda kwargs: {"position_embeddings": change(*kwargs["position_embeddings"])})


def _wrong_theta(layer, model):
    size = layer.self_attn.head_dim
    theta = model.config.rope_parameters["rope_theta"] / 10

    def tables(kwargs):
        cos, _ = kwargs["position_embeddings"]
        frequencies = theta ** -(torch.arange(0, size, 2, device=cos.device) / size)
        angles = kwargs["position_ids"][..., None] * frequencies.repeat(2)
        return {"position_embeddings": (angles.cos().to(cos), angles.sin().to(cos))}

    keywords(tables)(layer.self_attn)


def _interleaved_rope(attention):
    def pair_neighbours(w):
        return w.unflatten(0, (-1, attention.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)

    reload(pair_neighbours, "q_proj.weight", "k_proj.weight")(attention)


def _scale_applied_twice(attention):
    attention.scaling **= 2


def _scale_left_out(attention):
    attention.scaling = 1.0


def _kv_heads_tiled(layer, model):
    """Query head h reads KV head h mod their number."""
    attention, heads = layer.self_attn, torch.arange(model.config.num_attention_heads)
    order = (heads % model.config.num_key_value_heads).argsort(stable=True)
    rows = (order[:, None] * attention.head_dim + torch.arange(attention.head_dim)).flatten()
    reload(lambda w: w[rows], "q_proj.weight")(attention)
    reload(lambda w: w[:, rows], "o_proj.weight")(attention)


def _last_head_dropped(layer, model):
    before(lambda x: zero_tail(x, 1 / model.config.num_attention_heads))(layer.self_attn.o_proj)


def _values_zero_in_decoding(attention):
    after(lambda x: torch.zeros_like(x) if x.shape[1] == 1 else x)(attention.v_proj)


def _gelu(mlp):
    mlp.act_fn = nn.GELU()


def _sigmoid(mlp):
    mlp.act_fn = nn.Sigmoid()


def _neighbours_weights(layer, model):
    layers = list(model.model.layers)
    layer.mlp.load_state_dict(layers[layers.index(layer) - 1].mlp.state_dict())


FAULTS: dict[str, tuple[str, Callable[[nn.Module, nn.Module], None]]] = {
    "rope_left_out": _in("self_attn", _rotation(lambda cos, sin: (torch.ones_like(cos), torch.zeros_like(sin)))),
    "rope_theta_ten_times_too_small": ("self_attn", _wrong_theta),
    "rope_pairs_interleaved": _in("self_attn", _interleaved_rope),
    "scale_applied_twice": _in("self_attn", _scale_applied_twice),
    "scale_left_out": _in("self_attn", _scale_left_out),
    "kv_heads_tiled": ("self_attn", _kv_heads_tiled),
    "keys_and_values_swapped": _in("self_attn", swap("k_proj.weight", "v_proj.weight")),
    "output_projection_transposed": _in("self_attn", reload(lambda w: w.T, "o_proj.weight")),
    "last_head_dropped": ("self_attn", _last_head_dropped),
    "stray_window": _in("self_attn", window(16)),
    "kv_cache_in_three_bits": _in("self_attn", each(after(lambda x: quantize(x, 3)), "k_proj", "v_proj")),
    "values_not_stored_in_decoding": _in("self_attn", _values_zero_in_decoding),
    "gate_and_up_swapped": _in("mlp", swap("gate_proj.weight", "up_proj.weight")),
    "gelu_for_silu": _in("mlp", _gelu),
    "sigmoid_for_silu": _in("mlp", _sigmoid),
    "second_rank_not_summed": _in("mlp", each(before(lambda x: zero_tail(x, 1 / 2)), "down_proj")),
    "output_reduced_twice": _in("mlp", after(lambda x: 2 * x)),
    "weights_of_the_layer_before": ("mlp", _neighbours_weights),
    "weights_truncated_to_four_bits": _in("mlp", reload(lambda w: quantize(w, 4, torch.trunc), "weight")),
    "activations_saturate": _in("mlp", each(before(lambda x: x.clamp(-0.5, 0.5)), "down_proj")),
}
