import re

import pytest
import torch

import driftmatrix
from tests.cells import ROOT, load, plain_pass


def test_the_public_names_exist_and_are_documented():
    manual = (ROOT / "docs" / "python.md").read_text()
    assert all(getattr(driftmatrix, name) and f"`{name}" in manual for name in driftmatrix.__all__)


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
