"""On made-up tensors, where each error's size is known."""

from dataclasses import replace

import pytest
import torch

from driftmatrix.judge.judgement import Yardstick, judge
from driftmatrix.judge.logits import margin_in_steps, mean_kl
from driftmatrix.judge.ratio import Ratio
from driftmatrix.judge.roundings import despite_flips, reconsidered
from driftmatrix.judge.tokens import first_difference
from driftmatrix.judge.weighing import Judge
from driftmatrix.models.numerics import NUMERICS
from driftmatrix.statement import state
from driftmatrix.trace import Request, Trace
from driftmatrix.wording import words
from tests.cells import audit

NOISE = 0.01
PLACE = state("where.step", step=0)


def noisy(seed, steps=16, size=NOISE):
    """The same truth each time, with its own noise. The tokens are the truth's clear favourites."""
    truth, noise = torch.Generator().manual_seed(0), torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=truth) + size * torch.randn(shape, generator=noise)

    kv, logits = [(draw(3, 200, 32), draw(3, 200, 32)) for _ in range(4)], draw(steps, 500)
    logits[:, 7] += 10
    return Trace((7,) * steps, logits, kv=kv)


def judged(live, experts=False, floor=None):
    steps = len(live.tokens)
    reference = floor or noisy(1, steps)
    yardstick = Yardstick(noisy(9, steps, size=0), reference, NUMERICS["bf16"], experts)
    return judge(Request("r", (1,) * 200, steps), live, reference, yardstick)


def test_the_references_own_bits_are_exact_and_other_rounding_is_noise():
    assert judged(noisy(1)).verdict == "exact"
    judgement = judged(noisy(2))
    assert judgement.verdict == "noise"
    assert all(r.low < 1 < r.high and 0.9 < r.ratio < 1.2 for r in judgement.ratios if r.name in ("logits", "layer"))


def test_one_bad_slot_is_drift_though_no_average_shows_it():
    live = noisy(2)
    live.kv[2][1][1, 150] += 12 * NOISE
    judgement = judged(live)
    assert judgement.verdict == "drift"
    assert "layer 2 V, head 1, position 150" in words(judgement.reason)
    assert all(ratio.within for ratio in judgement.ratios if ratio.name != "slot")
    assert judged(live, experts=True).verdict == "inconclusive"


def test_a_fault_everywhere_is_drift_in_a_mixture_of_experts_too():
    assert judged(noisy(2, size=10 * NOISE), experts=True).verdict == "drift"


def test_one_bad_position_of_logits_is_drift_and_a_constant_is_not():
    live = replace(noisy(2), kv=None)
    assert judged(replace(live, logits=live.logits + 5)).verdict == "noise"
    live.logits[9] += 0.1 * torch.randn(500)
    assert "of output token 9" in words(judged(live).reason)


def test_an_error_near_a_bound_is_inconclusive_and_says_what_would_settle_it():
    judgement = judged(replace(noisy(2, size=2.7 * NOISE), kv=None))
    assert (judgement.verdict, "settle it" in words(judgement.reason)) == ("inconclusive", True)


def test_sixteen_positions_are_enough_and_one_is_not():
    assert [judged(replace(noisy(2, steps), kv=None)).verdict for steps in (16, 1)] == ["noise", "inconclusive"]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_nan_never_passes_even_if_the_reference_has_it_too(value):
    live = noisy(1)
    live.kv[1][0][0, 3, 5] = value
    assert judged(live, floor=live).verdict == "drift"
    assert judged(noisy(2), floor=live).verdict == "inconclusive"


def test_a_choice_that_is_not_the_best_logit_is_drift():
    assert "not greedy: at output token 3" in words(judged(replace(noisy(1), tokens=(7, 7, 7, 8, *[7] * 12))).reason)


def test_a_perfect_reference_does_not_bring_the_floor_under_the_dtypes_rounding():
    truth = noisy(9, size=0)
    rounded = replace(truth, logits=truth.logits.bfloat16(), kv=[(k.bfloat16(), v.bfloat16()) for k, v in truth.kv])
    assert judged(rounded, floor=truth).verdict == "noise"


def test_nothing_compared_is_never_a_pass():
    request, empty = Request("r", (1,), 4), Trace(None, text="")
    assert judge(request, empty, empty, None).verdict == "inconclusive"
    assert first_difference([1, 2], [1, 2, 3]) == 2


def test_margins_and_kl_match_a_calculation_by_hand():
    assert margin_in_steps(torch.tensor([14.875, 14.75]), 0, 1, torch.bfloat16) == 2
    assert margin_in_steps(torch.tensor([17.0, 16.875]), 0, 1, torch.bfloat16) == 1
    assert mean_kl(torch.tensor([[0.25, 0.75]]).log(), torch.zeros(1, 2)) == pytest.approx(0.14384, abs=1e-5)


def test_the_floor_is_that_of_the_coarsest_precision_on_the_route(tiny):
    record = audit(tiny(), precision="fp32", prefill_precision="bf16")
    assert (record["verdict"], record["provenance"]["precision"]["floor"]) == ("noise", "bf16")


def test_the_first_token_gets_no_allowance_before_any_attention():
    verdicts = []
    for layer in (0, 2):
        live = noisy(2)
        live.kv[layer][0][1, 0] += 15 * NOISE
        verdicts.append(judged(live).verdict)
    assert verdicts == ["drift", "noise"]


def test_the_first_decoded_token_gets_no_allowance():
    live = noisy(2)
    live.kv[2][0][1, 150] += 15 * NOISE
    slots = judged(live).slots.span(150, None)
    assert (slots.first_off(), Judge(NUMERICS["bf16"]).drifting([slots], leads=False)) == ((2, 0, 1, 0), [True])


def test_advice_never_sends_a_run_in_fp32_to_fp32():
    near = [Ratio("logits", 2.7, 2.1, 3.5, PLACE)], [Ratio("slot", 20, 15, 25, PLACE)]
    for ratios, experts in zip(near, (False, True), strict=True):
        coarse, fine = (words(Judge(NUMERICS[name], experts).weigh(ratios, None, None)[1]) for name in ("bf16", "fp32"))
        assert ("FP32" in coarse, "FP32" in fine) == (True, False)
    assert "wider" not in words(Judge(NUMERICS["fp32"]).without_floor(PLACE))


def test_padding_past_the_tokenizers_ids_carries_no_weight():
    truth, reference, live = noisy(9, size=0), noisy(1), replace(noisy(2), kv=None)
    live.logits[:, 490:] = -torch.inf
    request, yardstick = Request("r", (1,) * 200, 16), Yardstick(truth, reference, NUMERICS["bf16"])
    verdicts = [judge(request, live, reference, replace(yardstick, vocab=vocab)).verdict for vocab in (490, 495)]
    assert verdicts == ["noise", "drift"]


def test_nothing_passes_against_a_reference_that_is_far_off_not_even_its_own_bits():
    far = noisy(1, size=0.9)
    assert [judged(live, floor=far).verdict for live in (noisy(2), far)] == ["inconclusive"] * 2
    assert "nothing can pass" in words(judged(far, floor=far).reason)


@pytest.mark.parametrize("listed", [1, 20])
def test_logprobs_from_torchs_own_fp32_normaliser_pass_and_a_slight_temperature_does_not(listed):
    truth = torch.randn(16, 50000, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 3
    tokens = tuple(truth.argmax(-1).tolist())
    truth[range(16), tokens] += 4
    reference = Trace(tokens, truth.float())
    yardstick = Yardstick(Trace(tokens, truth), reference, NUMERICS["fp32"])

    def verdict(logits):
        best = logits.log_softmax(-1).topk(listed)
        top = tuple(
            dict(zip(*row, strict=True)) for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        )
        return judge(Request("r", (1,), 16), Trace(tokens, top=top), reference, yardstick).verdict

    assert (verdict(truth.float()), verdict(truth.float() / 1.001)) == ("noise", "drift")


def bumped(trace, position, size=20 * NOISE, heads=slice(None), sides=(0, 1)):
    for layer in trace.kv[2:]:
        for side in sides:
            layer[side][heads, position] += size
    return trace


def test_a_flip_excuses_an_error_only_at_its_own_position_of_its_own_size_and_in_all_heads():
    flipped = bumped(noisy(9, size=0), 150)
    lives = [
        bumped(noisy(2), 150),
        bumped(noisy(2), 151),
        bumped(noisy(2), 150, size=100 * NOISE),
        bumped(noisy(2), 150, heads=1, sides=(0,)),
    ]
    verdicts = [despite_flips(judged(live, experts=True), flipped).verdict for live in lives]
    assert verdicts == ["noise", "inconclusive", "inconclusive", "inconclusive"]


def against(live, floor):
    judgement = judged(live, floor=floor)
    return replace(judgement, yardstick=replace(judgement.yardstick, rounding="eager"))


def test_another_floor_counts_only_if_it_is_clearly_larger():
    live = noisy(2, size=3.4 * NOISE)
    first = judged(live)
    slightly, clearly = (against(live, noisy(3, size=factor * NOISE)) for factor in (1.4, 3))
    assert (first.verdict, slightly.verdict) == ("drift", "noise")
    assert [reconsidered(first, [other]).verdict for other in (slightly, clearly)] == ["drift", "noise"]


def test_an_odd_token_is_doubted_only_if_some_floor_shows_that_it_magnifies_rounding():
    live = bumped(noisy(2), 150, size=20 * NOISE)
    first, calm = judged(live), against(live, noisy(3))
    magnifying = against(live, bumped(noisy(3), 150, size=3 * NOISE))
    assert reconsidered(first, [calm]).verdict == "drift"
    assert reconsidered(first, [magnifying]).verdict == "inconclusive"
