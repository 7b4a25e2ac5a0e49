import re

import pytest
import torch
from transformers import DynamicCache

import driftmatrix
from tests.cells import ROOT, load, plain_pass


def test_the_public_names_exist_and_are_documented():
    manual = (ROOT / "docs" / "python.md").read_text()
    assert all(getattr(driftmatrix, name) and f"`{name}" in manual for name in driftmatrix.__all__)


@pytest.mark.slow
def test_a_matrix_runs_from_python_and_loads_again(tiny, tmp_path):
    audit = driftmatrix.run_matrix(None, [f"model={tiny()}", "input=20", "width=20,8", "probes=[]"], out=tmp_path)
    assert (audit.exit_code, sorted(row.cell["width"] for row in audit.rows)) == (0, [8, 20])
    assert driftmatrix.load_audit(tmp_path) == audit
    with pytest.raises(driftmatrix.InputError, match="Did you mean width"):
        driftmatrix.run_matrix("quick", ["widht=1"], out=tmp_path)


def test_held_tensors_are_judged(tiny):
    ids = range(40)
    live = plain_pass(load(tiny(), torch.bfloat16, attn_implementation="eager"), ids)
    reference, oracle = (plain_pass(load(tiny(), dtype), ids) for dtype in (torch.bfloat16, torch.float32))
    for judge, part in ((driftmatrix.judge_logits, 0), (driftmatrix.judge_kv, 1)):
        assert judge(live[part], reference[part], oracle[part], precision="bfloat16").verdict == "noise"
        assert judge(reference[part], reference[part], oracle[part], precision="bf16").verdict == "exact"
    live[1][1][0][2, 17] = 0
    comparison = driftmatrix.judge_kv(live[1], reference[1], oracle[1], precision="bf16")
    assert (comparison.passed, "layer 1 K, head 2, position 17" in comparison.finding) == (False, True)


@pytest.mark.parametrize(
    ("live", "oracle", "message"),
    [
        (torch.ones(3, 9), torch.ones(4, 9), "same shapes"),
        (torch.ones(0, 9), torch.ones(4, 9), re.escape("shape [0, 9]")),
        (torch.ones(4, 9), torch.ones(4, 9).bfloat16(), "Compute it in FP32"),
        ("text", torch.ones(4, 9), "live is a str"),
    ],
)
def test_tensors_that_cannot_be_compared_are_refused(live, oracle, message):
    with pytest.raises(driftmatrix.InputError, match=message):
        driftmatrix.judge_logits(live, torch.ones(4, 9), oracle, precision="bf16")


@pytest.fixture(scope="module")
def passes(tiny):
    """Logits and KV of live, the reference and the oracle."""
    live = load(tiny(), torch.bfloat16, attn_implementation="eager")
    return [plain_pass(module, range(40)) for module in (live, load(tiny(), torch.bfloat16), load(tiny()))]


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, -1e4])
def test_masked_columns_carry_no_weight(passes, mask):
    def verdict(live):
        tensors = (x.index_fill(1, torch.tensor([3, 259]), mask) for x in (live, passes[1][0], passes[2][0]))
        return driftmatrix.judge_logits(*tensors, precision="bf16").verdict

    assert (verdict(passes[0][0]), verdict(passes[0][0].roll(1, 0))) == ("noise", "drift")


def test_a_live_that_favours_a_masked_token_or_masks_a_real_one_is_drift(passes):
    live, reference, oracle = (logits.index_fill(1, torch.tensor([3]), -torch.inf) for logits, _ in passes)
    for column, value in ((3, 50.0), (4, -torch.inf)):
        wrong = live.index_fill(1, torch.tensor([column]), value)
        assert driftmatrix.judge_logits(wrong, reference, oracle, precision="bf16").verdict == "drift"


def test_nothing_passes_where_the_reference_is_far_from_the_oracle(tiny, passes):
    (live, live_kv), (reference, reference_kv), (oracle, oracle_kv) = passes
    one_layer_lost = [*live_kv[:2], tuple(map(torch.zeros_like, live_kv[2]))]
    comparisons = [
        driftmatrix.judge_logits(torch.zeros_like(live), reference, oracle.roll(1, 0), precision="bf16"),
        driftmatrix.judge_logits(reference, live.roll(1, 0), oracle, precision="bf16"),
        driftmatrix.judge_logits(reference, reference, oracle.roll(1, 0), precision="bf16"),
        driftmatrix.judge_logits(live, reference, oracle, precision="fp32"),
        driftmatrix.judge_kv(live_kv, reference_kv, plain_pass(load(tiny(seed=1)), range(40))[1], precision="bf16"),
        driftmatrix.judge_kv(reference_kv, one_layer_lost, oracle_kv, precision="bf16"),
    ]
    assert all(one.verdict == "inconclusive" and "nothing can pass" in one.finding for one in comparisons)


@pytest.mark.parametrize("gather", [list, torch.stack])
def test_all_keys_and_then_all_values_are_refused_rather_than_read_in_part(passes, gather):
    caches = [gather([gather(list(side)) for side in zip(*kv, strict=True)]) for _, kv in passes]
    with pytest.raises(driftmatrix.InputError, match=re.escape("zip(keys, values)")):
        driftmatrix.judge_kv(*caches, precision="bf16")


def test_transformers_own_caches_are_judged(tiny):
    modules = (load(tiny(), torch.bfloat16, attn_implementation="eager"), load(tiny(), torch.bfloat16), load(tiny()))
    caches = [DynamicCache() for _ in modules]
    for module, cache in zip(modules, caches, strict=True):
        module(torch.arange(40)[None], None, None, cache)
    assert driftmatrix.judge_kv(*caches, precision="bf16").verdict == "noise"


def test_a_reference_that_is_far_off_in_one_place_lets_no_zeros_pass(passes):
    (live, _), (reference, _), (oracle, _) = passes
    live, reference = live.index_fill(0, torch.arange(5), 0), torch.cat([reference[:-1], reference[:1]])
    assert not driftmatrix.judge_logits(live, reference, oracle, precision="bf16").passed
    for size in (0.4, 2.0):
        live, reference, oracle = ([(key.clone(), value.clone()) for key, value in kv] for _, kv in passes)
        reference[1][1][0] += size * reference[1][1][0].std() * torch.randn_like(reference[1][1][0])
        live[1][1][0] = 0
        assert not driftmatrix.judge_kv(live, reference, oracle, precision="bf16").passed
