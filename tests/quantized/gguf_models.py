"""Tiny models of each GGUF architecture. No setting that a file can state has its default value."""

import copy

import torch
import transformers

from tests.tiny import BOS, EOS, VOCAB


def rope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 150_000.0, **more}}


def two_ropes(**full):
    sliding = {"rope_type": "default", "rope_theta": 300.0}
    return {"rope_parameters": {"full_attention": rope(**full)["rope_parameters"], "sliding_attention": sliding}}


SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.12}
DECODER = SIZES | rope() | {"intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 512}
EPSILON = 0.003
RMS = DECODER | {"rms_norm_eps": EPSILON}
WIDE = RMS | {"head_dim": 32}
LINEAR = rope(rope_type="linear", factor=2.0)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
QWEN_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SHARED_EXPERT = QWEN_EXPERTS | {"shared_expert_intermediate_size": 64}
GEMMA = WIDE | {"query_pre_attn_scalar": 32, "sliding_window": 8, "final_logit_softcapping": 5.0}
GEMMA_27B = GEMMA | {"query_pre_attn_scalar": 16, "initializer_range": 0.04}
GEMMA4 = {
    **WIDE,
    **two_ropes(rope_type="proportional", partial_rotary_factor=0.25),
    "global_head_dim": 64,
    "sliding_window": 8,
    "final_logit_softcapping": 5.0,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "vocab_size_per_layer_input": VOCAB,
}
QWEN35 = {
    **WIDE,
    **rope(partial_rotary_factor=0.5, mrope_section=[3, 3, 2], mrope_interleaved=True),
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
STABLELM = DECODER | rope(partial_rotary_factor=0.5) | {"layer_norm_eps": EPSILON}
FALCON = SIZES | rope() | {"layer_norm_epsilon": EPSILON}
NEWER_FALCON = FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}
MAMBA = {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 8, "time_step_rank": 6, "conv_kernel": 3}

MODELS = {
    "llama": ("llama", WIDE | LINEAR | {"attention_bias": True, "mlp_bias": True}),
    "llama-3": ("llama", RMS | rope(**LLAMA3) | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", WIDE | EXPERTS),
    "qwen2": ("qwen2", RMS | rope(**YARN)),
    "qwen2moe": ("qwen2_moe", RMS | SHARED_EXPERT),
    "qwen3": ("qwen3", WIDE),
    "qwen3moe": ("qwen3_moe", WIDE | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35 | SHARED_EXPERT),
    "gemma2": ("gemma2", GEMMA | LINEAR | {"attn_logit_softcapping": 2.0}),
    "gemma2-27b": ("gemma2", GEMMA_27B | {"num_hidden_layers": 46}),
    "gemma3": ("gemma3_text", GEMMA | two_ropes(rope_type="linear", factor=8.0) | {"num_hidden_layers": 7}),
    "gemma3-27b": ("gemma3_text", GEMMA_27B | two_ropes() | {"num_hidden_layers": 62}),
    "gemma4": (
        "gemma4_text",
        GEMMA4 | {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3, "moe_intermediate_size": 32},
    ),
    "gpt-oss": ("gpt_oss", WIDE | EXPERTS | rope(**YARN, beta_fast=32.0, beta_slow=1.0) | {"sliding_window": 8}),
    "minimax-m2": ("minimax_m2", RMS | EXPERTS | rope(partial_rotary_factor=0.5) | {"head_dim": 32}),
    "phi3": ("phi3", RMS | rope(partial_rotary_factor=0.75)),
    "stablelm": ("stablelm", STABLELM | {"use_qkv_bias": True}),
    "stablelm-12b": ("stablelm", STABLELM | {"use_parallel_residual": True, "qk_layernorm": True}),
    "starcoder2": ("starcoder2", DECODER | {"norm_epsilon": EPSILON}),
    "nemotron": ("nemotron", DECODER | rope(partial_rotary_factor=0.75) | {"norm_eps": EPSILON}),
    "lfm2": (
        "lfm2",
        DECODER | {"norm_eps": EPSILON, "full_attn_idxs": [1], "conv_L_cache": 4, "block_auto_adjust_ff_dim": False},
    ),
    "falcon-7b": ("falcon", FALCON),
    "falcon-11b": ("falcon", NEWER_FALCON | {"num_ln_in_parallel_attn": 1}),
    "falcon-40b": ("falcon", NEWER_FALCON),
    "gpt2": ("gpt2", SIZES | {"n_inner": 96, "n_positions": 512, "layer_norm_epsilon": EPSILON}),
    "bloom": ("bloom", SIZES | {"layer_norm_epsilon": EPSILON}),
    "mamba": ("mamba", MAMBA | {"layer_norm_epsilon": EPSILON}),
    "falcon-mamba": ("falcon_mamba", MAMBA | {"layer_norm_epsilon": EPSILON, "mixer_rms_eps": EPSILON}),
}


def save_model(folder, name, **changes):
    model_type, settings = MODELS[name]
    tokens = {"vocab_size": VOCAB, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(tokens | settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, weight in model.state_dict().items():
        if weight.ndim == 1 or key.endswith("bias") or not weight.any():
            weight.add_(torch.rand_like(weight) * 0.6 - 0.3)
    model.save_pretrained(folder)
    return str(folder)
