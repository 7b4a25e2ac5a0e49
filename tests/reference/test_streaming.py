"""A streamed model gives the figures of a whole one, and reads each layer once for all requests."""

import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from driftmatrix.checking import searches
from driftmatrix.checkpoint.locate import locate
from driftmatrix.models import linear, weights
from driftmatrix.models.continuation import READS
from driftmatrix.models.loading import Loader
from driftmatrix.models.parts import CheckpointParts
from driftmatrix.models.quantized.emulation import Quantization, WeightGrid
from driftmatrix.models.streaming import at_hand, is_streamed
from driftmatrix.reference import reference
from driftmatrix.reference.forcing import ForcedPass, forced_together
from driftmatrix.reference.scoring import run_pass
from tests.cells import ROOT, audit, load, make_cell, session
from tests.reference.test_forcing import by_name, log_of
from tests.stock import PROMPT, load_any, save_trace
from tests.tiny_gguf import tiny_gguf

QUANTIZED = ROOT / "tests/quantized/checkpoints"


def both(model, **keys):
    whole = audit(model, reference_stream=False, **keys)
    session.cache_clear()  # so that no pass is reused
    streamed = audit(model, reference_stream=True, **keys)
    assert whole["verdict"] != "error", whole["finding"]
    assert (streamed["verdict"], by_name(streamed, "ratios")) == (whole["verdict"], by_name(whole, "ratios")), streamed[
        "finding"
    ]
    return streamed


@pytest.fixture(autouse=True)
def nothing_reused():
    session.cache_clear()


def assert_streams_as(model, ids, expected):
    """The streamed oracle gives the logits `expected`, which come from elsewhere."""
    oracle = session(model).reference(make_cell(model, reference_stream=True)).oracle_model()
    assert any(map(is_streamed, oracle.module.parameters()))
    torch.testing.assert_close(run_pass(oracle, ids, keep=len(ids))[0], expected, atol=1e-4, rtol=0)


def stock_logits(module):
    with torch.no_grad():
        return module(input_ids=torch.tensor([PROMPT]), use_cache=False).logits[0]


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "mixtral"])
@pytest.mark.slow
def test_a_streamed_model_has_stock_transformers_logits_and_the_ratios_of_the_whole_model(tiny, tmp_path, family):
    module = load(model := tiny(family, shard="100KB"))
    assert_streams_as(model, PROMPT, stock_logits(module))
    log = log_of(tmp_path / "log.jsonl", model, module, 16, 1)
    for precision in ("bf16", "fp32", "head_fp32"):
        assert both(model, precision=precision, **log)["verdict"] == "noise"


@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "gemma3", "gemma4", "gpt_oss", "zamba2"])
@pytest.mark.slow
def test_also_for_hybrids_experts_and_wrappers(any_model, tmp_path, family):
    module = load_any(model := any_model(family), torch.float32)
    assert_streams_as(model, PROMPT, stock_logits(module))
    assert both(model, **log_of(tmp_path / "log.jsonl", model, module, 8, 1))["verdict"] == "noise"


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("scheme", ["awq", "gptq-act-order", "ct-w4a16-asym", "fp8-block", "ct-mxfp4"])
def test_also_for_quantized_weights(tmp_path, scheme):
    made = load_file(QUANTIZED / scheme / "expected.safetensors")
    ids, logits = made["input_ids"].flatten().tolist(), made["logits"].reshape(-1, made["logits"].shape[-1])[-1:]
    record = both(str(QUANTIZED / scheme), **save_trace(tmp_path / "trace", {"logits": logits}, ids))
    assert all(ratio["ratio"] < ratio["bound"] for ratio in record["requests"][0]["ratios"]), "on its makers' logits"


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_streamed_gguf_file_has_the_weights_that_transformers_reads_from_it(tiny, tmp_path, family):
    loader = Loader(locate(str(tiny_gguf(tiny(family), tmp_path / "tiny.gguf"))))
    whole, streamed = (
        way(torch.float32, "cpu").module.state_dict(keep_vars=True) for way in (loader.load, loader.streamed)
    )
    assert [name for name in whole if not torch.equal(at_hand(streamed[name]), whole[name])] == []


@pytest.mark.slow
def test_also_for_declared_quantization_and_the_built_in_route(tiny, tmp_path):
    both(tiny(), quant_weights="int8", **log_of(tmp_path / "log.jsonl", tiny(), load(tiny()), 16, 2))
    both(tiny(), output=4)


@pytest.mark.slow
def test_a_fault_is_named_as_in_the_whole_model(tiny, tmp_path):
    wrong = load(tiny(), rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    assert both(tiny(), **log_of(tmp_path / "log.jsonl", tiny(), wrong, 16, 1))["cause"] == "rope_theta"


def reads_of(model, tmp_path, monkeypatch, requests, **keys):
    """How often each part of the weights is read for a healthy log."""
    keys |= log_of(tmp_path / "log.jsonl", model, load_any(model, torch.float32), 16, requests)
    reads, read = Counter(), CheckpointParts.read
    session.cache_clear()
    with monkeypatch.context() as patched:
        patched.setattr(CheckpointParts, "read", lambda own, part: reads.update([part]) or read(own, part))
        patched.setattr(reference, "LARGE", 0)
        record = audit(model, reference_stream=True, **keys)
    assert (record["verdict"], "the reference did not decode" in record["finding"]) == ("noise", True)
    return reads


def test_a_large_cell_reads_each_layer_once_for_all_its_requests(tiny, tmp_path, monkeypatch):
    few, many = (reads_of(tiny(), tmp_path, monkeypatch, requests) for requests in (3, 12))
    assert few == many
    monkeypatch.setattr(searches, "sharpness", lambda _case: None)
    reads = reads_of(tiny(), tmp_path, monkeypatch, 5, precision="bf16")  # far under its floor, so nothing is sought
    assert [reads[layer] for layer in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("fits", [True, False])
def test_auto_streams_a_model_that_would_not_fit(tiny, monkeypatch, fits):
    monkeypatch.setattr(weights, "fits", lambda _bytes, _device: fits)
    assert session(tiny()).reference(make_cell(tiny())).weights.streamed == (not fits)


@pytest.mark.slow(inline=True)
def test_auto_goes_on_streaming_a_wrapper_at_a_second_precision(any_model, tmp_path, monkeypatch):
    model = any_model("gemma3")
    keys = log_of(tmp_path / "log.jsonl", model, load_any(model, torch.float32), 16, 1)
    monkeypatch.setattr(weights, "fits", lambda _bytes, _device: False)
    assert [audit(model, precision=precision, **keys)["verdict"] for precision in ("bf16", "fp32")] == ["noise"] * 2


def test_one_fp32_tensor_in_the_files_is_counted_in_the_memory_that_a_model_takes(tiny, tmp_path):
    model = str(shutil.copytree(tiny(), tmp_path / "model"))
    tensors = load_file(file := f"{model}/model.safetensors")
    save_file(tensors | {"model.norm.weight": tensors["model.norm.weight"].float()}, file, {"format": "pt"})
    own = session(model).weights
    held = [
        one.nbytes for model in (own.stored("cpu"), own.reference("bf16", "cpu")) for one in model.module.parameters()
    ]
    assert own.bytes_whole(make_cell(model)) == sum(held)


def test_tables_that_come_from_the_config_are_those_of_from_pretrained(tiny):
    """GPT-J computes its sines in the default dtype, which `from_config` sets to BF16."""
    loader = Loader(locate(tiny("gptj")))
    whole, streamed = (
        dict(way(torch.bfloat16, "cpu").module.named_buffers()) for way in (loader.load, loader.streamed)
    )
    assert whole and [name for name in whole if not torch.equal(streamed[name], whole[name])] == []


@pytest.mark.slow(inline=True)
def test_a_large_cell_still_finds_a_fault_under_the_bounds(tiny, tmp_path, monkeypatch):
    wrong = load(tiny(), torch.bfloat16, rope_parameters={"rope_type": "default", "rope_theta": 44000.0})
    monkeypatch.setattr(reference, "LARGE", 0)
    record = both(tiny(), **log_of(tmp_path / "log.jsonl", tiny(), wrong, 48, 2))
    assert all(one["ratio"] <= one["bound"] for request in record["requests"] for one in request["ratios"])
    assert (record["verdict"], record["cause"]) == ("drift", "rope_theta")


@pytest.mark.parametrize(("family", "times"), [("deepseek_v3", 1 + READS), ("qwen3_next", 2 + READS)])
def test_other_models_are_read_as_often_as_the_docs_say(any_model, tmp_path, monkeypatch, family, times):
    monkeypatch.setattr(searches, "sharpness", lambda _case: None)
    assert reads_of(any_model(family), tmp_path, monkeypatch, 3, precision="bf16")[1] == times


def test_passes_in_step_share_one_copy_of_a_weight_on_a_grid(tiny, tmp_path, monkeypatch):
    made, on_grid = [], WeightGrid.of_stored
    monkeypatch.setattr(WeightGrid, "of_stored", lambda *given: made.append(1) or on_grid(*given))
    oracle = (
        session(tiny()).weights.under(Quantization(WeightGrid.of("int8"), settled=True)).oracle(torch.float32, "cpu")
    )
    counts = []
    for requests in (1, 5):
        made.clear()
        forced_together([ForcedPass(oracle, (3 + at, 4, 5), (6, 7), tmp_path) for at in range(requests)])
        counts.append(len(made))
    assert counts[0] == counts[1] > 0


def test_a_huge_matrix_of_the_oracle_is_widened_in_parts(tiny, monkeypatch):
    oracle, ids = session(tiny()).weights.oracle(torch.float32, "cpu"), list(range(5, 20))
    whole, sizes, widened = run_pass(oracle, ids)[0], [], linear._of_oracle
    monkeypatch.setattr(linear, "_HUGE", 0)
    monkeypatch.setattr(linear, "_PART", 1)
    monkeypatch.setattr(
        linear, "_of_oracle", lambda x, weight, bias: sizes.append(len(weight)) or widened(x, weight, bias)
    )
    torch.testing.assert_close(run_pass(oracle, ids)[0], whole)
    assert max(sizes) == 16
