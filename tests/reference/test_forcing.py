"""The cheap ways to the reference's output give what plain stepwise decoding gives."""

import json

import pytest
import torch
import torch.nn.functional as F

from driftmatrix.checking import worst
from driftmatrix.models import linear
from driftmatrix.models.lockstep import Need, together, wait_for
from driftmatrix.models.model import Model
from driftmatrix.models.shortcut import gives_same_bits, lacks_arithmetic
from driftmatrix.reference import reference
from driftmatrix.reference.following import Following
from tests.cells import SMOLLM2, audit, load, requests_of, session
from tests.stock import generated, save_trace

needs_shortcut = pytest.mark.skipif(
    not (lacks_arithmetic(torch.device("cpu"), torch.bfloat16) and gives_same_bits(torch.bfloat16)),
    reason="this CPU or this torch does not take the 16-bit shortcut",
)


def log_of(path, model, module, output, count):
    """Greedy runs of stock transformers, with their top logprobs."""
    with path.open("w") as file:
        for request in requests_of(model, input=24, requests=count):
            made = generated(module, list(request.ids), output)
            best = made["logits"].float().log_softmax(-1).topk(5)
            top = [
                dict(zip(ids, row, strict=True))
                for ids, row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
            ]
            print(
                json.dumps({"prompt_ids": request.ids, "output_ids": made["output_ids"].tolist(), "top_logprobs": top}),
                file=file,
            )
    return {"file": str(path), "recorded": True}


def by_name(record, field):
    return {one["name"]: one[field] for one in record["requests"]}


@pytest.fixture
def steps(monkeypatch):
    """How many single tokens the reference has decoded."""
    counted, forward = [], Model.forward
    monkeypatch.setattr(
        Model,
        "forward",
        lambda own, ids, *more, **named: counted.append(ids.shape[1] == 1) or forward(own, ids, *more, **named),
    )
    return counted


@pytest.mark.parametrize("same_bits", [True, False])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gptj", "mixtral", "mamba2"])
@pytest.mark.slow
def test_a_large_cell_has_the_first_differences_of_stock_generate(
    tiny, any_model, tmp_path, monkeypatch, family, same_bits
):
    model = any_model(family) if family == "mamba2" else tiny(family)
    keys = log_of(tmp_path / "log.jsonl", model, load(model), 40, 6)
    stock, expected = load(model, torch.bfloat16), []
    for line in map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines()):
        own = generated(stock, line["prompt_ids"], 40)["output_ids"].tolist()
        expected.append(
            next((at for at, pair in enumerate(zip(own, line["output_ids"], strict=True)) if pair[0] != pair[1]), -1)
        )
    monkeypatch.setattr(reference, "LARGE", 0)
    if not same_bits:
        monkeypatch.setattr(reference, "may_equal_decoding", lambda _model: False)
    found = by_name(audit(model, **keys, precision="bf16"), "first_difference")
    assert [-1 if found[name] is None else found[name] for name in sorted(found)] == expected
    assert max(expected) >= 0


def test_without_a_close_call_a_large_cell_decodes_nothing(tiny, tmp_path, monkeypatch, steps):
    keys = log_of(tmp_path / "log.jsonl", tiny(), load(tiny()), 40, 3)
    monkeypatch.setattr(reference, "LARGE", 0)
    assert session(tiny()).weights.shape
    steps.clear()
    record = audit(tiny(), precision="fp32", **keys)
    assert (record["verdict"], record["tokens_equal"], sum(steps)) == ("noise", True, 0)


@pytest.mark.parametrize("same_bits", [True, False])
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_stock_transformers_is_still_exact_in_a_large_cell(tiny, tmp_path, monkeypatch, precision, same_bits):
    made = generated(load(tiny(), torch.bfloat16 if precision == "bf16" else torch.float32))
    monkeypatch.setattr(reference, "LARGE", 0)
    if not same_bits:
        monkeypatch.setattr(reference, "may_equal_decoding", lambda _model: False)
    assert audit(tiny(), precision=precision, **save_trace(tmp_path / "trace", made))["verdict"] == "exact"


@needs_shortcut
@pytest.mark.slow
def test_on_smollm2_the_shortcut_and_the_forced_pass_have_the_bits_of_stock_generate(tmp_path, monkeypatch, steps):
    calls, shortcut = [], linear.shortcut
    monkeypatch.setattr(linear, "shortcut", lambda *given: calls.append(1) or shortcut(*given))
    monkeypatch.setattr(reference, "LARGE", 0)
    ids = list(requests_of(SMOLLM2)[0].ids)
    keys = save_trace(tmp_path / "trace", generated(load(SMOLLM2, torch.bfloat16), ids, 16), ids)
    assert session(SMOLLM2).weights.shape
    steps.clear()
    assert (audit(SMOLLM2, **keys)["verdict"], sum(steps), len(calls) >= 7 * 30) == ("exact", 1, True)


@needs_shortcut
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_shortcut_keeps_outliers_infinities_and_nan(dtype):
    torch.manual_seed(0)
    x, weight, bias = (
        torch.randn(30, 4096).to(dtype),
        (torch.randn(300, 4096) / 50).to(dtype),
        torch.randn(300).to(dtype),
    )
    x[:, 7] *= 300
    x[3, 5], x[4, 9], x[5] = torch.inf, torch.nan, 0
    torch.testing.assert_close(
        linear.shortcut(x, weight, bias), F.linear(x, weight, bias), rtol=0, atol=0, equal_nan=True
    )


def test_the_fp32_kernel_on_both_sides_is_exact_and_its_floor_keeps_its_size(tiny):
    native, widened = (
        audit(tiny(), width=None, prefill_matmul=how, reference_matmul=how) for how in ("native", "widened")
    )
    assert (native["verdict"], widened["verdict"]) == ("exact", "exact")
    for one, other in zip(native["requests"], widened["requests"], strict=True):
        assert one["floor"]["value"] == pytest.approx(other["floor"]["value"], rel=0.2)


def test_passes_in_step_are_served_together_and_one_failure_costs_one():
    served = []

    def work(value):
        doubled = wait_for(
            Need("w", value, lambda all_: served.append(all_) or [2 * one for one in all_], lambda: False)
        )
        return 1 / doubled

    outcomes = together([lambda value=value: work(value) for value in (1, 0, 2)])
    assert (served, outcomes[::2], type(outcomes[1])) == ([[1, 0, 2]], [0.5, 0.25], ZeroDivisionError)


@pytest.mark.slow(inline=True)
def test_the_fp32_kernel_never_takes_its_first_difference_from_one_checked_step(tiny, tmp_path, monkeypatch):
    """Its forced pass multiplies many rows, and a decoded step one, in torch's own kernel."""
    keys = log_of(tmp_path / "log.jsonl", tiny(), load(tiny()), 40, 6) | {"reference_matmul": "widened"}
    stepwise = by_name(audit(tiny(), **keys), "first_difference")
    session.cache_clear()
    monkeypatch.setattr(reference, "LARGE", 0)
    monkeypatch.setattr(reference, "may_equal_decoding", lambda _model: True)
    monkeypatch.setattr(Following, "equals_decoding", lambda *_: pytest.fail("one step proves nothing here"))
    assert by_name(audit(tiny(), **keys), "first_difference") == stepwise


@needs_shortcut
def test_the_shortcut_is_not_taken_where_torch_rounds_before_the_bias():
    torch.manual_seed(0)
    layer = linear.with_own_linear(torch.nn.Linear(512, 512).bfloat16()).requires_grad_(False)
    x = torch.randn(1, 512, 40).bfloat16().mT
    assert torch.equal(layer(x), F.linear(x, layer.weight, layer.bias))


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(("base", "verdict"), [(500.0, "drift"), (None, "error")])
def test_requests_of_a_long_log_that_cannot_be_judged_hide_no_drift_and_never_pass(
    tiny, tmp_path, monkeypatch, base, verdict
):
    changed = {"rope_parameters": {"rope_type": "default", "rope_theta": base}} if base else {}
    keys, judge = log_of(log := tmp_path / "log.jsonl", tiny(), load(tiny(), **changed), 16, 1), worst.judge_against
    log.write_text(log.read_text() * 23)

    def failing(own, request, *more, **named):
        if request.name in ("line 22", "line 23"):
            raise MemoryError("no room")
        return judge(own, request, *more, **named)

    monkeypatch.setattr(worst, "judge_against", failing)
    record = audit(tiny(), **keys)
    assert (record["verdict"], "23 requests were read" in record["finding"]) == (verdict, True), record["finding"]
    assert ("2 error" in record["finding"], by_name(record, "verdict")["line 22"]) == (True, "error")
