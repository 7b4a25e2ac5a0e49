"""Causes from logprobs alone. The logs come from stock transformers with another config, mask or positions."""

import json

import pytest
import torch
from transformers import DynamicCache

from driftmatrix.explain.evidence import output
from tests.cells import audit, load, requests_of

PROMPT, STEPS = 40, 20


class Fp8Cache(DynamicCache):
    def update(self, key, value, *args, **named):
        key, value = (x.to(torch.float8_e5m2).to(x.dtype) for x in (key, value))
        return super().update(key, value, *args, **named)


@torch.no_grad()
def log_of(
    model,
    folder,
    config=None,
    positions=lambda at: at,
    sees=None,
    cache=DynamicCache,
    dtype=torch.bfloat16,
    spoil=None,
    processed=lambda logits, _seen: logits,
    listed=10,
):
    module, lines = load(model, dtype, **config or {}), []
    for layer in module.model.layers if spoil else ():
        spoil(layer)
    for request in requests_of(model, input=PROMPT, requests=3):
        kept, fed, outputs, top = cache(), list(request.ids), [], []
        while len(outputs) < STEPS:
            past = kept.get_seq_length()
            columns = torch.arange(past + len(fed))
            given = {"position_ids": positions(columns[None, past:]), "cache": kept, "use_cache": True}
            if sees:
                hidden = ~sees(columns[past:, None], columns[None])
                given["attention_mask"] = (hidden * torch.finfo(dtype).min).to(dtype)[None, None]
            best = module(torch.tensor([fed]), **given).logits[0, -1].float()
            best = processed(best, outputs).log_softmax(-1).topk(listed)
            top.append(dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
            outputs += (fed := [int(best.indices[0])])
        lines.append(json.dumps({"prompt_ids": request.ids, "output_ids": outputs, "top_logprobs": top}))
    (folder / "log.jsonl").write_text("\n".join(lines))
    return {"file": str(folder / "log.jsonl"), "recorded": True}


def rope(**changes):
    return {"config": {"rope_parameters": {"rope_type": "default", "rope_theta": 50000.0, **changes}}}


def cause_in(record):
    return next(one["cause"] for one in record["requests"] if one["cause"] and one["cause"]["name"] == record["cause"])


@pytest.mark.parametrize(
    ("fault", "cause", "fitted"),
    [
        (rope(rope_theta=500.0), "rope_theta", {"value": 500}),
        (rope(rope_type="linear", factor=2.0), "rope_theta", {"scaling": 2}),
        ({"config": {"rms_norm_eps": 1e-3}}, "norm_epsilon", {"value": 1e-3}),
        ({"positions": lambda at: at + (at >= PROMPT)}, "positions", {"shift": 1}),
        ({"positions": lambda at: torch.where(at < PROMPT, at, at - PROMPT)}, "positions", {"shift": -PROMPT}),
        ({"positions": lambda at: torch.where(at < PROMPT, at % 16, at)}, "positions", {"piece": 16}),
        ({"sees": lambda q, k: (k <= q) & (q - k < 21)}, "mask", {"window": 21}),
        ({"sees": lambda q, k: (k <= q) & (q - k < 45)}, "mask", {"window": 45}),
        ({"sees": lambda q, k: (k <= q) | (k < PROMPT)}, "mask", {}),
        ({"sees": lambda q, k: (k <= q) & ((q >= PROMPT) | (k // 32 == q // 32))}, "mask", {"piece": 32}),
        ({"cache": Fp8Cache}, "kv_quantized", {}),
        (
            {"spoil": lambda layer: setattr(layer.self_attn, "scaling", layer.self_attn.scaling * 0.7)},
            "attention_scale",
            {"factor": 0.7},
        ),
    ],
)
def test_a_fault_of_computation_is_named_and_fitted(tiny, tmp_path, fault, cause, fitted):
    record = audit(tiny(), **log_of(tiny(), tmp_path, **fault))
    assert (record["verdict"], record["cause"]) == ("drift", cause), record["finding"]
    assert {name: cause_in(record)["parameters"][name] for name in fitted} == pytest.approx(fitted, rel=0.1)


def test_a_fault_under_the_bound_is_found_by_its_pattern(tiny, tmp_path):
    record = audit(
        tiny(), **log_of(tiny(), tmp_path, **rope(rope_theta=45000.0), dtype=torch.float32), precision="bf16"
    )
    ratios = [ratio for request in record["requests"] for ratio in request["ratios"]]
    assert all(ratio["ratio"] < ratio["bound"] for ratio in ratios)
    assert (record["verdict"], cause_in(record)["parameters"]["value"]) == ("drift", pytest.approx(45000, rel=0.01))


@pytest.mark.parametrize("config", [{}, {"attn_implementation": "eager"}])
def test_a_healthy_log_costs_a_few_passes_over_one_request(tiny, tmp_path, monkeypatch, config):
    passes, own = [], output.run_pass
    monkeypatch.setattr(output, "run_pass", lambda *args, **named: passes.append(args[1]) or own(*args, **named))
    assert audit(tiny(), **log_of(tiny(), tmp_path, config))["verdict"] == "noise"
    assert 0 < sum(map(len, passes)) <= 6 * (PROMPT + STEPS)


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        (
            {"config": {"hidden_act": "relu"}},
            "activation",
            "in model.layers.*.mlp.act_fn, it applies ReLU",
        ),
        ({"config": {"hidden_act": "gelu"}, "dtype": torch.float32}, "activation", "it applies GELU"),
        (
            {"spoil": lambda layer: layer.post_attention_layernorm.weight.add_(1)},
            "norm_offset",
            "post_attention_layernorm",
        ),
        ({"spoil": lambda layer: layer.mlp.down_proj.weight[:, 64:].zero_()}, "lost_shard", "*.mlp.down_proj"),
    ],
)
def test_a_fault_of_one_module_in_every_layer_is_named_with_that_module(tiny, tmp_path, fault, cause, words):
    record = audit(tiny(), **log_of(tiny(), tmp_path, **fault))
    assert (record["verdict"], record["cause"], words in record["finding"]) == ("drift", cause, True), record["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    "fault",
    [
        {"config": {"hidden_act": "tanh"}},
        {"spoil": lambda layer: layer.mlp.up_proj.weight.mul_(torch.randn_like(layer.mlp.up_proj.weight) * 0.3 + 1)},
    ],
)
def test_a_fault_of_another_kind_gets_no_name(tiny, tmp_path, fault):
    torch.manual_seed(0)
    record = audit(tiny(), **log_of(tiny(), tmp_path, **fault))
    assert (record["verdict"], record["cause"]) == ("drift", "unexplained"), record["finding"]
    assert "failed" not in record["finding"]


def with_presence(logits, seen):
    return logits.index_add(0, torch.tensor(sorted(set(seen)), dtype=torch.long), torch.full((len(set(seen)),), -0.6))


@pytest.mark.parametrize("listed", [1, 5, 20])
@pytest.mark.parametrize("temperature", [0.3, 0.9, 2.0])
def test_logprobs_after_an_inherited_temperature_give_it_away(tiny, tmp_path, temperature, listed):
    log = log_of(tiny(), tmp_path, processed=lambda logits, _seen: logits / temperature, listed=listed)
    record = audit(tiny(), **log)
    assert record["cause"] == "sampling", record["finding"]
    assert cause_in(record)["parameters"]["value"] == pytest.approx(temperature, rel=0.03)


def test_so_do_logprobs_after_a_penalty(tiny, tmp_path):
    record = audit(tiny(), **log_of(tiny(), tmp_path, processed=with_presence))
    assert (record["cause"], "presence penalty of 0.6" in record["finding"]) == ("sampling", True), record["finding"]
