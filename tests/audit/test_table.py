import re
import unicodedata

import pytest

from driftmatrix.audit.formats import render
from driftmatrix.plan.names import PROBES
from tests.audit.builder import answer, audit_of, cell, mixed, output, probe, ratio, record, request


def columns(line):
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in line)


def header(text):
    return next(line for line in text.splitlines() if "verdict" in line).split()


def test_a_record_that_does_not_say_what_decided_shows_the_worst_ratio_of_any_request(tmp_path):
    requests = [request(ratios=[ratio("slot", 41.0), ratio("logits", 1.0)]), request(ratios=[ratio("position", 2.5)])]
    one = record(None, "drift", 7, requests=requests, stage="handover", cause="layout")
    lines = [line.split() for line in render(audit_of(tmp_path, one), "table", verbose=True).splitlines()]
    assert ["1", "drift", "kv+logits", "7", "41.0", "handover", "layout"] in lines


def test_a_ratio_that_is_not_finite_is_the_worst(tmp_path):
    one = record(None, "drift", requests=[request(ratios=[ratio("layer", None), ratio("slot", 2.0)])])
    assert "NaN" in render(audit_of(tmp_path, one), "table")


def test_findings_probes_and_the_summary_are_shown(tmp_path):
    text = render(mixed(tmp_path), "table")
    assert all(words in text for words in ("The compiler gave up.", "kv_replay: It travels", "FAILED"))


@pytest.mark.parametrize("form", ["table", "md"])
def test_the_other_stages_follow_the_finding(tmp_path, form):
    one = record(None, "noise", 7, stage="producer", other_stages=["handover", "decode"])
    assert "at the later stages handover and decode." in render(audit_of(tmp_path, one), form, verbose=True)


def test_a_long_list_breaks_between_its_names(tmp_path):
    text = render(audit_of(tmp_path, record(cell(probes=list(PROBES)))), "table")
    assert set(PROBES) <= set(re.findall(r"\w+", text))
    assert max(map(columns, text.splitlines())) <= 100


def test_a_value_out_of_reach_still_tells_two_cells_apart(tmp_path):
    text = render(audit_of(tmp_path, record(), record(cell(concurrency=3), not_applied=["concurrency"])), "table")
    assert "concurrency" in header(text)
    assert "n/a (3)" in text


def test_keys_that_only_follow_others_get_no_column(tmp_path):
    audit = audit_of(tmp_path, record(), record(cell(precision="fp32", device="cuda", input=300, concurrency=8)))
    text = render(audit, "table")
    assert set(header(text)) & set(cell()) == {"precision", "device", "input", "concurrency"}
    assert "padding" not in text and render(audit, "table", verbose=True).count("padding=right") == 1


@pytest.mark.parametrize("own", [{"context": 512}, {"requests": 5}, {"prefill__precision": "fp32"}])
def test_a_derived_key_with_a_value_of_its_own_gets_a_column(tmp_path, own):
    text = render(audit_of(tmp_path, record(), record(cell(**own))), "table")
    assert next(iter(own)).replace("__", ".") in header(text)


@pytest.mark.parametrize("format", ["table", "md"])
def test_a_key_that_the_route_cannot_honour_is_never_shown_as_tested(tmp_path, format):
    served = record(cell(server="vllm"), not_applied=["width"], weak=True, evidence=["ids", "text"])
    alone = render(audit_of(tmp_path / "alone", served), format, verbose=True)
    assert "width=" not in alone.replace(served["rerun"], "")
    assert "Not tested (n/a) in every cell: width." in alone
    assert "ids (weak)" in alone
    assert "Not tested (n/a) in cell 2: width." in render(
        audit_of(tmp_path / "both", record(), served), format, verbose=True
    )
    varied = render(audit_of(tmp_path / "varied", record(), record(cell(width=64)), served), format)
    assert "n/a" in next(line for line in varied.splitlines() if "vllm" in line)


def test_many_axes_long_paths_and_korean_fit_and_lose_nothing(tmp_path):
    def values(n):
        numbers = {key: 1000 * n + at for at, key in enumerate(("width", "batch", "input", "output", "repeats"))}
        names = {"model": f"/모델 폴더/{'아주긴이름' * 14}{n}", "prompts": f"/data/{'p' * 130}{n}.jsonl"}
        return cell(**numbers, **names, precision=f"head_fp3{n}", server__url=f"http://localhost:800{n}/v1")

    wide = {"stage": "nondeterminism", "cause": "rope_precision", "finding": "한국어 " * 90 + "x" * 300}
    records = [record(values(1), "inconclusive", 12345, **wide), record(values(2), "drift", weak=True)]
    text = render(audit_of(tmp_path, *records), "table")
    assert max(columns(line) for line in text.splitlines() if "driftmatrix repro" not in line) <= 100
    joined = re.sub(r"\s", "", text)
    for one in records:
        for key in ("width", "batch", "input", "output", "repeats", "model", "prompts", "precision", "server.url"):
            assert str(one["cell"][key]).replace(" ", "") in joined
        assert one["verdict"] in joined


def test_colour_adds_only_colour(tmp_path):
    audit = mixed(tmp_path)
    plain, coloured = render(audit, "table"), render(audit, "table", colour=True)
    assert coloured != plain
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == plain


@pytest.mark.parametrize("format", ["table", "md"])
def test_the_bringup_figures_are_counted_over_requests(tmp_path, format):
    def errors(key):
        return {"key": key, "value": 2 * key, "last_logits": 0.01, "kl": 0.0}

    requests = [
        request("a", errors=errors(0.007), live=output(list(range(8)), prefill_seconds=[9.5, 0.25])),
        request("b", differs=4, errors=errors(0.009), oracle_first_token=5),
        request("c", differs=0, errors=errors(0.008)),
    ]
    answers = [
        answer("a", readback={"exact": 112, "total": 112}),
        answer("b", readback={"exact": 111, "total": 112}, changed_bits=True),
        answer("c", readback={"exact": 112, "total": 112}, changed_bits=None),
    ]
    audit = audit_of(tmp_path, record(requests=requests, probes=[probe("importers", answers=answers)]))
    text = re.sub(r"[ |]+", " ", render(audit, format))
    for stated in (
        "first tokens equal to the oracle's 1/3",
        "first tokens equal to the reference's 2/3",
        "sequences equal to the reference's 1/3",
        "between the two importers 1/3",
        "readbacks exact 335/336",
        "K against FP32 0.7 to 0.9 %",
        "V against FP32 1.4 to 1.8 %",
        "last logits against FP32 1 %",
        "first prefill 9.5 s",
        "later prefills 0.2 to 0.25 s",
    ):
        assert stated in text
