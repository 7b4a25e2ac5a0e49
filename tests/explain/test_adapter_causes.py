"""Faults of an adapter, made with peft's own modules and options, and named from logprobs or from a cache."""

import pytest
import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer

from tests import rl
from tests.cells import audit, load
from tests.stock_engine import as_logprobs, decoded

PROMPTS = rl.random_prompts(3, 40).tolist()


def scaled(factor, only=""):
    def spoil(model):
        for path, part in model.named_modules():
            if isinstance(part, LoraLayer) and only in path:
                part.scaling["default"] *= factor
        return model

    return spoil


def without_saved(model):
    model.base_model.model.lm_head.enable_adapters(False)
    return model


def merged(model):
    return model.merge_and_unload()


FAULTS = {
    "healthy": ({}, lambda model: model, None),
    "healthy and merged": ({}, merged, None),
    "left out": ({}, lambda model: model.unload(), "without the adapter"),
    "one kind": ({}, scaled(0, "down_proj"), "left out in model.layers.*.mlp.down_proj"),
    "the MLP": ({}, scaled(0, ".mlp."), "mlp.gate_proj, model.layers.*.mlp.up_proj and"),
    "rslora": ({"use_rslora": True}, scaled(0.5), "0.5 times its scale, by taking the scale to be alpha / r"),
    "alpha": ({}, scaled(4), "4 times its scale, by taking the scale to be alpha"),
    "fitted": ({}, scaled(0.7), "0.7 times its scale"),
    "saved": ({"modules_to_save": ["lm_head"]}, without_saved, "modules_to_save"),
    "rounded away": ({"size": 0.0004}, lambda model: merged(model).float(), "merged into BF16"),
}


def judged(base, tmp_path, name, top):
    options, spoil, _ = FAULTS[name]
    adapter = rl.save_adapter(base, tmp_path / "adapter", **{"size": 0.02, **options})
    model = spoil(rl.adapted(base, adapter))
    lines = [{"prompt_ids": ids, **as_logprobs(*decoded(model, ids, 32)[:2], top)} for ids in PROMPTS]
    return audit(base, adapter=adapter, file=rl.write_log(tmp_path / "log.jsonl", lines), recorded=True)


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow(inline=True)
def test_a_fault_of_the_adapter_is_named_from_logprobs(tiny, tmp_path, name):
    record, said = judged(tiny(), tmp_path, name, 20), FAULTS[name][2]
    assert (record["verdict"], record["cause"]) == (("drift", "adapter") if said else ("noise", None)), record[
        "finding"
    ]
    assert (said or "rounding") in record["finding"]
    assert record["operator"] == {"one kind": "model.layers.*.mlp.down_proj", "the MLP": "model.layers.*.mlp"}.get(name)


@pytest.mark.parametrize("steps", [8, 20])
@pytest.mark.parametrize(("factor", "cause"), [(1, None), (0.98, "adapter"), (0, "adapter")])
@pytest.mark.slow(inline=True)
def test_a_log_too_short_for_five_standard_errors_is_enough_if_the_fault_leaves_little(
    tiny, tmp_path, steps, factor, cause
):
    adapter = rl.save_adapter(tiny(), tmp_path / "adapter", 0.02)
    model = scaled(factor)(rl.adapted(tiny(), adapter, torch.float32))
    line = {"prompt_ids": PROMPTS[0], **as_logprobs(*decoded(model, PROMPTS[0], steps)[:2], 20)}
    log = rl.write_log(tmp_path / "log.jsonl", [line])
    record = audit(tiny(), adapter=adapter, file=log, recorded=True, precision="bf16")
    assert (record["verdict"], record["cause"]) == ("drift" if cause else "noise", cause), record["finding"]


ENGINE = """
from tests.explain.test_adapter_causes import FAULTS
from tests.rl import adapted
from tests.stock_engine import decoded

class Engine:
    def __init__(self, model, adapter, fault):
        self.model = FAULTS[fault][1](adapted(model, adapter))

    def generate(self, prompts, steps):
        answers = []
        for ids in prompts:
            tokens, logits, cache = decoded(self.model, ids, steps)
            kv = [(layer.keys[0], layer.values[0]) for layer in cache.layers]
            answers.append({"output_ids": tokens, "logits": logits, "kv": kv})
        return answers
"""


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("name", ["healthy", "left out", "one kind", "fitted"])
def test_an_engine_is_given_the_adapter_and_its_cache_names_the_fault(tiny, tmp_path, engines_inline, name):
    adapter, said = rl.save_adapter(tiny(), tmp_path / "adapter", 0.02), FAULTS[name][2]
    (tmp_path / "engine.py").write_text(ENGINE)
    record = audit(tiny(), adapter=adapter, engine=f"{tmp_path}/engine.py:Engine", options={"fault": name}, output=4)
    assert (record["verdict"], record["cause"]) == (("drift", "adapter") if said else ("exact", None)), record[
        "finding"
    ]
    assert (said or "").removesuffix(" times its scale") in record["finding"]


def test_stale_weights_are_named_in_any_log(tiny, tmp_path):
    model = load(old := rl.save_moved(tiny(), tmp_path / "old", 0.005), torch.bfloat16)
    lines = [{"prompt_ids": ids, **as_logprobs(*decoded(model, ids, 32)[:2], 5)} for ids in PROMPTS]
    record = audit(tiny(), earlier=[old], file=rl.write_log(tmp_path / "log.jsonl", lines), recorded=True)
    assert record["cause"] == "stale_weights" and old in record["finding"]


@pytest.mark.slow(inline=True)
def test_a_fault_of_the_base_under_an_adapter_keeps_its_own_name(tiny, tmp_path):
    adapter = rl.save_adapter(tiny(), tmp_path / "adapter", 0.02)
    model = PeftModel.from_pretrained(load(tiny(), torch.bfloat16, hidden_act="gelu"), adapter)
    lines = [{"prompt_ids": ids, **as_logprobs(*decoded(model, ids, 32)[:2], 20)} for ids in PROMPTS]
    record = audit(tiny(), adapter=adapter, file=rl.write_log(tmp_path / "log.jsonl", lines), recorded=True)
    assert record["cause"] != "adapter" and "gelu" in record["finding"].lower()
