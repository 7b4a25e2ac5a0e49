"""Adapters as the real peft library saves and applies them."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from driftmatrix.checkpoint.locate import locate
from driftmatrix.errors import InputError
from driftmatrix.models.weights import Weights
from driftmatrix.reference.scoring import run_pass
from tests.cells import audit, cli, live_rows, load, make_cell
from tests.rl import adapted, save_adapter
from tests.tiny_gguf import tiny_gguf

IDS = list(range(5, 45))
KINDS = {
    "plain": ("llama", {}),
    "rslora": ("llama", {"use_rslora": True}),
    "patterns": ("llama", {"rank_pattern": {"q_proj": 2, r"1\.mlp\.up_proj": 8}, "alpha_pattern": {"v_proj": 3}}),
    "dora": ("qwen2", {"use_dora": True}),
    "biases": ("qwen2", {"bias": "all", "lora_bias": True, "target_modules": ["q_proj", "k_proj"]}),
    "saved": ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "norm"], "target_modules": ["v_proj"]}),
    "saved_and_tied": ("qwen2", {"modules_to_save": ["lm_head"]}),
    "ends": ("qwen2", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    "scaled_embedding": ("gemma2", {"target_modules": ["embed_tokens"], "use_dora": True}),
    "conv1d": ("gpt2", {"use_dora": True, "fan_in_fan_out": True}),
    "some_layers": ("mixtral", {"target_modules": ["q_proj"], "layers_to_transform": [1]}),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow(inline=True)
def test_the_oracle_and_the_floor_compute_what_peft_does(tiny, tmp_path, kind):
    base = tiny(KINDS[kind][0])
    adapter = save_adapter(base, tmp_path, **KINDS[kind][1])
    with torch.no_grad():
        true, rounded = (
            adapted(base, adapter, dtype)(torch.tensor([IDS])).logits[0] for dtype in (torch.float32, torch.bfloat16)
        )
        plain = load(base)(torch.tensor([IDS])).logits[0]
    assert (plain - true).abs().max() > 0.1
    for streams in (False, True):
        weights = Weights(locate(base, None, adapter)).claimed_by(make_cell(base, reference_stream=streams))
        for dtype in (torch.float32, torch.float64):
            assert (run_pass(weights.oracle(dtype, "cpu"), IDS, keep=len(IDS))[0] - true).abs().max() < 2e-4
        floor = run_pass(weights.reference("bf16", "cpu"), IDS, keep=len(IDS))[0]
        assert (floor - true).norm() < 1.3 * (rounded - true).norm()
        base_alone = run_pass(weights.adapted(None).oracle(torch.float32, "cpu"), IDS, keep=len(IDS))[0]
        assert (base_alone - plain).abs().max() < 2e-4


def test_an_adapter_applies_to_a_quantized_checkpoint(tiny, tmp_path):
    base = tiny("llama")
    adapter, file = save_adapter(base, tmp_path / "adapter"), tiny_gguf(base, tmp_path / "base.gguf")
    weights = Weights(locate(str(file), None, adapter))
    dequantized = load(base)
    dequantized.load_state_dict(weights.adapted(None).stored("cpu").module.state_dict())
    with torch.no_grad():
        true = peft.PeftModel.from_pretrained(dequantized, adapter)(torch.tensor([IDS])).logits[0]
    assert (run_pass(weights.oracle(torch.float32, "cpu"), IDS, keep=len(IDS))[0] - true).abs().max() < 2e-4


def test_an_adapter_for_the_text_model_fits_a_wrapper_around_it(any_model, tmp_path):
    wrapper = any_model("gemma3")
    adapter = Path(save_adapter(wrapper, tmp_path, target_modules=r".*language_model.*\.q_proj"))
    before = run_pass(Weights(locate(wrapper, None, str(adapter))).oracle(torch.float32, "cpu"), IDS)[0]
    tensors = load_file(file := adapter / "adapter_model.safetensors")
    save_file({name.replace(".language_model", ""): tensor for name, tensor in tensors.items()}, file)
    assert run_pass(Weights(locate(wrapper, None, str(adapter))).oracle(torch.float32, "cpu"), IDS)[0].equal(before)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), "IA3"),
        (peft.LoHaConfig(target_modules=["k_proj"]), "LOHA"),
        (peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PROMPT_TUNING"),
        (peft.LoraConfig(init_lora_weights="pissa"), "init_lora_weights=pissa"),
        (peft.LoraConfig(trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.LoraConfig(layer_replication=[(0, 2), (1, 3)]), "layer_replication"),
        (peft.LoraConfig(alora_invocation_tokens=[1], task_type="CAUSAL_LM"), "alora_invocation_tokens"),
    ],
)
def test_other_kinds_of_adapter_are_refused_by_name(tiny, tmp_path, config, named):
    peft.get_peft_model(load(tiny()), config).save_pretrained(tmp_path)
    for keys in ({"model": tiny(), "adapter": str(tmp_path)}, {"model": str(tmp_path)}):
        with pytest.raises(InputError, match=named):
            make_cell(**keys)


def test_an_adapter_that_does_not_fit_is_refused_before_any_cell_runs(tiny, tmp_path):
    adapter = save_adapter(tiny("qwen3"), tmp_path / "adapter")
    done = cli("-m", f"model={tiny()}", f"adapter={adapter}", f"out={tmp_path / 'out'}")
    assert done.returncode == 2 and "does not fit the model" in done.stderr and tiny("qwen3") in done.stderr
    Path(adapter, "adapter_model.safetensors").write_bytes(b"cut")
    done = cli("-m", f"model={adapter}", f"out={tmp_path / 'out'}")
    assert done.returncode == 2 and "is damaged" in done.stderr


@pytest.mark.slow(inline=True)
def test_an_adapter_names_its_base_and_is_an_axis(tiny, tmp_path):
    first, second = (save_adapter(tiny(), tmp_path / name, seed=seed) for seed, name in enumerate("ab"))
    small = ("input=20", "output=4", "requests=1", "width=null", f"out={tmp_path / 'out'}")
    assert cli("-m", f"adapter=null,{first},{second}", *small).returncode == 0
    rows = live_rows(tmp_path / "out")
    assert [(row["cell"]["model"], row["cell"].get("adapter")) for row in rows] == [
        (tiny(), adapter) for adapter in (None, first, second)
    ]
    assert len({tuple(row["requests"][0]["live"]["ids"]) for row in rows}) == 3
    assert make_cell(first) == make_cell(tiny(), adapter=first)

    shutil.copy(Path(first, "adapter_model.safetensors"), second)
    cli("-m", f"adapter=null,{first},{second}", *small)
    assert [row["reused"] for row in live_rows(tmp_path / "out")] == [True, True, False]

    config = Path(first, "adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "/no/such/base"}))
    with pytest.raises(InputError, match=r"names the base /no/such/base.*model=BASE"):
        make_cell(first)


def test_the_dense_graph_gets_the_adapter_too(tiny, tmp_path):
    adapter = save_adapter(tiny("qwen2"), tmp_path, use_dora=True, modules_to_save=["lm_head"])
    assert audit(tiny("qwen2"), adapter=adapter, prefill="graph", width=16, precision="fp32")["verdict"] == "noise"


def test_an_adapter_is_found_by_its_hub_id(tiny, tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--adapter"
    save_adapter(tiny(), repository / "snapshots" / "abc123")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc123")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    cell = make_cell("someone/adapter")
    assert cell.weights[:3] == (tiny(), None, "someone/adapter")
    assert locate(*cell.weights[:3]).adapter.weights.parent.name == "abc123"
