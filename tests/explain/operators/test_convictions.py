"""Which module is named, from trace files that stock transformers wrote."""

import pytest
import torch

from tests.explain.operators.hooked import PROMPT, after, judged, named, noisy, only, passes, reweigh, run, together

LAYERS = r"embed_tokens|layers\.\d+$"
UP, QUERY = "model.layers.1.mlp.up_proj", "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "mistral", "gpt2", "gptj", "bloom", "mixtral"])
@pytest.mark.slow(inline=True)
def test_a_healthy_model_has_every_module_at_its_floor(tiny, tmp_path, family):
    tensors, shown = run(tiny(family), attn_implementation="eager")
    record = judged(tiny(family), tmp_path, tensors, shown)
    modules = record["requests"][0]["modules"]
    assert (passes(record), record["operator"]) == (True, None)
    assert len(modules["readings"]) > 30


@pytest.mark.parametrize(
    ("pattern", "operator"),
    [
        (".", UP),
        ("_proj$", UP),
        (r"layernorm$|mlp$|attn$|layers\.\d+$", "model.layers.1.mlp"),
        (r"mlp$", "model.layers.1"),
        (LAYERS, "model.layers.1"),
    ],
)
def test_any_subset_of_sites_gives_the_smallest_module_that_it_can(tiny, tmp_path, pattern, operator):
    tensors, shown = run(tiny(), reweigh(UP, noisy))
    record = judged(tiny(), tmp_path, tensors, only(shown, pattern))
    assert (record["verdict"], record["cause"]) == ("drift", "unexplained")
    assert UP.startswith(record["operator"]) and record["operator"].startswith(operator)
    assert ("To narrow it down, also return" in record["finding"]) == (record["operator"] != UP)


@pytest.mark.slow
def test_the_tensors_that_the_finding_asks_for_do_narrow_it(tiny, tmp_path):
    tensors, shown = run(tiny(), reweigh(UP, noisy))
    few, operators = only(shown, LAYERS), []
    while UP not in operators:
        (fault,) = judged(tiny(), tmp_path, tensors, few)["requests"][0]["operators"]
        operators.append(fault["path"])
        few |= {name: shown[name] for name in fault["parameters"]["narrowing"] if name in shown}
        assert len(operators) < 4
    assert operators == ["model.layers.1", "model.layers.1.mlp", UP]


@pytest.mark.slow(inline=True)
def test_a_fault_in_a_prefill_that_is_not_shown_is_not_blamed_on_the_attention_that_reads_its_cache(tiny, tmp_path):
    tensors, shown = run(tiny(), after("model.layers.0.mlp", scaled(rows=slice(PROMPT), by=2)))
    decoded = {name: tensor[PROMPT:] for name, tensor in shown.items()}
    (path,) = named(judged(tiny(), tmp_path, tensors, decoded))
    assert "model.layers.0.mlp".startswith(path)


def test_two_faults_are_kept_apart(tiny, tmp_path):
    record = judged(tiny(), tmp_path, *run(tiny(), together(reweigh(UP, noisy), reweigh(QUERY, noisy))))
    assert (named(record), record["operator"]) == ([QUERY, UP], QUERY)
    assert UP in record["finding"]


def test_a_module_that_is_wrong_in_every_layer_is_said_once(tiny, tmp_path):
    paths = [f"model.layers.{layer}.mlp.up_proj" for layer in range(3)]
    record = judged(tiny(), tmp_path, *run(tiny(), together(*(reweigh(path, noisy) for path in paths))))
    assert (named(record), record["finding"].count("The fault is in")) == (paths, 1)
    assert "the same module of every layer" in record["finding"]


def scaled(rows=slice(None), channels=slice(None), by=1.3):
    def change(output):
        output = output.clone()
        output[:, rows, channels] *= by
        return output

    return change


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(
    ("path", "change", "words", "stage"),
    [
        (UP, scaled(rows=slice(7, 8), by=1.05), "at position 7.", "producer"),
        (UP, scaled(rows=slice(PROMPT, None)), "in the decode steps only", "decode"),
        (UP, scaled(channels=slice(40, 70), by=0), "in channels 40-69, where live has zeros", "producer"),
        ("model.layers.2.self_attn.q_proj", scaled(channels=slice(32, 48)), "in head 2", "producer"),
        ("lm_head", scaled(channels=slice(100, 200), by=0), "in channels 100-199", "head"),
        (UP, scaled(rows=slice(9, 10), by=torch.nan), "NaN or infinity", "producer"),
    ],
)
def test_the_finding_says_where_in_the_module_the_error_lies(tiny, tmp_path, path, change, words, stage):
    record = judged(tiny(), tmp_path, *run(tiny(), after(path, change)))
    assert (record["verdict"], named(record), record["stage"]) == ("drift", [path], stage)
    assert words in record["finding"]


def test_a_fault_that_the_logits_alone_pass_is_drift(tiny, tmp_path):
    tensors, shown = run(tiny(), after(UP, scaled(rows=slice(7, 8), by=1.05)))
    assert judged(tiny(), tmp_path, tensors, shown)["verdict"] == "drift"
    unread = judged(tiny(), tmp_path, tensors, shown, activations=False)
    assert (unread["verdict"], "not checked: activations" in unread["finding"]) == ("noise", True)


def test_a_fault_that_no_one_layer_holds_names_no_operator(tiny, tmp_path):
    tensors, shown = run(tiny(), reweigh("model.norm", noisy))
    record = judged(tiny(), tmp_path, tensors, only(shown, LAYERS))
    assert record["operator"] is None
    assert "The fault is in model.norm or lm_head." in record["finding"]


@pytest.mark.parametrize(("harm", "verdict"), [(None, "noise"), (reweigh(UP, noisy), "drift")])
def test_a_file_of_activations_alone_is_judged(tiny, tmp_path, harm, verdict):
    tensors, shown = run(tiny(), harm)
    prefill = {name: tensor[:PROMPT] for name, tensor in shown.items()}
    record = judged(tiny(), tmp_path, {"input_ids": tensors["input_ids"]}, prefill)
    assert (record["verdict"], record["operator"], record["tokens_equal"]) == (verdict, harm and UP, None)


@pytest.mark.parametrize(
    ("change", "precision"),
    [
        (lambda shown: shown | {"last": torch.ones(PROMPT, 96)}, "bf16"),
        (lambda shown: shown | {"normed": shown["model.layers.2"]}, "bf16"),
        (lambda shown: only(shown, "embed"), "bf16"),
        (lambda shown: shown, "fp32"),
    ],
    ids=["one is unplaced", "the final norm is left out", "they stop early", "they are too coarse"],
)
def test_activations_alone_do_not_pass_with_something_unchecked(tiny, tmp_path, change, precision):
    tensors, shown = run(tiny(), dtype=torch.float32)
    shown = change({name: tensor[:PROMPT].bfloat16() for name, tensor in only(shown, LAYERS).items()})
    record = judged(tiny(), tmp_path, {"input_ids": tensors["input_ids"]}, shown, precision=precision)
    assert record["verdict"] == "inconclusive"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logprobs_in_place_of_logits_do_not_convict_the_head(tiny, tmp_path, dtype):
    """Logprobs in BF16 are rounded a second time, which may leave the 8 output tokens too few to pass."""
    tensors, shown = run(tiny())
    tensors["logits"] = tensors["logits"].to(dtype).log_softmax(-1)
    tensors["output_ids"][-1] = tensors["logits"][-1].argmax()
    record = judged(tiny(), tmp_path, tensors, only(shown, "model.norm"))
    too_few = dtype == torch.bfloat16 and "too few to judge" in record["finding"]
    assert (passes(record) or too_few, record["operator"]) == (True, None), record["finding"]


def test_a_router_that_takes_one_expert_twice_is_named(tiny, tmp_path):
    def twice(output):
        output[2][7:8, 1] = output[2][7:8, 0]

    record = judged(tiny("mixtral"), tmp_path, *run(tiny("mixtral"), after("model.layers.1.mlp.gate", twice)))
    assert (record["verdict"], record["operator"]) == ("drift", "model.layers.1.mlp.gate")


@pytest.mark.parametrize(("computed", "claimed"), [(torch.float32, "bf16"), (torch.float32, "fp32")])
def test_tensors_that_were_rounded_only_to_be_saved_are_no_fault(tiny, tmp_path, computed, claimed):
    tensors, shown = run(tiny(), dtype=computed)
    rounded = {name: tensor.bfloat16() for name, tensor in shown.items()}
    assert judged(tiny(), tmp_path, tensors, rounded, precision=claimed)["verdict"] == "noise"


def test_one_module_in_16_bits_is_a_fault_where_live_claims_fp32(tiny, tmp_path):
    tensors, shown = run(tiny(), after(UP, lambda output: output.bfloat16().float()), torch.float32)
    assert named(judged(tiny(), tmp_path, tensors, shown, precision="fp32")) == [UP]


@pytest.mark.parametrize("pattern", [".", r"layernorm$|mlp$|layers\.\d+$", LAYERS])
@pytest.mark.slow
def test_near_ties_between_experts_are_no_fault_and_one_wrong_token_is(tiny, tmp_path, pattern):
    model = tiny("qwen3_moe")
    tensors, shown = run(model, dtype=torch.float32)
    rounded = {name: tensor.bfloat16() for name, tensor in only(shown, pattern).items()}
    assert judged(model, tmp_path, tensors, rounded)["verdict"] == "noise"
    tensors, shown = run(model, after("model.layers.1.mlp", scaled(rows=slice(7, 8), by=3)))
    record = judged(model, tmp_path, tensors, only(shown, pattern))
    assert record["verdict"] == "drift"
    assert "model.layers.1.mlp".startswith(record["operator"]) and "at position 7" in record["finding"]


def test_a_faulty_router_is_named_and_the_experts_that_it_chose_are_not(tiny, tmp_path):
    router = "model.layers.1.mlp.gate"
    tensors, shown = run(tiny("mixtral"), reweigh(router, lambda weight: weight.roll(1, 0)))
    for some in (shown, only(shown, "^[^:]*$")):  # with the router's choice, and with its scores alone
        assert named(judged(tiny("mixtral"), tmp_path, tensors, some)) == [router]


def test_a_faulty_expert_is_named_and_its_router_is_not(tiny, tmp_path):
    def harm(module):
        module.model.layers[1].mlp.experts.down_proj.data[2] *= 1.2

    tensors, shown = run(tiny("mixtral"), harm)
    assert named(judged(tiny("mixtral"), tmp_path, tensors, shown)) == ["model.layers.1.mlp.experts"]
    assert named(judged(tiny("mixtral"), tmp_path, tensors, only(shown, "^[^:]*$"))) == ["model.layers.1.mlp"]
