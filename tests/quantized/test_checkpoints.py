"""Checkpoints that the makers' libraries wrote, and conversions that went wrong."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from driftmatrix.checkpoint.locate import locate
from driftmatrix.checkpoint.scheme import scheme_of
from driftmatrix.errors import InputError
from tests.cells import audit, load, session
from tests.stock import generated, load_any, save_trace

FOLDER = Path(__file__).with_name("checkpoints")
SOURCE = str(FOLDER / "source")
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/expected.safetensors"))


def makers_trace(name, tmp_path):
    """What the maker's own layers computed at the last position."""
    expected = load_file(FOLDER / name / "expected.safetensors")
    last = expected["logits"][-1:]
    return save_trace(
        tmp_path / "trace", {"logits": last, "output_ids": last.argmax(-1)}, expected["input_ids"].tolist()
    )


@pytest.mark.parametrize("name", [name for name in NAMES if not re.match("ct-(fp8|w8a8)", name)])
def test_the_oracle_is_what_the_makers_own_layers_compute(name):
    expected, weights = load_file(FOLDER / name / "expected.safetensors"), session(str(FOLDER / name)).weights
    with torch.no_grad():
        ours, source = (
            one(expected["input_ids"][None]).logits[0] for one in (weights.stored("cpu").module, load(SOURCE))
        )
    error, without = ((logits - expected["logits"]).norm() / expected["logits"].norm() for logits in (ours, source))
    assert error < 0.02 < without / 2  # the makers compute in 16 bits, which alone costs 1 %


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("ct-")])
def test_compressed_tensors_weights_are_those_that_transformers_ends_up_with(name):
    theirs, ours = load(FOLDER / name, torch.bfloat16), session(str(FOLDER / name)).weights.stored("cpu").module
    theirs(torch.tensor([[5]]))  # which dequantizes them
    for key, weight in ours.named_parameters():
        assert torch.equal(weight.bfloat16(), theirs.get_parameter(key).bfloat16()), key


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_makers_checkpoint_is_a_faithful_conversion_and_its_own_output_is_no_drift(name, tmp_path):
    record = audit(str(FOLDER / name), quant_source=SOURCE, **makers_trace(name, tmp_path))
    said = {one["kind"]: one for one in record["requests"][0]["statements"]}
    assert (record["verdict"] not in ("drift", "error"), said["note.converted"]["count"]) == (True, 21), record[
        "finding"
    ]
    for value, low, high in (said["note.cost"]["kl"], said["note.cost"]["top1"]):
        assert 0 <= low <= value <= high
    assert bool(said["note.converted"]["rescaled"]) == (name in ("awq", "ct-w8a8-smoothed"))


def test_what_a_checkpoint_states_enters_the_floor_unless_the_keys_say_otherwise(tmp_path):
    model, keys = str(FOLDER / "ct-fp8-tensor-kv"), makers_trace("ct-fp8-tensor-kv", tmp_path)
    stated = audit(model, precision="fp32", **keys)
    assert (stated["verdict"] != "drift", stated["provenance"]["precision"]["kv"]) == (True, "fp8_e4m3")
    assert audit(model, precision="fp32", quant_kv=None, quant_activations=None, **keys)["verdict"] == "drift"


def changed(name, tmp_path, change=lambda tensors: None, **config):
    shutil.copytree(FOLDER / name, tmp_path / "model")
    tensors, path = load_file(FOLDER / name / "model.safetensors"), tmp_path / "model" / "config.json"
    change(tensors)
    save_file({key: one.contiguous().clone() for key, one in tensors.items()}, path.with_name("model.safetensors"))
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return str(path.parent)


def test_fp8_with_one_scale_a_tensor_is_read_as_compressed_tensors_reads_the_same_tensors(tmp_path):
    model = changed(
        "ct-fp8-tensor-kv", tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "static"}
    )
    ours, theirs = (
        session(one).weights.stored("cpu").module.state_dict() for one in (model, str(FOLDER / "ct-fp8-tensor-kv"))
    )
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_mxfp4_experts_are_read_as_transformers_reads_them(any_model, tmp_path):
    tensors, generator = (
        load_file(Path(source := any_model("gpt_oss"), "model.safetensors")),
        torch.Generator().manual_seed(0),
    )
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator).byte()
        tensors[f"{name}_scales"] = torch.randint(
            120, 123, (experts, outputs, inputs // 32), generator=generator
        ).byte()
    shutil.copytree(source, model := tmp_path / "model")
    save_file(tensors, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "mxfp4", "dequantize": True}
    }
    (model / "config.json").write_text(json.dumps(config))
    record = audit(str(model), **save_trace(tmp_path / "trace", generated(load_any(model, torch.bfloat16))))
    assert record["verdict"] in ("noise", "exact"), record["finding"]


LAYER = "model.layers.1"


def swap(tensors):
    for part in ("weight", "weight_scale_inv"):
        gate, up = (f"{LAYER}.mlp.{name}_proj.{part}" for name in ("gate", "up"))
        tensors[gate], tensors[up] = tensors[up], tensors[gate]


def edit(name, change):
    return lambda tensors: tensors.update({f"{LAYER}.{name}": change(tensors[f"{LAYER}.{name}"])})


def paired(weight):
    return weight.unflatten(0, (-1, 2, 16)).transpose(1, 2).flatten(0, 2)


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("name", "change", "operator", "phrase"),
    [
        ("fp8-block", swap, "mlp.gate_proj", f"holds the source's {LAYER}.mlp.up_proj.weight"),
        ("fp8-block", edit("mlp.down_proj.weight_scale_inv", torch.ones_like), "mlp.down_proj", "scale is dropped"),
        ("fp8-block", edit("self_attn.k_proj.weight", paired), "self_attn.k_proj", "RoPE's other pairing"),
        ("fp8-block", edit("self_attn.o_proj.weight", lambda x: x.T), "self_attn.o_proj", "transposed"),
        ("fp8-block", edit("input_layernorm.weight", lambda x: x + 1), "input_layernorm", "too large by 1"),
        ("gptq-act-order", edit("mlp.up_proj.g_idx", lambda x: x.sort().values), "mlp.up_proj", ""),
        ("awq", edit("mlp.up_proj.scales", torch.ones_like), "mlp.up_proj", "scale"),
        ("ct-mxfp4", edit("mlp.up_proj.weight_packed", lambda x: x.roll(1, 1)), "mlp.up_proj", "columns are permuted"),
    ],
)
def test_a_bad_conversion_is_drift_and_names_the_tensor(tmp_path, name, change, operator, phrase):
    model, keys = changed(name, tmp_path, change), {"prompts": "plain", "requests": 1, "output": 2}
    for file in FOLDER.glob("source/tokenizer*"):
        shutil.copy(file, model)
    record = audit(model, quant_source=SOURCE, **keys)
    found = (record["verdict"], record["stage"], record["cause"], record["operator"])
    assert (found, phrase in record["finding"]) == (
        ("drift", "conversion", "conversion", f"{LAYER}.{operator}"),
        True,
    ), record["finding"]


def test_a_changed_rope_base_is_a_bad_conversion_and_another_model_is_no_source(tmp_path, tiny):
    model = changed("fp8-block", tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 10000.0})
    keys = makers_trace("fp8-block", tmp_path)
    assert "Its RoPE base is 10,000, and the source's is 50,000" in audit(model, quant_source=SOURCE, **keys)["finding"]
    record = audit(str(FOLDER / "fp8-block"), quant_source=tiny(), **keys)
    assert (record["verdict"], "Give the model that it was made from" in record["finding"]) == ("error", True)


AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq", "bits": 4}


def compressed_tensors(stored, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, **weights}}}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "by bitsandbytes"),
        ({"group_size": 64, "bits": 4}, "by MLX"),
        ({"quant_method": "gptq", "bits": 3}, "by gptq to 3 bits"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "packed for gemv"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "with transforms"),
        ({"quant_method": "gptq"}, "not understood"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*up_proj": {"bits": 3}}}, "3 bits in some modules"),
        ({"quant_method": "gptq", "bits": 4, "pack_dtype": "int16"}, "pack_dtype int16"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "setting rotation"),
        ({"quant_method": "gptq", "bits": 4, "adapter": {"name": "lora"}}, "setting adapter"),
        ({"quant_method": "awq", "bits": 4, "backend": "llm-awq"}, "packed for llm-awq"),
        (AUTO_ROUND | {"packing_format": "auto_round:fake"}, "packed as auto_round:fake"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 8}}}, "8 bits in some modules"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"act_bits": 8}}}, "act_bits 8"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "setting rotation_config"),
        ({"quant_method": "fp8", "weight_scale_semantics": "direct"}, "weight_scale_semantics direct"),
        ({"quant_method": "mxfp4"}, "type llama"),
        (compressed_tensors("dense"), "format dense"),
        (compressed_tensors("pack-quantized", actorder="group"), "actorder group"),
    ],
)
def test_a_scheme_that_cannot_be_read_is_refused_by_name(tmp_path, settings, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "quantization_config": settings}))
    with pytest.raises(InputError, match=name):
        scheme_of(locate(str(tmp_path)))


def test_a_weight_without_its_scale_is_an_error_and_not_a_wrong_oracle(tmp_path):
    model = changed("fp8-block", tmp_path, lambda tensors: tensors.pop(f"{LAYER}.mlp.up_proj.weight_scale_inv"))
    record = audit(model, **makers_trace("fp8-block", tmp_path))
    assert (record["verdict"], f"{LAYER}.mlp.up_proj.weight is quantized" in record["finding"]) == ("error", True)


def converted(source, tmp_path, change=lambda name, weight: weight, drop="^$", **config):
    """A conversion that quantizes nothing."""
    shutil.copytree(source, model := tmp_path / "model")
    tensors = {name: change(name, one.float()) for name, one in load_file(model / "model.safetensors").items()}
    save_file({name: one for name, one in tensors.items() if not re.search(drop, name)}, model / "model.safetensors")
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | config))
    return audit(str(model), quant_source=source, requests=1, output=2)


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("name", "pattern", "factor"),
    [
        ("fp8-block", "k_proj.weight_scale_inv", 2),
        ("fp8-block", "down_proj.weight_scale_inv", 1.5),
        ("gptq-act-order", "down_proj.scales", 0.7),
        ("gptq-act-order", "0.self_attn.q_proj.scales", 0),
    ],
)
def test_wrong_scales_in_every_layer_are_not_taken_for_smoothing(tmp_path, name, pattern, factor):
    model = changed(
        name, tmp_path, lambda all: all.update({key: one * factor for key, one in all.items() if pattern in key})
    )
    record = audit(model, quant_source=SOURCE, **makers_trace(name, tmp_path))
    assert (record["cause"], record["operator"].endswith(pattern.split(".")[-2])) == ("conversion", True), record[
        "finding"
    ]


@pytest.mark.slow(inline=True)
def test_smoothing_through_a_norm_of_one_plus_its_weight_or_in_each_expert_is_faithful(tiny, tmp_path):
    factors = torch.rand(8, 128, generator=torch.Generator().manual_seed(0)) * 3 + 0.3

    def through_norm(name, weight):
        if "pre_feedforward_layernorm" in name:
            return (1 + weight) / factors[0, :96] - 1
        return weight * factors[0, :96] if re.search("(gate|up)_proj", name) else weight

    def in_experts(name, weight):
        own = (found := re.search(r"experts\.(\d)\.w([23])", name)) and factors[int(found[1])]
        return weight if not found else weight * own if found[2] == "2" else weight / own[:, None]

    for index, (family, change) in enumerate([("gemma2", through_norm), ("mixtral", in_experts)]):
        assert "are rescaled by channel" in converted(tiny(family), tmp_path / str(index), change)["finding"]


@pytest.mark.parametrize(
    ("family", "changes", "phrase"),
    [
        ("llama", {"drop": r"layers\.2\.", "num_hidden_layers": 2}, "It lacks the source's model.layers.2."),
        ("mistral", {"sliding_window": None}, "Its sliding_window is not set, and the source's is 12"),
    ],
)
def test_what_a_conversion_dropped_is_named(tiny, tmp_path, family, changes, phrase):
    assert phrase in converted(tiny(family), tmp_path, **changes)["finding"]
