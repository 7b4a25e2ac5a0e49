"""Logs and trace files, made with stock transformers' `generate` and its own sampler."""

import gzip
import json
import re

import httpx
import pytest
import torch
from safetensors.torch import save_file

from driftmatrix.checking.preflight import preflight
from driftmatrix.checking.worst import KEPT
from driftmatrix.errors import InputError
from tests.cells import ROOT, audit, cli, live_rows, load, make_cell, plain_pass, session


def entries(model, count, steps, top=0, config=None, seed=0, **sampling):
    torch.manual_seed(seed)
    module, prompts = load(model, torch.bfloat16, **config or {}), torch.randint(256, (count, 12))
    options = {"do_sample": True, "top_k": 0, **sampling} if sampling else {"do_sample": False}
    made = module.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=steps,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    logprobs = torch.stack(made.logits, 1).log_softmax(-1)
    for ids, rows in zip(made.sequences.tolist(), logprobs, strict=True):
        entry = {"prompt_ids": ids[:12], "output_ids": ids[12:]}
        if top:
            entry["top_logprobs"] = [{i: float(row[i]) for i in row.topk(top).indices.tolist()} for row in rows]
            entry["logprobs"] = [float(row[token]) for row, token in zip(rows, ids[12:], strict=True)]
        yield entry


@pytest.fixture
def judged(tiny, tmp_path):
    def judge(lines, declared=None, **keys):
        (tmp_path / "log.jsonl").write_text("".join(json.dumps({**line, **(declared or {})}) + "\n" for line in lines))
        return audit(tiny(), file=str(tmp_path / "log.jsonl"), recorded=True, **keys)

    return judge


WRONG_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}


@pytest.mark.slow(inline=True)
def test_a_large_log_lists_its_worst_requests_first_and_says_how_many_were_read(tiny, judged):
    lines = list(entries(tiny(), 50, 4, top=5))
    healthy = judged(lines)
    assert (healthy["verdict"], healthy["requests_read"]) == ("noise", 50), healthy["finding"]
    lines[37] = next(entries(tiny(), 1, 16, top=5, config=WRONG_ROPE))
    record = judged(lines)
    assert (record["verdict"], record["requests"][0]["name"]) == ("drift", "line 38")
    assert len(record["requests"]) <= KEPT + 1
    assert record["finding"].startswith("In line 38: ")
    assert "50 requests were read: 1 drift, 49 noise." in record["finding"]


def test_a_few_positions_alone_prove_nothing(tiny, judged):
    assert judged(entries(tiny(), 1, 1, top=5))["verdict"] == "inconclusive"


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0.8},
        {"temperature": 0.5, "top_k": 20},
        {"temperature": 0.7, "top_p": 0.8},
        {"temperature": 0.3, "top_k": 50, "top_p": 0.95},
    ],
)
def test_healthy_sampled_ids_pass(tiny, judged, sampling):
    record = judged(entries(tiny(), 16, 64, **sampling), sampling)
    assert (record["verdict"], record["weak"], record["stage"]) == ("noise", True, None), record["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("real", "declared", "words"),
    [
        ({"temperature": 1.2}, {"temperature": 0.8}, r"a temperature of 1\.[1-4], where 0\.8 is declared"),
        ({"temperature": 0.5}, {"temperature": 0.8}, r"a temperature of 0\.[45]"),
        ({"temperature": 0.8, "top_k": 10}, {"temperature": 0.8}, "do not fit the declared sampler"),
        ({"temperature": 0.8}, {"temperature": 0.8, "top_k": 40}, "top_k=40 rules out"),
        ({"temperature": 0.8}, {"temperature": 0.8, "top_p": 0.5}, "top_p=0.5 rules out"),
        ({}, {"temperature": 0.8}, "or less"),
        ({"temperature": 0.3, "config": WRONG_ROPE}, {"temperature": 0.3}, "do not fit the declared sampler"),
        ({"temperature": 0.8}, {}, r"sampling at a temperature of about [01]"),
    ],
)
def test_ids_from_another_sampler_or_model_are_drift(tiny, judged, real, declared, words):
    record = judged(entries(tiny(), 24, 24, **real), declared)
    assert (record["verdict"], record["cause"]) == ("drift", "unexplained"), record["finding"]
    assert re.search(words, record["finding"]), record["finding"]


def test_too_few_sampled_tokens_are_inconclusive_and_keys_declare_a_sampler_too(tiny, judged):
    record = judged(entries(tiny(), 2, 10, temperature=0.8), temperature=0.8)
    assert (record["verdict"], "20 sampled tokens are too few" in record["finding"]) == ("inconclusive", True)


@pytest.mark.slow(inline=True)
def test_sampled_logprobs_are_judged_without_the_greedy_checks(tiny, judged):
    hot = {"temperature": 0.8}
    assert judged(entries(tiny(), 2, 24, top=5, **hot), hot)["verdict"] == "noise"
    assert judged(entries(tiny(), 2, 24, top=5, config=WRONG_ROPE, **hot), hot)["verdict"] == "drift"
    undeclared = judged(entries(tiny(), 1, 128, top=5, **hot))
    assert (undeclared["verdict"], undeclared["cause"]) == ("drift", "sampling")
    assert re.search(r"temperature of about 0\.[6-9]", undeclared["finding"]), undeclared["finding"]


@pytest.mark.parametrize(
    "encode",
    [
        lambda lines: b"\xef\xbb\xbf" + "\r\n\r\n".join(map(json.dumps, lines)).encode(),
        lambda lines: "\n".join(map(json.dumps, lines)).encode("utf-16"),
        lambda lines: gzip.compress("\n".join(map(json.dumps, lines)).encode()),
        lambda lines: json.dumps(lines, indent=1).encode(),
        lambda lines: json.dumps(lines).encode(),
    ],
)
def test_a_log_is_read_however_it_was_saved(tiny, tmp_path, encode):
    lines = list(entries(tiny(), 2, 3))
    (tmp_path / "log").write_bytes(encode([*lines, {"prompt_ids": [1], "output_ids": []}]))
    record = audit(tiny(), file=str(tmp_path / "log"), recorded=True)
    assert sorted(one["live"]["ids"] for one in record["requests"]) == sorted(line["output_ids"] for line in lines)
    assert (record["verdict"], "they have no output" in record["finding"]) == ("noise", True)


GOOD = '{"prompt_ids": [1, 2], "output_ids": [3]}\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no request"),
        (GOOD + '{"prompt_ids": [1', "line 2: it is not whole JSON"),
        (GOOD + '{"prompt": "Hi", "output_ids": [3]}', "line 2: prompt_ids must be a flat list"),
        ('{"prompt_ids": [1], "output_ids": [260]}', "output_ids holds 260"),
        ('{"prompt_ids": [1], "output_ids": [3, 4], "logprobs": [-1]}', "logprobs must be a list of 2"),
        ('{"prompt_ids": [1], "output_ids": [3], "logprobs": [0.7]}', "at or below 0"),
        ('{"prompt_ids": [1], "output_ids": [3], "temperature": "hot"}', "temperature must be a number"),
        (json.dumps({"prompt_ids": [1] * 512, "output_ids": [3, 4]}), "has 512 positions"),
        ('{"request": {"messages": []}, "reply": {}}', "line 1"),
    ],
)
def test_a_bad_log_is_refused_with_its_line_before_anything_runs(tiny, tmp_path, text, message):
    (tmp_path / "log.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        preflight([make_cell(tiny(), file=str(tmp_path / "log.jsonl"), recorded=True)], here=True)


IDS = list(range(30, 50))
REQUESTS = {
    "vllm": (
        "/v1/completions",
        {
            "model": "/models/tiny",
            "prompt": IDS,
            "max_tokens": 16,
            "temperature": 0,
            "logprobs": 5,
            "return_tokens_as_token_ids": True,
        },
    ),
    "sglang": (
        "/generate",
        {
            "input_ids": IDS,
            "sampling_params": {"max_new_tokens": 16, "temperature": 0},
            "return_logprob": True,
            "top_logprobs_num": 5,
        },
    ),
    "llamacpp": (
        "/completion",
        {"prompt": IDS, "n_predict": 16, "temperature": 0, "n_probs": 5, "return_tokens": True},
    ),
}


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("dialect", REQUESTS)
def test_saved_requests_and_replies_are_judged(fake, judged, dialect):
    (path, request), verdicts = REQUESTS[dialect], []
    for theta in (50000.0, 500.0):
        with fake(dialect, theta=theta, piece=lambda _token: b"") as server:
            record = judged([{"request": request, "reply": httpx.post(server.url + path, json=request).json()}])
        verdicts.append((record["verdict"], record["evidence"]))
    assert verdicts == [("noise", ["top_logprobs"]), ("drift", ["top_logprobs"])]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("dialect", ["llamacpp", "vllm", "sglang", "furiosa"])
def test_a_server_is_asked_to_sample_and_its_logprobs_may_be_tempered(tiny, fake, dialect):
    keys = {"server": dialect, "temperature": 0.5, "top_k": 7, "top_p": 0.9, "requests": 1, "probes": "auto"}
    for heat, verdict in ((1.0, "noise"), (0.5, "noise"), (0.7, "drift")):
        with fake(dialect, tempered=heat, piece=lambda _token: b"") as server:
            record = audit(tiny(), server_url=server.url, **keys)
        assert record["verdict"] == verdict, record["finding"]
        assert heat == 0.7 or ("judged as raw ones" in record["finding"]) == (heat == 1)
    first = server.requests[dialect == "furiosa"]  # which is first asked, greedily, whether it gives logprobs
    sent = first.get("sampling_params", first)
    assert [sent[key] for key in ("temperature", "top_k", "top_p")] == [0.5, 7, 0.9]


@pytest.fixture
def parts(tiny):
    """Every tensor of a trace file, from one forced pass."""
    entry = next(entries(tiny(), 1, 16))
    ids = entry["prompt_ids"] + entry["output_ids"]
    logits, kv = plain_pass(load(tiny()), ids[:-1])
    while logits[11:].argmax(-1).tolist() != ids[12:]:  # FP32 may break a tie otherwise
        ids[12:] = logits[11:].argmax(-1).tolist()
        logits, kv = plain_pass(load(tiny()), ids[:-1])
    layers = {
        f"layers.{n}.{name}": side.contiguous()
        for n, pair in enumerate(kv)
        for name, side in zip(("key", "value"), pair, strict=True)
    }
    return {
        "input_ids": torch.tensor(ids[:12]),
        "output_ids": torch.tensor(ids[12:]),
        "logits": logits[11:].clone(),
        **layers,
    }


def as_file(tiny, tmp_path, tensors, **stated):
    save_file(
        tensors, tmp_path / "t.safetensors", {"format": "driftmatrix-trace", "version": "1", "model": tiny(), **stated}
    )
    return {"file": str(tmp_path / "t.safetensors"), "recorded": True}


@pytest.mark.parametrize(
    ("kept", "evidence"),
    [(".", ["kv", "logits"]), ("ids|logits", ["logits"]), ("ids|layers", ["kv"]), ("ids", ["ids"])],
)
def test_any_part_of_a_trace_file_is_judged(tiny, tmp_path, parts, kept, evidence):
    tensors = {name: tensor for name, tensor in parts.items() if re.search(kept, name)}
    record = audit(tiny(), **as_file(tiny, tmp_path, tensors | {"activations.model.norm": torch.ones(3, 4)}))
    assert (record["verdict"], record["evidence"]) == ("noise", evidence), record["finding"]
    assert "not checked: model.norm." in record["finding"]


def test_a_fault_in_a_trace_files_decoded_positions_has_the_stage_decode(tiny, tmp_path, parts):
    parts["layers.1.value"][:, 12:] *= 2
    record = audit(tiny(), probes="auto", **as_file(tiny, tmp_path, parts))
    assert (record["verdict"], record["stage"], record["cause"]) == ("drift", "decode", "scale")


def test_a_trace_file_of_a_prefill_alone_is_replayed_and_an_empty_one_refused(tiny, tmp_path, parts):
    cache = {name: tensor[:, :12].clone() for name, tensor in parts.items() if "layers" in name}
    record = audit(tiny(), **as_file(tiny, tmp_path, {"input_ids": parts["input_ids"], **cache}))
    assert (record["verdict"], "the reference goes on with" in record["finding"]) == ("noise", True)
    for tensors, stated, message in (
        ({"input_ids": parts["input_ids"]}, {}, "nothing to judge"),
        (parts | {"logits": parts["logits"][1:].clone()}, {}, r"\[16, 260\], but is float32 of shape \[15, 260\]"),
        (parts, {"model": "another"}, "made with the model 'another'"),
        (parts, {"version": "2"}, "Upgrade driftmatrix"),
    ):
        with pytest.raises(InputError, match=message):
            preflight([make_cell(tiny(), **as_file(tiny, tmp_path, tensors, **stated))], here=True)


def test_the_docs_writer_needs_no_torch_and_writes_a_file_that_passes(tiny, tmp_path, parts):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "traces.md").read_text(), re.DOTALL)[1]
    assert (len([line for line in code.splitlines() if line]) <= 10, "torch" in code) == (True, False)
    exec(code, scope := {})
    kv = [(parts[f"layers.{n}.key"].numpy(), parts[f"layers.{n}.value"].numpy()) for n in range(3)]
    given = (parts["input_ids"].tolist(), parts["output_ids"].tolist(), parts["logits"].numpy(), kv)
    scope["save_trace"](tmp_path / "t.safetensors", tiny(), *given)
    record = audit(tiny(), file=str(tmp_path / "t.safetensors"), recorded=True, precision="fp32")
    assert (record["verdict"], record["evidence"]) == ("noise", ["kv", "logits"])


@pytest.mark.slow(inline=True)
def test_one_machine_records_and_another_judges(tiny, tmp_path):
    words = [f"model={tiny()}", "input=20", "width=20", "output=8", "requests=2", "keep_traces=only", "out=device"]
    done = cli("-m", *words, cwd=tmp_path)
    assert (done.returncode, "Recorded, and not judged" in done.stdout) == (3, True), done.stderr
    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("device/traces/*"))
    done = cli("traces", *files, f"model={tiny()}", "out=desk", cwd=tmp_path)
    rows = live_rows(tmp_path / "desk")
    assert (done.returncode, [(row["cell"]["file"], row["verdict"]) for row in rows]) == (
        0,
        [(file, "exact") for file in files],
    )
    assert (len(files), rows[0]["rerun"].startswith("driftmatrix traces device/traces/")) == (2, True)


def test_a_servers_kept_traces_give_the_ratios_that_it_had(tiny, fake):
    with fake("vllm", theta=500.0) as server:
        (live,) = audit(tiny(), server="vllm", server_url=server.url, requests=1, keep_traces=True)["requests"]
    (later,) = audit(tiny(), file=str(session(tiny()).out / live["trace_files"][0]), recorded=True)["requests"]
    assert (later["verdict"], later["ratios"]) == ("drift", live["ratios"])
