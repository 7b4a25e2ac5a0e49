import json
import math
import os

import pytest

from driftmatrix.checking.preflight import still_hold
from driftmatrix.plan.names import SERVERS
from tests.cells import SMOLLM2, audit, cli, live_rows, session, spawn
from tests.llama_server import serving
from tests.processes import free_port
from tests.routes.tiny_server import audited
from tests.tiny import BOS


@pytest.mark.parametrize("dialect", [name for name in SERVERS if name != "ollama"])
def test_a_healthy_server_passes_and_a_wrong_one_drifts(tiny, fake, dialect):
    with fake(dialect) as healthy, fake(dialect, theta=500.0) as wrong:
        good, bad = audited(tiny, healthy), audited(tiny, wrong)
    assert (good["verdict"], good["evidence"], good["weak"]) == ("noise", ["top_logprobs"], False), good["finding"]
    assert bad["verdict"] == "drift"
    assert {"width", "padding", "batch"} <= set(good["not_applied"])


def test_ids_alone_are_weak_evidence_but_still_show_a_gross_fault(tiny, fake):
    with fake("vllm", evidence="ids") as healthy, fake("vllm", theta=50.0, evidence="ids") as wrong:
        good, bad = audited(tiny, healthy), audited(tiny, wrong)
    assert (good["verdict"], good["weak"], good["evidence"]) == ("noise", True, ["ids"])
    assert (bad["verdict"], bad["cause"]) == ("drift", "unexplained")


def test_text_alone_passes_weakly_when_equal_and_is_otherwise_inconclusive(tiny, fake):
    free = audit(tiny(), input=20, requests=1)["requests"][0]["reference"]

    def says(text):
        return lambda reply: reply["choices"][0].update(text=text)

    for text, verdict in ((free["text"], "noise"), ("something else", "inconclusive")):
        with fake("openai", evidence="text", tamper=says(text)) as server:
            record = audited(tiny, server, requests=1)
        assert (record["verdict"], record["weak"], record["evidence"]) == (verdict, True, ["text"])


@pytest.mark.parametrize(
    ("switches", "cause", "stage", "words"),
    [
        ({"bos": BOS}, "prompt_ids", "input", f"[{BOS}] were added"),
        ({"penalty": 1.7}, "sampling", "decode", "repetition penalty"),
        ({"penalty": 1.7, "evidence": "ids"}, "sampling", "unexplained", "repetition penalty"),
        ({"temperature": 0.7}, "sampling", "unexplained", "temperature of 0.7"),
    ],
)
def test_a_servers_own_causes_are_named(tiny, fake, switches, cause, stage, words):
    with fake("vllm", **switches) as server:
        record = audited(tiny, server, input=60, output=32, requests=1)
    assert (record["verdict"], record["cause"], record["stage"]) == ("drift", cause, stage), record["finding"]
    assert words in record["finding"]


def test_a_short_reply_is_an_error(tiny, fake):
    with fake("sglang", short=3) as server:
        record = audited(tiny, server)
    assert (record["verdict"], "13 of 16" in record["finding"]) == ("error", True)


def test_requests_are_in_flight_together_and_retries_are_counted(tiny, fake):
    with fake("vllm", gather=3, busy=2) as server:
        record = audited(tiny, server, concurrency=3, requests=3, output=4)
    assert server.peak == 3
    assert sum(request["served"]["retries"] for request in record["requests"]) == 2


def test_server_probes_find_a_bad_prefix_cache_and_a_bad_second_server(tiny, fake):
    with fake("vllm", theta=500.0) as second, fake("vllm", warm_engine=second.engine) as first:
        probes = ("repeat", "solo", "prefix_cache", "kv_replay")
        record = audited(tiny, first, probes=probes, concurrency=2, server_compare_url=second.url)
    verdicts = {probe["probe"]: probe["verdict"] for probe in record["probes"]}
    assert (record["verdict"], "with the prefix cache on" in record["finding"]) == ("drift", True)
    assert max(ratio["ratio"] for ratio in record["requests"][0]["ratios"]) > 10
    assert verdicts == {
        "repeat": "noise",
        "solo": "noise",
        "prefix_cache": "drift",
        "compare": "drift",
        "kv_replay": "skipped",
    }


def test_a_bad_second_server_does_not_fail_the_first(tiny, fake):
    with fake("vllm", theta=500.0) as second, fake("vllm") as first:
        record = audited(tiny, first, server_compare_url=second.url)
    assert (record["verdict"], record["probes"][0]["verdict"]) == ("noise", "drift")


def cached(reply):
    reply["usage"]["prompt_tokens_details"] = {"cached_tokens": 16}


def test_a_cache_hit_in_spite_of_the_salt_is_no_pass_unless_it_is_declared(tiny, fake):
    with fake("vllm", tamper=cached) as server:
        refused, allowed = (audited(tiny, server, server_allow_cached=flag) for flag in (False, True))
    assert (refused["verdict"], allowed["verdict"]) == ("inconclusive", "noise")
    assert all("took 16 prompt tokens from a cache" in record["finding"] for record in (refused, allowed))


def test_furiosa_under_speculative_decoding_is_audited_on_its_ids(tiny, fake):
    with fake("furiosa", speculative=True) as server:
        record = audited(tiny, server)
    assert (record["verdict"], record["evidence"]) == ("noise", ["ids"])
    assert "It refuses to give logprobs" in record["finding"]


def test_a_cache_hit_is_named_where_the_dialect_cannot_avoid_one(tiny, fake):
    with fake("furiosa", tamper=cached) as server:
        record = audited(tiny, server)
    assert (record["verdict"], "took 16 prompt tokens from a cache" in record["finding"]) == ("noise", True)


def test_text_that_is_not_its_ids_is_no_pass(tiny, fake):
    with fake("vllm", piece=lambda token: f" t{token}".encode()) as server:
        record = audited(tiny, server)
    assert (record["verdict"], "but its token ids spell" in record["finding"]) == ("inconclusive", True)


def all_logprobs(value):
    def tamper(reply):
        logprobs = reply["choices"][0]["logprobs"]
        logprobs["token_logprobs"] = [value] * len(logprobs["token_logprobs"])
        logprobs["top_logprobs"] = [dict.fromkeys(step, value) for step in logprobs["top_logprobs"]]

    return tamper


@pytest.mark.parametrize("value", [-math.inf, -9999.0])
def test_a_chosen_token_that_the_server_calls_impossible_is_drift(tiny, fake, value):
    with fake("vllm", tamper=all_logprobs(value)) as server:
        record = audited(tiny, server)
    assert (record["verdict"], "NaN or infinity" in record["finding"]) == ("drift", True)


def test_logprobs_that_came_as_null_never_pass(tiny, fake):
    with fake("vllm", tamper=all_logprobs(None)) as server:
        record = audited(tiny, server)
    assert (record["verdict"], "output token 0 is null" in record["finding"]) == ("inconclusive", True)


@pytest.mark.slow
def test_the_api_key_reaches_the_server_and_nothing_else(tiny, fake, tmp_path):
    key = "sk-a-very-secret-value"
    with fake("vllm", key=key) as good, fake("vllm", key="another") as echoing:
        words = [f"model={tiny()}", "server=vllm", f"server.url={good.url},{echoing.url}", "server.api_key_env=MY_VAR"]
        done = spawn(
            "quick",
            *words,
            "input=20",
            "output=4",
            "concurrency=1",
            f"out={tmp_path}",
            env={**os.environ, "MY_VAR": key},
        )
    rows = live_rows(tmp_path)
    assert (done.returncode, [row["verdict"] for row in rows]) == (3, ["error", "noise"])
    assert rows[1]["cell"]["width"] is None
    assert key not in done.stdout + done.stderr + "".join(p.read_text() for p in tmp_path.rglob("*") if p.is_file())


def test_a_dead_server_is_an_error_before_any_weights_load(tiny):
    model = tiny(seed=5)
    record = audit(model, server="llamacpp", server_url=f"http://127.0.0.1:{free_port()}", server_retries=0)
    assert record["verdict"] == "error"
    assert not session(model).weights._models


@pytest.mark.llama
@pytest.mark.parametrize(
    ("kind", "precision", "verdict", "cause"),
    [
        ("f16", "auto", "noise", None),
        ("q4_0", "auto", "drift", "weight_quantized"),
        ("q4_k_m", "auto", "drift", "unexplained"),
        ("wrong_rope", "bf16", "drift", "rope_pairing"),
    ],
)
def test_a_real_llama_server_gets_the_right_verdict(tmp_path, kind, precision, verdict, cause):
    prompts = tmp_path / "prompts.json"
    prompts.write_text(
        json.dumps([{"prompt": "The river rose all night, and by morning"}, {"prompt": "오늘 날씨가 좋다 🙂"}])
    )
    with serving(kind) as url:
        keys = {"prompts": str(prompts), "input": None, "requests": 2 if kind == "f16" else 1, "precision": precision}
        record = audit(SMOLLM2, server="llamacpp", server_url=url, **keys)
    assert (record["verdict"], record["cause"]) == (verdict, cause), record["finding"]
    assert ("The server reports weights of" in record["finding"]) == (kind == "q4_k_m")


@pytest.mark.llama
def test_a_real_llama_server_with_a_slightly_wrong_rope_base_is_found_under_the_bound():
    with serving("f16", flags=["--rope-freq-base", 80000]) as url:
        record = audit(SMOLLM2, server="llamacpp", server_url=url, input=32)
    assert (record["verdict"], record["cause"]) == ("drift", "rope_theta"), record["finding"]
    fitted = next(request["cause"] for request in record["requests"] if request["cause"])["parameters"]
    assert fitted["value"] == pytest.approx(80000, rel=0.02)


def test_one_bad_reply_does_not_hide_the_drift_of_the_others(tiny, fake):
    replies = iter([None, None, b"not json"])
    with fake("vllm", theta=50.0, tamper=lambda _reply: next(replies)) as server:
        record = audited(tiny, server, requests=3)
    assert [request["verdict"] for request in record["requests"]] == ["drift", "drift", "error"]
    assert record["verdict"] == "drift"


@pytest.mark.slow(inline=True)
def test_a_resumed_run_keeps_a_servers_records_only_while_it_answers_the_same(tiny, fake, tmp_path):
    with fake("vllm") as server:
        words = ["-m", f"model={tiny()}", "server=vllm", f"server.url={server.url}", "input=20", "output=16"]
        words += ["server.retries=0", "probes=[]", f"out={tmp_path}"]
        assert cli(*words).returncode == 0
        asked = len(server.requests)
        done = cli(*words)
        assert (done.returncode, "not run again: 1 of 1 cell" in done.stdout) == (0, True)
        assert [request["max_tokens"] for request in server.requests[asked:]] == [8]
    done = cli(*words)
    assert (done.returncode, live_rows(tmp_path)[0]["verdict"], "not run again" in done.stdout) == (3, "error", False)


def test_a_server_is_known_again_by_its_logprobs_and_not_just_its_tokens(tiny, fake):
    with fake("vllm") as server, fake("vllm", temperature=0.9) as sharper, fake("vllm", theta=50.0) as other:
        record = audited(tiny, server)
        first_format = {**record, "requests": [{**one, "first_logprobs": []} for one in record["requests"]]}
        assert still_hold([record, first_format]) == [True, False]
        for changed in (sharper, other):
            server.engine = changed.engine
            assert still_hold([record]) == [False]


@pytest.mark.llama
def test_a_quantized_server_that_is_too_near_the_bound_is_told_to_give_its_file():
    """Q8_0 costs about what BF16 does, so which side of the bound a conversation falls on depends on the processor."""
    with serving("q8_0", slots=4) as url:
        record = audit(SMOLLM2, server="llamacpp", server_url=url, input=48, workload="turns")
    assert ("Give the file that it serves" in record["finding"]) == (record["verdict"] != "noise"), record["finding"]
