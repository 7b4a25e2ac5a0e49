"""What a finding may claim, and that the table says the same."""

import json

import pytest
import torch

from tests.cells import audit, load, plain_pass, requests_of
from tests.stock import generated, save_trace

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def with_cache(module, ids, steps, path):
    run = generated(module, ids, steps)
    kv = plain_pass(module, [*ids, *run["output_ids"][:-1]])[1]
    sides = {f"layers.{n}.{name}": side for n, pair in enumerate(kv) for name, side in zip(("key", "value"), pair)}  # noqa: B905
    return save_trace(path, run | sides, ids)


def test_an_error_that_grows_with_position_is_not_put_in_the_decode_steps(tiny, tmp_path):
    """The scaling is left out everywhere, and some prompt is short enough to stay under its bound."""
    scaled = LLAMA3 | {"factor": 8.0, "original_max_position_embeddings": 8192}
    model = tiny(rope_parameters=scaled, max_position_embeddings=65536)
    live = load(model, torch.bfloat16, rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    ids, findings = list(requests_of(model, input=64)[0].ids), []
    for prompt in (4, 8, 16, 32, 64):
        record = audit(model, **with_cache(live, ids[:prompt], 64, tmp_path / "trace"))
        assert (record["verdict"], record["stage"] != "decode") == ("drift", True), record["finding"]
        findings.append(record["finding"])
    assert not any("decode steps" in finding for finding in findings)
    assert any("the prefill may have the fault too" in finding for finding in findings), findings


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("seed", range(1, 7))
def test_the_tables_cause_is_the_findings_for_ids_from_a_wrong_model(tiny, tmp_path, seed):
    wrong = load(tiny(), torch.bfloat16)
    with torch.no_grad():
        weight = wrong.model.layers[1].mlp.down_proj.weight
        weight += 0.03 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
    runs = [(one.ids, generated(wrong, one.ids, 12)["output_ids"].tolist()) for one in requests_of(tiny(), requests=8)]
    lines = (json.dumps({"prompt_ids": ids, "output_ids": output}) for ids, output in runs)
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    record = audit(tiny(), file=str(tmp_path / "log.jsonl"), recorded=True)
    assert (record["verdict"], record["cause"]) == ("drift", "unexplained")
    assert "The cause was not found" in record["finding"]


def test_no_quant_key_is_suggested_for_a_bug_of_a_quantizations_size(tiny, tmp_path):
    live = load(tiny(), torch.bfloat16)
    live.model.layers[1].mlp.act_fn = torch.nn.GELU()
    record = audit(tiny(), **save_trace(tmp_path / "trace", generated(live)))
    assert (record["verdict"], "quant." in record["finding"]) == ("drift", False)
