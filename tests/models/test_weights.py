import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from driftmatrix.checkpoint.locate import locate
from driftmatrix.errors import InputError
from driftmatrix.models.support import check_supported
from driftmatrix.models.weights import Weights
from driftmatrix.reference.scoring import run_pass
from tests.cells import audit, load, plain_pass

IDS = list(range(3, 203))


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2", "mixtral", "gemma2"])
def test_upcasting_a_weight_at_a_time_is_bit_equal_to_an_fp32_model(tiny, family):
    oracle = Weights(locate(tiny(family))).oracle(torch.float32, "cpu")
    logits, kv = run_pass(oracle, IDS, keep=len(IDS))
    expected_logits, expected_kv = plain_pass(load(tiny(family)), IDS)
    torch.testing.assert_close((logits, list(kv)), (expected_logits, expected_kv), atol=0, rtol=0)
    assert {weight.dtype for weight in oracle.module.parameters()} == {torch.bfloat16}


def test_the_oracle_shares_its_weights_with_the_reference_and_leaves_it_unmodified(tiny):
    weights = Weights(locate(tiny()))
    reference, oracle, _ = (
        weights.reference("bf16", "cpu"),
        weights.oracle(torch.float32, "cpu"),
        weights.live("bf16", "cpu"),
    )
    assert {w.data_ptr() for w in oracle.module.parameters()} == {w.data_ptr() for w in reference.module.parameters()}
    assert [type(part) for part in reference.module.modules()] == [type(part) for part in load(tiny()).modules()]
    assert reference.module.config._attn_implementation == "sdpa"


def test_the_oracle_takes_the_stored_weights_whatever_config_json_claims(tiny, tmp_path):
    shutil.copytree(tiny(dtype=torch.float32), tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.json"
    config.write_text(json.dumps({**json.loads(config.read_text()), "dtype": "bfloat16"}))
    logits, _ = run_pass(Weights(locate(str(tmp_path))).oracle(torch.float32, "cpu"), IDS, keep=len(IDS))
    assert torch.equal(logits, plain_pass(load(str(tmp_path)), IDS)[0])


def test_the_fp64_oracle_keeps_norms_and_rope_in_fp64(tiny):
    stored = {name: weight.double() for name, weight in load_file(Path(tiny(), "model.safetensors")).items()}
    x = stored["model.embed_tokens.weight"][IDS]
    x = x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * stored["model.layers.0.input_layernorm.weight"]
    key = (x @ stored["model.layers.0.self_attn.k_proj.weight"].T).view(-1, 3, 16).transpose(0, 1)
    angles = torch.arange(200).double()[:, None] * 50000.0 ** (-torch.arange(8).double() / 8)
    points = torch.complex(key[..., :8], key[..., 8:]) * torch.exp(1j * angles)
    _, kv = run_pass(Weights(locate(tiny())).oracle(torch.float64, "cpu"), IDS)
    torch.testing.assert_close(kv[0][0], torch.cat([points.real, points.imag], -1), atol=1e-11, rtol=0)


def test_a_missing_weight_is_an_error_and_not_a_random_one(tiny, tmp_path):
    shutil.copytree(tiny(), tmp_path, dirs_exist_ok=True)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.2.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert "lacks 1 weights" in audit(str(tmp_path))["finding"]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("t5", "encoder-decoder"),
        ("bert", "an encoder"),
        ("vit", "not a causal"),
    ],
)
def test_a_model_that_generates_no_text_from_text_is_refused_from_its_config(tmp_path, kind, reason):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=reason):
        check_supported(locate(str(tmp_path)))
