"""Causes from logprobs alone. The logs come from stock transformers with another config, mask or positions."""

import json

import pytest
import torch
from transformers import DynamicCache

from driftmatrix.explain.causes import projection
from tests.cells import audit, load, requests_of

PROMPT, STEPS = 40, 20


class Fp8Cache(DynamicCache):
    def update(self, key, value, *args, **named):
        key, value = (x.to(torch.float8_e5m2).to(x.dtype) for x in (key, value))
        return super().update(key, value, *args, **named)


@torch.no_grad()
def log_of(model, folder, config=None, positions=lambda at: at, sees=None, cache=DynamicCache, dtype=torch.bfloat16):
    module, lines = load(model, dtype, **config or {}), []
    for request in requests_of(model, input=PROMPT, requests=3):
        kept, fed, outputs, top = cache(), list(request.ids), [], []
        while len(outputs) < STEPS:
            past = kept.get_seq_length()
            columns = torch.arange(past + len(fed))
            given = {"position_ids": positions(columns[None, past:]), "cache": kept, "use_cache": True}
            if sees:
                hidden = ~sees(columns[past:, None], columns[None])
                given["attention_mask"] = (hidden * torch.finfo(dtype).min).to(dtype)[None, None]
            best = module(torch.tensor([fed]), **given).logits[0, -1].float().log_softmax(-1).topk(10)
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
        (rope(rope_theta=500.0), "rope_theta", {"base": 500}),
        (rope(rope_type="linear", factor=2.0), "rope_theta", {"scaling": 2}),
        ({"config": {"rms_norm_eps": 1e-3}}, "norm_epsilon", {"epsilon": 1e-3}),
        ({"positions": lambda at: at + (at >= PROMPT)}, "positions", {"shift": 1}),
        ({"positions": lambda at: torch.where(at < PROMPT, at, at - PROMPT)}, "positions", {"shift": -PROMPT}),
        ({"positions": lambda at: torch.where(at < PROMPT, at % 16, at)}, "positions", {"piece": 16}),
        ({"sees": lambda q, k: (k <= q) & (q - k < 21)}, "mask", {"window": 21}),
        ({"sees": lambda q, k: (k <= q) & (q - k < 45)}, "mask", {"window": 45}),
        ({"sees": lambda q, k: (k <= q) | (k < PROMPT)}, "mask", {}),
        ({"sees": lambda q, k: (k <= q) & ((q >= PROMPT) | (k // 32 == q // 32))}, "mask", {"piece": 32}),
        ({"cache": Fp8Cache}, "kv_quantized", {}),
    ],
)
def test_a_fault_of_computation_is_named_and_fitted(tiny, tmp_path, fault, cause, fitted):
    record = audit(tiny(), **log_of(tiny(), tmp_path, **fault))
    assert (record["verdict"], record["cause"]) == ("drift", cause), record["finding"]
    assert {name: cause_in(record)["parameters"][name] for name in fitted} == pytest.approx(fitted, rel=0.1)


def test_a_fault_under_the_bound_is_found_by_its_pattern(tiny, tmp_path):
    record = audit(tiny(), **log_of(tiny(), tmp_path, **rope(rope_theta=45000.0), dtype=torch.float32))
    ratios = [ratio for request in record["requests"] for ratio in request["ratios"]]
    assert all(ratio["ratio"] < ratio["bound"] for ratio in ratios)
    assert (record["verdict"], cause_in(record)["parameters"]["base"]) == ("drift", pytest.approx(45000, rel=0.01))


@pytest.mark.parametrize("config", [{}, {"attn_implementation": "eager"}])
def test_a_healthy_log_costs_a_few_passes_over_one_request(tiny, tmp_path, monkeypatch, config):
    passes, own = [], projection.run_pass
    monkeypatch.setattr(projection, "run_pass", lambda *args, **named: passes.append(args[1]) or own(*args, **named))
    assert audit(tiny(), **log_of(tiny(), tmp_path, config))["verdict"] == "noise"
    assert 0 < sum(map(len, passes)) <= 6 * (PROMPT + STEPS)


@pytest.mark.parametrize("config", [{"hidden_act": "relu"}, {"num_hidden_layers": 2}])
def test_a_fault_of_another_kind_gets_no_name(tiny, tmp_path, config):
    record = audit(tiny(), **log_of(tiny(), tmp_path, config))
    assert (record["verdict"], record["cause"]) == ("drift", "unexplained")
