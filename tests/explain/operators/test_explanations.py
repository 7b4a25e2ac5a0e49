"""Faults in an engine that shares no code with transformers, and in stock transformers with another config."""

import pytest
import torch

from driftmatrix.routes.engine.route import EngineRoute
from tests.cells import ROOT, audit
from tests.explain.operators.hooked import PROMPT, judged, reweigh, run

ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.1.mlp"
CHEAP = [
    ("relu", "activation", f"{MLP}.act_fn", "it applies ReLU"),
    ("scale", "attention_scale", ATTENTION, "scores are 1.25 times"),
    ("capped", "soft_cap", ATTENTION, "a soft cap of 1,"),
    ("tiled", "head_mapping", ATTENTION, "tiled and not repeated"),
    ("transposed", "weight_transposed", f"{ATTENTION}.o_proj", "transposed"),
    ("plus_one", "norm_offset", "model.layers.1.post_attention_layernorm", "too large by 1"),
    ("neighbour", "other_weight", f"{MLP}.down_proj", "1 layer later"),
    ("tied", "tied_head", "lm_head", "the embedding's weight"),
]


def audited(model, engine, fault, **keys):
    keys = {"input": 24, "output": 4, "requests": 1, "precision": "fp32", **keys}
    return audit(model, engine=f"{ROOT}/tests/engines.py:{engine}", options={"fault": fault}, **keys)


@pytest.mark.parametrize(
    ("fault", "cause", "operator", "words"),
    [
        *CHEAP,
        ("swapped", "other_weight", f"{MLP}.gate_proj", "the weight of up_proj"),
        ("shard", "lost_shard", f"{MLP}.down_proj", "output channels 0-23 are missing"),
        ("int8", "weight_quantized", f"{MLP}.up_proj", "INT8, with a scale for the whole matrix"),
    ],
)
@pytest.mark.slow
def test_a_simple_fault_is_explained_from_activations(tiny, fault, cause, operator, words):
    record = audited(tiny(num_hidden_layers=4), "Faulty", fault)
    assert (record["verdict"], record["cause"], record["operator"]) == ("drift", cause, operator), record["finding"]
    assert words in record["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("fault", "cause", "operator", "words"), [*CHEAP, ("swapped", "other_weight", MLP, "each other's")]
)
def test_the_cheap_ones_are_explained_from_the_cache_alone(tiny, fault, cause, operator, words):
    record = audited(tiny(num_hidden_layers=4), "CacheOnly", fault, precision="bf16")
    assert (record["cause"], record["operator"]) == (cause, operator), record["finding"]
    assert words in record["finding"] and record["requests"][0]["modules"] is None


@pytest.mark.slow(inline=True)
def test_the_cache_alone_names_no_module_that_it_cannot_explain(tiny):
    record = audited(tiny(num_hidden_layers=4), "CacheOnly", "int8")
    assert (record["verdict"], record["cause"], record["operator"]) == ("drift", "unexplained", None)


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("family", "config", "cause", "operator"),
    [
        ("llama", {"hidden_act": "gelu"}, "activation", "model.layers.0.mlp.act_fn"),
        ("gemma2", {"query_pre_attn_scalar": 16}, "attention_scale", "model.layers.0.self_attn"),
        ("gpt2", {"scale_attn_weights": False}, "attention_scale", "transformer.h.0.attn"),
    ],
)
def test_a_wrong_setting_is_found_in_every_layer(tiny, tmp_path, family, config, cause, operator):
    record = judged(tiny(family), tmp_path, *run(tiny(family), **config))
    assert (record["cause"], record["operator"]) == (cause, operator), record["finding"]
    assert "the same module of every layer" in record["finding"]


def test_a_soft_cap_left_off_the_logits_is_the_heads(tiny, tmp_path):
    model = tiny("gemma2", final_logit_softcapping=2.0)
    record = judged(model, tmp_path, *run(model, final_logit_softcapping=None))
    assert (record["cause"], record["operator"]) == ("soft_cap", "lm_head")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda w: w.reshape(6, 2, 8, 96).transpose(1, 2).reshape(96, 96), "pairs adjacent dimensions"),
        (lambda w: torch.cat([w[48:], w[:48]]), "row 0 holds row 48"),
    ],
)
def test_a_permuted_weight_is_named(tiny, tmp_path, change, words):
    record = judged(tiny(), tmp_path, *run(tiny(), reweigh(f"{ATTENTION}.q_proj", change)))
    assert (record["cause"], words in record["finding"]) == ("weight_permuted", True)


@pytest.mark.slow(inline=True)
def test_sums_in_16_bits_are_named(tiny, tmp_path):
    def harm(module):
        part = module.get_submodule(f"{MLP}.down_proj")

        def forward(x):
            total = torch.zeros(*x.shape[:-1], 96, dtype=torch.bfloat16)
            for term in range(x.shape[-1]):
                total += x[..., term, None] * part.weight[:, term]
            return total

        part.forward = forward

    record = judged(tiny(), tmp_path, *run(tiny(), harm))
    assert (record["cause"], "BF16 after every term" in record["finding"]) == ("narrow_sums", True)


def test_a_fault_of_storage_blames_no_module(tiny):
    class Losing(EngineRoute):
        def serve(self, requests):
            for request in requests:
                trace = self.observed(request)
                trace.produced.kv[1][0][:, 4:9] = 0
                yield request, trace

    record = audited(tiny(), "Faulty", None, route=Losing)
    assert (record["cause"], record["operator"]) == ("missing_slots", None)
    assert "no module is over its bound" in record["finding"]


def test_a_fault_of_the_whole_model_is_named_from_activations_alone(tiny, tmp_path):
    tensors, shown = run(tiny(), rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    prompt_only = {name: tensor[:PROMPT] for name, tensor in shown.items()}
    record = judged(tiny(), tmp_path, {"input_ids": tensors["input_ids"]}, prompt_only)
    assert (record["cause"], record["operator"]) == ("rope_theta", "model.layers.0.self_attn"), record["finding"]


def test_modules_that_are_all_right_make_up_for_a_single_token_of_logits(tiny, tmp_path):
    (tensors, shown), alone = run(tiny(), attn_implementation="eager"), set()
    for length in range(PROMPT - 5, PROMPT + 1):
        logits = shown["lm_head"][length - 1 : length]
        short = {"input_ids": tensors["input_ids"][:length], "output_ids": logits.argmax(-1), "logits": logits}
        alone.add(judged(tiny(), tmp_path, short, {})["verdict"])
        together = judged(tiny(), tmp_path, short, {name: tensor[:length] for name, tensor in shown.items()})
        assert together["verdict"] == "noise", together["finding"]
    assert "inconclusive" in alone
