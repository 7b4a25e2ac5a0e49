"""What a long log and a group of rollouts are spared, and that no verdict depends on it."""

import json

import pytest
import torch

from driftmatrix.models.model import Model
from driftmatrix.reference.forcing import ForcedPass, Prefixes, forced_together
from tests import stock_engine
from tests.cells import cli, live_rows, load, plain_pass, session


@pytest.fixture
def fed(monkeypatch):
    """The dtype and the number of tokens of each forward pass."""
    passes, forward = [], Model.forward
    monkeypatch.setattr(
        Model,
        "forward",
        lambda own, ids, *more, **named: passes.append((own.dtype, ids.shape[1])) or forward(own, ids, *more, **named),
    )
    return passes


def test_a_shared_prefix_is_computed_once_within_a_batch_and_across_batches(tiny, tmp_path, fed):
    oracle, system, prefixes = session(tiny()).weights.oracle(torch.float32, "cpu"), tuple(range(10, 40)), Prefixes()
    prompts = [(*system, *range(start, start + 20)) for start in (50, 50, 90, 90, 50)]
    passes = [ForcedPass(oracle, ids, (5, 6 + at, 7), tmp_path) for at, ids in enumerate(prompts)]
    fed.clear()
    traces = [*forced_together(passes[:4], prefixes), *forced_together(passes[4:], prefixes)]
    assert sorted(tokens for _, tokens in fed) == [3, 3, 3, 22, 52]
    for one, trace in zip(passes, traces, strict=True):
        logits, kv = plain_pass(load(tiny()), (*one.ids, *one.tokens[:-1]))
        assert torch.allclose(trace.logits, logits[-3:], atol=1e-4) and torch.allclose(
            trace.kv[2][0], kv[2][0][:, :50], atol=1e-4
        )


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("top", [20, 0])
def test_only_a_sample_and_what_stands_out_get_a_floor_and_one_faulty_request_is_found(tiny, tmp_path, fed, top):
    prompts = torch.randint(3, 250, (101, 13), generator=torch.Generator().manual_seed(1)).tolist()
    log = tmp_path / "log.jsonl"
    stock_engine.logged(tiny(), log, "bfloat16", top, prompts=prompts[:100], steps=16)
    assert cli("traces", log, f"model={tiny()}", "precision=bf16", f"out={tmp_path}").returncode == 0
    assert 36 <= fed.count((torch.bfloat16, 28)) < 60  # the sample, the 20 that are listed, and a few
    stock_engine.logged(tiny(), tmp_path / "one.jsonl", "bfloat16", top, prompts=prompts[100:], steps=16, nudge=0.08)
    alone = cli("traces", tmp_path / "one.jsonl", f"model={tiny()}", "precision=bf16", f"out={tmp_path / 'alone'}")
    log.write_text(log.read_text() + (tmp_path / "one.jsonl").read_text())
    assert (
        cli("traces", log, f"model={tiny()}", "precision=bf16", f"out={tmp_path}").returncode == alone.returncode == 1
    )
    assert "line 101" in live_rows(tmp_path)[0]["finding"]


@pytest.mark.slow(inline=True)
def test_a_large_cell_decodes_ties_only_for_a_gate_that_counts_tokens(tiny, tmp_path, fed, monkeypatch):
    monkeypatch.setattr("driftmatrix.reference.reference.LARGE", 0)
    monkeypatch.setattr("driftmatrix.reference.reference.may_equal_decoding", lambda _model: False)
    words = [
        "traces",
        stock_engine.logged(tiny(), tmp_path / "log.jsonl", "bfloat16"),
        f"model={tiny()}",
        f"out={tmp_path / 'out'}",
    ]
    assert cli(*words).returncode == 0 and (torch.bfloat16, 40) not in fed
    again = cli(*words, "gate=tokens")
    assert again.returncode == 0 and (torch.bfloat16, 40) in fed and "gate=tokens needs near ties" in again.stderr
    assert json.loads((tmp_path / "out" / "audit.json").read_text())["gate"] == "tokens"
