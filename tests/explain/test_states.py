"""Faults in the states of hybrids, planted in transformers' own cache between its prefill and its decoding."""

import pytest
import torch

from tests.cells import audit
from tests.stock import PROMPT, load_any, save_trace

OTHER = PROMPT[::-1]


@torch.no_grad()
def run(module, ids=PROMPT, steps=16, fault=lambda cache: None, frozen=False, narrow=False):
    """The tensors of a trace file. `fault` changes the cache in place, or returns one whose states it takes."""
    output = module(torch.tensor([ids]), use_cache=True)
    cache, logits = output.cache, [output.logits[0, -1]]
    if source := fault(cache):
        for name, state in states(cache).items():
            state.copy_(states(source)[name])
    tensors = {name: state.clone() for name, state in states(cache).items()}
    for step in range(steps - 1):
        position = torch.tensor([[len(ids) + step]])
        logits.append(module(logits[-1].argmax()[None, None], cache=cache, position_ids=position).logits[0, -1])
        for name, state in states(cache).items():
            state.copy_(tensors[name] if frozen else state.bfloat16() if narrow else state)
    tensors |= {f"final.{name}": state for name, state in states(cache).items()}
    for index, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            tensors |= {f"layers.{index}.key": layer.keys[0], f"layers.{index}.value": layer.values[0]}
    return {"output_ids": torch.stack(logits).argmax(-1), "logits": torch.stack(logits), **tensors}


def states(cache):
    return {
        f"layers.{index}.{kind}": state[0]
        for index, layer in enumerate(cache.layers)
        for kind in ("conv", "recurrent")
        if (state := getattr(layer, f"{kind}_states", {}).get(0)) is not None
    }


def each(kind, change):
    def fault(_module):
        def apply(cache):
            for name, state in states(cache).items():
                state.copy_(change(state.clone()) if name.endswith(kind) else state)

        return apply

    return fault


def of(ids):
    return lambda module: lambda _cache: module(torch.tensor([ids]), use_cache=True).cache


FAULTS = {
    "zero": (each("recurrent", torch.zeros_like), "state_zero", "zeros in the recurrent state"),
    "zero_conv": (each("conv", torch.zeros_like), "state_zero", "zeros in the convolution state"),
    "axes": (each("recurrent", lambda x: x.mT.reshape(x.shape)), "state_axes", "last two axes"),
    "behind": (of(PROMPT[:-2]), "state_shift", "last 2 tokens are missing"),
    "pads": (of([*PROMPT, *[0] * 8]), "state_shift", "8 pads"),
    "stale": (of(PROMPT[:32]), "state_stale", "first 32 of the prompt's 40"),
}


def audited(model, tmp_path, tensors, shown=lambda name: True, **keys):
    kept = {name: one for name, one in tensors.items() if name in ("output_ids", "logits") or shown(name)}
    return audit(model, **keys, **save_trace(tmp_path / "trace", kept))


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(("family", "shows"), [("qwen3_5_text", True), ("mamba2", True), ("falcon_h1", False)])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_state_is_named_from_the_states_or_from_logits_alone(any_model, tmp_path, family, shows, fault):
    model, (make, cause, phrase) = any_model(family), FAULTS[fault]
    module = load_any(model, torch.bfloat16 if shows else torch.float32)
    tensors = run(module, steps=8, fault=make(module))
    record = audited(model, tmp_path, tensors, lambda _: shows, precision="bf16" if shows else "fp32")
    assert (record["verdict"], record["cause"]) == ("drift", cause), record["finding"]
    assert phrase in record["finding"]


@pytest.mark.slow(inline=True)
def test_another_requests_state_is_named_but_noise_or_a_wrong_weight_is_not(any_model, tmp_path):
    module = load_any(model := any_model("qwen3_5_text"), torch.bfloat16)
    assert audited(model, tmp_path, run(module, steps=4, fault=of(OTHER)(module)))["cause"] == "state_foreign"
    noisy = each("recurrent", lambda x: x + x.std() * torch.randn_like(x))(module)
    record = audited(model, tmp_path, run(module, steps=4, fault=noisy))
    assert (record["cause"], "in the recurrent state of layer 0 after the prompt" in record["finding"]) == (
        "unexplained",
        True,
    )
    module.model.layers[0].linear_attn.in_proj_qkv.weight.data[:16] *= -1
    record = audited(model, tmp_path, run(module, steps=4))
    assert (record["verdict"], record["stage"], record["cause"][:5] != "state") == ("drift", "producer", True)


def test_a_state_that_the_decoder_never_writes_is_stale(any_model, tmp_path):
    module = load_any(model := any_model("mamba2"), torch.bfloat16)
    record = audited(model, tmp_path, run(module, steps=6, frozen=True))
    assert (record["stage"], record["cause"]) == ("decode", "state_stale")


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba2"])
def test_states_kept_in_bf16_and_a_convolution_without_its_oldest_input_pass(any_model, tmp_path, family):
    tensors = run(load_any(model := any_model(family), torch.bfloat16), steps=48, narrow=True)
    tensors = {name: one[..., 1:] if name.endswith("conv") else one for name, one in tensors.items()}
    record = audited(model, tmp_path, tensors)
    assert (record["verdict"], record["evidence"]) == ("noise", ["kv", "logits"]), record["finding"]


def test_a_fault_in_the_k_and_v_of_a_hybrid_is_named_with_the_models_own_layer(any_model, tmp_path):
    tensors = run(load_any(model := any_model("qwen3_5_text"), torch.bfloat16), steps=4)
    tensors["layers.3.value"] = tensors["layers.3.value"].flip(0)
    record = audited(model, tmp_path, tensors, lambda name: name.endswith(("key", "value")))
    assert (record["stage"], record["cause"], "V of layer 3" in record["finding"]) == ("producer", "head_order", True)


def test_a_latent_cache_is_called_by_its_name(any_model, tmp_path):
    tensors = run(load_any(model := any_model("minicpm3"), torch.bfloat16), steps=4)
    tensors["layers.2.key"] = tensors["layers.2.key"] * 2
    record = audited(model, tmp_path, tensors)
    assert (record["cause"], "in latent of layer 2" in record["finding"]) == ("scale", True), record["finding"]
    assert record["requests"][0]["kv_map"]["sides"] == ["latent", "RoPE key"]


def test_a_state_of_another_shape_is_refused_with_the_shape_that_is_wanted(any_model, tmp_path):
    tensors = run(load_any(model := any_model("mamba2"), torch.bfloat16), steps=2)
    record = audited(model, tmp_path, tensors | {"layers.1.conv": tensors["layers.1.conv"].T})
    assert (record["verdict"], "layers.1.conv in state must be floats of shape [144, 4]" in record["finding"]) == (
        "error",
        True,
    )


@pytest.mark.parametrize("mistake", ["layers", "sign", "heads"])
def test_this_prompts_own_values_in_the_wrong_place_are_not_called_another_requests(any_model, tmp_path, mistake):
    tensors = run(load_any(model := any_model("mamba2"), torch.bfloat16), steps=2)
    for layer, state in [
        (layer, tensors[f"layers.{3 - layer if mistake == 'layers' else layer}.recurrent"]) for layer in range(4)
    ]:
        tensors[f"layers.{layer}.recurrent"] = {"sign": -state, "heads": state[:4].repeat(2, 1, 1)}.get(mistake, state)
    record = audited(model, tmp_path, tensors)
    assert (record["verdict"], record["cause"]) == ("drift", "unexplained")


def test_a_zero_state_is_drift_even_under_the_wide_floor_of_a_quantization(any_model, tmp_path):
    tensors = run(load_any(model := any_model("qwen3_5_text"), torch.bfloat16), steps=2)
    tensors["layers.2.recurrent"].zero_()
    assert audited(model, tmp_path, tensors, quant_activations="fp8_e4m3")["cause"] == "state_zero"


def test_scaled_k_and_v_in_a_hybrids_trace_file_are_read(any_model, tmp_path):
    tensors = run(load_any(model := any_model("qwen3_5_text"), torch.bfloat16), steps=2)
    for name in [name for name in tensors if name.endswith(("key", "value"))]:
        tensors |= {name: (tensors[name] / 0.02).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(0.02)}
    record = audited(model, tmp_path, tensors, quant_kv="fp8_e4m3")
    assert (record["verdict"], "Not read" in record["finding"]) == ("noise", False), record["finding"]


@pytest.mark.slow(inline=True)
def test_a_wrong_rope_base_is_named_from_logits_in_a_model_with_multimodal_rope(any_model, tmp_path):
    module = load_any(model := any_model("qwen3_5_text"), torch.float32)
    module.model.rotary_emb.inv_freq **= 0.75
    record = audited(model, tmp_path, run(module), lambda _: False, precision="fp32")
    assert (record["cause"], "rope_theta: it uses 1,000," in record["finding"]) == ("rope_theta", True), record[
        "finding"
    ]
