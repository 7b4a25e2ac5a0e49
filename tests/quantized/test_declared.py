"""Stock transformers made to quantize as it runs, with compressed-tensors' and gguf's rounding and none of ours."""

import gguf
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from transformers import DynamicCache

from tests.cells import audit, load
from tests.stock import generated, save_trace


def by_library(values, **settings):
    arguments = QuantizationArgs(dynamic=True, **settings)
    scale, zero = compute_dynamic_scales_and_zp(values.float(), arguments, None)
    return fake_quantize(values.float(), scale, zero, arguments).to(values.dtype)


def by_ggml(values, kind=gguf.GGMLQuantizationType.Q4_0):
    return torch.from_numpy(gguf.dequantize(gguf.quantize(values.float().numpy(), kind), kind)).to(values.dtype)


def linears(module):
    return [part for part in module.model.layers.modules() if isinstance(part, torch.nn.Linear)]


def with_weights(rounded):
    def change(module):
        for part in linears(module):
            part.weight.data = rounded(part.weight.data)

    return change


def with_activations(**settings):
    def change(module):
        for part in linears(module):
            part.register_forward_pre_hook(lambda _part, given: (by_library(given[0], **settings),))

    return change


def with_cache(rounded):
    class Cache(DynamicCache):
        def update(self, key, value, *more, **named):
            return super().update(rounded(key), rounded(value), *more, **named)

    return lambda _module: {"cache": Cache()}


def trace(model, tmp_path, change, bug=None):
    module = load(model)
    options = change(module) or {}
    if bug:
        bug(module.model.layers[1])
    return {"precision": "fp32", **save_trace(tmp_path / "trace", generated(module, **options))}


def lose_attention(layer):
    layer.self_attn.o_proj.weight.data.neg_()


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
CASES = {
    "quant.kv=fp8_e4m3": with_cache(lambda x: x.to(torch.float8_e4m3fn).to(x.dtype)),
    "quant.kv=int8": with_cache(lambda x: by_library(x, strategy="tensor")),
    "quant.kv=q4_0": with_cache(by_ggml),
    "quant.activations=int8": with_activations(strategy="token"),
    "quant.activations=fp8_e4m3": with_activations(strategy="tensor", type="float"),
    "quant.weights=int8": with_weights(lambda x: by_library(x[None], strategy="token")[0]),
    "quant.weights=int4:g32": with_weights(lambda x: by_library(x, **INT4)),
}


@pytest.mark.parametrize("declared", CASES)
@pytest.mark.slow
def test_quantization_is_drift_until_it_is_declared_and_a_bug_on_top_still_is(tiny, tmp_path, declared):
    model, (key, value) = tiny("qwen3"), declared.replace(".", "_", 1).split("=")
    keys = trace(model, tmp_path, CASES[declared])
    record = audit(model, **keys)
    is_offered = declared.partition("=")[0] in record["finding"]
    is_confirmed = record["cause"] in ("kv_quantized", "weight_quantized")
    assert (record["verdict"], is_offered) == ("drift", is_confirmed), record["finding"]
    record = audit(model, **keys, **{key: value})
    assert record["verdict"] in ("noise", "exact"), record["finding"]
    record = audit(model, **trace(model, tmp_path, CASES[declared], lose_attention), **{key: value})
    assert record["verdict"] in ("drift", "inconclusive") if "4" in value[-6:] else record["verdict"] == "drift"


@pytest.mark.parametrize(
    "rounded",
    [
        lambda x: by_library(x, **INT4),
        lambda x: by_library(x, **INT4, symmetric=False),
        by_ggml,
        lambda x: by_ggml(x, gguf.GGMLQuantizationType.Q4_1),
    ],
)
@pytest.mark.slow
def test_a_bug_far_smaller_than_the_error_of_int4_weights_does_not_pass(tiny, tmp_path, rounded):
    model, keys = tiny("qwen3"), {"quant_weights": "int4:g32"}
    record = audit(model, **trace(model, tmp_path, with_weights(rounded)), **keys)
    assert (record["verdict"] in ("noise", "exact"), "the oracle has that grid too" in record["finding"]) == (
        True,
        True,
    )
    faulty = trace(model, tmp_path, with_weights(rounded), lambda layer: setattr(layer.mlp, "act_fn", torch.nn.GELU()))
    record = audit(model, **faulty, **keys)
    assert (record["verdict"], record["cause"]) == ("drift", "activation")
    noise = torch.Generator().manual_seed(0)

    def unknown(layer):
        weight = layer.mlp.down_proj.weight
        weight.data += (0.1 * weight.float().std() * torch.randn(weight.shape, generator=noise)).to(weight)

    record = audit(model, **trace(model, tmp_path, with_weights(rounded), unknown), **keys)
    assert (record["verdict"], "do not meet it" in record["finding"]) == ("inconclusive", True)


def test_the_built_in_route_quantizes_as_it_is_told_to(tiny):
    plain, coarse = (audit(tiny("qwen3"), quant_kv=kv, width=16) for kv in (None, "fp8_e5m2"))
    errors = [record["requests"][0]["errors"]["value"] for record in (plain, coarse)]
    assert (coarse["verdict"] in ("noise", "exact"), errors[1] > 3 * errors[0]) == (True, True)


def test_a_declared_cache_is_not_found_again_as_a_fault_under_the_bounds(tiny, tmp_path):
    keys = trace(model := tiny("qwen3"), tmp_path, CASES["quant.kv=fp8_e4m3"]) | {"precision": "fp16"}
    assert (record := audit(model, quant_kv="fp8_e4m3", **keys))["verdict"] == "noise", record["finding"]
