"""For each of transformers' weights, the GGUF tensors that hold it, and how to undo what the converter did to them."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_OUTSIDE_LAYERS = {
    "token_embd": "embed_tokens wte word_embeddings embeddings",
    "position_embd": "wpe",
    "token_embd_norm": "word_embeddings_layernorm embedding_norm",
    "output_norm": "norm ln_f norm_f",
    "output": "lm_head",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_IN_LAYERS = {
    "attn_norm": "input_layernorm ln_1 ln_mlp operator_norm norm",
    "attn_norm_2": "ln_attn",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj attn.c_attn self_attention.query_key_value linear_attn.in_proj_qkv",
    "attn_output": "self_attn.o_proj self_attn.out_proj attn.c_proj self_attention.dense",
    "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "attn_gate": "linear_attn.in_proj_z",
    "ffn_norm": "post_attention_layernorm pre_feedforward_layernorm ln_2 ffn_norm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "ffn_gate": "mlp.gate_proj feed_forward.w1",
    "ffn_up": "mlp.up_proj mlp.gate_up_proj mlp.c_fc mlp.dense_h_to_4h feed_forward.w3",
    "ffn_down": "mlp.down_proj mlp.c_proj mlp.dense_4h_to_h feed_forward.w2",
    "ffn_gate_inp": "mlp.gate mlp.router router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "exp_probs_b.bias": "mlp.e_score_correction_bias mlp.gate.e_score_correction_bias",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj experts.gate_up_proj",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.weight": "mlp.experts.down_proj experts.down_proj",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ssm_in": "mixer.in_proj",
    "ssm_x": "mixer.x_proj",
    "ssm_dt": "mixer.dt_proj",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "mixer.A_log linear_attn.A_log",
    "ssm_d": "mixer.D",
    "ssm_conv1d": "mixer.conv1d linear_attn.conv1d",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "mixer.out_proj linear_attn.out_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.out_proj": "conv.out_proj",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}
_OUTER, _INNER = (
    {theirs: ours for ours, names in table.items() for theirs in names.split()}
    for table in (_OUTSIDE_LAYERS, _IN_LAYERS)
)
_NORM_AFTER_ATTENTION = ("gemma2", "gemma3", "gemma4", "gpt-oss", "qwen35", "qwen35moe")
"""The architectures in which `post_attention_layernorm` is not called `ffn_norm`."""
_NORMS_PLUS_ONE = ("gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe")
"""The architectures whose norms multiply by 1 plus their weight. The file holds that sum."""
_NAME = re.compile(
    r"(?:(?:model|transformer|backbone)\.)?(?:(?:layers|h)\.(?P<layer>\d+)\.)?(?P<part>.+?)"
    r"(?:\.norms\.(?P<head>\d+))?(?P<end>\.weight|\.bias)?"
)


@dataclass(frozen=True)
class Source:
    tensors: tuple[str, ...]
    restore: Callable[..., Tensor]
    """Takes those tensors and gives the weight, perhaps without its axes of length 1."""


def source_of(weight: str, architecture: str, config: Any, present: Container[str]) -> Source | None:
    """None for a weight that GGUF has no name for. `present` holds the names of the file's tensors."""
    found = _NAME.fullmatch(weight)
    if not found or not (part := (_INNER if found["layer"] else _OUTER).get(found["part"])):
        return None
    if found["part"] == "post_attention_layernorm" and architecture in _NORM_AFTER_ATTENTION:
        part = "post_attention_norm"
    name = (f"blk.{found['layer']}." if found["layer"] else "") + part + (found["end"] or "")
    if found["head"]:  # StableLM has a norm for each head, and the file stacks them
        return Source((name,), lambda norms: norms[int(found["head"])])
    if part.startswith("ffn_gate_up_exps") and (name not in present or architecture == "gpt-oss"):
        join = _interleaved if architecture == "gpt-oss" else lambda gate, up: torch.cat([gate, up], 1)
        return Source((name.replace("gate_up", "gate"), name.replace("gate_up", "up")), join)
    return Source((name,), lambda tensor: _restored(tensor, part + (found["end"] or ""), architecture, config))


def _interleaved(gate: Tensor, up: Tensor) -> Tensor:
    """gpt-oss has its experts' outputs on the last axis, gate and up in turn."""
    joined = torch.stack([gate, up], 2).flatten(1, 2)
    return joined.mT if joined.ndim == 3 else joined


def _restored(tensor: Tensor, name: str, architecture: str, config: Any) -> Tensor:
    """`name` is the tensor's name in its block."""
    part = name.partition(".")[0]
    if name.endswith("norm.weight") and part != "ssm_norm":
        return tensor - 1 if architecture in _NORMS_PLUS_ONE else tensor
    if part == "ssm_a":
        tensor = (-tensor).log()
    if architecture == "llama" and part in ("attn_q", "attn_k"):  # RoPE pairs neighbouring rows, and not halves
        return torch.unflatten(tensor, 0, (-1, config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
    if architecture in ("falcon", "bloom") and part == "attn_qkv":
        return _by_kv_head(tensor, config.hidden_size, config.hidden_size // config.num_attention_heads)
    if architecture == "gpt2" and part in ("attn_qkv", "attn_output", "ffn_up", "ffn_down"):
        return tensor.t()
    if architecture == "gpt-oss" and name == "ffn_down_exps.weight":
        return tensor.mT
    return _values_by_key_head(tensor, part, config) if architecture.startswith("qwen35") else tensor


def _by_kv_head(tensor: Tensor, hidden: int, head_dim: int) -> Tensor:
    """The file has all queries, then all keys, then all values. The model has each KV head after its own queries."""
    keys = (len(tensor) - hidden) // 2
    parts = [one.unflatten(0, (keys // head_dim, -1)) for one in tensor.split([hidden, keys, keys])]
    return torch.cat(parts, 1).flatten(0, 1)


def _values_by_key_head(tensor: Tensor, part: str, config: Any) -> Tensor:
    """In Qwen3.5's linear attention, the file has the first value head of every key head, then the second, and so on.

    The model keeps the value heads of one key head together.
    """
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads

    def grouped(rows: Tensor) -> Tensor:
        return torch.unflatten(rows, 0, (value_heads // key_heads, key_heads, -1)).transpose(0, 1).flatten(0, 2)

    if part in ("attn_qkv", "ssm_conv1d"):  # queries and keys come first
        start = 2 * key_heads * config.linear_key_head_dim
        return torch.cat([tensor[:start], grouped(tensor[start:])])
    if part == "ssm_out":
        return grouped(tensor.T).T
    return grouped(tensor) if part in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt") else tensor
