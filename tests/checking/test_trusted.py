"""A trusted server as the reference. No weights are at hand, and transformers does not know the architecture."""

import json
import re
import shlex
import shutil

import pytest
import torch

from driftmatrix.errors import InputError
from tests.cells import SMOLLM2, audit, cli, live_rows, make_cell
from tests.llama_server import serving
from tests.rl import write_log
from tests.routes.tiny_server import tiny_server

SMALL = {"input": 8, "output": 16, "requests": 2}


@pytest.fixture(scope="module")
def card(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("card") / "model"
    shutil.copytree(tiny(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps({"model_type": "acme", "vocab_size": 260, "eos_token_id": 257}))
    return str(folder)


def against(trusted, live=None):
    keys = {"reference_server": trusted.dialect, "reference_url": trusted.url}
    return keys | ({"server": live.dialect, "server_url": live.url} if live else {})


@pytest.mark.parametrize(("dialect", "calls"), [("vllm", 24), ("sglang", 24), ("furiosa", 60)])
def test_it_scores_by_prompt_logprobs_or_else_token_by_token(tiny, card, dialect, calls):
    with tiny_server(tiny(), dialect, dtype=torch.float32) as trusted:
        with tiny_server(tiny(), "vllm", dtype=torch.float32) as live:
            record = audit(card, **against(trusted, live), **SMALL)
        assert record["verdict"] == "noise" and "the same logprobs every time" in record["finding"], record["finding"]
        assert calls - 10 < len(trusted.requests) <= calls
        with tiny_server(tiny(), "vllm", temperature=0.5, dtype=torch.float32) as live:
            record = audit(card, **against(trusted, live), **SMALL)
    assert (record["verdict"], record["cause"], record["operator"]) == ("drift", None, None), record["finding"]


@pytest.mark.parametrize(("precision", "verdict"), [("auto", "inconclusive"), ("bf16", "noise"), ("fp32", "drift")])
def test_a_server_that_never_varies_leaves_coarser_rounding_to_the_stated_precision(tiny, card, precision, verdict):
    with tiny_server(tiny(), "vllm", dtype=torch.float32) as trusted, tiny_server(tiny(), "vllm") as live:
        record = audit(card, **against(trusted, live), **SMALL, precision=precision)
    assert record["verdict"] == verdict, record["finding"]


def test_ids_alone_show_a_large_fault_and_pass_weakly(tiny, card):
    with tiny_server(tiny(), "vllm", dtype=torch.float32) as trusted:
        for theta, verdict in ((None, "noise"), (2.0, "drift")):
            with tiny_server(tiny(), "vllm", theta, dtype=torch.float32, evidence="ids") as live:
                record = audit(card, **against(trusted, live), **SMALL, precision="fp32")
            assert (record["verdict"], record["weak"]) == (verdict, True), record["finding"]


def test_a_log_is_judged_and_the_summary_says_that_the_verdict_is_weaker(tiny, card, tmp_path):
    line = {"prompt_ids": [256, 5, 6], "output_ids": list(range(20, 40)), "logprobs": [-0.1] * 20}
    with tiny_server(tiny(), "vllm") as trusted:
        keys = [f"model={card}", "reference.server=vllm", f"reference.url={trusted.url}", f"out={tmp_path / 'out'}"]
        run = cli("traces", write_log(tmp_path / "log.jsonl", [line] * 2), *keys)
    said = " ".join(run.stdout.split())
    assert run.returncode == 1 and "from the trusted vllm server" in said and "names no cause" in said, (
        run.stderr + said
    )
    gone = cli("traces", tmp_path / "log.jsonl", *keys)
    assert gone.returncode == 3 and "The trusted server" in live_rows(tmp_path / "out")[0]["finding"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({}, "judges a server, an engine or a log"),
        ({"server": "vllm", "server_url": "http://127.0.0.1:9"}, "held against itself"),
        ({"reference_url": None}, "needs both keys"),
    ],
)
def test_a_comparison_that_shows_nothing_is_refused(tiny, keys, said):
    with pytest.raises(InputError, match=said):
        make_cell(tiny(), **{"reference_server": "vllm", "reference_url": "http://127.0.0.1:9"} | keys)


@pytest.mark.llama
def test_two_real_servers_agree_until_one_gets_a_wrong_flag():
    with serving("f16") as trusted:
        for flags, verdict in ((["--ubatch-size", 16], "noise"), (["--rope-freq-base", 10000], "drift")):
            with serving("f16", flags=flags) as live:
                keys = {
                    "server_url": live,
                    "reference_url": trusted,
                    "server": "llamacpp",
                    "reference_server": "llamacpp",
                }
                record = audit(SMOLLM2, **keys, input=48)
            assert record["verdict"] == verdict, record["finding"]


@pytest.mark.slow(inline=True)
def test_the_command_that_a_failing_run_prints_writes_a_reproducer(tiny, card, tmp_path):
    with (
        tiny_server(tiny(), "vllm", dtype=torch.float32) as trusted,
        tiny_server(tiny(), "vllm", temperature=0.5) as live,
    ):
        keys = ["server=vllm", f"server.url={live.url}", "reference.server=vllm", f"reference.url={trusted.url}"]
        printed = cli("-m", f"model={card}", *keys, "input=16", "output=16", "requests=1", cwd=tmp_path).stdout
        words = shlex.split(re.search("driftmatrix (repro .*)", printed)[1])
        done = cli(*words, "reruns=3", "out=small", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    written = json.loads((tmp_path / "small" / "repro.json").read_text())
    assert written["verdict"] == "drift" and f"reference.url={trusted.url}" in written["command"]
