"""The config.json that a GGUF header stands for, for each architecture that is tested against llama.cpp.

What a file leaves out has the value that llama.cpp gives it, which is often not the default in transformers.
"""

from collections.abc import Callable
from typing import Any

from driftmatrix.checkpoint.gguf_header import GgufHeader
from driftmatrix.checkpoint.gguf_rope import DEFAULT_BASE, proportional, rope_of, with_divisors
from driftmatrix.checkpoint.gguf_settings import Settings, unreadable

Config = dict[str, Any]

_RMS_EPSILON, _EPSILON = "attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"
_KV_HEADS, _WINDOW, _PATTERN = "attention.head_count_kv", "attention.sliding_window", "attention.sliding_window_pattern"
_SOFTMAX, _SIGMOID = 1, 2
_MOST_LAYERS = 4096


def config_from(header: GgufHeader) -> Config:
    """Refuses the file if it has a setting that would not reach the model."""
    if header.architecture not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        raise unreadable(header, f"its architecture is {header.architecture}, and driftmatrix reads only {known}")
    if header.metadata.get("tokenizer.ggml.suppress_tokens"):
        raise unreadable(header, "driftmatrix cannot apply its setting tokenizer.ggml.suppress_tokens")
    file = Settings(header)
    if file.count("block_count") > _MOST_LAYERS:
        raise file.refusal("block_count")
    ends = (header.metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom"))
    config = {
        "vocab_size": file.shape("token_embd.weight")[0],
        "hidden_size": file.count("embedding_length"),
        "num_hidden_layers": file.count("block_count"),
        "max_position_embeddings": file.count("context_length"),
        "tie_word_embeddings": not file.has("output.weight"),
        "bos_token_id": header.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": [one for one in ends if one is not None] or None,
        "pad_token_id": None,
    } | ARCHITECTURES[header.architecture](file)
    file.refuse_the_rest()
    return config


def _head_dim(file: Settings, free: bool = True) -> int:
    """`free` says that transformers' model can have heads of another width than its hidden size gives."""
    usual = file.count("embedding_length") // file.count("attention.head_count")
    width = file.count("attention.key_length", usual)
    if not free:
        file.only("attention.key_length", usual)
    if file.count("attention.value_length", usual) != width:
        raise file.refusal("attention.value_length")
    return width


def _heads(file: Settings) -> Config:
    heads = file.count("attention.head_count")
    return {"num_attention_heads": heads, "num_key_value_heads": file.count(_KV_HEADS, heads)}


def _decoder(
    file: Settings, model_type: str, epsilon: str = "rms_norm_eps", *, partial: bool = False, free: bool = True
) -> Config:
    """What the models that are built like Llama share. `epsilon` is that setting's name in transformers."""
    width = _head_dim(file, free)
    return {
        "model_type": model_type,
        **_heads(file),
        **({"head_dim": width} if free else {}),
        "intermediate_size": file.count("feed_forward_length"),
        epsilon: file.number(_RMS_EPSILON if epsilon == "rms_norm_eps" else _EPSILON),
        "rope_parameters": rope_of(file, width, partial),
    }


def _experts(file: Settings, name: str = "num_experts", gating: int = _SOFTMAX) -> Config:
    file.only("expert_gating_func", gating)
    return {name: file.count("expert_count"), "num_experts_per_tok": file.count("expert_used_count")}


def _expert_widths(file: Settings, shared: bool) -> Config:
    """Older files do not state the widths, so the tensors give them."""
    widths = {"moe_intermediate_size": ("expert_feed_forward_length", "exps")}
    if shared:
        widths["shared_expert_intermediate_size"] = ("expert_shared_feed_forward_length", "shexp")
    return {
        name: file.count(key, file.shape(f"blk.0.ffn_down_{one}.weight")[-1]) for name, (key, one) in widths.items()
    }


def _windows(file: Settings, window: int, period: int) -> Config:
    """Each `period`-th layer attends to everything, unless the file gives another pattern."""
    layers = file.count("block_count")
    if isinstance(file.take(_PATTERN), list):
        sliding = [bool(one) for one in file.by_layer(_PATTERN, layers)]
    else:
        period = file.count(_PATTERN, period)
        sliding = [(layer + 1) % period > 0 for layer in range(layers)]
    types = ["sliding_attention" if one and window else "full_attention" for one in sliding]
    return {"layer_types": types} | ({"sliding_window": window} if window else {})


def _biases(file: Settings) -> Config:
    return {"attention_bias": file.has("blk.0.attn_q.bias"), "mlp_bias": file.has("blk.0.ffn_up.bias")}


def _llama(file: Settings) -> Config:
    """Mistral and Mixtral have this architecture too."""
    routed = file.count("expert_count", 0) > 0
    config = _decoder(file, "mixtral" if routed else "llama")
    config["rope_parameters"] = with_divisors(file, config["rope_parameters"], config["head_dim"])
    return config | (_experts(file, "num_local_experts") if routed else _biases(file))


def _qwen2(file: Settings) -> Config:
    return _decoder(file, "qwen2", free=False)


def _qwen2_moe(file: Settings) -> Config:
    experts = _experts(file) | _expert_widths(file, shared=True) | {"norm_topk_prob": False}
    return _decoder(file, "qwen2_moe", free=False) | experts | {"qkv_bias": file.has("blk.0.attn_q.bias")}


def _qwen3(file: Settings) -> Config:
    return _decoder(file, "qwen3")


def _qwen3_moe(file: Settings) -> Config:
    return _decoder(file, "qwen3_moe") | _experts(file) | _expert_widths(file, shared=False) | {"norm_topk_prob": True}


def _qwen35_mixers(file: Settings) -> Config:
    """The file counts the layers for multi-token prediction among its blocks, and decoding does not run them."""
    blocks, width, value_heads = file.count("block_count"), _head_dim(file), file.count("ssm.time_step_rank")
    period = file.count("full_attention_interval", 4)
    linear = [(layer + 1) % period for layer in range(blocks)]
    if file.take("attention.recurrent_layers") is not None:
        linear = file.by_layer("attention.recurrent_layers", blocks)
    linear = linear[: blocks - file.count("nextn_predict_layers", 0)]
    rope, sections = rope_of(file, width, partial=True), file.by_layer("rope.dimension_sections", 4)
    # The three axes take the frequencies in turn. Text has one position on all three, so each only needs an axis.
    if any(pair // 3 >= sections[pair % 3] for pair in range(file.count("rope.dimension_count", width) // 2)):
        raise file.refusal("rope.dimension_sections")
    return {
        **_heads(file),
        "head_dim": width,
        "rms_norm_eps": file.number(_RMS_EPSILON),
        "rope_parameters": rope | {"mrope_section": sections[:3], "mrope_interleaved": True},
        "num_hidden_layers": len(linear),
        "layer_types": ["linear_attention" if one else "full_attention" for one in linear],
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel"),
        "linear_key_head_dim": file.count("ssm.state_size"),
        "linear_num_key_heads": file.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.count("ssm.inner_size") // value_heads,
    }


def _qwen35(file: Settings) -> Config:
    return _qwen35_mixers(file) | {"model_type": "qwen3_5_text", "intermediate_size": file.count("feed_forward_length")}


def _qwen35_moe(file: Settings) -> Config:
    file.take("feed_forward_length")  # no layer is dense
    return _qwen35_mixers(file) | {"model_type": "qwen3_5_moe_text"} | _experts(file) | _expert_widths(file, True)


def _gemma_scale(file: Settings, layers_of_27b: int) -> Config:
    """The 27B models scale attention by another width. The file does not say so, and llama.cpp goes by the layers."""
    by_hidden = file.count("embedding_length") // file.count("attention.head_count")
    return {"query_pre_attn_scalar": by_hidden if file.count("block_count") == layers_of_27b else _head_dim(file)}


def _gemma2(file: Settings) -> Config:
    file.only("rope.freq_base_swa", file.number("rope.freq_base", DEFAULT_BASE))
    caps = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}
    config = _decoder(file, "gemma2") | _gemma_scale(file, 46) | _windows(file, file.count(_WINDOW, 4096), 2)
    return config | {name: file.number(name, usual) or None for name, usual in caps.items()}


def _two_ropes(file: Settings, full: Config) -> Config:
    """Layers with a window have a base of their own, and no scaling."""
    sliding = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", DEFAULT_BASE)}
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _gemma3(file: Settings) -> Config:
    config = _decoder(file, "gemma3_text") | _gemma_scale(file, 62) | _windows(file, file.count(_WINDOW, 0), 6)
    cap = file.number("final_logit_softcapping", 0) or None
    return config | _two_ropes(file, config["rope_parameters"]) | {"final_logit_softcapping": cap}


def _gemma4(file: Settings) -> Config:
    """Layers with a window have other heads than the rest, and the last layers may share the KV of earlier ones."""
    layers, windows = file.count("block_count"), _windows(file, file.count(_WINDOW), 6)
    sliding = [kind == "sliding_attention" for kind in windows["layer_types"]]
    if sliding[-1] or not any(sliding):  # transformers would change the last layer's kind
        raise file.refusal(_PATTERN)
    wide, narrow, full = _head_dim(file), file.count("attention.key_length_swa"), sliding.index(False)
    file.only("attention.value_length_swa", narrow)
    file.only("rope.dimension_count_swa", narrow)
    kv_heads, inner = file.by_layer(_KV_HEADS, layers), file.by_layer("feed_forward_length", layers)
    keys_are_values = not file.has(f"blk.{full}.attn_v.weight")
    config = {
        "model_type": "gemma4_text",
        "num_attention_heads": file.count("attention.head_count"),
        # The shapes of the tensors are checked later, and with them the counts of the other layers.
        "num_key_value_heads": kv_heads[sliding.index(True)],
        "num_global_key_value_heads": kv_heads[full] if keys_are_values else None,
        "attention_k_eq_v": keys_are_values,
        "head_dim": narrow,
        "global_head_dim": wide,
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_kv_shared_layers": file.count("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": file.shape("token_embd.weight")[0],
        "rms_norm_eps": file.number(_RMS_EPSILON),
        "final_logit_softcapping": file.number("final_logit_softcapping", 30) or None,
    }
    if file.has("blk.0.ffn_gate_inp.weight"):
        config |= _experts(file) | _expert_widths(file, shared=False) | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    else:
        file.take("expert_feed_forward_length")
    return config | windows | _two_ropes(file, proportional(file, rope_of(file, wide), wide))


def _gpt_oss(file: Settings) -> Config:
    file.only("rope.freq_base_swa", file.number("rope.freq_base", DEFAULT_BASE))
    config = _decoder(file, "gpt_oss") | _experts(file, "num_local_experts") | _windows(file, file.count(_WINDOW), 2)
    return config | {"intermediate_size": file.count("expert_feed_forward_length")}


def _minimax_m2(file: Settings) -> Config:
    file.only("expert_feed_forward_length", file.count("feed_forward_length"))
    return _decoder(file, "minimax_m2", partial=True) | _experts(file, "num_local_experts", _SIGMOID)


def _phi3(file: Settings) -> Config:
    original = file.count("rope.scaling.original_context_length", file.count("context_length"))
    stated: Config = {"sliding_window": file.count(_WINDOW, 0) or None, "original_max_position_embeddings": original}
    config = _decoder(file, "phi3", partial=True, free=False) | stated
    if config["rope_parameters"]["rope_type"] != "default":  # transformers would read YaRN as LongRoPE
        raise file.refusal("rope.scaling.factor")
    return config


def _stablelm(file: Settings) -> Config:
    file.take("use_parallel_residual")  # the converter writes true where config.json is silent, so the tensors decide
    return _decoder(file, "stablelm", "layer_norm_eps", partial=True, free=False) | {
        "use_parallel_residual": not file.has("blk.0.ffn_norm.weight"),
        "use_qkv_bias": file.has("blk.0.attn_q.bias"),
        "qk_layernorm": file.has("blk.0.attn_q_norm.weight"),
    }


def _starcoder2(file: Settings) -> Config:
    return _decoder(file, "starcoder2", "norm_epsilon", free=False) | {"use_bias": file.has("blk.0.attn_q.bias")}


def _nemotron(file: Settings) -> Config:
    return _decoder(file, "nemotron", "norm_eps", partial=True, free=False) | _biases(file)


def _lfm2(file: Settings) -> Config:
    """A layer without KV heads is a convolution."""
    kv_heads = file.by_layer(_KV_HEADS, file.count("block_count"))
    file.only(_KV_HEADS, 0, max(kv_heads))
    return {
        "model_type": "lfm2",
        "num_attention_heads": file.count("attention.head_count"),
        "num_key_value_heads": max(kv_heads),
        "layer_types": ["full_attention" if heads else "conv" for heads in kv_heads],
        "intermediate_size": file.count("feed_forward_length"),
        "block_auto_adjust_ff_dim": False,
        "norm_eps": file.number(_RMS_EPSILON),
        "conv_L_cache": file.count("shortconv.l_cache"),
        "rope_parameters": rope_of(file, _head_dim(file, free=False)),
    }


def _falcon(file: Settings) -> Config:
    file.only("tensor_data_layout", "jploski")
    config = _decoder(file, "falcon", "layer_norm_epsilon", free=False)
    kv_heads, norms = config.pop("num_key_value_heads"), 1 + file.has("blk.0.attn_norm_2.weight")
    newer = {"new_decoder_architecture": True, "num_kv_heads": kv_heads, "num_ln_in_parallel_attn": norms}
    config["ffn_hidden_size"] = config.pop("intermediate_size")
    return config | (newer if kv_heads > 1 or norms > 1 else {})


def _without_rope(file: Settings, model_type: str) -> Config:
    heads = file.count("attention.head_count")
    file.only(_KV_HEADS, heads)
    _head_dim(file, free=False)
    return {"model_type": model_type, "num_attention_heads": heads, "layer_norm_epsilon": file.number(_EPSILON)}


def _gpt2(file: Settings) -> Config:
    return _without_rope(file, "gpt2") | {"n_inner": file.count("feed_forward_length")}


def _bloom(file: Settings) -> Config:
    file.only("feed_forward_length", 4 * file.count("embedding_length"))
    file.only("attention.max_alibi_bias", 8)
    return _without_rope(file, "bloom")


def _mamba(file: Settings) -> Config:
    """FalconMamba has this architecture too, with norms inside its mixer."""
    for key in ("feed_forward_length", "attention.head_count"):
        file.only(key, 0)
    file.only("ssm.inner_size", 2 * file.count("embedding_length"))
    epsilon = file.number(_RMS_EPSILON)
    falcon = {"model_type": "falcon_mamba", "mixer_rms_eps": epsilon}
    return (falcon if file.take("ssm.dt_b_c_rms") else {"model_type": "mamba"}) | {
        "layer_norm_epsilon": epsilon,
        "conv_kernel": file.count("ssm.conv_kernel"),
        "state_size": file.count("ssm.state_size"),
        "time_step_rank": file.count("ssm.time_step_rank"),
    }


ARCHITECTURES: dict[str, Callable[[Settings], Config]] = {
    "bloom": _bloom,
    "falcon": _falcon,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "gpt2": _gpt2,
    "lfm2": _lfm2,
    "llama": _llama,
    "mamba": _mamba,
    "minimax-m2": _minimax_m2,
    "nemotron": _nemotron,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen2moe": _qwen2_moe,
    "qwen3": _qwen3,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "qwen3moe": _qwen3_moe,
    "stablelm": _stablelm,
    "starcoder2": _starcoder2,
}
