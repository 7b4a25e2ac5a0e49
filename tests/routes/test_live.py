import random
from dataclasses import replace

import pytest
import torch

from driftmatrix.errors import RouteError
from driftmatrix.kv.paged import PagedLanes
from driftmatrix.models.model import Model
from driftmatrix.routes.paged.decoder import Admission
from driftmatrix.routes.paged.route import PagedRoute
from driftmatrix.trace import Request
from tests.cells import SMOLLM2, audit, load, make_cell, plain_pass, serve, session
from tests.tiny import FAMILIES


@pytest.fixture
def forwards(monkeypatch):
    """The ids, positions and dtype of every forward pass with positions, which only live's have."""
    seen, forward = [], Model.forward

    def spy(self, ids, cache, positions=None, mask=None, keep=1):
        if positions is not None and self.module.lm_head.weight.stride(0):  # not the weightless model
            seen.append((ids, positions, self.dtype))
        return forward(self, ids, cache, positions, mask, keep)

    monkeypatch.setattr(Model, "forward", spy)
    return seen


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("family", FAMILIES)
def test_any_width_padding_batch_and_concurrency_agrees_with_transformers_in_fp32(tiny, family):
    model, rng = tiny(family), random.Random(family)
    plain = load(model)
    for _ in range(10):
        keys = {
            "width": rng.choice([None, 1, 5, 16, 17, 64]),
            "padding": rng.choice(["right", "left", "none"]),
            "batch": rng.randint(1, 3),
            "concurrency": rng.randint(1, 3),
            "block_size": rng.choice([1, 4, 16]),
        }
        lengths = [rng.choice([1, 2, 15, 16, 17, 33, 40]) for _ in range(4)]
        requests = [
            Request(str(i), tuple(rng.choices(range(256), k=n)), rng.randint(1, 7)) for i, n in enumerate(lengths)
        ]
        route = PagedRoute(make_cell(model, precision="fp32", **keys), session(model))
        traces = dict(route.serve(requests))
        for request in requests:
            trace, prompt = traces[request], len(request.ids)
            logits, kv = plain_pass(plain, request.ids + trace.tokens[:-1])
            assert len(trace.tokens) == request.output
            torch.testing.assert_close(trace.logits, logits[prompt - 1 :], atol=1e-4, rtol=0, msg=str(keys))
            expected = [(key[:, :prompt], value[:, :prompt]) for key, value in kv]
            torch.testing.assert_close(list(trace.kv), expected, atol=1e-4, rtol=0, msg=str(keys))


@pytest.mark.parametrize(
    ("keys", "shapes"),
    [
        ({"width": None}, [(1, 40)] * 2),
        ({"width": 64}, [(1, 64)] * 2),
        ({"width": 16}, [(1, 16)] * 6),
        ({"width": 16, "padding": "none"}, [(1, 16), (1, 16), (1, 8)] * 2),
        ({"width": 64, "batch": 2}, [(2, 64)]),
        ({"width": None, "input": 23}, [(1, 23)] * 2),
    ],
)
def test_width_padding_batch_and_input_set_the_shapes_that_are_computed(tiny, forwards, keys, shapes):
    serve(tiny(), output=1, **keys)
    assert [tuple(ids.shape) for ids, _, _ in forwards] == shapes


@pytest.mark.parametrize(("padding", "expected"), [("right", [0, 1, 2, 0, 0]), ("left", [0, 0, 0, 1, 2])])
def test_pads_stand_on_the_side_asked_for_and_take_no_position(tiny, forwards, padding, expected):
    ((_, trace),) = serve(tiny(), input=3, width=5, padding=padding, output=1, requests=1)
    assert forwards[-1][1].tolist() == [expected]
    assert trace.produced.kv[0][0].shape[1] == 3


def test_pads_do_not_pass_a_learned_position_table(tiny):
    assert audit(tiny("gpt2"), input=500, output=4, width=400, requests=1)["verdict"] in ("noise", "exact")


def test_requests_join_a_step_apart_and_a_freed_lane_is_taken_again(tiny, forwards):
    serve(tiny(), input=10, output=4, requests=3, concurrency=2)
    steps = [positions.flatten().tolist() for ids, positions, _ in forwards if ids.shape[1] == 1]
    assert steps == [[10], [11, 10], [12, 11], [12, 10], [11], [12]]


def test_producer_and_decoder_compute_in_their_own_precisions(tiny, forwards):
    ((_, trace),) = serve(tiny(), precision="fp16", prefill_precision="fp32", output=2, requests=1)
    assert [dtype for _, _, dtype in forwards] == [torch.float32, torch.float16]
    assert (trace.produced.kv[0][0].dtype, trace.kv[0][0].dtype) == (torch.float32, torch.float16)


def test_an_fp32_head_gives_logits_between_bf16_steps_over_a_bf16_cache(tiny):
    ((_, trace),) = serve(tiny(), precision="head_fp32", requests=1)
    assert trace.kv[0][0].dtype == torch.bfloat16
    assert not torch.equal(trace.logits, trace.logits.bfloat16().float())


def test_widened_matmul_multiplies_in_fp32_and_stays_at_the_bf16_floor(tiny, monkeypatch):
    linear, dtypes = torch.nn.functional.linear, set()

    def spy(x, weight, bias=None):
        dtypes.update([(x.shape[1], x.dtype)] * bool(weight.stride(0)))  # not the weightless model's
        return linear(x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", spy)
    ((_, trace),) = serve(tiny("qwen2"), prefill_matmul="widened", requests=1)
    assert (dtypes, trace.produced.kv[0][0].dtype) == ({(40, torch.float32), (1, torch.bfloat16)}, torch.bfloat16)
    assert audit(tiny("qwen2"), prefill_matmul="widened")["verdict"] in ("noise", "exact")


def test_context_is_the_capacity_of_a_lane(tiny):
    too_long = Request("too long", tuple(range(40)), 9)
    with pytest.raises(RouteError, match="do not fit a lane of 48"):
        list(PagedRoute(make_cell(tiny(), input=40, output=8, context=48), session(tiny())).serve([too_long]))
    assert len(serve(tiny(), input=40, output=8, context=48)[0][1].tokens) == 8


def test_repeats_really_run(tiny, forwards):
    record = audit(tiny(), repeats=3, output=1, requests=1)
    assert len(forwards) == 3
    assert record["requests"][0]["repeats"] == {"count": 3, "bit_equal": True, "tokens_equal": True}


def test_block_tables_are_scattered_disjoint_and_reused(tiny):
    shape = session(tiny()).weights.shape
    lanes = PagedLanes(shape, 2, 64, 8, torch.float32, torch.device("cpu"))
    kv = [(torch.randn(3, 20, 16), torch.randn(3, 20, 16)) for _ in range(3)]
    first, second = (lanes.tables[lanes.admit(kv)].tolist() for _ in range(2))
    assert first != sorted(first)
    assert not set(first) & set(second)
    assert torch.equal(lanes.pool[2][1][:, first[2], 3], kv[2][1][:, 19])
    lanes.release(0)
    assert set(lanes.tables[lanes.admit(kv)].tolist()) == set(first)


def test_forcing_happens_in_the_decode_loop_on_the_cache_that_was_handed_over(tiny):
    route = PagedRoute(make_cell(tiny(), precision="fp32", output=4), session(tiny()))
    request, other = route.requests()
    (foreign,) = route.prefill([other])
    trace = dict(route.decoder([request]).run([Admission(request, foreign, forced=(7, 8, 9))]))[request]
    logits, _ = plain_pass(load(tiny()), (*other.ids, 7, 8, 9))
    assert trace.tokens == (7, 8, 9, int(logits[-1].argmax()))
    torch.testing.assert_close(trace.logits, logits[-4:], atol=1e-4, rtol=0)


def test_eos_ends_the_output_only_when_asked_and_is_never_masked(tiny):
    route = PagedRoute(make_cell(tiny()), session(tiny()))
    request, _ = route.requests()
    tokens = dict(route.serve([request]))[request].tokens
    model = tiny(eos_token_id=tokens[3])
    going, stopping = (audit(model, eos=eos)["requests"][0]["live"] for eos in ("continue", "stop"))
    assert going["ids"] == list(tokens)
    assert stopping["ids"] == list(tokens[: tokens.index(tokens[3]) + 1])
    assert going["eos_at"] == stopping["eos_at"] == stopping["returned"] - 1


def test_the_reference_ignores_generation_config(tiny, tmp_path):
    plain = load(tiny(), torch.bfloat16)
    plain.generation_config.update(do_sample=True, repetition_penalty=5.0, temperature=3.0)
    plain.save_pretrained(tmp_path)
    cell = make_cell(str(tmp_path))
    request = Request("ids", (5, 6, 7, 8), 24)
    trace = session(str(tmp_path)).reference(cell).free(request)
    greedy = plain.generate(torch.tensor([request.ids]), do_sample=False, repetition_penalty=1.0, max_new_tokens=24)
    assert list(trace.tokens) == greedy[0, 4:].tolist()


def test_a_long_lane_with_folded_attention_agrees_with_transformers(tiny):
    model = tiny(max_position_embeddings=2048)
    ((request, trace),) = serve(model, precision="fp32", input=1100, output=3, width=512, requests=1)
    logits, _ = plain_pass(load(model), request.ids + trace.tokens[:-1])
    torch.testing.assert_close(trace.logits, logits[-3:], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_on_smollm2_the_references_own_shape_is_exact_and_others_are_noise():
    keys = {"input": 24, "output": 6, "requests": 2}
    assert audit(SMOLLM2, width=24, **keys)["verdict"] == "exact"
    assert audit(SMOLLM2, width=16, padding="left", batch=2, concurrency=2, **keys)["verdict"] == "noise"


def test_a_lane_that_a_neighbour_writes_into_fails_its_readback(tiny):
    class Trampling(PagedLanes):
        def step(self, lanes, lengths):
            self.pool[1][0][2, self.tables[lanes[0]][0], 3] += 0.01
            return super().step(lanes, lengths)

    class Route(PagedRoute):
        def lanes(self, context, model):
            return Trampling(self.session.weights.shape, 1, context, 16, model.dtype, model.device)

    record = audit(tiny(), Route, output=3)
    assert (record["verdict"], record["requests"][0]["readback"]) == ("drift", {"exact": 5, "total": 6})


def test_an_axis_that_the_cell_cannot_reach_is_not_reported_as_tested(tiny):
    cell = make_cell(tiny(), batch=4, concurrency=2, requests=2)
    assert PagedRoute(cell, session(tiny())).not_applied == ("batch",)
    assert PagedRoute(replace(cell, requests=4, output=1), session(tiny())).not_applied == ("concurrency",)
