"""The faulty sub-layer and the stage, from logprobs alone."""

from collections import Counter

import pytest
import torch

from driftmatrix.models.change import Changed
from driftmatrix.models.parts import CheckpointParts
from tests.cells import SMOLLM2, audit, cli, live_rows, load, requests_of, session
from tests.ports.port import write_log
from tests.stock_engine import logged

pytestmark = pytest.mark.usefixtures("engines_inline")


def audited(model, tmp_path, spoil, **log):
    with torch.no_grad():
        spoil((live := load(model, torch.bfloat16)).model.layers)
    return audit(model, file=write_log(live, tmp_path / "log.jsonl", **log), recorded=True)


def test_a_known_fault_in_one_layer_is_convicted(tiny, tmp_path):
    record = audited(tiny(), tmp_path, lambda layers: setattr(layers[1].mlp, "act_fn", torch.nn.ReLU()))
    assert (record["cause"], record["operator"]) == ("activation", "model.layers.1.mlp.act_fn"), record["finding"]
    assert record["suspects"] == [record["operator"]]


@pytest.mark.slow(inline=True)
def test_an_unknown_one_is_only_suspected(tiny, tmp_path):
    with torch.no_grad():
        (live := load(tiny(), torch.bfloat16)).model.layers[1].mlp.down_proj.weight[:, ::3] = 0
    cli("traces", write_log(live, tmp_path / "log.jsonl"), f"model={tiny()}", f"out={tmp_path / 'out'}")
    (row,) = live_rows(tmp_path / "out")
    assert (row["cause"], row["operator"], row["suspects"][0]) == ("unexplained", None, "model.layers.1.mlp")
    assert "no conviction" in row["finding"]


@pytest.mark.parametrize("nudge", [0, 0.1])
def test_rounding_and_noise_in_every_layer_point_nowhere(tiny, tmp_path, nudge):
    record = audit(tiny(), file=logged(tiny(), tmp_path / "log.jsonl", "bfloat16", nudge=nudge), recorded=True)
    assert (record["verdict"], record["suspects"]) == ("drift" if nudge else "noise", [])


@pytest.mark.slow
@pytest.mark.parametrize("layer", [16, None])
def test_an_attention_scale_is_placed_in_a_real_model_even_under_the_bounds(tmp_path, layer):
    prompts = [list(request.ids) for request in requests_of(SMOLLM2, input=128, requests=3)]
    log = logged(SMOLLM2, tmp_path / "log.jsonl", "bfloat16", prompts=prompts, steps=32, scale=1.3, layer=layer)
    record = audit(SMOLLM2, file=log, recorded=True)
    assert (record["verdict"], record["operator"]) == ("drift", f"model.layers.{layer or '*'}.self_attn")


@pytest.mark.slow(inline=True)
def test_a_streamed_model_is_read_once_for_many_hypotheses(tiny, tmp_path, monkeypatch):
    with torch.no_grad():
        for layer in (live := load(tiny(), torch.bfloat16)).model.layers:
            layer.post_attention_layernorm.weight += 1
    log, reads, read = write_log(live, tmp_path / "log.jsonl"), Counter(), CheckpointParts.read
    monkeypatch.setattr(CheckpointParts, "read", lambda self, part: reads.update([part]) or read(self, part))
    passes, forward = [], Changed.forward
    monkeypatch.setattr(Changed, "forward", lambda *given, **named: passes.append(1) or forward(*given, **named))
    session.cache_clear()
    record = audit(tiny(), file=log, recorded=True, reference_stream=True)
    assert record["operator"] == "model.layers.*.post_attention_layernorm", record["finding"]
    assert 3 * reads[1] < 2 * len(passes)


def staged(model, probes="auto", **options):
    return audit(model, engine="tests.stock_engine:Staged", options=options, probes=probes, requests=2, output=20)


@pytest.mark.slow(inline=True)
def test_token_0_alone_tells_the_stage_where_live_is_not_asked_again(tiny):
    assert staged(tiny(), ())["stage"] == "decode"
    assert staged(tiny(), (), start=1)["stage"] == "producer"
    assert staged(tiny(), (), start=50)["stage"] == "unexplained"


@pytest.mark.slow(inline=True)
def test_a_later_token_that_is_right_after_a_longer_prompt_is_wrong_in_decoding(tiny):
    record = staged(tiny(), after=48)
    assert (record["stage"], "right when live is asked" in record["finding"]) == ("decode", True), record["finding"]


@pytest.mark.parametrize(
    ("start", "words"), [(1, "even for a prompt of 8 tokens"), (23, "wrong from 23 on"), (50, "wrong from 50 on")]
)
@pytest.mark.slow(inline=True)
def test_the_prompt_length_at_which_the_prefill_goes_wrong_is_found(tiny, start, words):
    record = staged(tiny(), start=start)
    assert (record["stage"], words in record["finding"]) == ("producer", True), record["finding"]
    assert "too little to tell" not in record["finding"]
