"""Bugs from public reports on inference engines, each re-created on a tiny model from the cause that was found."""

import torch

from tests.ports.spoil import after, computes, each, fault, keywords, module, rms, setting, weight, window


def _norm_over_all_heads(norm, x):
    return rms(x.flatten(-2), eps=1e-5).view_as(x)


def _weigh_with_bias(router):
    """The bias should only choose the experts. Here it also enters their weights."""

    def reweigh(output):
        logits, _, chosen = output
        scores = (logits.sigmoid() + router.e_score_correction_bias).gather(1, chosen)
        return logits, router.routed_scaling_factor * scores / scores.sum(-1, keepdim=True), chosen

    after(reweigh)(router)


def _deal_groups_in_turn(mixer):
    """Head h reads B and C of group h mod n_groups, though each group belongs to a run of heads."""
    groups, heads, inner = mixer.n_groups, mixer.num_heads, mixer.intermediate_size

    def widen(tensor, start):
        """Give each head its own copy of a group's rows."""
        end = start + 2 * groups * mixer.ssm_state_size
        dealt = tensor[start:end].unflatten(0, (2, groups, -1))[:, torch.arange(heads) % groups]
        tensor.data = torch.cat([tensor[:start], dealt.flatten(0, 2), tensor[end:]])

    widen(mixer.in_proj.weight, 2 * inner)
    widen(mixer.conv1d.weight, inner)
    widen(mixer.conv1d.bias, inner)
    mixer.n_groups, mixer.conv_dim = heads, len(mixer.conv1d.bias)


def _offset_centered_norms(model):
    for part in model.modules():
        if type(part).__name__ == "Qwen4ExpTextRMSNorm":
            part.weight.add_(1)


def _window_in_global_layers(model):
    for layer, kind in zip(model.model.layers, model.config.layer_types, strict=True):
        if kind == "full_attention":
            window(model.config.sliding_window)(layer.self_attn)


FAULTS = [
    setting(
        "routed_scale_applied_twice",
        "nemotron_h",
        {"routed_scaling_factor": 2.5},
        {"routed_scaling_factor": 2.5**2},
        ("experts.down_proj",),
        source="vllm-project/vllm#45037",
    ),
    # As in Gemma 2 9B, the hidden size over the number of heads is 7/8 of a head's size.
    setting(
        "query_scale_from_hidden_size",
        "gemma2",
        {"hidden_size": 224, "head_dim": 64, "query_pre_attn_scalar": 64, "tie_word_embeddings": False},
        {"query_pre_attn_scalar": 56},
        ("q_proj.weight", "k_proj.weight"),
        source="ggml-org/llama.cpp#8444",
    ),
    fault(
        "scan_groups_dealt_in_turn",
        "mamba2",
        {"n_groups": 4, "state_size": 128},
        "module",
        ("n_groups",),
        each(_deal_groups_in_turn, "mixer"),
        source="ggml-org/llama.cpp#15625",
    ),
    weight(
        "gated_norm_weight_missing_in_decoding",
        "zamba2",
        {"mamba_ngroups": 2},
        ("mamba.norm.weight",),
        torch.ones_like,
        phase="decode",
        source="1bit-MONSTER/1bit-MONSTER#1154",
    ),
    module(
        "qk_norm_over_all_heads",
        "llama4_text",
        {},
        ("qk_norm",),
        computes(_norm_over_all_heads),
        source="vllm-project/vllm#16311",
    ),
    fault(
        "one_added_to_uncentered_norms",
        "qwen4_exp_text",
        {},
        "weight",
        ("hc_norm.weight", "q_norm.weight", "k_norm.weight", "q_layernorm.weight", "k_layernorm.weight"),
        _offset_centered_norms,
        source="Blaizzy/mlx-vlm#2041",
    ),
    fault(
        "alibi_missing_in_decoding",
        "mpt",
        {},
        "module",
        ("alibi", "alibi_bias_max"),
        each(keywords(lambda _: {"position_bias": None}), "attn"),
        phase="decode",
        source="HabanaAI/vllm-fork#503",
    ),
    module(
        "router_bias_in_the_expert_weights",
        "deepseek_v3",
        {},
        ("mlp.gate",),
        _weigh_with_bias,
        ("e_score_correction_bias",),
        source="vllm-project/vllm#12002",
    ),
    setting(
        "logits_scaling_ignored",
        "granite",
        {
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.0625,
            "logits_scaling": 9.0,
        },
        {"logits_scaling": 1.0},
        ("model.norm.weight", "lm_head.weight"),
        source="vllm-project/vllm#52158",
    ),
    fault(
        "window_in_global_layers",
        "gemma3n_text",
        {},
        "setting",
        ("layer_types", "sliding_window"),
        _window_in_global_layers,
        source="vllm-project/vllm#21863",
    ),
]
