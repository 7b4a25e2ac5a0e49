import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from driftmatrix.checkpoint.dense import dense_spec
from driftmatrix.checkpoint.locate import locate
from driftmatrix.errors import RouteError
from driftmatrix.models.weights import Weights
from driftmatrix.routes.paged.graph.dense import Norm
from driftmatrix.routes.paged.graph.feeding import empty_past
from driftmatrix.routes.paged.graph.loading import load_graph
from tests.cells import SMOLLM2, audit, load, plain_pass, serve

SCALED = {"rope_theta": 20000.0, "factor": 4.0, "original_max_position_embeddings": 32}
MODELS = [
    ("llama", {}),
    ("llama", {"shard": "100KB", "tie_word_embeddings": True}),
    ("qwen2", {}),
    ("qwen3", {}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 20000.0, "factor": 4.0}}),
    ("llama", {"rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}}),
    ("qwen3", {"rope_parameters": {"rope_type": "yarn", **SCALED}}),
    (
        "qwen2",
        {"rope_parameters": {"rope_type": "yarn", "beta_fast": 4, "mscale": 2.0, "mscale_all_dim": 1.0, **SCALED}},
    ),
]


def assert_agrees(model, atol, **keys):
    plain = load(model)
    for request, trace in serve(model, prefill="graph", precision="fp32", output=1, **keys):
        logits, kv = plain_pass(plain, request.ids)
        torch.testing.assert_close(trace.logits[0], logits[-1], atol=atol, rtol=0)
        torch.testing.assert_close(list(trace.kv), kv, atol=atol, rtol=0)


@pytest.mark.parametrize(("family", "config"), MODELS)
@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.slow(inline=True)
def test_the_graph_agrees_with_transformers_in_pieces_and_ragged_batches(tiny, family, config, padding):
    keys = {"prompts": "chat", "input": None, "requests": 4, "batch": 3, "width": 32, "padding": padding}
    assert_agrees(tiny(family, **config), 1e-4, **keys)


@pytest.mark.slow
def test_the_graph_agrees_with_transformers_on_smollm2():
    assert_agrees(SMOLLM2, 1e-3, input=40, width=32, requests=1)


def rewritten(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors")
    return load_graph(dense_spec(checkpoint := locate(str(folder))), Weights(checkpoint), torch.float32)


def test_a_missing_weight_is_an_error(tiny, tmp_path):
    with pytest.raises(RouteError, match=r"1 missing \(layers.1.mlp.up_proj.weight\)"):
        rewritten(tiny(), tmp_path, lambda weights: weights.pop("model.layers.1.mlp.up_proj.weight"))


def test_qwen3_weights_under_a_llama_name_are_refused_as_unused(tiny, tmp_path):
    config = {**json.loads(Path(tiny("qwen3"), "config.json").read_text()), "model_type": "llama"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(RouteError, match=r"6 unused .*k_norm"):
        load_graph(dense_spec(locate(str(tmp_path))), Weights(locate(tiny("qwen3"))), torch.float32)


def test_norms_survive_values_whose_squares_overflow_fp16():
    norm = Norm(4, 1e-6)
    norm.weight.data.fill_(1)
    assert norm.half()(torch.full((4,), 1000.0).half()).tolist() == [1.0] * 4


def test_rope_angles_stay_in_fp32_in_a_bf16_graph(tiny):
    record = audit(tiny(), prefill="graph", input=480, width=256, output=1, requests=1)
    assert record["verdict"] == "noise"


def test_the_graph_passes_torch_export(tiny):
    spec = dense_spec(locate(tiny("qwen3")))
    graph = load_graph(spec, Weights(locate(tiny("qwen3"))), torch.float32)
    ids = torch.arange(8)[None]
    inputs = (ids + 9, ids, ids < 6, *empty_past(spec, 1, torch.float32))
    torch.testing.assert_close(torch.export.export(graph, inputs).module()(*inputs), graph(*inputs))


def test_a_back_end_is_taken_by_name_and_its_failure_is_kept(tiny):
    compiled = []

    def vendor(graph, _inputs):
        compiled.append(graph)
        return graph.forward

    def broken(_graph, _inputs):
        raise NotImplementedError("no kernel for silu on this NPU")

    torch._dynamo.register_backend(vendor, name="test_vendor")
    torch._dynamo.register_backend(broken, name="test_broken")
    assert audit(tiny(), prefill="graph", prefill_backend="test_vendor", width=64)["verdict"] == "noise"
    assert len(compiled) == 1
    record = audit(tiny(), prefill="graph", prefill_backend="test_broken", width=64)
    assert record["verdict"] == "error"
    assert "no kernel for silu on this NPU" in record["finding"]
