"""RoPE is audited up to the model's real limit, against stock transformers' `generate` on each side of a switch."""

import copy
import json

import pytest
import torch

from driftmatrix.checkpoint.locate import locate
from driftmatrix.checkpoint.stated import position_limit
from tests.any_model import save_any
from tests.cells import audit, load, serve
from tests.stock import generated, save_trace

SWITCH = 32
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0 + 0.05 * pair for pair in range(8)],
    "long_factor": [1.5 + 2.0 * pair for pair in range(8)],
}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
IDS = torch.randint(3, 250, (60,), generator=torch.Generator().manual_seed(1)).tolist()
PROMPTS = [12, 24, SWITCH, SWITCH + 1, 50]
"""With 16 output tokens: wholly before the switch, across it, ending at it, just past it, and far past it."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    long = {"original_max_position_embeddings": SWITCH, "rope_parameters": copy.deepcopy(LONGROPE)}
    dynamic = {"max_position_embeddings": SWITCH, "rope_parameters": dict(DYNAMIC)}
    return {
        "longrope": save_any(tmp_path_factory.mktemp("longrope"), "phi3", **long),
        "dynamic": save_any(tmp_path_factory.mktemp("dynamic"), "llama", **dynamic),
    }


def as_log(path, ids, run):
    best = run["logits"].log_softmax(-1).topk(10)
    top = [dict(zip(*row, strict=True)) for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)]
    path.write_text(json.dumps({"prompt_ids": ids, "output_ids": run["output_ids"].tolist(), "top_logprobs": top}))
    return {"file": str(path), "recorded": True}


@pytest.mark.parametrize(
    ("rope", "stated", "limit"),
    [
        ({**LONGROPE, "original_max_position_embeddings": 256}, 8192, 8192),
        (DYNAMIC, 256, 1024),
        ({"type": "linear", "factor": 2}, 256, 512),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}, 256, 1024),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}, 1024, 1024),
        ({"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 64}, 1024, 1024),
        ({"full_attention": {"rope_type": "yarn", "factor": 2.0}, "sliding_attention": {}}, 256, 512),
    ],
)
def test_the_limit_is_the_length_that_the_scaling_reaches(tmp_path, rope, stated, limit):
    (tmp_path / "config.json").write_text(json.dumps({"rope_scaling": rope, "max_position_embeddings": stated}))
    assert position_limit(locate(str(tmp_path))) == limit


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("prompt", PROMPTS)
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_stock_generate_passes_on_logits_and_on_logprobs(models, tmp_path, kind, prompt):
    run = generated(load(models[kind]), IDS[:prompt], 16)
    for keys in (save_trace(tmp_path / "trace", run, IDS[:prompt]), as_log(tmp_path / "log", IDS[:prompt], run)):
        record = audit(models[kind], precision="fp32", **keys)
        assert record["verdict"] in ("noise", "exact"), record["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_the_built_in_route_in_pieces_batches_and_lanes_gives_generates_logits(models, tmp_path, kind):
    (tmp_path / "p.jsonl").write_text("\n".join(json.dumps({"input_ids": IDS[:prompt]}) for prompt in PROMPTS))
    keys = {
        "prompts": str(tmp_path / "p.jsonl"),
        "input": None,
        "requests": 5,
        "width": 16,
        "batch": 3,
        "concurrency": 3,
    }
    for request, trace in serve(models[kind], precision="fp32", **keys):
        stock = generated(load(models[kind]), request.ids, 16)
        torch.testing.assert_close(trace.logits, stock["logits"], atol=2e-4, rtol=0)
    for precision in ("fp32", "bf16"):
        record = audit(models[kind], precision=precision, activations=True, **keys | {"probes": "auto"})
        assert record["verdict"] in ("noise", "exact"), record["finding"]


@pytest.mark.slow(inline=True)
def test_an_engine_that_keeps_its_old_keys_past_the_switch_drifts(models, tmp_path):
    module = load(models["longrope"], torch.bfloat16)
    plain = super(type(module), module).prepare_inputs_for_generation  # which does not drop the cache
    module.prepare_inputs_for_generation = plain
    record = audit(models["longrope"], **as_log(tmp_path / "log", IDS[:24], generated(module, IDS[:24], 20)))
    assert (record["verdict"], record["cause"]) == ("drift", "rope_theta"), record["finding"]
    assert "keeps the keys that it made before the sequence passed 32 tokens" in record["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("prompt", [24, 50])
def test_an_engine_that_keeps_the_short_factors_past_the_switch_drifts(models, tmp_path, prompt):
    module = load(models["longrope"], torch.bfloat16)
    module.model.rotary_emb.rope_type = "default"
    record = audit(models["longrope"], **as_log(tmp_path / "log", IDS[:prompt], generated(module, IDS[:prompt], 20)))
    assert (record["verdict"], record["cause"]) == ("drift", "rope_theta"), record["finding"]
    assert "keeps the frequencies for short sequences past 32 tokens" in record["finding"]
