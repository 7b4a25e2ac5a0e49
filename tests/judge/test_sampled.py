"""Sampled output from stock transformers' `generate`, with its logits as they are and as its sampler leaves them."""

import json
import math
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from driftmatrix.kv.cache import span
from driftmatrix.reference.judging import judge_against
from driftmatrix.sampler import sampler_of
from driftmatrix.trace import Request, Trace
from tests.cells import audit, load, make_cell, plain_pass, session
from tests.stock import PROMPT

stock = cache(load)


def sampled(model, seed=0, steps=16, dtype=torch.bfloat16, temperature=0.0, top_k=0, top_p=1.0):
    """The tokens, their raw logits, and the logits that the sampler drew from."""
    torch.manual_seed(seed)
    sampling = {"do_sample": True, "temperature": temperature, "top_k": top_k, "top_p": top_p} if temperature else {}
    shown = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
    result = stock(model, dtype).generate(
        torch.tensor([PROMPT]), max_new_tokens=steps, eos_token_id=-1, pad_token_id=0, **sampling, **shown
    )
    return result.sequences[0, len(PROMPT) :].tolist(), torch.cat(result.logits), torch.cat(result.scores)


def listed(tokens, logits, top):
    """Each step's chosen token and its `top` best ones, without those that the sampler has cut."""
    rows = logits.float().log_softmax(-1)
    ids = [[token, *row.topk(top).indices.tolist()] for token, row in zip(tokens, rows, strict=True)]
    return [{one: float(row[one]) for one in some if row[one] > -math.inf} for some, row in zip(ids, rows, strict=True)]


def entry(tokens, logits, top=10, **declared):
    steps = listed(tokens, logits, top)
    chosen = [step[token] for token, step in zip(tokens, steps, strict=True)]
    return {"prompt_ids": PROMPT, "output_ids": tokens, "logprobs": chosen, "top_logprobs": steps, **declared}


@pytest.fixture
def judged(tiny, tmp_path):
    def record(entries, **keys):
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, entries)))
        return audit(tiny(), file=str(tmp_path / "log.jsonl"), recorded=True, **keys)

    return record


def test_tokens_that_the_declared_sampler_rules_out_are_drift_beside_right_logprobs(tiny, judged):
    tokens, raw, _ = sampled(tiny(), temperature=2.0)
    record = judged([entry(tokens, raw, temperature=0.2, top_k=2)])
    assert (record["verdict"], record["cause"], record["stage"]) == ("drift", "sampling", "decode")
    assert "top_k=2 rules out" in record["finding"] and "Cause sampling" in record["finding"]


@pytest.mark.slow(inline=True)
def test_a_wrong_temperature_that_no_one_request_shows_is_found_over_a_log_with_logprobs(tiny, judged):
    runs = [sampled(tiny(), seed, temperature=0.8)[:2] for seed in range(24)]
    assert judged([entry(*runs[0], temperature=0.5)])["verdict"] == "noise"
    assert judged([entry(*run, temperature=0.8) for run in runs])["verdict"] == "noise"
    record = judged([entry(*run, temperature=0.5) for run in runs])
    assert (record["verdict"], record["cause"]) == ("drift", "sampling"), record["finding"]
    assert "24 drift" in record["finding"]


@pytest.mark.parametrize(("missing", "verdict"), [(None, "inconclusive"), (math.nan, "drift")])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_chosen_token_without_a_number_for_its_logprob_never_passes(tiny, judged, missing, verdict, temperature):
    line = entry(*sampled(tiny(), steps=20, temperature=temperature)[:2], temperature=temperature)
    line["logprobs"][7] = missing
    record = judged([line])
    assert (record["verdict"], "output token 7" in record["finding"]) == (verdict, True), record["finding"]


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize("top", [0, 10])
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp32", torch.float32)])
@pytest.mark.parametrize(
    ("sampling", "kind"),
    [
        ({"temperature": 0.7}, "after the temperature, and"),
        ({"temperature": 1.5}, "after the temperature, and"),
        ({"temperature": 0.7, "top_p": 0.8}, "top-k and top-p"),
        ({"temperature": 1.0, "top_k": 5}, "top-k and top-p"),
        ({"temperature": 1.3, "top_k": 20, "top_p": 0.6}, "top-k and top-p"),
        ({"temperature": 0.7, "top_k": 1}, "top-k and top-p"),
    ],
)
def test_raw_and_processed_logprobs_are_healthy_and_told_apart(tiny, judged, sampling, kind, precision, dtype, top):
    tokens, raw, processed = sampled(tiny(), steps=24, dtype=dtype, **sampling)
    for logits, words in ((raw, "as raw ones"), (processed, kind)):
        record = judged([entry(tokens, logits, top, **sampling)], precision=precision)
        assert (record["verdict"], words in record["finding"]) == ("noise", True), record["finding"]


def test_a_wrong_model_is_named_from_processed_logprobs(tiny, judged):
    wrong, sampling = tiny(rope_parameters={"rope_type": "default", "rope_theta": 500.0}), {"temperature": 0.5}
    tokens, _, processed = sampled(wrong, steps=24, **sampling)
    record = judged([entry(tokens, processed, **sampling)])
    assert (record["verdict"], record["cause"]) == ("drift", "rope_theta"), record["finding"]


SAMPLERS = st.sampled_from([(0.0, 0, 1.0), (0.2, 2, 1.0), (0.7, 0, 0.8), (1.0, 0, 1.0), (2.0, 0, 1.0)])
SHOWN = ("chosen", "top", "logits", "kv")


@pytest.mark.slow(inline=True)
@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    real=SAMPLERS,
    declared=SAMPLERS,
    seed=st.integers(0, 99),
    steps=st.sampled_from([2, 16, 40]),
    fault=st.sampled_from([None, "chosen logit", "all logits", "listed logprobs"]),
    size=st.sampled_from([0.03, 0.1, 0.3, 3.0]),
)
def test_more_evidence_never_hides_a_drift(tiny, real, declared, seed, steps, fault, size):
    """Whatever part of one run is judged drift, so is every part that holds it."""
    tokens, logits, _ = sampled(tiny(), seed, steps, torch.bfloat16, *real)
    noise = size * torch.randn(logits.shape, generator=torch.Generator().manual_seed(seed))
    logits = logits + {"chosen logit": size * torch.eye(logits.shape[1])[tokens], "all logits": noise}.get(fault, 0)
    scores = logits + noise * (fault == "listed logprobs")
    kv = plain_pass(stock(tiny(), torch.bfloat16), [*PROMPT, *tokens[:-1]])[1]
    request = Request("one", tuple(PROMPT), steps, declared=sampler_of(*declared))
    reference = session(tiny()).reference(make_cell(tiny())).for_tokens(0)

    def drifts(shown):
        top = listed(tokens, scores, 20 * ("top" in shown)) if shown & {"chosen", "top"} else None
        cache = {"kv": span(kv, 0, len(PROMPT)), "decoded_kv": span(kv, len(PROMPT), None)} if "kv" in shown else {}
        trace = Trace(tuple(tokens), logits if "logits" in shown else None, top and tuple(top), **cache)
        return judge_against(reference, request, trace, stepwise=False).verdict == "drift"

    parts = [set(), {"chosen"}, {"chosen", "top"}, {"logits"}, {"kv"}, {"chosen", "kv"}, set(SHOWN)]
    found = [drifts(part) for part in parts]
    for less, in_less in zip(parts, found, strict=True):
        for more, in_more in zip(parts, found, strict=True):
            implied = less <= more or (more == {"logits"} and fault != "listed logprobs" and less <= {"chosen"})
            assert in_more or not (in_less and implied), (less, more)
