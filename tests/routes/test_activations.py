"""When activations are asked for, and how routes give them."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from driftmatrix.reference import judging
from driftmatrix.routes.answer_arrays import AnswerReader
from driftmatrix.routes.paged.route import PagedRoute
from driftmatrix.routes.recorder import recording
from driftmatrix.selftest.planted import Fault, PlantedRoute
from tests.cells import ROOT, SMOLLM2, audit, load, make_cell, session
from tests.explain.operators.hooked import after

STOCK = f"{ROOT}/tests/engines.py:Stock"


def calls(tiny):
    return session(tiny()).out / "calls"


def stock(tiny, fault, **keys):
    return audit(tiny(), engine=STOCK, options={"fault": fault, "log": str(calls(tiny))}, **keys)


@pytest.mark.parametrize(
    ("fault", "activations", "hooked", "operator"),
    [
        (False, "auto", 1, None),
        (False, False, 0, None),
        (False, True, 1, None),
        (True, "auto", 1, "model.layers.1.mlp.act_fn"),
        (True, False, 0, "model.layers.1.mlp.act_fn"),
    ],
)
@pytest.mark.slow
def test_a_torch_engine_is_hooked_for_one_request_unless_that_is_turned_off(tiny, fault, activations, hooked, operator):
    calls(tiny).write_text("")
    record = stock(tiny, fault, input=20, requests=3, concurrency=3, activations=activations)
    assert calls(tiny).read_text().splitlines() == ["3 False", *["1 True"] * hooked]
    assert (record["verdict"], record["operator"]) == ("drift" if fault else "noise", operator)
    assert sum(bool(request["modules"]) for request in record["requests"]) == hooked


@pytest.mark.parametrize(
    "keys", [{"width": 16, "padding": "left"}, {"width": 64}, {"width": 16, "prefill": "graph"}], ids=str
)
def test_the_built_in_route_shows_its_prefill_and_its_decoding_without_pads(tiny, keys):
    modules = audit(tiny(), activations=True, requests=1, **keys)["requests"][0]["modules"]
    assert len(modules["readings"]) > 3 * 16
    assert max(reading["ratio"] for reading in modules["readings"]) < 2


@pytest.mark.slow(inline=True)
def test_a_fault_of_the_built_in_decoder_is_named_without_being_asked(tiny):
    fault = Fault(decoder=after("model.layers.0.mlp.down_proj", lambda output: output * 1.5))
    record = audit(tiny(), lambda cell, kept: PlantedRoute(cell, kept, fault))
    assert (record["operator"], record["stage"]) == ("model.layers.0.mlp.down_proj", "decode")
    assert "in the decode steps only" in record["finding"] and "1.5 times what it should be" in record["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("keep", [True, "only"])
def test_a_kept_trace_has_the_activations_and_gives_the_same_operator(tiny, keep):
    record = stock(tiny, True, input=20, requests=1, keep_traces=keep, activations=True)
    file = Path(session(tiny()).out, record["requests"][0]["trace_files"][-1])
    assert audit(tiny(), file=str(file), recorded=True)["operator"] == "model.layers.1.mlp.act_fn"


def test_activations_survive_an_output_that_is_cut_at_an_end_token(tiny):
    model = tiny(eos_token_id=audit(tiny(), requests=1)["requests"][0]["live"]["ids"][0])
    keys = {"engine": f"{ROOT}/examples/engine.py:Engine", "requests": 1, "eos": "stop", "activations": True}
    (request,) = audit(model, **keys)["requests"]
    assert (len(request["live"]["ids"]), request["modules"]["unmatched"]) == (1, [])


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.slow
def test_a_very_short_prompt_is_matched_rightly_or_not_at_all(tokens):
    record = audit(SMOLLM2, prefill="graph", width=2, input=tokens, output=1, requests=1, activations=True)
    assert (record["verdict"] in ("noise", "exact"), record["operator"]) == (True, None), record["finding"]


def test_a_route_that_cannot_show_them_says_so(tiny):
    record = audit(tiny(), engine=f"{ROOT}/tests/engines.py:CacheOnly", requests=1, activations=True)
    assert "activations=true had no effect" in record["finding"]


def test_a_draft_model_that_runs_the_same_tokens_gets_names_of_its_own(tiny):
    target, draft, ids = load(tiny()), load(tiny(seed=1)), torch.tensor([[5, 6, 7]])
    with recording([draft, target]) as activations, torch.no_grad():
        logits = [model(ids).logits[0] for model in (draft, target)]
    shown = activations([5, 6, 7], [9])
    assert all(
        torch.from_numpy(shown[f"{letter}/lm_head"]).equal(own) for letter, own in zip("AB", logits, strict=True)
    )


def test_a_list_with_an_array_for_each_pass_is_joined(tiny):
    given = {"h": [torch.ones(1, 12, 96), torch.ones(1, 1, 96)], "note": "text"}
    trace = AnswerReader.of(make_cell(tiny()), session(tiny())).trace({"output_ids": [1, 2], "activations": given}, 12)
    assert [list(tensor.shape) for tensor in trace.activations.values()] == [[1, 13, 96], [0]]


@pytest.mark.parametrize(
    ("change", "verdict", "words"),
    [
        (lambda trace: replace(trace, activations={}), "noise", "asked for activations and gave none"),
        (lambda trace: replace(trace, tokens=None), "noise", "failed when it was asked for activations"),
        (lambda trace: replace(trace, logits=trace.logits * 2, activations={}), "drift", "The first run passed"),
    ],
)
def test_what_goes_wrong_in_the_run_for_activations_is_said(tiny, change, verdict, words):
    class Changing(PagedRoute):
        def observed(self, request):
            return change(super().observed(request))

    record = audit(tiny(), Changing, prefill_precision="fp32", requests=1, activations=True)
    assert (record["verdict"], words in record["finding"]) == (verdict, True), record["finding"]


@pytest.mark.slow
def test_activations_settle_a_mixture_of_experts_that_a_flip_left_in_doubt(tiny, monkeypatch):
    monkeypatch.setattr(judging, "despite_flips", lambda judgement, _flipped: judgement)
    for output in (8, 32, 48, 64):  # which request meets such a flip depends on the CPU's kernels
        keys = {"prefill_precision": "fp32", "input": 60, "output": output, "requests": 12}
        if doubtful := [
            one
            for one in audit(tiny("mixtral"), activations=False, **keys)["requests"]
            if one["verdict"] == "inconclusive"
        ]:
            break
    record = audit(tiny("mixtral"), **keys)
    (settled,) = (one for one in record["requests"] if one["modules"])
    assert settled["name"] in [one["name"] for one in doubtful]
    assert (settled["verdict"], "near ties between experts" in settled["finding"]) == ("noise", True)
