"""With only `model` and live, the precision and any quantization are found. Live is stock transformers throughout."""

import json
from pathlib import Path

import pytest
import torch

from tests.cells import audit, cli, live_rows
from tests.stock import PROMPT, save_trace
from tests.stock_engine import as_logprobs, built, decoded, logged

pytestmark = pytest.mark.usefixtures("engines_inline")
ENGINE = "tests.stock_engine"


def log_audit(model, tmp_path, keys=None, **how):
    return audit(model, file=logged(model, tmp_path / "log.jsonl", **how), recorded=True, **keys or {})


def engine_audit(model, kind="Hidden", keys=None, **options):
    return audit(model, engine=f"{ENGINE}:{kind}", options=options, **keys or {})


def judged(record):
    return record["verdict"], record["judged"]["precision"], record["judged"]["basis"]


@pytest.mark.parametrize(
    ("how", "precision", "basis"),
    [
        ({"dtype": "bfloat16"}, "bf16", "values"),
        ({"dtype": "float16"}, "fp16", "values"),
        ({"dtype": "float32"}, "fp32", "error"),
        ({"dtype": "float32", "top": 0}, "fp32", "error"),
        ({"dtype": "float16", "top": 0}, "fp16", "error"),
        ({"dtype": "bfloat16", "top": 0}, "bf16", "error"),
        ({"dtype": "bfloat16", "mixture": "fp32_head"}, "bf16", "error"),
        ({"dtype": "float32", "mixture": "autocast"}, "bf16", "values"),
        ({"dtype": "float32", "mixture": "fp16_attention"}, "fp16", "error"),
        ({"dtype": "float32", "digits": 3}, "fp16", "error"),
    ],
)
def test_a_healthy_log_passes_against_the_precision_that_it_shows(tiny, tmp_path, how, precision, basis):
    record = log_audit(tiny(), tmp_path, **how)
    assert judged(record) == ("noise", precision, basis), record["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(("dtype", "precision"), [("float32", "fp32"), ("float16", "fp16")])
@pytest.mark.parametrize("top", [0, 20])
def test_one_percent_in_the_attention_scale_is_drift_in_a_log(tiny, tmp_path, dtype, precision, top):
    record = log_audit(tiny(), tmp_path, dtype=dtype, top=top, scale=1.01)
    assert (*judged(record)[:2], record["cause"]) == ("drift", precision, "attention_scale"), record["finding"]
    factor = record["requests"][record["leader"]]["cause"]["parameters"]["factor"]
    assert factor == pytest.approx(1.01, abs=0.002)


def test_a_stated_precision_is_a_claim(tiny, tmp_path):
    assert judged(log_audit(tiny(), tmp_path, {"precision": "bf16"}, dtype="float32")) == ("noise", "bf16", "stated")
    assert judged(log_audit(tiny(), tmp_path, {"precision": "fp32"}, dtype="bfloat16")) == ("drift", "fp32", "stated")


def test_an_engine_that_names_the_precision_is_given_bf16_and_held_to_it(tiny):
    assert judged(engine_audit(tiny(), "Named"))[1:] == ("bf16", "given")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Hidden", "Hookable", "WithCache"])
@pytest.mark.parametrize("mixture", [None, "bf16_attention", "fp16_attention", "autocast", "bf16_head", "bf16_decoder"])
def test_a_healthy_fp32_engine_passes_whichever_part_of_it_is_narrower(tiny, kind, mixture):
    record = engine_audit(tiny(num_hidden_layers=4), kind, dtype="float32", mixture=mixture)
    assert record["verdict"] in ("noise", "exact"), record["finding"]
    assert (record["judged"]["precision"] == "fp32") == (mixture is None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Hidden", "Hookable", "WithCache"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_one_percent_in_the_attention_scale_is_drift_in_an_engine(tiny, kind, dtype):
    record = engine_audit(tiny(), kind, dtype=dtype, scale=1.01)
    assert (record["verdict"], record["cause"]) == ("drift", "attention_scale"), record["finding"]


@pytest.mark.parametrize(("kind", "layer"), [("Hookable", 2), ("WithCache", 2), ("Hookable", None)])
@pytest.mark.slow
def test_a_small_fault_of_no_known_kind_is_drift_where_the_rest_is_shown_to_be_fp32(tiny, kind, layer):
    record = engine_audit(tiny(num_hidden_layers=4), kind, dtype="float32", nudge=0.003, layer=layer)
    assert judged(record) == ("drift", "fp32", "layers"), record["finding"]
    assert kind == "WithCache" or record["operator"].endswith("mlp.down_proj")


@pytest.mark.slow(inline=True)
def test_one_wrong_request_among_fp32_ones_is_drift_though_it_is_within_bf16(tiny, tmp_path):
    right, wrong = (logged(tiny(), tmp_path / name, "float32", nudge=x) for name, x in (("a", 0), ("b", 0.01)))
    lines = [*Path(right).read_text().splitlines()[:2], Path(wrong).read_text().splitlines()[2]]
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    keys = {"file": str(tmp_path / "log.jsonl"), "recorded": True}
    assert audit(tiny(), **keys, precision="bf16")["verdict"] == "noise"
    assert judged(audit(tiny(), **keys))[:2] == ("drift", "fp32")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("weights", "key", "said"),
    [
        ("Q4_0", "int4:g32", "live runs INT4 weights in groups of 32, and is otherwise right"),
        ("Q4_1", "int4:g32", "live runs INT4 weights in groups of 32, and is otherwise right"),
        ("fp8", "fp8", "live runs FP8 weights with a scale for each matrix"),
    ],
)
def test_undeclared_weights_are_named_with_the_key_that_accepts_them(tiny, tmp_path, dtype, weights, key, said):
    record = log_audit(tiny(), tmp_path, dtype=dtype, weights=weights)
    assert (record["verdict"], record["cause"]) == ("drift", "weight_quantized"), record["finding"]
    assert said in record["finding"] and f"declare it with quant.weights={key}." in record["finding"]
    declared = log_audit(tiny(), tmp_path, {"quant_weights": key}, dtype=dtype, weights=weights)
    assert declared["verdict"] == "noise", declared["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("kind", ["Hidden", "Hookable", "WithCache"])
def test_eight_bit_weights_are_named_from_any_evidence(tiny, kind):
    record = engine_audit(tiny(), kind, dtype="float32", weights="int8")
    assert (record["verdict"], record["cause"]) == ("drift", "weight_quantized"), record["finding"]
    assert "quant.weights=int8." in record["finding"] and record["operator"] is None


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_undeclared_fp8_cache_is_named_from_logprobs(tiny, tmp_path, dtype):
    record = log_audit(tiny(), tmp_path, dtype=dtype, mixture="fp8_cache")
    assert (record["verdict"], record["cause"]) == ("drift", "kv_quantized"), record["finding"]
    assert "quant.kv=fp8_e4m3" in record["finding"]


@pytest.mark.slow
def test_a_fault_of_the_size_of_a_quantization_is_not_called_one(tiny, tmp_path):
    for nudge in (0.05, 0.2):
        record = log_audit(tiny(), tmp_path, dtype="bfloat16", nudge=nudge)
        assert (record["verdict"], record["cause"]) == ("drift", "unexplained") and "quant." not in record["finding"]


@pytest.mark.slow
def test_a_declared_grid_that_live_nearly_fits_does_not_hide_a_fault(tiny):
    model, keys = tiny(), {"quant_weights": "int8"}
    near = {"dtype": "float32", "weights": "int8_in_bf16"}
    assert engine_audit(model, "Hookable", keys, **near)["verdict"] == "noise"
    record = engine_audit(model, "Hookable", keys, **near, scale=1.5, layer=1)
    assert (record["verdict"], record["operator"]) == ("drift", "model.layers.1.self_attn"), record["finding"]
    record = engine_audit(model, "Hidden", keys, **near, scale=1.15)
    assert (record["verdict"], record["cause"]) == ("drift", "attention_scale"), record["finding"]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "top"), [("bfloat16", 20), ("bfloat16", 0), ("float16", 20), ("float32", 20)])
def test_a_fault_as_large_as_a_pass_says_it_would_have_shown_is_drift(tiny, tmp_path, dtype, top):
    record = log_audit(tiny(), tmp_path, dtype=dtype, top=top)
    sharpness = record["sharpness"]
    assert sharpness["fault"] == "attention_scale" and "shown if it made the attention scores" in record["finding"]
    less = 0.02 if dtype == "float32" else 0.1  # FP32's figure is the least that is ever stated, and so is cautious
    faulty, slight = (
        log_audit(tiny(), tmp_path, dtype=dtype, top=top, scale=1 + share * sharpness["size"]) for share in (1, less)
    )
    assert (faulty["verdict"], faulty["sharpness"], slight["verdict"]) == ("drift", None, "noise"), faulty["finding"]


@pytest.mark.slow(inline=True)
def test_the_summary_says_what_live_was_judged_against_and_an_old_folder_still_pairs(tiny, tmp_path):
    log = logged(tiny(), tmp_path / "log.jsonl", "float32")
    old = cli("traces", log, f"model={tiny()}", "precision=bf16", f"out={tmp_path / 'old'}")
    new = cli("traces", log, f"model={tiny()}", f"out={tmp_path / 'new'}")
    assert "against the rounding of BF16, as stated." in old.stdout
    assert "against the rounding of FP32, as found from the size of its error." in new.stdout
    assert "A fault would have shown if it made the attention scores" in new.stdout
    (row,) = live_rows(tmp_path / "new")
    assert (row["cell"]["precision"], row["judged"]) == ("auto", {"precision": "fp32", "basis": "error"})
    changes = json.loads(cli("audit", tmp_path / "new", "--baseline", tmp_path / "old", "--format", "json").stdout)
    assert not [one for one in changes["changes"] if one["change"].startswith("only")]
    assert changes["differing_keys"] == {"precision": {"old": ["bf16"], "new": ["auto"]}}


def test_bf16_logprobs_after_a_temperature_of_two_are_not_taken_for_fp16(tiny, tmp_path):
    module, lines = built(tiny(), "bfloat16"), []
    for ids in torch.randint(3, 250, (3, 20), generator=torch.Generator().manual_seed(0)).tolist():
        tokens, logits, _ = decoded(module, ids, 24)
        lines.append(
            json.dumps({"prompt_ids": ids, "temperature": 2, "top_k": 1, **as_logprobs(tokens, logits / 2, 20)})
        )
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    assert judged(audit(tiny(), file=str(tmp_path / "log.jsonl"), recorded=True))[:2] == ("noise", "bf16")


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "fp32"), ("float16", "fp16"), ("bfloat16", "bf16")])
@pytest.mark.slow
def test_the_precision_of_a_cache_alone_is_found(tiny, tmp_path, dtype, precision):
    def cache_audit(**fault):
        *_, cache = decoded(built(tiny(), dtype, **fault), PROMPT, 1)
        sides = (
            (n, name, getattr(one, f"{name}s")[0]) for n, one in enumerate(cache.layers) for name in ("key", "value")
        )
        return audit(tiny(), **save_trace(tmp_path / "kv", {f"layers.{n}.{name}": side for n, name, side in sides}))

    assert judged(cache_audit())[:2] in (("noise", precision), ("exact", precision))
    assert dtype == "bfloat16" or cache_audit(scale=1.01)["cause"] == "attention_scale"


def test_ids_alone_are_judged_as_bf16_and_the_audit_says_that_this_is_assumed(tiny):
    record = engine_audit(tiny(), "Ids", dtype="float32")
    assert judged(record) == ("noise", "bf16", "assumed") and record["sharpness"]["size"] > 0.1
