"""Bugs of an engineer who ports a model, each in all layers or in all layers of one kind.

Values follow published checkpoints. Windows, context lengths, caps and clips shrink with the tiny model, so that they
still bind.
"""

import torch
from torch.nn.functional import embedding, silu

from tests.ports.spoil import (
    after,
    before,
    computes,
    each,
    fault,
    module,
    quantize,
    reload,
    rms,
    setting,
    skip,
    swap,
    weight,
    zero_tail,
)


def _rope(rope_type="default", theta=1e4, **rest):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": theta, **rest}}


_LLAMA3 = _rope(
    "llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
)
_YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
_DEEPSEEK_YARN = {
    "max_position_embeddings": 163840,
    **_rope("yarn", factor=40.0, original_max_position_embeddings=4096, mscale=0.707, mscale_all_dim=0.707),
}
_LONG_FACTOR = [1.0, 1.2, 2.0, 4.5, 12.0, 30.0, 52.0, 64.0]
_LONGROPE = {
    "original_max_position_embeddings": 128,
    **_rope("longrope", short_factor=[1.0, 1.0, 1.1, 1.2, 1.5, 2.0, 2.1, 2.8], long_factor=_LONG_FACTOR),
}
_GEMMA3 = {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    }
}
_GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.0625,
    "logits_scaling": 8.0,
}
_WIDE = {"hidden_size": 128}
_QK = ("q_proj.weight", "k_proj.weight")

_SETTINGS = [
    setting("rope_theta_left_at_default", "llama", _rope(theta=5e5), {"rope_parameters.rope_theta": 1e4}),
    setting(
        "llama3_scaling_ignored", "llama", _LLAMA3, {"rope_parameters.rope_type": "default"}, ("factor", "rope_scaling")
    ),
    setting(
        "linear_scaling_ignored_in_decoding",
        "llama",
        _rope("linear", 1e5, factor=4.0),
        {"rope_parameters.factor": 1.0},
        ("rope_type", "rope_scaling"),
        phase="decode",
    ),
    setting(
        "yarn_gain_left_out",
        "qwen3",
        _rope("yarn", 1e6, **_YARN),
        {"rope_parameters.attention_factor": 1.0},
        ("q_norm.weight", "k_norm.weight"),
    ),
    fault(
        "mscale_left_out_of_softmax_in_decoding",
        "deepseek_v2",
        _DEEPSEEK_YARN,
        "setting",
        ("mscale_all_dim", "q_b_proj.weight", "q_a_layernorm.weight"),
        misread={"rope_parameters.mscale_all_dim": 0.0, "rope_parameters.attention_factor": 1.0},
        phase="decode",
    ),
    setting(
        "long_factors_on_short_context",
        "phi3",
        _LONGROPE,
        {"rope_parameters.short_factor": _LONG_FACTOR},
        ("long_factor",),
    ),
    setting("whole_head_rotated", "phi", {}, {"rope_parameters.partial_rotary_factor": 1.0}),
    setting("rotary_dim_taken_for_pairs", "gptj", {"rotary_dim": 4}, {"rotary_dim": 8}),
    setting("latent_rope_not_interleaved", "deepseek_v3", {}, {"rope_interleave": False}),
    setting(
        "local_layers_with_global_theta",
        "gemma3_text",
        _GEMMA3,
        {"rope_parameters.sliding_attention.rope_theta": 1e6},
        ("rope_local_base_freq",),
    ),
    setting(
        "local_layers_scaled_too",
        "gemma3_text",
        _GEMMA3,
        {"rope_parameters.sliding_attention.rope_type": "linear", "rope_parameters.sliding_attention.factor": 8.0},
        ("rope_scaling",),
    ),
    setting("rope_in_nope_layers", "smollm3", {}, {"no_rope_layers": [1] * 4}, ("no_rope_layer_interval",)),
    setting("window_ignored_in_prefill", "mistral", {}, {"sliding_window": None}, phase="prefill"),
    setting(
        "local_layers_see_everything", "gpt_neo", {}, {"window_size": 256}, ("attention_layers", "attention_types")
    ),
    setting("window_on_the_other_layers", "gemma2", {}, {"layer_types": ["full_attention", "sliding_attention"] * 2}),
    setting("final_cap_ignored", "gemma2", {"hidden_size": 256}, {"final_logit_softcapping": None}),
    setting(
        "attention_cap_ignored_in_decoding",
        "gemma2",
        {**_WIDE, "attn_logit_softcapping": 2.0},
        {"attn_logit_softcapping": None},
        phase="decode",
    ),
    setting("qkv_not_clipped", "olmo", {"clip_qkv": 1.0}, {"clip_qkv": None}),
    setting("residual_always_parallel", "gpt_neox", {"use_parallel_residual": False}, {"use_parallel_residual": True}),
    setting(
        "scores_not_divided_by_depth",
        "gpt2",
        {"scale_attn_by_inverse_layer_idx": True, "n_embd": 256, "tie_word_embeddings": False},
        {"scale_attn_by_inverse_layer_idx": False},
    ),
    setting("logit_scale_ignored", "cohere", {}, {"logit_scale": 1.0}, ("model.norm.weight", "lm_head.weight")),
    setting("usual_attention_scale_under_mup", "granite", _GRANITE | _WIDE, {"attention_multiplier": 32**-0.5}, _QK),
    setting("residual_multiplier_ignored", "granitemoe", _GRANITE, {"residual_multiplier": 1.0}),
    setting("scale_emb_ignored", "minicpm3", {}, {"scale_emb": 1}, ("embed_tokens",)),
    setting("key_multiplier_ignored", "falcon_h1", {"key_multiplier": 0.39}, {"key_multiplier": 1.0}, _QK),
    # The multiplier brings the embeddings down to the size of a trained Llama's, at which the epsilon counts.
    setting(
        "norm_eps_left_at_default",
        "granite",
        {"rms_norm_eps": 1e-5, "embedding_multiplier": 0.04, "attention_multiplier": 0.25},
        {"rms_norm_eps": 1e-6},
    ),
    setting("relu_not_squared", "nemotron", {}, {"hidden_act": "relu"}),
    setting("plain_silu_in_experts", "gpt_oss", {}, {"swiglu_alpha": 1.0}),
    setting("router_always_renormalizes", "olmoe", {}, {"norm_topk_prob": True}),
    setting(
        "always_two_experts",
        "qwen3_moe",
        {"num_experts_per_tok": 4, "norm_topk_prob": True},
        {"num_experts_per_tok": 2},
    ),
    setting(
        "expert_groups_ignored",
        "deepseek_v3",
        {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2},
        {"n_group": 1, "topk_group": 1},
    ),
    setting(
        "routed_scale_ignored",
        "glm4_moe",
        {"routed_scaling_factor": 2.5},
        {"routed_scaling_factor": 1.0},
        ("experts.down_proj",),
    ),
]

_NORMS = ("input_layernorm", "post_attention_layernorm", "model.norm")

_WEIGHTS = [
    weight("qkv_biases_not_loaded", "qwen2", {}, ("q_proj.bias", "k_proj.bias", "v_proj.bias"), torch.zeros_like),
    weight("output_bias_added_on_two_ranks", "starcoder2", {}, ("o_proj.bias",), lambda w: 2 * w),
    weight(
        "mlp_bias_skipped_and_never_added",
        "gpt_neox",
        {"use_parallel_residual": False},
        ("dense_4h_to_h.bias",),
        torch.zeros_like,
    ),
    weight("head_bias_not_loaded", "phi", {}, ("lm_head.bias",), torch.zeros_like),
    weight("norm_biases_not_loaded", "stablelm", {}, [f"{name}.bias" for name in _NORMS], torch.zeros_like),
    weight("norm_offset_added_twice", "gemma", {}, [f"{name}.weight" for name in _NORMS], lambda w: w + 1),
    weight("norm_offset_on_the_gated_norm", "qwen3_next", {}, ("linear_attn.norm.weight",), lambda w: w + 1),
    weight("qk_norm_weights_not_loaded", "exaone4", {}, ("q_norm.weight", "k_norm.weight"), torch.ones_like),
    fault(
        "norms_after_attention_swapped",
        "glm4",
        {},
        "weight",
        ("post_attention_layernorm.weight", "post_self_attn_layernorm.weight"),
        swap("post_attention_layernorm.weight", "post_self_attn_layernorm.weight"),
    ),
    weight("first_ranks_sinks_on_both_ranks", "gpt_oss", {}, ("sinks",), lambda w: w.chunk(2)[0].repeat(2)),
    weight(
        "expert_bias_in_the_other_layout",
        "gpt_oss",
        {},
        ("gate_up_proj_bias",),
        lambda w: torch.cat([w[:, ::2], w[:, 1::2]], -1),
    ),
    weight("router_bias_not_loaded", "glm4_moe", {}, ("e_score_correction_bias",), torch.zeros_like),
    weight("a_log_exponentiated_twice", "mamba", {"state_size": 16}, ("A_log",), lambda w: -w.exp()),
    weight("skip_term_missing_in_decoding", "mamba2", {}, ("mixer.D",), torch.zeros_like, phase="decode"),
    weight(
        "dt_bias_added_twice_in_prefill",
        "bamba",
        {"mamba_d_state": 128},
        ("dt_bias",),
        lambda w: 2 * w,
        phase="prefill",
    ),
    weight("convolution_taps_reversed", "lfm2", {}, ("conv.conv.weight",), lambda w: w.flip(-1)),
]


def _gate_after_norm(norm, x, gate):
    return norm.weight * (rms(x, norm.group_size, norm.variance_epsilon) * silu(gate)).to(norm.weight.dtype)


def _no_position_offset(table):
    table.offset = 0


_MODULES = [
    module("qk_norm_left_out", "qwen3", {}, ("q_norm", "k_norm"), skip),
    module(
        "qk_norm_head_by_head", "olmo2", {}, ("q_norm", "k_norm"), computes(lambda norm, x: norm.weight * rms(x, 16))
    ),
    module("embedding_norm_left_out", "bloom", {}, ("word_embeddings_layernorm",), skip),
    module(
        "embeddings_not_scaled",
        "gemma",
        {},
        ("embed_tokens",),
        computes(lambda table, ids: embedding(ids, table.weight)),
    ),
    module("position_offset_left_out", "opt", {}, ("embed_positions",), _no_position_offset),
    module(
        "layer_norm_as_rms_norm",
        "cohere2",
        {},
        ("input_layernorm", "model.norm"),
        computes(lambda norm, x: norm.weight * rms(x, eps=norm.variance_epsilon)),
    ),
    module(
        "shared_expert_not_gated",
        "qwen2_moe",
        {},
        ("shared_expert_gate",),
        after(lambda x: torch.full_like(x, torch.inf)),
    ),
    module(
        "shared_experts_left_out",
        "deepseek_v2",
        {},
        ("shared_experts",),
        after(torch.zeros_like),
        ("n_shared_experts", "shared_experts.down_proj.weight"),
    ),
    fault(
        "expert_gate_and_up_swapped",
        "mixtral",
        {},
        "module",
        ("gate_up_proj",),
        reload(lambda w: w.roll(w.shape[1] // 2, 1), "gate_up_proj"),
    ),
    module("latent_norm_left_out_in_decoding", "deepseek_v3", {}, ("kv_a_layernorm",), skip, phase="decode"),
    module(
        "scan_inputs_not_normalized_in_prefill",
        "jamba",
        {"mamba_d_state": 16},
        ("dt_layernorm", "b_layernorm", "c_layernorm"),
        skip,
        phase="prefill",
    ),
    module("gate_after_the_norm", "granitemoehybrid", {}, ("mamba.norm",), computes(_gate_after_norm)),
]


def _noisy(part):
    random = torch.Generator().manual_seed(0)
    after(lambda x: x * (1 + 0.15 * torch.randn(x.shape, generator=random)).to(x))(part)


def _stale_buffer(part):
    """Mix in some of the last row of the call before."""
    last = 0

    def mix(x):
        nonlocal last
        mixed, last = x + 0.2 * last, x[:, -1:]
        return mixed

    after(mix)(part)


def _drop_every_seventh_row(part):
    rows = 0

    def drop(x):
        nonlocal rows
        index = rows + torch.arange(x.shape[1], device=x.device)
        rows += x.shape[1]
        return x * (index % 7 != 6)[:, None]

    after(drop)(part)


def _coarse_exponent(x):
    """Round each value to a power of two."""
    return x.sign() * x.abs().log2().round().exp2()


def _other(name, model_type, settings, *edits, **rest):
    return fault(name, model_type, settings, "other", (), *edits, **rest)


_OTHERS = [
    _other(
        "noise_in_every_projection", "llama", {}, each(_noisy, "q_proj", "v_proj", "o_proj", "up_proj", "down_proj")
    ),
    _other(
        "activations_truncated_to_five_bits",
        "qwen2",
        {},
        each(before(lambda x: quantize(x, 5, torch.trunc)), "q_proj", "k_proj", "v_proj", "o_proj", "mlp"),
    ),
    _other("mantissas_lost_between_layers", "gpt2", {}, each(before(_coarse_exponent), "ln_1", "ln_2", "ln_f")),
    _other("output_buffers_not_cleared", "mistral", {}, each(_stale_buffer, "o_proj", "down_proj", "lm_head")),
    _other("every_seventh_row_lost", "qwen3", {}, each(_drop_every_seventh_row, "v_proj", "down_proj")),
    _other(
        "last_tile_of_every_product_skipped",
        "phi3",
        {},
        each(before(lambda x: zero_tail(x, 1 / 16)), "qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"),
    ),
    _other(
        "positions_rounded_down_to_four",
        "olmo2",
        {},
        each(computes(lambda rope, x, position_ids: type(rope).forward(rope, x, position_ids // 4 * 4)), "rotary_emb"),
    ),
    _other(
        "wrong_theta_and_no_value_bias",
        "qwen2",
        {**_WIDE, **_rope(theta=1e6)},
        reload(torch.zeros_like, "v_proj.bias"),
        misread={"rope_parameters.rope_theta": 1e4},
    ),
    _other(
        "no_window_and_wrong_activation",
        "gemma2",
        {},
        misread={"sliding_window": 256, "hidden_activation": "relu"},
    ),
    _other(
        "no_convolution_bias_and_no_final_norm_weight",
        "mamba2",
        {},
        reload(torch.zeros_like, "conv1d.bias"),
        reload(torch.ones_like, "norm_f.weight"),
    ),
]

FAULTS = [*_SETTINGS, *_WEIGHTS, *_MODULES, *_OTHERS]
