"""Attention in blocks gives the logits of stock transformers, whatever the mask."""

import pytest
import torch

from driftmatrix.models import long_attention
from driftmatrix.models.change import Change, Changed
from driftmatrix.models.edits import with_attention
from driftmatrix.reference.scoring import run_pass
from tests.cells import load, plain_pass, session

IDS = torch.randint(3, 200, (70,), generator=torch.Generator().manual_seed(0)).tolist()


def in_blocks(monkeypatch):
    """Returns a list that gets the number of values in each mask that is made."""
    sizes, own = [], long_attention.LazyMask.of

    def noted(rows, queries):
        return own(lambda *span: sizes.append((made := rows(*span)).numel()) or made, queries)

    monkeypatch.setattr(long_attention, "LONG", 100)
    monkeypatch.setitem(long_attention._SCORES, True, 6 * 70 * 8)
    monkeypatch.setattr(long_attention.LazyMask, "of", noted)
    return sizes


@pytest.mark.parametrize("model_type", ["mistral", "gemma2", "gpt_oss", "llama4_text", "deepseek_v3", "bloom"])
def test_each_kind_of_attention_has_stock_logits_whole_and_from_a_cache(any_model, monkeypatch, model_type):
    stock = load(any_model(model_type))(torch.tensor([IDS])).logits[0].detach()
    oracle, sizes = session(any_model(model_type)).weights.oracle(torch.float32, "cpu"), in_blocks(monkeypatch)
    first, kv = run_pass(oracle, IDS[:40], keep=40)
    for logits in (run_pass(oracle, IDS, keep=70)[0], torch.cat([first, run_pass(oracle, IDS[40:], kv, 30)[0]])):
        assert torch.allclose(logits, stock, atol=2e-4)
    assert (max(sizes) == 70 * 70) == (model_type == "bloom")  # which computes attention itself


@pytest.mark.parametrize(
    "change",
    [
        Change(visible=lambda q, k: k <= q + 1),
        Change(visible=lambda q, k: (k <= q) & (q - k < 9)),
        Change(with_attention(cap=0.5), ("",)),
    ],
)
def test_a_hypothesis_gives_the_same_logits_in_blocks(tiny, monkeypatch, change):
    model = Changed(session(tiny()).weights.oracle(torch.float32, "cpu"), change)
    whole, sizes = run_pass(model, IDS, keep=70)[0], in_blocks(monkeypatch)
    assert not torch.allclose(whole, plain_pass(load(tiny()), IDS)[0], atol=1e-2)
    assert torch.allclose(run_pass(model, IDS, keep=70)[0], whole, atol=2e-4) and max(sizes) <= 70 * 8
