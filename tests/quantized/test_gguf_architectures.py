"""For each architecture, the oracle of a tiny GGUF file computes what its source model and llama.cpp compute."""

import re
from functools import cache

import httpx
import pytest
import torch

from driftmatrix.checkpoint.gguf_architectures import ARCHITECTURES
from driftmatrix.checkpoint.locate import locate
from driftmatrix.checkpoint.stated import rotary_dim
from driftmatrix.errors import InputError
from driftmatrix.models.loading import Loader
from driftmatrix.models.streaming import at_hand
from driftmatrix.models.support import check_supported
from driftmatrix.models.tokenizer import Tokenizer
from tests import tiny_gguf as writer
from tests.cells import audit, load
from tests.llama_server import program
from tests.processes import free_port, running
from tests.quantized.gguf_models import MODELS, YARN, rope, save_model
from tests.stock import generated, save_trace
from tests.tiny import VOCAB
from tests.tiny_gguf import tiny_gguf

IDS = torch.randint(256, (48,), generator=torch.Generator().manual_seed(0))
EXACT = 2e-5


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return cache(lambda name: save_model(tmp_path_factory.mktemp(name), name))


@torch.no_grad()
def logprobs(module):
    return module(IDS[None], use_cache=False).logits[0].log_softmax(-1)


def oracle(file):
    check_supported(checkpoint := locate(str(file)))
    return Loader(checkpoint).load(torch.float32, "cpu").module


def error(ours, theirs):
    """The RMS difference of logprobs, as a share of their spread."""
    return float((ours - theirs).square().mean().sqrt() / theirs.std())


def bound(name):
    """llama.cpp looks GELU up in a table of 16-bit numbers. All else it computes in FP32 here."""
    return 2e-3 if re.match(r"gemma|starcoder|falcon-\d|gpt2|bloom", name) else EXACT


def by_llama_cpp(file):
    """The logprobs after all of IDS, with llama.cpp's cache and attention in FP32."""
    command = [program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", (port := free_port())]
    command += ["--offline", "--parallel", 1, "--ctx-size", 256, "--threads", 1, "--no-warmup", "--flash-attn", "off"]
    with running([*command, "--cache-type-k", "f32", "--cache-type-v", "f32"], port, "/health") as url:
        asked = {"prompt": IDS.tolist(), "n_predict": 1, "n_probs": VOCAB, "grammar": 'root ::= "a"'}
        (step,) = httpx.post(f"{url}/completion", json=asked, trust_env=False).json()["completion_probabilities"]
    return torch.tensor([one["logprob"] for one in sorted(step["top_logprobs"], key=lambda one: one["id"])])


def test_every_architecture_that_is_accepted_is_tested_here():
    assert {writer.ARCHITECTURES.get(kind, kind) for kind, _ in MODELS.values()} == set(ARCHITECTURES)


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("name", MODELS)
def test_the_oracle_is_the_model_that_was_converted(source, tmp_path, name):
    file = tiny_gguf(source(name), tmp_path / "tiny.gguf", "F32")
    assert error(logprobs(oracle(file)), logprobs(load(source(name)))) < EXACT
    assert Tokenizer(locate(str(file))).size >= 258


@pytest.mark.llama
@pytest.mark.parametrize("name", MODELS)
def test_the_oracle_computes_what_llama_cpp_computes(source, tmp_path, name):
    file = tiny_gguf(source(name), tmp_path / "tiny.gguf", "F32")
    assert error(logprobs(oracle(file))[-1], by_llama_cpp(file)) < bound(name)


@pytest.mark.llama
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("qwen3", {"rope.freq_base": None}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("gemma2", {"attention.sliding_window": None}),
        ("gemma3", {"rope.freq_base": None, "rope.freq_base_swa": None, "final_logit_softcapping": None}),
        ("gemma3", {"attention.sliding_window": None}),
        ("gemma3", {"attention.sliding_window_pattern": 2}),
        ("gemma4", {"rope.freq_base_swa": None, "final_logit_softcapping": None}),
        ("gpt-oss", {"rope.scaling.type": None, "rope.scaling.factor": None}),
        ("qwen2", {"rope.scaling.attn_factor": 1.3, "rope.scaling.original_context_length": None}),
        ("qwen2", {"rope.scaling.type": "none"}),
        ("llama", {"rope.scaling.type": None, "rope.scaling.factor": None, "rope.scale_linear": 3.0}),
        ("stablelm", {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}),
        ("starcoder2", {"rope.scaling.factor": 4.0}),
        ("qwen35", {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}),
    ],
)
def test_a_setting_that_is_left_out_or_changed_means_what_it_means_to_llama_cpp(source, tmp_path, name, keys):
    file, before = (tiny_gguf(source(name), tmp_path / f"{len(one)}.gguf", "F32", one) for one in (keys, {}))
    theirs = by_llama_cpp(file)
    assert error(logprobs(oracle(file))[-1], theirs) < bound(name) < error(logprobs(oracle(before))[-1], theirs) / 5


@pytest.mark.llama
def test_mxfp4_tensors_are_read_as_llama_cpp_reads_them(source, tmp_path):
    """llama.cpp rounds the inputs of quantized matrices to 8 bits, so this is only far closer than the source is."""
    file = tiny_gguf(source("gpt-oss"), tmp_path / "tiny.gguf", "MXFP4")
    theirs = by_llama_cpp(file)
    assert error(logprobs(oracle(file))[-1], theirs) < error(logprobs(load(source("gpt-oss")))[-1], theirs) / 5


@pytest.mark.parametrize(
    ("name", "changes"),
    [("phi3", {"sliding_window": 8}), ("qwen2", rope(**YARN, beta_fast=2.0, beta_slow=0.1))],
)
def test_a_window_in_phi3_and_the_ends_of_yarns_ramp_reach_the_oracle(tmp_path, name, changes):
    folder = save_model(tmp_path / "source", name, **changes)
    assert error(logprobs(oracle(tiny_gguf(folder, tmp_path / "tiny.gguf", "F32"))), logprobs(load(folder))) < EXACT


@pytest.mark.parametrize(
    ("name", "keys", "tensors"),
    [
        ("qwen35", {"block_count": 3, "nextn_predict_layers": 1}, {"blk.2.nextn.enorm.weight": torch.ones(64)}),
        ("gemma4", {}, {"blk.3.attn_k.weight": torch.ones(128, 64)}),
        ("qwen3", {"pooling_type": 3, "attention.causal": True, "expert_count": 0, "vocab_size": VOCAB}, {}),
    ],
)
def test_what_has_no_part_in_decoding_is_passed_over(source, tmp_path, name, keys, tensors):
    file = tiny_gguf(source(name), tmp_path / "tiny.gguf", "F32", keys, tensors)
    assert error(logprobs(oracle(file)), logprobs(load(source(name)))) < EXACT


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss", "qwen35moe", "gemma4", "stablelm-12b", "lfm2", "gpt2", "mamba"])
@pytest.mark.slow(inline=True)
def test_a_streamed_file_has_the_weights_of_a_loaded_one(source, tmp_path, name):
    loader = Loader(locate(str(tiny_gguf(source(name), tmp_path / "tiny.gguf"))))
    whole, streamed = (
        way(torch.float32, "cpu").module.state_dict(keep_vars=True) for way in (loader.load, loader.streamed)
    )
    assert [key for key in whole if not torch.equal(at_hand(streamed[key]), whole[key])] == []


@pytest.mark.parametrize("name", ["mixtral", "gpt-oss", "starcoder2", "gemma3", "gemma4", "qwen35moe"])
@pytest.mark.slow
def test_the_sources_own_output_passes_against_its_file(source, tmp_path, name):
    file, trace = tiny_gguf(source(name), tmp_path / "tiny.gguf", "F32"), generated(load(source(name)))
    record = audit(str(file), quant_source=source(name), **save_trace(tmp_path / "trace", trace))
    assert record["verdict"] in ("exact", "noise"), record["finding"]


@pytest.mark.parametrize("name", [name for name in MODELS if "27b" not in name])
def test_every_architecture_refuses_a_setting_or_a_tensor_that_it_does_not_know(source, tmp_path, name):
    with pytest.raises(InputError, match=r"cannot apply its setting \S+\.logit_scale = 0\.5"):
        locate(str(tiny_gguf(source(name), tmp_path / "key.gguf", keys={"logit_scale": 0.5})))
    with pytest.raises(InputError, match=r"no use for its tensor output\.bias"):
        oracle(tiny_gguf(source(name), tmp_path / "tensor.gguf", tensors={"output.bias": torch.ones(VOCAB)}))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llama", "attention.scale", 0.1),
        ("llama", "attention.causal", False),
        ("llama", "attention.sliding_window", 8),
        ("llama", "attention.head_count_kv", [2, 1]),
        ("llama", "attention.value_length", 16),
        ("llama", "attention.layer_norm_rms_epsilon", None),
        ("llama", "attention.head_count", 0),
        ("llama", "rope.dimension_count", 16),
        ("llama", "rope.freq_base", "large"),
        ("llama", "rope.scaling.type", "longrope"),
        ("llama", "rope.scaling.attn_factor", 1.5),
        ("llama-3", "rope.scaling.factor", 2.0),
        ("mixtral", "expert_weights_scale", 2.5),
        ("qwen2", "rope.scaling.yarn_attn_factor", 0.9),
        ("qwen3moe", "expert_gating_func", 2),
        ("qwen35", "rope.dimension_sections", [2, 2, 2, 2]),
        ("gpt-oss", "rope.freq_base_swa", 500.0),
        ("gpt2", "rope.freq_base", 500.0),
        ("bloom", "attention.max_alibi_bias", 4.0),
    ],
)
def test_a_setting_that_cannot_be_applied_is_refused_by_name(source, tmp_path, name, key, value):
    with pytest.raises(InputError, match=re.escape(key)):
        locate(str(tiny_gguf(source(name), tmp_path / "tiny.gguf", keys={key: value})))


@pytest.mark.parametrize(
    ("name", "tensor", "value"),
    [
        ("qwen3", "rope_freqs.weight", torch.ones(16)),
        ("qwen3", "blk.1.attn_q_norm.weight", None),
        ("qwen3", "blk.2.attn_norm.weight", torch.ones(64)),
        ("qwen3", "blk.1.ffn_up.scale", torch.ones(1)),
        ("qwen3", "blk.1.ffn_up.weight", torch.ones(64, 96)),
        ("llama-3", "blk.1.attn_q.bias", torch.ones(64)),
        ("llama-3", "rope_freqs.weight", torch.ones(3)),
        ("gemma4", "rope_freqs.weight", torch.full((32,), 2.0)),
        ("phi3", "rope_factors_long.weight", torch.ones(6)),
    ],
)
def test_a_tensor_that_is_missing_spare_or_of_another_shape_is_refused_by_name(source, tmp_path, name, tensor, value):
    with pytest.raises(InputError, match=re.escape(tensor)):
        oracle(tiny_gguf(source(name), tmp_path / "tiny.gguf", tensors={tensor: value}))


def test_another_architecture_and_a_file_that_ends_early_are_refused(source, tmp_path):
    data = (file := tiny_gguf(source("llama"), tmp_path / "tiny.gguf")).read_bytes()
    for changed, phrase in [(data.replace(b"llama", b"olmo2"), "architecture is olmo2"), (data[:-64], "not a whole")]:
        file.write_bytes(changed)
        with pytest.raises(InputError, match=phrase):
            oracle(file)


@pytest.mark.parametrize(("name", "head_dim", "turned"), [("gemma3", 32, 32), ("stablelm", 16, 8), ("gpt2", 16, 0)])
def test_the_header_alone_tells_how_much_of_a_head_is_turned(source, tmp_path, name, head_dim, turned):
    assert rotary_dim(locate(str(tiny_gguf(source(name), tmp_path / "tiny.gguf"))), head_dim) == turned
