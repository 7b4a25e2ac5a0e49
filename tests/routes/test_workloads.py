"""Each workload passes a healthy server, and finds the fault that it is there for, which one cold request misses."""

import time
from functools import cache
from itertools import takewhile
from operator import eq

import pytest

from driftmatrix.plan.names import WORKLOADS
from tests.cells import SMOLLM2, audit, cli, live_rows
from tests.llama_server import serving
from tests.routes.tiny_server import audited, engine_of

SHORT = {"input": 36, "output": 16, "requests": 1, "workload_length": 12}


def drifting(record):
    return [one["name"].partition("(")[2][:-1] for one in record["requests"] if one["verdict"] == "drift"]


def goes_back(fake, prompt, cached):
    """As when a recurrent state is not rolled back."""
    last = fake.caches.get(None) and fake.caches[None][-1]
    return cached > 0 and len(list(takewhile(bool, map(eq, prompt, last)))) < len(last)


FAULTS = {
    "repeat": (lambda _fake, _prompt, cached: cached > 0, ["again"]),
    "prefix": (lambda _fake, _prompt, cached: cached == 32, ["parts at a block's edge"]),
    "turns": (lambda _fake, _prompt, cached: cached > 36, ["turn 2", "turn 3"]),
    "branch": (goes_back, ["another turn 2", "back at turn 3"]),
    "cancel": (lambda fake, _prompt, _cached: fake.cancelled > 0, ["after it was cancelled"]),
}


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("workload", WORKLOADS[1:])
def test_a_healthy_server_passes(tiny, fake, workload):
    with fake("vllm", block=16) as server:
        record = audited(tiny, server, workload=workload, **SHORT)
    assert (record["verdict"], "that could hit a cache did" in record["finding"]) == ("noise", True), record["finding"]
    assert ("does not grow" in record["finding"], server.cancelled) == (workload == "long", workload == "cancel")


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("workload", FAULTS)
def test_the_requests_that_meet_the_fault_drift_and_no_others(tiny, fake, workload):
    when, expected = FAULTS[workload]
    with fake("vllm", warm_engine=engine_of(tiny(), 500.0), warm_when=when) as server:
        assert audited(tiny, server, **SHORT)["verdict"] == "noise"
        record = audited(tiny, server, workload=workload, **SHORT)
    assert [name for name in drifting(record) if not name.startswith("beside")] == expected
    assert ("fails only on a cache hit" in record["finding"]) == (workload != "cancel")


def test_a_server_that_is_wrong_cold_too_is_not_said_to_fail_only_on_hits(tiny, fake):
    with fake("vllm", theta=500.0) as server:
        record = audited(tiny, server, workload="repeat", **SHORT)
    assert (drifting(record), "only on" in record["finding"]) == (["first", "again"], False)


def test_an_error_that_grows_with_the_requests_is_said_to(tiny, fake):
    with fake("vllm") as server:
        healthy = server.engine
        server.engine = lambda ids: [logit * (1 + len(server.requests) ** 2 / 500) for logit in healthy(ids)]
        record = audited(tiny, server, workload="long", **SHORT)
    assert (record["verdict"], "Over 12 requests the error grows" in record["finding"]) == ("drift", True)
    assert ("request 1" in drifting(record), "only on" in record["finding"]) == (False, False)


def test_keys_that_a_workload_does_not_use_are_not_counted_as_tested(tiny, fake):
    with fake("vllm") as server:
        record = audited(tiny, server, **SHORT | {"workload": "repeat", "requests": 2, "concurrency": 2, "repeats": 2})
    assert {"concurrency", "repeats"} <= set(record["not_applied"])


@pytest.mark.parametrize("refusal_seconds", [0, 2])
def test_a_request_that_was_refused_was_not_cancelled_however_late_the_refusal(tiny, fake, refusal_seconds):
    with fake("vllm", context=60, refusal_seconds=refusal_seconds) as server:
        record = audited(tiny, server, workload="cancel", **SHORT)
    assert (record["verdict"], "was refused, so no cancellation" in record["finding"]) == ("inconclusive", True)


@pytest.mark.slow
def test_a_request_that_ended_first_was_not_cancelled(tiny, fake):
    """The server is slow until the long request has been sent whole, and from then on answers from memory."""
    with fake("vllm") as server:
        compute = server.engine
        remembered = cache(lambda ids: compute(list(ids)))
        server.engine = lambda ids: remembered(tuple(ids))
        server.tamper = lambda _reply: len(server.requests) <= 2 and time.sleep(3)
        record = audited(tiny, server, workload="cancel", **SHORT)
    assert (record["verdict"], "ended first, so no cancellation" in record["finding"]) == ("inconclusive", True)


def test_without_a_hit_nothing_was_shown(tiny, fake):
    with fake("vllm", block=64) as counted, fake("openai") as silent:
        missed, unknown = (audited(tiny, server, workload="repeat", **SHORT) for server in (counted, silent))
    assert (missed["verdict"], "nothing was shown" in missed["finding"]) == ("inconclusive", True)
    assert (unknown["verdict"], "No cache hit could be confirmed" in unknown["finding"]) == ("noise", True)


@pytest.mark.slow(inline=True)
def test_a_server_that_is_wrong_only_on_hits_fails_unasked_and_the_summary_states_the_rule(tiny, fake, tmp_path):
    with fake("vllm", warm_engine=engine_of(tiny(), 500.0)) as server:
        done = cli(
            f"model={tiny()}", "server=vllm", f"server.url={server.url}", "input=20", "output=16", f"out={tmp_path}"
        )
    assert (done.returncode, live_rows(tmp_path)[0]["verdict"]) == (1, "drift")
    assert "It fails only on a cache hit: the same prompts pass cold." in " ".join(done.stdout.split())


@pytest.mark.slow(inline=True)
def test_a_sampled_cell_gets_a_warm_request_too(tiny, fake):
    sampled = SHORT | {"temperature": 0.8, "probes": "auto"}
    with fake("vllm") as healthy, fake("vllm", warm_engine=engine_of(tiny(), 500.0)) as wrong:
        good, bad = (audited(tiny, server, **sampled) for server in (healthy, wrong))
    assert (good["verdict"], [probe["verdict"] for probe in good["probes"]]) == ("noise", ["noise", "noise"])
    assert (bad["verdict"], "only on a cache hit" in bad["finding"]) == ("drift", True)


@pytest.mark.slow
def test_an_engine_that_is_wrong_on_a_prompt_that_it_has_seen(tiny, tmp_path):
    (tmp_path / "caching.py").write_text(
        "import torch, transformers\n"
        "class Engine:\n"
        "    def __init__(self, model, spoil):\n"
        "        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)\n"
        "        self.seen, self.spoil = [], spoil\n"
        "    def generate(self, prompts, steps):\n"
        "        [ids] = prompts\n"
        "        hit, self.seen = ids == self.seen, ids\n"
        "        given = torch.tensor([ids[1:] if hit and self.spoil else ids])\n"
        "        more = dict(eos_token_id=-1, output_logits=True, return_dict_in_generate=True)\n"
        "        out = self.model.generate(given, max_new_tokens=steps, **more)\n"
        "        answer = {'output_ids': out.sequences[0, -steps:], 'logits': torch.cat(out.logits)}\n"
        "        return [answer | {'cached_tokens': hit * (len(ids) - 1)}]\n"
    )
    keys = {"engine": f"{tmp_path}/caching.py:Engine", "workload": "repeat", **SHORT}
    good, bad = (audit(tiny(), options={"spoil": spoil}, **keys) for spoil in (False, True))
    assert good["verdict"] in ("noise", "exact"), good["finding"]
    assert (drifting(bad), "fails only on a cache hit" in bad["finding"]) == (["again"], True)


@pytest.mark.llama
def test_a_real_llama_server_passes_a_conversation_that_branches():
    with serving("q8_0") as url:
        record = audit(SMOLLM2, server="llamacpp", server_url=url, workload="branch", **SHORT | {"input": 16})
    assert record["verdict"] == "noise", record["finding"]
    assert "4 of the 4 requests that could hit a cache did" in record["finding"]
