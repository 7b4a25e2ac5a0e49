"""The shipped adapters for real engines, on SmolLM2. `make test-engines` installs the engines and runs this file."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from driftmatrix.models.numerics import NUMERICS
from driftmatrix.routes.engine.route import EngineRoute
from tests.any_model import save_any
from tests.cells import ROOT, SMOLLM2, audit

pytestmark = pytest.mark.engines


def audited(name, route=None, **keys):
    return audit(SMOLLM2, route, engine=f"{ROOT}/examples/{name}_engine.py:Engine", **{"input": 24, **keys})


def faulty_mlx(folder, *edits):
    """The `engine` key of the MLX adapter, with these lines of code run on its `layers`."""
    (folder / "faulty.py").write_text(
        f"import sys\nsys.path.append({str(ROOT / 'examples')!r})\nimport mlx_engine\nfrom mlx import nn\n\n"
        "def Engine(model, precision, width):\n"
        "    engine = mlx_engine.Engine(model, precision, width)\n"
        "    layers = engine.model.model.layers\n" + "".join(f"    {line}\n" for line in (*edits, "return engine"))
    )
    return f"{folder}/faulty.py:Engine"


@pytest.mark.parametrize(
    ("name", "precision"),
    [("mlx", "fp32"), ("mlx", "bf16"), ("ctranslate2", "fp32"), ("generate_batch", "fp32"), ("generate_batch", "bf16")],
)
def test_a_healthy_engine_is_noise(name, precision):
    record = audited(name, precision=precision, concurrency=2, width=16)
    assert record["verdict"] == "noise", record["finding"]
    assert len((ROOT / "examples" / f"{name}_engine.py").read_text().splitlines()) <= 40


def test_a_fault_in_an_engine_that_sums_in_another_order_is_placed_where_it_is():
    class Faulty(EngineRoute):
        def serve(self, requests):
            for request, trace in super().serve(requests):
                trace.kv[12][1].mul_(1.01)
                yield request, trace

    record = audited("mlx", Faulty, precision="fp32", output=2, requests=1)
    assert (record["cause"], "scaled by 1.01 in V of layer 12." in record["finding"]) == ("scale", True)


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("layer.self_attn.rope = nn.RoPE(64, base=10000)", "rope_theta", "has base 10,000,"),
        (
            "layer.input_layernorm.eps = layer.post_attention_layernorm.eps = 1e-3",
            "norm_epsilon",
            "rms_norm_eps: it uses 0.001,",
        ),
    ],
    ids=["base", "epsilon"],
)
def test_a_fault_that_hides_how_an_engine_sums_is_still_named(tmp_path, fault, cause, words):
    engine = faulty_mlx(tmp_path, f"for layer in layers: {fault}")
    keys = {"precision": "fp32", "input": 24, "output": 2, "requests": 1, "activations": False}
    record = audit(SMOLLM2, engine=engine, **keys)
    assert (record["cause"], words in record["finding"]) == (cause, True), record["finding"]
    assert "something else is wrong" not in record["finding"]


def test_one_logprob_a_step_shows_a_fault_far_under_bf16s_rounding():
    class Faulty(EngineRoute):
        def serve(self, requests):
            for request, trace in super().serve(requests):
                top = tuple({token: logprob * 1.005 for token, logprob in step.items()} for step in trace.top)
                yield request, replace(trace, top=top)

    assert audited("ctranslate2", Faulty, precision="fp32", requests=1)["verdict"] == "drift"


def test_mlx_is_hooked_with_no_further_code_and_its_faulty_modules_are_named(tmp_path):
    engine = faulty_mlx(tmp_path, "layers[4].self_attn.scale *= 1.2", "layers[20].mlp.down_proj.weight[:144] = 0")
    record = audit(SMOLLM2, engine=engine, precision="fp32", input=8, output=4, requests=1)
    found = [(one["path"], one["parameters"]["explanation"]["name"]) for one in record["requests"][0]["operators"]]
    assert found == [("model.layers.4.self_attn", "attention_scale"), ("model.layers.20.mlp.down_proj", "lost_shard")]


_PUBLISHED = {  # keys that published checkpoints have, and that mlx-lm needs
    "qwen3_next": {"rope_theta": 10000.0, "partial_rotary_factor": 0.25, "full_attention_interval": 2},
    "mamba2": {"intermediate_size": 128, "time_step_limit": [0.0, 1e9]},
    "lfm2": {"block_dim": 64},
}


def on_mlx(folder, family, stored=torch.bfloat16, **keys):
    path = Path(save_any(folder, family, stored), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | _PUBLISHED[family]))
    return audit(str(folder), engine=f"{ROOT}/examples/mlx_hybrid_engine.py:Engine", width=16, **keys)


@pytest.mark.parametrize(("family", "precision"), [("qwen3_next", "fp32"), ("mamba2", "bf16"), ("lfm2", "bf16")])
def test_the_states_of_mlx_on_a_tiny_hybrid_are_noise(tmp_path, family, precision):
    record = on_mlx(tmp_path, family, NUMERICS[precision].compute, precision=precision)
    assert (record["verdict"], bool(record["requests"][0]["states"])) == ("noise", True), record["finding"]


def test_mlx_adds_one_to_a_norms_weights_in_the_checkpoints_bf16_which_is_no_fp32(tmp_path):
    record = on_mlx(tmp_path, "qwen3_next", precision="fp32", requests=1)
    assert (record["verdict"], record["operator"]) == ("drift", "model.layers.0.input_layernorm")
