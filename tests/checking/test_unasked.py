"""What a run does without being asked: the tokenizer, the activations, and more evidence for a doubt."""

import json
from dataclasses import replace

import pytest
import torch

from driftmatrix.checking.pool import Pool
from driftmatrix.reference import reference
from driftmatrix.reference.judging import judge_against
from driftmatrix.routes import make_route
from tests.cells import audit, cli, live_rows, make_cell, session
from tests.routes.tiny_server import tiny_server
from tests.stock_engine import logged
from tests.tiny import BOS

pytestmark = pytest.mark.usefixtures("engines_inline")
ENGINE = "tests.stock_engine"


def probes_in(out, name):
    return [row["verdict"] for row in json.loads((out / "audit.json").read_text())["rows"] if row["probe"] == name]


@pytest.mark.slow
def test_a_servers_tokenizer_is_checked_once_while_it_is_right_and_in_every_cell_if_it_is_not(tiny, tmp_path):
    with tiny_server(tiny(), "vllm") as server:
        keys = [
            "-m",
            "server=vllm",
            f"server.url={server.url}",
            f"model={tiny()}",
            "input=12,20",
            "output=16",
            "requests=1",
        ]
        assert cli(*keys, f"out={tmp_path}").returncode == 0
        assert probes_in(tmp_path, "front_end") == ["noise"]
        assert "2 of 2 cells are finished" in cli(*keys, f"out={tmp_path}").stderr
        own = server.encode
        server.encode = lambda text: [BOS, *own(text)]
        assert cli(*keys, f"out={tmp_path}").returncode == 1  # a resumed run sees it too
        assert cli(*keys, f"out={tmp_path / 'new'}").returncode == 1
    assert [row["cause"] for row in live_rows(tmp_path / "new")] == ["prompt_ids"] * 2


def test_activations_are_asked_for_once_while_they_are_right(tiny, tmp_path):
    keys = [f"engine={ENGINE}:Hookable", f"model={tiny()}", f"engine.options.log={tmp_path / 'calls'}", "output=16"]
    assert cli("-m", *keys, "input=60,70,80", "requests=1", f"out={tmp_path / 'out'}").returncode == 0
    assert [line for line in (tmp_path / "calls").read_text().splitlines() if "True" in line] == ["60 16 True"]


@pytest.mark.slow
def test_a_fault_that_only_activations_show_fails_every_cell_unasked(tiny, tmp_path):
    keys = [f"engine={ENGINE}:Hookable", f"model={tiny()}", "engine.options.nudge=0.02", "engine.options.layer=2"]
    keys += ["input=60,70", "requests=1", "output=16"]
    assert cli("-m", *keys, "activations=false", f"out={tmp_path / 'off'}").returncode == 0
    assert cli("-m", *keys, f"out={tmp_path}/auto").returncode == 1
    assert [row["operator"] for row in live_rows(tmp_path / "auto")] == ["model.layers.2.mlp.down_proj"] * 2


def near_the_bound(model):
    """An engine whose one short request is too near the bound to call."""
    for nudge in (0.012 + 0.002 * step for step in range(12)):
        keys = {"engine": f"{ENGINE}:Hidden", "options": {"nudge": nudge}, "output": 2, "requests": 1}
        route = make_route(make_cell(model, **keys), session(model))
        ((request, trace),) = route.serve(route.requests())
        if (judgement := judge_against(route.session.reference(route.cell), request, trace)).verdict == "inconclusive":
            yield keys, judgement.reason.kind


@pytest.mark.slow
def test_an_inconclusive_request_gets_a_longer_output_and_then_other_prompts(tiny):
    outcomes = []
    for keys, _ in near_the_bound(tiny()):
        record = audit(tiny(), **keys)
        assert [one["live"]["asked"] for one in record["requests"]][:2] == [2, 64]
        assert record["requests"][1]["name"].endswith("(longer)") and len(record["requests"]) in (2, 6)
        outcomes.append(record["verdict"])
    assert outcomes[0] == "noise" and outcomes[-1] == "drift", outcomes


def test_a_request_that_live_has_no_room_for_is_no_error(tiny):
    keys, _ = next(near_the_bound(tiny()))
    record = audit(tiny(), **keys | {"options": keys["options"] | {"room": 42}})
    assert record["verdict"] in ("noise", "inconclusive")
    assert {one["live"]["asked"] for one in record["requests"]} == {2}


def judgements(model, path, **how):
    prompts = torch.randint(3, 250, (12, 20), generator=torch.Generator().manual_seed(1)).tolist()
    cell = make_cell(model, file=logged(model, path, "bfloat16", prompts=prompts, steps=16, **how), recorded=True)
    one_of_many = replace(session(model).reference(cell).for_tokens(0), requests=100_000)
    return [judge_against(one_of_many, *one) for one in make_route(cell, session(model)).recorded()]


def test_the_bounds_of_a_long_log_are_wider_but_an_error_in_most_requests_is_still_drift(tiny, tmp_path):
    for nudge, together in ((0, None), (0.028, "drift")):
        pool, judged = Pool(), judgements(tiny(), tmp_path / "log.jsonl", nudge=nudge)
        assert {one.verdict for one in judged} == {"noise"}
        for one in judged:
            pool.add(one)
        finding = pool.finding_for("noise", "within", False)
        assert (finding and finding.verdict) == together


def test_a_large_streamed_model_finds_the_slight_fault_that_a_whole_one_does(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "LARGE", 0)
    config = {"rope_parameters": {"rope_type": "default", "rope_theta": 49_000.0}}
    keys = {"file": logged(tiny(), tmp_path / "log.jsonl", "float32", config=config), "recorded": True}
    whole, streamed = (audit(tiny(), **keys, precision="bf16", reference_stream=way) for way in (False, True))
    assert max(one["ratios"][0]["ratio"] for one in whole["requests"]) < 1.2
    assert (whole["verdict"], whole["cause"]) == (streamed["verdict"], streamed["cause"]) == ("drift", "rope_theta")
