"""Nothing unproven passes, and nothing proven is lost."""

import itertools
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch

from driftmatrix.checking import cell as checking
from driftmatrix.checking import keeper
from driftmatrix.checking import record as recording
from driftmatrix.checking import request as examining
from driftmatrix.checking.preflight import still_hold
from driftmatrix.routes.paged.route import PagedRoute
from driftmatrix.routes.route import Route
from driftmatrix.selftest.planted import Fault, PlantedRoute
from driftmatrix.trace import Trace
from tests.cells import audit, load, plain_pass
from tests.dumps import TOKENS, Bench


@dataclass(frozen=True)
class Outside(Route):
    """A route of a class that the runner has never seen."""

    edit: object

    def serve(self, requests):
        for request, trace in PagedRoute(self.cell, self.session).serve(requests):
            if (edited := self.edit(trace)) is not None:
                yield request, edited


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.head(3), "3 of the 16 tokens"),
        (lambda t: Trace(t.tokens * 2), "32 of the 16 tokens"),
        (lambda t: Trace(()), "0 of the 16 tokens"),
        (lambda t: Trace(None), "neither token ids nor text"),
        (lambda t: Trace(None, text="", logits=t.logits), "no token ids"),
        (lambda t: Trace((*t.tokens[:-1], 260)), "token id 260"),
        (lambda t: Trace(t.tokens, top=({-1: 0.0},) * 16), "token id -1"),
        (lambda t: Trace(t.tokens, top=({t.tokens[0]: 0.0},)), "logprobs for 1 steps"),
        (lambda t: replace(t, logits=t.logits[:, :100]), "[16, 260], not bfloat16 of shape [16, 100]"),
        (lambda t: replace(t, kv=list(t.kv)[:1]), "1 of the model's 3 layers"),
        (lambda t: replace(t, kv=[]), "0 of the model's 3 layers"),
        (lambda t: replace(t, kv=[(k[:1], v) for k, v in t.kv]), "layer 0 K of the prompt's KV cache"),
        (lambda t: replace(t, decoded_kv=t.head(2).decoded_kv), "the output's KV cache"),
        (lambda t: None, "0 of 1 times"),
    ],
)
def test_an_answer_that_is_not_whole_is_an_error_from_any_route(tiny, edit, message):
    record = audit(tiny(), partial(Outside, edit=edit), requests=1)
    assert (record["verdict"], message in record["finding"]) == ("error", True), record["finding"]


def test_a_whole_answer_from_such_a_route_passes(tiny):
    assert audit(tiny(), partial(Outside, edit=lambda t: Trace(t.tokens, t.logits, kv=t.kv)))["verdict"] == "exact"


def spoiling(calls):
    """A route that doubles V in these of its prefills."""
    count = itertools.count()

    def cache(kv, _producer):
        return [(key, value * 2) for key, value in kv] if next(count) in calls else kv

    return partial(PlantedRoute, fault=Fault(cache=cache))


@pytest.mark.parametrize(
    ("probe", "stage"), [("repeat", "nondeterminism"), ("kv_repeat", "nondeterminism"), ("solo", "producer")]
)
def test_drift_in_a_rerun_of_live_is_the_cells(tiny, probe, stage):
    record = audit(tiny(), spoiling({2}), concurrency=2, width=40, probes=(probe,))
    assert (record["verdict"], record["stage"], record["cause"]) == ("drift", stage, "scale"), record["finding"]
    assert "The first run passed, but live is wrong" in record["finding"]


def test_the_short_finding_opens_with_the_cause_and_gives_the_error_only_where_none_was_found(tiny):
    named = audit(tiny(), spoiling(range(99)))
    assert (named["brief"].startswith("Cause scale: "), "The error is" in named["finding"]) == (True, True)
    assert len(named["brief"]) < 3 * 95  # three lines of a terminal
    noisy = Fault(cache=lambda kv, _producer: [(key, value + value.roll(1, -1) ** 2) for key, value in kv])
    unnamed = audit(tiny(), partial(PlantedRoute, fault=noisy), activations=False)
    assert (unnamed["cause"], "times what rounding gives" in unnamed["brief"]) == ("unexplained", True)


@pytest.mark.parametrize(("dtype", "key"), [(torch.float8_e4m3fn, "fp8_e4m3"), (torch.float8_e5m2, "fp8_e5m2")])
def test_a_cache_in_fp8_is_told_its_own_key_though_only_one_layer_has_it(tiny, dtype, key):
    def cache(kv, _producer):
        return [tuple(x.to(dtype).to(x.dtype) for x in layer) if n == 2 else layer for n, layer in enumerate(kv)]

    record = audit(tiny(), partial(PlantedRoute, fault=Fault(cache=cache)), precision="fp32", requests=1)
    assert f"declare it with quant.kv={key}." in record["finding"]


def fail(*_arguments):
    raise MemoryError("no room")


def test_drift_survives_a_later_request_that_cannot_be_judged(tiny, monkeypatch):
    calls, judge = itertools.count(), checking.judge_against
    monkeypatch.setattr(checking, "judge_against", lambda *given: fail() if next(calls) else judge(*given))
    record = audit(tiny(), spoiling({0}))
    assert (record["verdict"], [one["verdict"] for one in record["requests"]]) == ("drift", ["drift", "error"])


@pytest.mark.parametrize(("module", "step"), [(examining, "observe"), (examining, "figures")])
def test_drift_and_its_cause_survive_a_later_step_that_fails(tiny, monkeypatch, module, step):
    monkeypatch.setattr(module, step, fail)
    record = audit(tiny(), spoiling({0}), requests=1)
    assert (record["verdict"], record["cause"], "no room" in record["finding"]) == ("drift", "scale", True)


@pytest.mark.parametrize("rows", [slice(-1, None), slice(None)])
def test_logits_in_a_file_are_judged(tiny, tmp_path, rows):
    bench = Bench(tiny(), tmp_path)
    own, other = (plain_pass(load(tiny(seed=seed), torch.bfloat16), bench.ids)[0][rows] for seed in (0, 1))
    assert bench.audited(bench.kv(), {"logits": own})["verdict"] in ("exact", "noise")
    assert bench.audited(bench.kv(), {"logits": other})["verdict"] == "drift"


def test_a_faulty_file_is_replayed_and_tested_for_a_tie_only_on_request(tiny, tmp_path):
    bench = Bench(tiny(), tmp_path)
    other = Bench(tiny(seed=1), tmp_path).kv()
    record = bench.audited(other, probes="auto")
    assert (record["verdict"], record["first_difference"] is None) == ("drift", False)
    assert [probe["probe"] for probe in record["probes"]] == ["kv_replay"]
    assert [probe["probe"] for probe in bench.audited(other, probes=("forced_prefix",))["probes"]] == ["forced_prefix"]


def test_what_a_file_holds_and_is_not_read_is_named(tiny, tmp_path):
    bench, more = Bench(tiny(), tmp_path), {"logits": torch.zeros(5, 260), "hidden": torch.zeros(TOKENS, 96)}
    assert "so not checked: hidden, logits." in bench.audited(bench.kv(), more)["finding"]
    dump = {"input_ids": torch.tensor(bench.ids), "keys": bench.kv()[:, 0], "values": bench.kv()[:, 1], **more}
    torch.save(dump, tmp_path / "dump.pt")
    record = audit(tiny(), file=str(tmp_path / "dump.pt"), kv_layout="dense")
    assert "so not checked: logits, hidden." in record["finding"]
    torch.save({**dump, "logits": torch.randn(1, TOKENS, 260)}, tmp_path / "dump.pt")
    assert audit(tiny(), file=str(tmp_path / "dump.pt"), kv_layout="dense")["verdict"] == "drift"


@pytest.mark.parametrize(
    ("edit", "keys", "verdict"),
    [
        (lambda t: t.head(3), {"probes": ("repeat",)}, "error"),
        (lambda t: replace(t, readback={"exact": 5, "total": 6}), {"repeats": 2}, "drift"),
        (lambda t: replace(t, prompt_ids=(1, 2)), {"repeats": 2}, "drift"),
    ],
)
def test_a_second_answer_is_checked_like_the_first(tiny, edit, keys, verdict):
    calls = itertools.count()

    class Faulty(PagedRoute):
        def serve(self, requests):
            return ((request, edit(trace) if next(calls) else trace) for request, trace in super().serve(requests))

    assert audit(tiny(), Faulty, requests=1, **keys)["verdict"] == verdict


def test_a_route_that_fails_after_its_last_answer_does_not_pass(tiny):
    class Faulty(PagedRoute):
        def serve(self, requests):
            yield from super().serve(requests)
            fail()

    assert audit(tiny(), Faulty)["verdict"] == "error"


def test_drift_survives_a_replay_that_runs_out_of_positions(tiny, tmp_path):
    bench = Bench(tiny("gpt2", n_positions=80), tmp_path)
    record = bench.audited(bench.kv(position_ids=torch.arange(TOKENS)[None] + 7), output=8)
    assert (record["verdict"], record["cause"]) == ("drift", "positions")


def test_a_record_is_not_kept_if_its_prompt_file_now_reads_otherwise(tiny, tmp_path):
    (tmp_path / "p.csv").write_text("question,type\nWhy?,text\nHow many?,math\n")
    record = audit(tiny(), prompts=str(tmp_path / "p.csv"), input=None, requests=1)
    misread = {**record, "requests": [{**record["requests"][0], "prompt_ids": [256, 76, 64, 83, 71]}]}
    assert still_hold([record, misread]) == [True, False]


def test_drift_survives_a_cache_that_cannot_be_kept(tiny, monkeypatch):
    monkeypatch.setattr(keeper, "write_kv_file", fail)
    monkeypatch.setattr(recording, "make_route", spoiling({0}))
    record = audit(tiny(), keep_kv=True)
    assert [(one["verdict"], "no room" in one["finding"]) for one in record["requests"]] == [
        ("drift", True),
        ("error", True),
    ]
