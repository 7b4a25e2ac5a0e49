"""Healthy implementations that round otherwise than the reference pass, and faults in them still do not."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from driftmatrix.models.matmul import with_running_totals
from driftmatrix.models.routing import with_ties_flipped
from driftmatrix.reference.scoring import prefill
from tests.cells import SMOLLM2, audit, load, plain_pass, requests_of, session
from tests.dumps import TOKENS, Bench, at, put
from tests.fakes import fake_server

PYTHIA = "EleutherAI/pythia-70m"
EAGER = {"prefill_attention": "eager", "padding": "none", "width": 128}


@pytest.mark.slow
def test_stock_eager_attention_on_pythia_is_noise_and_the_finding_says_why():
    """On some CPUs the short prompts are just within the bounds of the reference's own floor, and need no other."""
    records = [audit(PYTHIA, input=tokens, requests=3, **EAGER) for tokens in (12, 48)]
    needed = ["eager" in [request["rounding"] for request in record["requests"]] for record in records]
    assert ([record["verdict"] for record in records], needed[1]) == (["noise", "noise"], True)
    assert ["Live rounds like stock transformers with eager" in record["finding"] for record in records] == needed
    assert all("the verdict rests on the KV cache" in record["finding"] for record in records)


@pytest.mark.slow
def test_the_references_kernel_can_be_chosen():
    record = audit(PYTHIA, input=12, output=1, reference_attention="eager", **EAGER)
    assert (record["verdict"], record["cell"]["reference.attention"]) == ("exact", "eager")


@pytest.mark.slow
def test_eager_attention_that_truly_overflows_is_drift():
    assert audit(PYTHIA, input=12, output=2, requests=1, precision="fp16", **EAGER)["cause"] == "overflow"


@pytest.mark.slow
def test_a_fault_in_an_eager_engine_is_found_and_named(tmp_path):
    bench = Bench(PYTHIA, tmp_path)
    record = bench.audited(put(bench.kv(config={"attn_implementation": "eager"}), at(4, 0), lambda k: k * 1.5))
    assert (record["verdict"], record["cause"]) == ("drift", "scale"), record["finding"]
    assert "in K of layer 4." in record["finding"]


@pytest.mark.slow
def test_a_fault_in_the_first_layer_is_named_though_it_hides_that_attention_is_eager(tmp_path):
    bench = Bench(PYTHIA, tmp_path)
    rope = {**load(PYTHIA).config.rope_parameters, "rope_theta": 500000.0}
    record = bench.audited(bench.kv(config={"attn_implementation": "eager", "rope_parameters": rope}))
    assert (record["cause"], "has base 500,000," in record["finding"]) == ("rope_theta", True), record["finding"]


@pytest.mark.slow
def test_logits_too_coarse_to_show_junk_prove_nothing_alone():
    """In BF16 pythia's logits lie near 1,000, where one step is 8 nats."""
    module = load(PYTHIA, torch.bfloat16)
    piece = session(PYTHIA).tokenizer.decode
    with fake_server(
        "vllm",
        lambda ids: plain_pass(module, ids)[0][-1].float().tolist(),
        eos_ids=(0,),
        piece=lambda token: piece([token]).encode(),
    ) as server:
        record = audit(PYTHIA, server="vllm", server_url=server.url, input=12, requests=1)
    assert (record["verdict"], "nothing can pass against it" in record["finding"]) == ("inconclusive", True)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_running_totals_compute_the_same_model_in_other_bits(tiny, family):
    model = session(tiny(family)).weights.reference("fp32", "cpu")
    own, other = (prefill(one, range(20)).logits for one in (model, with_running_totals(model)))
    assert 0 < (own - other).abs().max() < 1e-4


@pytest.mark.slow
def test_a_fault_at_one_ordinary_token_is_not_taken_for_magnified_rounding(tmp_path):
    def sharpen_the_last(module):
        for layer in module.model.layers:
            layer.self_attn.q_proj.register_forward_hook(lambda _m, _i, q: torch.cat([q[:, :-1], q[:, -1:] * 1.25], 1))

    bench, clear = Bench(SMOLLM2, tmp_path), []
    for request in requests_of(SMOLLM2, input=17, requests=4):
        bench.ids = list(request.ids)
        (found,) = bench.audited(bench.kv(edit=sharpen_the_last), output=1)["requests"]
        clear += [found["verdict"] for ratio in found["ratios"] if ratio["name"] == "slot" and ratio["ratio"] > 8]
    assert set(clear) == {"drift"}


@pytest.fixture(scope="module")
def experts(tiny):
    return tiny("qwen3_moe")


@torch.no_grad()
def in_pieces(module, ids):
    cache = DynamicCache()
    for piece in torch.tensor([ids]).split(7, dim=1):
        module(piece, None, None, cache)
    return torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])


@pytest.mark.parametrize(("count", "chosen"), [(128, 8), (8, 2)])
@pytest.mark.slow
def test_healthy_routers_that_flip_pass(tiny, tmp_path, count, chosen):
    model = tiny("qwen3_moe", num_experts=count, num_experts_per_tok=chosen)
    bench, module = Bench(model, tmp_path), load(model, torch.bfloat16, attn_implementation="eager")
    requests = []
    for seed in range(16):
        bench.ids = torch.randint(256, (20,), generator=torch.Generator().manual_seed(seed)).tolist()
        requests += bench.audited(in_pieces(module, bench.ids), output=16 if seed % 2 else 4)["requests"]
    assert {request["verdict"] for request in requests} <= {"noise", "exact"}


def test_only_near_ties_are_flipped(tiny):
    model = tiny("qwen3_moe", num_experts=8, num_experts_per_tok=2)
    weights, module, scores, ids = session(model).weights, load(model), [], range(100)
    module.model.layers[0].mlp.gate.register_forward_hook(lambda _gate, _inputs, output: scores.append(output[0]))
    values = plain_pass(module, ids)[1][1][1]
    best = scores[0].softmax(-1).topk(3).values
    gaps = best[:, 1] - best[:, 2]
    models = weights.oracle(torch.float32, "cpu"), weights.reference("bf16", "cpu")
    flipped = with_ties_flipped(*models, lambda one: prefill(one, ids)).kv[1][1]
    moved = (flipped - values).abs().amax((0, 2)) > 1e-4
    assert 0 < moved.sum() < 25
    assert gaps[moved].max() < gaps[~moved].min()


@pytest.mark.parametrize(
    "fault",
    [
        lambda kv: put(kv, (2, 1, 0, 33), 0),
        lambda kv: put(kv, (2, 1, 0, 33), lambda x: -x),
        lambda kv: put(kv, at(0, ..., ..., 33), lambda x: x * 1.1),
        lambda kv: put(kv, at(slice(1, None), ..., ..., TOKENS - 1), lambda x: x.roll(1, -1)),
    ],
)
def test_flips_excuse_no_other_error_at_one_position(experts, tmp_path, fault):
    bench = Bench(experts, tmp_path)
    assert bench.audited(fault(bench.kv()))["verdict"] in ("drift", "inconclusive")


@pytest.fixture(scope="module")
def huge_scores(tiny, tmp_path_factory):
    """A model on which eager attention rounds tens of times worse than SDPA, as Qwen2's large biases make it."""
    folder = tmp_path_factory.mktemp("scores")
    shutil.copytree(
        tiny("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e8}), folder, dirs_exist_ok=True
    )
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if "q_proj" in name or "k_proj" in name:  # the slowest RoPE pair of each head adds a constant to every score
            weight[7::16], weight[15::16] = 40 * name.endswith("bias"), 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def test_a_wide_floor_hides_no_fault_of_a_live_that_does_not_round_that_way(huge_scores, tmp_path):
    bench = Bench(huge_scores, tmp_path)
    calm, eager = bench.kv(), bench.kv(config={"attn_implementation": "eager"})
    (healthy,) = bench.audited(eager)["requests"]
    assert (healthy["verdict"], healthy["rounding"]) == ("noise", "eager"), healthy["finding"]
    faulty = [
        put(calm, (2, 1, 0, 33), calm[2, 1, 0, 12]),
        put(calm, at(2, 1), lambda x: x * 1.4),
        put(eager, (2, 1, 0, 33), 0),
    ]
    assert [bench.audited(kv)["verdict"] for kv in faulty] == ["drift"] * 3
    logits = plain_pass(load(huge_scores, torch.bfloat16), bench.ids)[0][-1]
    assert bench.audited(calm, {"last_logits": logits * 1.5}, output=1)["verdict"] == "drift"
