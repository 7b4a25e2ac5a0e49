import re

import pytest

from driftmatrix import load_audit
from driftmatrix.cli.main import main
from driftmatrix.explain import operators
from driftmatrix.judge import bounds
from driftmatrix.selftest import trials
from driftmatrix.selftest.score import wilson


@pytest.fixture
def selftest(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(trials, "find_spec", lambda _name: None)  # as without OpenVINO, whose export is slow

    def run(family, *words):
        code = main(["selftest", f"model={tiny(family)}", "input=64", f"out={tmp_path}", *words])
        return code, capsys.readouterr().out

    return run


@pytest.mark.slow
def test_every_kind_of_fault_is_planted_found_and_named(selftest, tmp_path):
    code, printed = selftest("qwen3", "healthy=7")
    assert code == 0, printed
    assert re.search(r"named, with FP32 retry +19/19", printed), printed
    assert re.search(r"driftmatrix, bf16 .* 0/7 ", printed)
    assert all(rule in printed for rule in ("equal tokens", "mutual top 5", "4.5 % relative RMS"))
    assert len({row.cell["planted"].partition(":")[0] for row in load_audit(tmp_path).rows}) == 20


def test_kinds_that_the_model_cannot_have_are_listed(selftest):
    _, printed = selftest("gpt2", "healthy=0", "faults=1", "kinds=[rope_theta,scale]", "threads=1")
    assert "cannot have them: rope_theta" in printed


def test_a_blind_judge_fails_the_self_test(selftest, monkeypatch):
    for name in bounds.BOUNDS:
        monkeypatch.setitem(bounds.BOUNDS, name, 1e30)
    code, printed = selftest("llama", "healthy=0", "faults=1", "kinds=head_order")
    assert (code, "WRONG" in printed) == (1, True)


def test_the_interval_is_wilsons():
    assert wilson(0, 300) == pytest.approx((0, 0.01264), abs=1e-5)
    assert wilson(8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)


@pytest.mark.slow
def test_faults_inside_modules_are_placed_and_healthy_runs_raise_no_alarm(selftest):
    code, printed = selftest("llama", "plant=operators", "faults=14", "healthy=7", "input=16", "output=6")
    assert code == 0, printed
    assert re.search(r"wrong module +0/14 ", printed) and re.search(r"false alarms +0/7 ", printed)
    planted, right = map(int, re.search(r"10 to inf +(\d+) +(\d+)", printed).groups())
    assert right == planted > 7


@pytest.mark.slow(inline=True)
def test_naming_the_wrong_module_fails_the_self_test(selftest, monkeypatch):
    monkeypatch.setattr(operators, "enclosing", lambda _paths: "model.rotary_emb")
    code, printed = selftest("llama", "plant=operators", "faults=4", "healthy=0", "input=16", "output=4")
    assert (code, "WRONG" in printed) == (1, True)
