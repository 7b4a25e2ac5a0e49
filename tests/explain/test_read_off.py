"""Faults that no cause was written for. They are put into stock transformers by code that knows nothing of ours."""

import json
import shutil

import pytest
import torch

from benchmarks.from_logprobs import REAL, in_every_layer, on_tiny_models
from driftmatrix.explain import glance
from tests.cells import audit, load, session
from tests.explain.test_projection import cause_in, log_of
from tests.ports import misread, reported
from tests.ports.port import write_log
from tests.stock_engine import logged

FAULTS = {fault.name: fault for fault in (*misread.FAULTS, *reported.FAULTS)}


def outcome(name, healthy=False):
    ((_, _, result, record, _),) = on_tiny_models([FAULTS[name]], healthy)
    assert "failed" not in record["finding"]
    return result, record


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("routed_scale_ignored", "live ignores routed_scaling_factor: it uses 1, where config.json has 2.5"),
        (
            "window_ignored_in_prefill",
            "ignores sliding_window: it uses none, where config.json has 12, in the prefill only",
        ),
        ("output_bias_added_on_two_ranks", "model.layers.*.self_attn.o_proj.bias is multiplied by 2"),
        ("logit_scale_ignored", "live ignores logit_scale"),
        ("linear_scaling_ignored_in_decoding", "in the decode steps only"),
    ],
)
@pytest.mark.slow(inline=True)
def test_the_finding_names_the_key_or_the_path_with_both_values(name, words):
    result, record = outcome(name)
    assert (result, words in record["finding"]) == ("named", True), record["finding"]


@pytest.mark.slow(inline=True)
def test_a_glance_at_a_few_tokens_finds_it_as_on_a_large_model(monkeypatch):
    monkeypatch.setattr(glance, "_CHEAP", 0)
    assert [outcome(name)[0] for name in ("qkv_biases_not_loaded", "relu_not_squared")] == ["named"] * 2


@pytest.mark.slow
def test_an_epsilon_that_wrecks_a_real_model_is_named():
    ((_, _, result, record, _),) = in_every_layer(fault for fault in REAL if fault.name == "epsilon")
    assert (result, record["cause"]) == ("named", "norm_epsilon"), record["finding"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "equals"), [("attention_summed_twice", ("o_proj", "v_proj")), ("keys_doubled", ("k_proj", "q_proj"))]
)
def test_a_real_model_is_not_blamed_on_one_of_two_modules_with_the_same_effect(name, equals):
    ((_, _, _, record, _),) = in_every_layer(fault for fault in REAL if fault.name == name)
    assert all(module in record["finding"] for module in equals), record["finding"]
    assert record["operator"] == "model.layers.*.self_attn"


def test_faults_that_have_the_same_effect_are_all_said_and_the_operator_holds_them(tiny, tmp_path):
    record = audit(tiny(), **log_of(tiny(), tmp_path, spoil=lambda layer: layer.mlp.up_proj.weight.mul_(0.5)))
    assert "cannot tell this from" in record["finding"]
    assert ("up_proj" in record["finding"], "down_proj" in record["finding"]) == (True, True)
    assert record["operator"] == "model.layers.*.mlp"


@pytest.mark.slow(inline=True)
def test_a_key_is_named_as_an_older_config_spells_it(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    del config["rope_parameters"]
    scaling = {
        "rope_type": "llama3",
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }
    config |= {"rope_theta": 5e4, "rope_scaling": {**scaling, "factor": 32.0}}
    (model / "config.json").write_text(json.dumps(config))
    wrong = {"rope_parameters": {**scaling, "rope_theta": 5e4, "factor": 8.0}}
    record = audit(str(model), **log_of(str(model), tmp_path, wrong, dtype=torch.float32))
    assert "misreads rope_scaling.factor: it uses 8, where config.json has 32" in record["finding"]


@pytest.mark.slow(inline=True)
def test_yarns_gain_applied_twice_is_named_though_the_config_does_not_state_it(tiny, tmp_path):
    yarn = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 128}
    live = load(model := tiny(rope_parameters=yarn), torch.bfloat16)
    live.model.rotary_emb.attention_scaling **= 2
    record = audit(model, file=write_log(live, tmp_path / "log.jsonl"), recorded=True)
    assert "applies rope_parameters.attention_factor twice" in record["finding"]


@pytest.mark.slow(inline=True)
def test_a_fault_in_one_kind_of_layer_is_said_to_be_there(tiny, tmp_path):
    def spoil(layer):
        layer.self_attn.scaling *= 3 if layer.self_attn.sliding_window else 1

    record = audit(tiny("gemma2"), **log_of(tiny("gemma2"), tmp_path, spoil=spoil, dtype=torch.float32))
    assert "in the sliding_attention layers only (layers 0, 2)" in record["finding"]


@pytest.mark.slow(inline=True)
def test_a_module_in_16_bits_is_a_fault_only_where_fp32_is_claimed(tiny, tmp_path):
    log = {"file": logged(tiny(), tmp_path / "log.jsonl", "float32", mixture="bf16_attention"), "recorded": True}
    record = audit(tiny(), precision="fp32", **log)
    assert (record["cause"], record["operator"]) == ("narrow_dtype", "model.layers.*.self_attn"), record["finding"]
    assert audit(tiny(), **log)["verdict"] == "noise"


@pytest.mark.usefixtures("engines_inline")
@pytest.mark.parametrize("kind", ["WithCache", "Hookable"])
def test_a_setting_is_named_from_a_cache_and_from_activations_too(tiny, kind):
    options = {"misread": "hidden_act=relu"}
    record = audit(tiny(), engine=f"tests.stock_engine:{kind}", options=options, requests=1)
    assert "misreads hidden_act: it uses relu, where config.json has silu" in record["finding"]


def test_the_search_leaves_the_model_as_it_was(tiny, tmp_path):
    before = audit(tiny(), **log_of(tiny(), tmp_path))["requests"][0]["ratios"]
    assert cause_in(audit(tiny(), **log_of(tiny(), tmp_path, {"num_hidden_layers": 2})))["parameters"]["value"] == 2
    session(tiny()).reuse.limit, kept = 0, session(tiny()).reuse.limit
    session(tiny()).reuse.put("all", None, None, 1, None)  # which pushes out every pass that was kept
    session(tiny()).reuse.limit = kept
    assert audit(tiny(), **log_of(tiny(), tmp_path))["requests"][0]["ratios"] == before


@pytest.mark.slow
@pytest.mark.parametrize("name", [fault.name for fault in misread.FAULTS[::2]])
def test_a_porting_bug_gets_its_own_name_or_none(name):
    result, record = outcome(name)
    assert result in (("unexplained",) if FAULTS[name].kind == "other" else ("named",)), record["finding"]
