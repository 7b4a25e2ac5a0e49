"""Each module is unpacked by its own tensors and its own settings, or else it is refused."""

import json
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from safetensors.torch import load_file

from driftmatrix.checkpoint.locate import locate
from driftmatrix.checkpoint.scheme import scheme_of
from driftmatrix.errors import RouteError
from driftmatrix.models.quantized.unpacking import dequantized

FOLDER = Path(__file__).with_name("checkpoints")
UP = "model.layers.1.mlp.up_proj"
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stored(name):
    settings = json.loads((FOLDER / name / "config.json").read_text())["quantization_config"]
    return load_file(FOLDER / name / "model.safetensors"), settings


def unpacked(tensors, settings, model_type="llama"):
    config = {"model_type": model_type, "quantization_config": settings}
    checkpoint = replace(locate(str(FOLDER / "source")), config=config)
    return dequantized(checkpoint, scheme_of(checkpoint), tensors)


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["gptq-mixed", "gptq-v2-mixed", "awq-mixed"])
def test_the_tensors_alone_give_each_modules_bits_and_groups(name):
    tensors, settings = stored(name)
    assert settings["extra_config"] and not any(key.endswith("g_idx") for key in tensors)
    same(unpacked(tensors, settings | {"extra_config": None, "group_size": 16}), unpacked(tensors, settings))


def test_a_short_last_group_has_the_size_that_is_stated_for_its_module_and_is_never_guessed():
    """Four groups for 104 inputs may have 26 to 34 each."""
    tensors, settings = stored("gptq-act-order")
    module = {f"{UP}.{part}": tensors[f"{UP}.{part}"] for part in ("qweight", "qzeros", "scales")}
    module[f"{UP}.qweight"], settings["desc_act"] = module[f"{UP}.qweight"][:13], False
    indexed = unpacked(module | {f"{UP}.g_idx": torch.arange(104) // 32}, settings)
    same(unpacked(module, settings), indexed)
    same(unpacked(module, settings | {"group_size": 128, "dynamic": {"+:.*up_proj": {"group_size": 32}}}), indexed)
    with pytest.raises(RouteError, match="does not tell its group size"):
        unpacked(module, settings | {"dynamic": {"+:.*up_proj": {"group_size": 26}}})


def test_the_coarsest_module_gives_the_checkpoints_bits():
    settings = {"quant_method": "gptq", "bits": 8, "dynamic": {"+:.*up_proj": {"bits": 2}, "-:lm_head": {}}}
    assert scheme_of(replace(locate(str(FOLDER / "source")), config={"quantization_config": settings})).bits == 2


@pytest.mark.parametrize(("shape", "block"), [((200, 300), (128, 128)), ((256, 128), (64, 32)), ((3, 8, 256), (1, 32))])
def test_each_fp8_value_has_the_scale_of_its_own_block(shape, block):
    """The first ends inside a block, as DeepSeek's do. The others have other blocks than config.json states."""
    weight = torch.randn(shape).to(torch.float8_e4m3fn)
    rows, columns = (torch.arange(length) // size for length, size in zip(shape[-2:], block, strict=True))
    scales = torch.rand(*shape[:-2], rows[-1] + 1, columns[-1] + 1)
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    ours = unpacked({"m.weight": weight, "m.weight_scale_inv": scales}, settings)
    same(ours, {"m.weight": weight.float() * scales[..., rows[:, None], columns]})


def test_one_fp8_scale_for_each_expert_is_not_taken_for_one_for_each_row():
    weight, scales = torch.randn(4, 4, 8).to(torch.float8_e4m3fn), torch.rand(4)
    ours = unpacked({"experts.down_proj": weight, "experts.down_proj_scale_inv": scales}, {"quant_method": "fp8"})
    same(ours["experts.down_proj"], weight.float() * scales[:, None, None])


def test_mxfp4_has_the_values_that_the_gguf_package_gives_the_same_levels_and_scales():
    """A byte holds two neighbours in a checkpoint, and two values that are 16 apart in GGUF."""
    levels, scales = torch.randint(16, (2, 6, 3, 32)).byte(), torch.randint(100, 140, (2, 6, 3)).byte()
    theirs = torch.cat([scales[..., None], levels[..., :16] | levels[..., 16:] << 4], -1).flatten(-2)
    tensors = {"down_proj_blocks": levels[..., ::2] | levels[..., 1::2] << 4, "down_proj_scales": scales}
    ours = unpacked(tensors, {"quant_method": "mxfp4"}, "gpt_oss")["down_proj"]
    same(ours.mT, torch.from_numpy(gguf.dequantize(theirs.numpy(), gguf.GGMLQuantizationType.MXFP4)))


@pytest.mark.parametrize("name", ["ct-fp8-tensor-kv", "ct-w4a16-asym"])
def test_a_frozen_compressed_tensors_checkpoint_is_read(name):
    tensors, settings = stored(name)
    same(unpacked(tensors, settings | {"quantization_status": "frozen"}), unpacked(tensors, settings))


def packed(module, preset, levels, scales):
    """The module's tensors as compressed-tensors packs them, and its group."""
    group = preset_name_to_scheme(preset, [module])
    weight = levels * scales.repeat_interleave(128, 1)
    parts = BaseCompressor.get_value_from_registry("pack-quantized").compress(
        {"weight": weight, "weight_scale": scales}, group
    )
    return {f"{module}.{part}": one for part, one in parts.items()}, group.model_dump(mode="json"), weight


@pytest.mark.parametrize("target", ["b.down_proj", "re:.*down_proj"])
def test_a_compressed_tensors_module_has_the_group_that_names_it_most_closely(target):
    usual, four, first = packed("b.up_proj", "W4A16", torch.randint(-8, 8, (8, 256)), torch.rand(8, 2))
    own, eight, second = packed("b.down_proj", "W8A16", torch.randint(-99, 99, (8, 256)), torch.rand(8, 1).repeat(1, 2))
    eight["weights"] |= {"strategy": "group", "group_size": 128}
    groups = {"group_0": four | {"targets": ["Linear"]}, "group_1": eight | {"targets": [target]}}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
    same(unpacked(usual | own, settings), {"b.up_proj.weight": first, "b.down_proj.weight": second})
    del groups["group_1"]
    with pytest.raises(RouteError, match="not packed with the 4 bits"):
        unpacked(usual | own, settings)


def test_nvfp4_weights_are_not_rounded():
    levels, scales = torch.randint(16, (8, 64)).byte(), (torch.rand(8, 4) * 400).to(torch.float8_e4m3fn)
    tensors = {
        "m.weight_packed": levels[:, ::2] | levels[:, 1::2] << 4,
        "m.weight_scale": scales,
        "m.weight_global_scale": torch.tensor([1234.5]),
    }
    groups = {"group_0": preset_name_to_scheme("NVFP4A16", ["Linear"]).model_dump(mode="json")}
    settings = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized", "config_groups": groups}
    by_hand = FP4[levels.long()] * scales.float().repeat_interleave(16, 1) / 1234.5
    torch.testing.assert_close(unpacked(tensors, settings)["m.weight"], by_hand, atol=0, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "part", "value", "phrase"),
    [
        ("gptq-act-order", "g_idx", None, "lacks the g_idx"),
        ("gptq-act-order", "g_idx", torch.full((128,), -1), "negative group"),
        ("gptq-act-order", "lora_A.weight", torch.ones(4, 128), "lora_A.weight is quantized"),
        ("awq", "qweight", torch.ones(128, 32, dtype=torch.int32), "not packed for GEMM with 4 bits"),
        ("fp8-block", "weight_zero_point", torch.ones(1), "weight_zero_point is quantized"),
        ("fp8-block", "fused", torch.ones(2, 4, 4).to(torch.float8_e4m3fn), "fused is quantized"),
        ("ct-w8a8-smoothed", "weight", torch.ones(128, 128), "not compressed"),
        ("ct-w8a8-smoothed", "weight_zero_point", torch.ones(128, 1), "weight_zero_point is quantized"),
    ],
)
def test_a_tensor_that_would_be_misread_or_dropped_is_an_error(name, part, value, phrase):
    tensors, settings = stored(name)
    tensors = {key: one for key, one in (tensors | {f"{UP}.{part}": value}).items() if one is not None}
    with pytest.raises(RouteError, match=phrase):
        unpacked(tensors, settings)
