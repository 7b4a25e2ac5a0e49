"""A GGUF file of a tiny model, as llama.cpp's converter lays it out. The `gguf` package names and writes the tensors.

That converter is in no package, so its steps are redone here. llama-server runs these files, which checks them.
"""

import re
from collections import defaultdict

import gguf
import torch

from tests.cells import load
from tests.tiny import BOS, EOS, byte_tokenizer
from tools.write_gguf import pair_adjacent

ARCHITECTURES = {
    "mixtral": "llama",
    "falcon_mamba": "mamba",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "minimax_m2": "minimax-m2",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
SPELLINGS = {
    "block_count": "num_hidden_layers n_layer",
    "embedding_length": "hidden_size n_embd",
    "context_length": "max_position_embeddings n_positions",
    "feed_forward_length": "intermediate_size n_inner ffn_hidden_size",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel linear_conv_kernel_dim",
    "ssm.state_size": "state_size linear_key_head_dim",
    "ssm.time_step_rank": "time_step_rank linear_num_value_heads",
    "ssm.group_count": "linear_num_key_heads",
}
ROPE_KEYS = {
    "rope_theta": "freq_base",
    "factor": "scaling.factor",
    "original_max_position_embeddings": "scaling.original_context_length",
    "beta_fast": "scaling.yarn_beta_fast",
    "beta_slow": "scaling.yarn_beta_slow",
}


def tiny_gguf(folder, out, kind="Q8_0", keys=None, tensors=None):
    """`keys` and `tensors` are added to the file's own, and None takes one away. A key is as in SPELLINGS."""
    model = load(folder).float()
    architecture = ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    writer = gguf.GGUFWriter(out, architecture)
    for key, value in (settings_of(model, architecture) | (keys or {})).items():
        if value is not None:
            adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
            adders.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
    add_tokenizer(writer, model.config.vocab_size)
    for name, weight in (tensors_of(model, architecture) | (tensors or {})).items():
        if weight is not None:
            blocks = name.endswith(".weight") and weight.ndim > 1 and weight.shape[-1] % 32 == 0
            stored = gguf.GGMLQuantizationType[kind if blocks else "F32"]
            writer.add_tensor(name, gguf.quantize(weight.contiguous().numpy(), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def add_tokenizer(writer, size):
    ids = byte_tokenizer().get_vocab()
    pieces = [*sorted(ids, key=ids.get), "ĠĠ", *(f"[PAD{index}]" for index in range(len(ids) + 1, size))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if one in (BOS, EOS) else gguf.TokenType.NORMAL for one in range(size)]
    )
    writer.add_token_merges(["Ġ Ġ"])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)


def settings_of(model, architecture):
    config = model.config.to_dict()
    keys = {"context_length": 512, "feed_forward_length": 4 * config.get("hidden_size", 0)}
    for key, names in SPELLINGS.items():
        keys[key] = next(filter(None, map(config.get, names.split())), keys.get(key))
    if ropes := config.get("rope_parameters"):
        rope = ropes.get("full_attention", ropes)
        stated = ROPE_KEYS if rope["rope_type"] in ("linear", "yarn") else ["rope_theta"]
        keys |= {f"rope.{ROPE_KEYS[name]}": rope.get(name) for name in stated}
        keys["rope.scaling.type"] = rope["rope_type"] if "factor" in stated else None
        keys["rope.freq_base_swa"] = ropes.get("sliding_attention", {}).get("rope_theta")
        width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        keys["rope.dimension_count"] = int(width * rope.get("partial_rotary_factor", 1))
    return keys | own_settings(model, config, architecture)


def own_settings(model, config, architecture):
    kinds = config.get("layer_types") or []
    match architecture:
        case "falcon":
            return {"tensor_data_layout": "jploski"}
        case "gpt-oss":
            return {"expert_feed_forward_length": config["intermediate_size"]}
        case "minimax-m2":
            return {"expert_feed_forward_length": config["intermediate_size"], "expert_gating_func": 2}
        case "nemotron":
            return {"attention.layer_norm_epsilon": config["norm_eps"]}
        case "stablelm":
            return {"use_parallel_residual": True}
        case "lfm2":
            return {"attention.head_count_kv": [config["num_key_value_heads"] * (one != "conv") for one in kinds]}
        case "mamba":
            return {
                "feed_forward_length": 0,
                "attention.head_count": 0,
                "attention.layer_norm_rms_epsilon": config["layer_norm_epsilon"],
                "ssm.inner_size": config["intermediate_size"],
                "ssm.dt_b_c_rms": config["model_type"] == "falcon_mamba",
            }
        case "qwen35" | "qwen35moe":
            return {
                "ssm.inner_size": config["linear_value_head_dim"] * config["linear_num_value_heads"],
                "full_attention_interval": kinds.index("full_attention") + 1,
                "rope.dimension_sections": [*config["rope_parameters"]["mrope_section"], 0],
            }
        case "gemma4":
            layers = [model.config.per_layer_config[index] for index in range(len(kinds))]
            widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
            return {
                **dict.fromkeys(widths, layers[-1].head_dim),
                **{f"{key}_swa": layers[0].head_dim for key in widths},
                "attention.head_count_kv": [one.num_key_value_heads for one in layers],
                "attention.sliding_window_pattern": [one == "sliding_attention" for one in kinds],
                "feed_forward_length": [one.mlp.up_proj.out_features for one in model.model.layers],
                "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
            }
    return {}


def tensors_of(model, architecture):
    config = model.config
    (member,) = (one for one, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, found = gguf.get_tensor_name_map(member, config.num_hidden_layers), defaultdict(list)
    for name, weight in model.state_dict().items():
        if name != "lm_head.weight" or not config.tie_word_embeddings:
            for part, values in converted(as_saved(name, architecture), weight, architecture, config):
                ours = names.get_name(part, try_suffixes=(".weight", ".bias", ".scale"))
                assert ours, f"the gguf package has no name for {part}"
                found[ours].append(values)
    tensors = {name: torch.stack(parts) if len(parts) > 1 else parts[0] for name, parts in found.items()}
    return tensors | rope_divisors(model)


def as_saved(name, architecture):
    """The name by which the converter looks a weight up."""
    for pattern, replacement in {
        r"\.norms\.\d+": "",
        r"(_proj|e_score_correction)_bias$": r"\1.bias",
        r"mlp\.(gate\.)?e_score": "block_sparse_moe.e_score",
        r"(_proj|sinks|layer_scalar)$": r"\1.weight",
        r"dt_bias$": "dt_proj.bias",
        r"router\.scale": "router.proj.scale",
        r"router\.per_expert_scale": "experts.down_proj.scale",
    }.items():
        name = re.sub(pattern, replacement, name)
    return name.removeprefix("transformer.") if architecture == "bloom" else name


def converted(name, weight, architecture, config):
    if "experts.gate_up_proj" in name and architecture != "gemma4":
        halves = weight.chunk(2, 1)
        if architecture == "gpt-oss":
            halves = [weight[..., start::2].transpose(1, -1) for start in (0, 1)]
        return [(name.replace("gate_up", part), half) for part, half in zip(("gate", "up"), halves, strict=True)]
    if name.endswith("A_log"):
        weight = -weight.exp()
    elif name.endswith(("conv1d.weight", "conv.conv.weight", "shared_expert_gate.weight")):
        weight = weight.squeeze()
    elif name.endswith("norm.weight") and "linear_attn" not in name:
        weight = weight + (architecture in ("gemma2", "gemma3", "nemotron", "qwen35", "qwen35moe"))
    elif architecture == "llama" and re.search("[qk]_proj", name):
        weight = pair_adjacent(weight, config.head_dim or config.hidden_size // config.num_attention_heads)
    elif architecture == "gpt2" and re.search(r"c_\w+\.weight", name):
        weight = weight.T
    elif architecture == "gpt-oss" and name.endswith("down_proj.weight"):
        weight = weight.mT
    elif "query_key_value" in name:
        heads = config.num_attention_heads
        groups = weight.unflatten(0, (getattr(config, "num_key_value_heads", heads), -1, config.hidden_size // heads))
        weight = torch.cat([groups[:, part].flatten(0, 2) for part in (slice(-2), slice(-2, -1), slice(-1, None))])
    if "linear_attn" in name and ".norm." not in name:
        weight = with_value_heads_tiled(name, weight, config)
    return [(name, weight)]


def with_value_heads_tiled(name, weight, config):
    heads, each = config.linear_num_value_heads, config.linear_num_value_heads // config.linear_num_key_heads
    axis = int("out_proj" in name)
    width = 1 if weight.shape[axis] == heads else config.linear_value_head_dim
    start = weight.shape[axis] - heads * width
    order = sorted(range(heads), key=lambda head: head % each)
    rows = [*range(start), *(start + head * width + row for head in order for row in range(width))]
    return weight.index_select(axis, torch.tensor(rows))


def rope_divisors(model):
    ropes = getattr(model.config, "rope_parameters", None) or {}
    rope = ropes.get("full_attention", ropes)
    if rope.get("rope_type") not in ("llama3", "proportional"):
        return {}
    frequencies = getattr(model.model.rotary_emb, "inv_freq" if rope is ropes else "full_attention_inv_freq")
    plain = rope["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies))
    divisors = (plain / frequencies).clamp(max=1e30)
    return {"rope_freqs.weight": torch.where((divisors - 1).abs() < 1e-5, 1, divisors)}
