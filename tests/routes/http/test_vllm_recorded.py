"""The dialect, the fake and the KV reader, held to what a real vLLM answered and wrote. See makers/README.md."""

import json
import shutil

import httpx
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.cells import ROOT, audit
from tests.routes.http.fake_dialects import MAKERS
from tests.routes.tiny_server import tiny_server
from tools.record_vllm import IDS, record

MODEL = str(ROOT / "tests/quantized/checkpoints/source")
CALLS = json.loads((MAKERS / "vllm_replies.json").read_text())["calls"]


@pytest.fixture
def fake():
    with tiny_server(MODEL, "vllm", dtype=torch.float32, block=16, model="tiny") as server:
        yield server


def assert_within(ours, real, path="reply"):
    """The real reply may have more fields."""
    if isinstance(ours, dict):
        for name, value in ours.items():
            assert name in real, f"{path}.{name}"
            assert_within(value, real[name], f"{path}.{name}")
    elif isinstance(ours, list):
        for pair in zip(ours, real, strict=True):
            assert_within(*pair, path)
    else:
        assert ours == (pytest.approx(real, abs=1e-4) if isinstance(ours, float) else real), path


def test_the_fake_gives_vllms_replies(fake):
    with httpx.Client(trust_env=False) as client:
        for call in CALLS:
            reply = client.post(fake.url + call["path"], json=call["request"]).json()
            reply["choices"][0].pop("text", None)  # vLLM holds broken characters back, and the fake does not
            reply["choices"][0].get("message", {}).pop("content", None)
            for entry in (reply["choices"][0]["logprobs"] or {}).get("content", []):
                for one in (entry, *entry["top_logprobs"]):
                    del one["token"], one["bytes"]
            assert_within(reply, call["reply"])


def test_the_dialect_still_sends_the_requests_that_vllm_accepted(fake):
    def unsalted(calls):
        return json.loads(json.dumps([{"top_p": 1.0, **call["request"], "cache_salt": 0} for call in calls]))

    assert unsalted(record(fake.url)["calls"]) == unsalted(CALLS)


def test_vllms_own_reply_is_noise_although_its_text_repeats_a_prompt_that_ends_inside_a_character(tmp_path):
    (tmp_path / "log.jsonl").write_text(json.dumps({"request": CALLS[0]["request"], "response": CALLS[0]["reply"]}))
    found = audit(MODEL, file=str(tmp_path / "log.jsonl"), recorded=True, precision="fp32")
    assert (found["verdict"], found["evidence"]) == ("noise", ["top_logprobs"]), found["finding"]


def judged(tmp_path, name, change=lambda _index, tensor: tensor):
    folder = shutil.copytree(MAKERS / name, tmp_path / name)
    for index, path in enumerate(sorted(folder.iterdir())):
        save_file({"kv_cache": change(index, load_file(path)["kv_cache"].clone()).contiguous()}, path)
    (ids := tmp_path / "ids.json").write_text(json.dumps(IDS))
    return audit(MODEL, file=str(folder), kv_layout="vllm", kv_ids=str(ids), precision="fp32", output=2)


def with_keys_packed(*axes):
    """Each block's K as `[dim, tokens]`, with `dim` cut into runs of that length that stay together."""

    def change(_index, tensor):
        halves = tensor.transpose(0, 1).reshape(2, 2, 2, 16, 32)  # heads, blocks, K or V, tokens, dim
        halves[:, :, 0] = halves[:, :, 0].unflatten(-1, axes).transpose(2, 3).reshape(2, 2, 16, 32).clone()
        return halves.reshape(2, 32, 64).transpose(0, 1)

    return change


@pytest.mark.parametrize("back_end", ["gpu", "cpu"])
def test_the_connectors_files_are_noise(tmp_path, back_end):
    found = judged(tmp_path, f"vllm_kv_{back_end}")
    assert (found["verdict"], "CPU back end" in found["finding"]) == ("noise", back_end == "cpu"), found["finding"]


def test_the_cpu_back_ends_transposed_keys_are_read_and_an_unknown_packing_is_an_error(tmp_path):
    assert judged(tmp_path / "a", "vllm_kv_cpu", with_keys_packed(32, 1))["verdict"] == "noise"
    found = judged(tmp_path / "b", "vllm_kv_cpu", with_keys_packed(16, 2))
    assert (found["verdict"], "such as AMX" in found["finding"]) == ("error", True)


def test_a_fault_in_the_cpu_back_ends_files_is_still_found(tmp_path):
    found = judged(tmp_path, "vllm_kv_cpu", lambda index, tensor: tensor * (1 + index / 50))
    assert (found["verdict"], found["cause"]) == ("drift", "scale")
