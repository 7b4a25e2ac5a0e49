"""One tiny model of each family, held to stock transformers. `benchmarks/model_types.py` runs every type."""

import pytest
import torch

from driftmatrix.reference.judging import judge_against
from driftmatrix.routes import make_route
from driftmatrix.trace import Request
from tests.cells import audit, cli, live_rows, make_cell, session
from tests.searches import failures_in, searched
from tests.stock import damage, generated, load_any, save_trace

FAMILIES = {
    # type: the layers with K and V, the kinds of its other states, and the axes that it cannot honour
    "qwen3_5_text": ([1, 3], {"conv", "recurrent"}, {"padding"}),
    "nemotron_h": ([2], {"conv", "recurrent"}, {"padding"}),
    "falcon_h1": ([0, 1, 2, 3], {"conv", "recurrent"}, {"padding"}),
    "lfm2": ([1, 3], {"conv"}, {"padding"}),
    "jamba": ([1, 3], {"conv", "recurrent"}, {"padding", "width"}),
    "mamba2": ([], {"conv", "recurrent"}, {"padding", "context", "block_size"}),
    "deepseek_v3": ([0, 1, 2, 3], set(), set()),
    "deepseek_v32": ([0, 1, 2, 3], {"compressed"}, {"padding", "concurrency"}),
    "gemma4_text": ([0, 1], set(), set()),
    "gemma3n_text": ([0, 1], set(), set()),
    "mistral3": ([0, 1, 2, 3], set(), set()),
    "rwkv": ([], {"state"}, {"padding", "concurrency", "context", "block_size"}),
    "xlstm": ([], {"rnn_state"}, {"padding", "context", "block_size"}),
    "roformer": ([0, 1, 2, 3], set(), {"padding", "concurrency"}),
    "bart": ([0, 1, 2, 3], set(), {"padding", "concurrency"}),
    "recurrent_gemma": ([], {"history"}, {"padding", "width", "concurrency", "context", "block_size"}),
}
SHAPED = {"width": 16, "padding": "left", "batch": 2, "concurrency": 2, "output": 6}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_the_built_in_route_passes_and_says_which_axes_it_could_not_honour(any_model, family):
    model, (attending, kinds, unhonoured) = any_model(family), FAMILIES[family]
    record, shape = audit(model, **SHAPED), session(model).weights.shape
    assert (record["verdict"] in ("noise", "exact"), set(record["not_applied"])) == (True, unhonoured), record[
        "finding"
    ]
    found = {state.name.split(".")[2 * state.name.startswith("layers")] for state in shape.states}
    assert (shape.attending, found) == (attending, kinds)
    judged = {(one["name"], one["final"]) for one in record["requests"][0]["states"]}
    assert judged == {(state.name, final) for state in shape.states for final in (False, True) if not state.whole}


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_of_other_lengths_in_pieces_and_lanes_give_the_logits_of_a_pass_without_a_cache(any_model, family):
    model = any_model(family)
    route, plain = (
        make_route(make_cell(model, precision="fp32", **SHAPED), session(model)),
        load_any(model, torch.float32),
    )
    requests = [Request(str(n), tuple(range(9, 9 + 3 * n, 3)), 5) for n in (21, 2, 35)]
    for request, trace in route.serve(requests):
        with torch.no_grad():
            logits = plain(input_ids=torch.tensor([[*request.ids, *trace.tokens[:-1]]]), use_cache=False).logits[0]
        torch.testing.assert_close(trace.logits, logits[len(request.ids) - 1 :], atol=2e-4, rtol=0)


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("family", ["qwen3_next", "mamba2", "deepseek_v3", "gemma3n_text", "qwen2_vl"])
def test_logits_alone_pass_from_stock_generate_and_drift_with_a_damaged_weight(any_model, family, tmp_path):
    model = any_model(family)
    module, keys = load_any(model, torch.float32), {"precision": "fp32", "activations": False}
    assert audit(model, **keys, **save_trace(tmp_path / "a", generated(module)))["verdict"] in ("noise", "exact")
    damage(module)
    route = make_route(
        cell := make_cell(model, **keys, **save_trace(tmp_path / "b", generated(module))), session(model)
    )
    assert judge_against(session(model).reference(cell), *next(route.recorded())).verdict == "drift"


@pytest.mark.slow
def test_kept_traces_of_a_hybrid_carry_its_states_and_are_judged_alike(any_model, tmp_path):
    model = f"model={any_model('qwen3_5_text')}"
    keys = ("width=16", "input=40", "output=4", "requests=1", "keep_traces=true", "keep_kv=true", "probes=[importers]")
    assert cli("-m", model, *keys, f"out={tmp_path / 'a'}").returncode == 0
    files = [*(tmp_path / "a" / "traces").iterdir(), *(tmp_path / "a" / "kv").iterdir()]
    assert cli("traces", *files, model, f"out={tmp_path / 'b'}").returncode == 0
    (first,), rows = live_rows(tmp_path / "a"), live_rows(tmp_path / "b")
    assert [row["ratios"]["state"]["ratio"] > 0 for row in rows] == [True, True]
    assert rows[0]["ratios"] == first["ratios"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["gpt_oss", "gemma3n_text", "llama4_text", "bloom", "deepseek_v32", "phimoe", "git", "minimax", "xlm"]
)
def test_no_search_for_a_cause_fails_on_any_evidence_or_blames_a_healthy_model(any_model, family, tmp_path):
    records = dict(searched(any_model(family), tmp_path))
    assert [failure for record in records.values() for failure in failures_in(record)] == []
    assert {record["verdict"] for name, record in records.items() if "healthy" in name} <= {"noise", "exact"}
    assert records["damaged activations"]["verdict"] == "drift"


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("family", ["gpt_oss", "cohere", "deepseek_v2"])
def test_a_wrong_rope_base_is_named_whatever_the_layout_of_the_models_table(any_model, family, tmp_path):
    """These tables are half as wide as a head, interleaved, and complex."""
    module = load_any(model := any_model(family), torch.float32)
    table = module.model.rotary_emb
    table.inv_freq *= 10 ** (torch.arange(len(table.inv_freq)) / len(table.inv_freq))
    record = audit(model, precision="fp32", **save_trace(tmp_path / "trace", generated(module)))
    found = record["requests"][0]["cause"]
    assert (found["name"], found["parameters"].get("value") or found["parameters"].get("base")) == (
        "rope_theta",
        module.config.rope_parameters["rope_theta"] / 10,
    )
