"""`driftmatrix.check` on objects that real libraries made. The audit runs in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

import driftmatrix
from driftmatrix.held.keys import as_words, from_keywords
from examples.engine import Engine
from tests.any_model import save_any
from tests.cells import cli, load
from tests.tiny import save_tiny

SMALL = {"input": 24, "output": 16, "requests": 2}
WRONG = "model.layers.1.self_attn"


def checked(live, folder, **keys):
    return driftmatrix.check(live, **SMALL | keys, out=folder / "out")


def state_of(model):
    tensors = {
        name: (type(one), one.data_ptr() if type(one).__module__.startswith(("torch.", "bitsandbytes")) else None)
        for name, one in model.named_parameters()
    }
    parts = [(part.training, len(part._forward_hooks), len(part._forward_pre_hooks)) for part in model.modules()]
    flags = torch.backends.cudnn.allow_tf32, torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()
    return tensors, parts, flags, torch.get_rng_state().tolist(), transformers.logging.get_verbosity()


def passes_and_then_fails(live, attention, folder, **keys):
    before = state_of(live)
    audit = checked(live, folder, **keys)
    assert audit.passed, audit.report
    assert state_of(live) == before
    attention.scaling *= 1.5
    wrong = checked(live, folder, **keys)  # into the same folder, whose record must not be taken over
    assert (wrong.verdict, wrong.operator, wrong.cause) == ("drift", WRONG, "attention_scale"), wrong.report
    return audit, wrong


def test_keywords_become_keys_and_lists_become_axes():
    keys = dict(from_keywords({"quant_kv": "int8", "reference": {"device": torch.device("cpu")}, "input": (8, 16)}))
    keys |= dict(from_keywords({"probes": ["solo"], "precision": torch.bfloat16, "prompts": Path("my, prompts.txt")}))
    assert as_words(keys) == [
        *("quant.kv=int8", "reference.device=cpu", "input=choice(8,16)"),
        *("probes=[solo]", "precision=bfloat16", "prompts='my, prompts.txt'"),
    ]


@pytest.mark.parametrize(
    ("live", "keys", "said"),
    [
        ("a/model", {}, "live is a str"),
        (torch.nn.Linear, {}, "live is the class Linear"),
        (torch.nn.Linear(2, 2), {}, "does not know its checkpoint. Add model="),
        (torch.nn.Linear(2, 2), {"modle": "x"}, "Did you mean model"),
    ],
)
def test_what_cannot_be_checked_is_refused(live, keys, said):
    with pytest.raises(driftmatrix.InputError, match=said):
        driftmatrix.check(live, **keys)


@pytest.mark.slow
def test_a_model_in_training_mode_gives_the_whole_audit(tiny, tmp_path):
    live = load(tiny(), torch.bfloat16, attention_dropout=0.5).train()
    audit, wrong = passes_and_then_fails(live, live.get_submodule(WRONG), tmp_path)
    assert (
        audit.rows[0].record["judged"] == {"precision": "bf16", "basis": "reported"} and "kv" in audit.rows[0].evidence
    )
    assert audit and not wrong and wrong.page == tmp_path / "out" / "audit.html"
    assert WRONG in wrong.report and wrong.report.endswith(str(wrong.page)) and "srcdoc" in wrong._repr_html_()
    assert cli("repro", tmp_path / "out", f"out={tmp_path / 'bug'}").returncode == 0
    assert subprocess.run([sys.executable, "test_module.py"], cwd=tmp_path / "bug", capture_output=True).returncode == 1
    again = eval(
        json.loads((tmp_path / "bug" / "repro.json").read_text())["command"].replace(
            "(live,", "(live, out=tmp_path / 'again',"
        )
    )
    assert again.operator == WRONG


@pytest.mark.slow
def test_a_patch_to_transformers_itself_does_not_reach_the_reference_and_pytest_shows_the_finding(tiny, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import torch, transformers, driftmatrix\n"
        "from transformers.models.llama.modeling_llama import LlamaMLP\n"
        "LlamaMLP.forward = lambda mlp, x: mlp.down_proj(torch.relu(mlp.gate_proj(x)) * mlp.up_proj(x))\n"
        "def test_it():\n"
        f"    assert driftmatrix.check(transformers.AutoModelForCausalLM.from_pretrained({tiny()!r}), **{SMALL})\n"
    )
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "--show-capture=no"], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 1 and "assert FAILED" in run.stdout and "audit.html" in run.stdout, run.stdout
    assert "ReLU" in run.stdout or "relu" in run.stdout, run.stdout


@pytest.mark.slow
def test_an_engine_instance_is_checked(tiny, tmp_path):
    audit = checked(Engine(tiny(), None, 16), tmp_path, model=tiny())
    assert audit.passed and audit.rows[0].record["judged"]["precision"] == "fp32", audit.report


@pytest.mark.slow
def test_a_peft_model_brings_its_adapter(tiny, tmp_path):
    live = get_peft_model(
        load(tiny(), torch.bfloat16), LoraConfig(target_modules="all-linear", init_lora_weights=False), "mine"
    )
    audit, _ = passes_and_then_fails(live, live.get_base_model().get_submodule(WRONG), tmp_path)
    assert audit.rows[0].cell["adapter"]


@pytest.mark.slow
def test_a_model_with_pictures_and_a_hybrid_pass(tmp_path):
    from tests.vision import save_vision

    live = transformers.AutoModelForImageTextToText.from_pretrained(save_vision(tmp_path / "seeing", "qwen2_vl"))
    audit = checked(live, tmp_path, prompts="images", input=None)
    assert audit.passed and audit.rows[0].record["saw_pictures"], audit.report
    audit = checked(load(save_any(tmp_path / "hybrid", "bamba")), tmp_path)
    assert audit.passed, audit.report


@pytest.mark.engines
def test_a_compiled_model_is_run_compiled(tiny, tmp_path):
    audit = checked(torch.compile(load(tiny(num_hidden_layers=1)), dynamic=True), tmp_path)
    assert audit.passed, audit.report
    live = torch.compile(load(tiny()), backend="eager", dynamic=True)
    passes_and_then_fails(live, live._orig_mod.get_submodule(WRONG), tmp_path)

    def miscompile(graph, _inputs):
        for node in graph.graph.nodes:
            node.target = torch.nn.functional.gelu if node.target is torch.nn.functional.silu else node.target
        graph.recompile()
        return graph

    audit = checked(torch.compile(load(tiny()), backend=miscompile, dynamic=True), tmp_path)
    assert (audit.verdict, "GELU" in audit.finding.upper()) == ("drift", True), audit.report


def by_torchao(model, config):
    from torchao import quantization

    quantization.quantize_(live := load(model, torch.bfloat16), getattr(quantization, config)())
    return live


def by_bitsandbytes(model, **options):
    config = transformers.BitsAndBytesConfig(**options)
    return load(model, torch.bfloat16, quantization_config=config, device_map="cpu")


@pytest.mark.engines
@pytest.mark.parametrize(
    "quantized",
    [
        lambda model: by_torchao(model, "Int8WeightOnlyConfig"),
        lambda model: by_torchao(model, "Int8DynamicActivationInt8WeightConfig"),
        lambda model: by_bitsandbytes(
            model, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        ),
        lambda model: by_bitsandbytes(model, load_in_8bit=True),
    ],
    ids=["torchao", "torchao-activations", "nf4", "llm-int8"],
)
def test_a_quantized_model_is_held_to_its_own_weights(quantized, tmp_path):
    live = quantized(save_tiny(tmp_path / "model", hidden_size=192, head_dim=64))
    audit, _ = passes_and_then_fails(live, live.get_submodule(WRONG), tmp_path)
    assert "own weights" in audit.finding and "match quant.source" in audit.finding


@pytest.mark.engines
def test_wrong_scales_in_one_layer_are_not_taken_for_the_truth(tiny, tmp_path):
    live = by_torchao(tiny(), "Int8WeightOnlyConfig")
    live.model.layers[1].mlp.down_proj.weight.scale.mul_(2)
    audit = checked(live, tmp_path)
    assert (audit.verdict, audit.operator) == ("drift", "model.layers.1.mlp.down_proj"), audit.report
