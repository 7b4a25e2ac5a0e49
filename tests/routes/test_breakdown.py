"""Servers that refuse more than others do, and servers whose model breaks down. Errors are in their makers' words."""

from itertools import groupby

import pytest

from tests.routes.http.fake_dialects import Refusal
from tests.routes.tiny_server import BYTES, audited

NAN = "Out of range float values are not JSON compliant: nan"
REPEATS = "prediction aborted, token repeat limit reached"
LETTER = next(token for token, spelt in BYTES.items() if spelt == b"a")


def failing(server, message, when):
    """Makes the server answer with an error whenever `when(tokens)` holds for what it has decoded."""
    decode = server.decode

    def checked(*args, **named):
        tokens, steps = decode(*args, **named)
        if when(tokens):
            raise Refusal(500, message)
        return tokens, steps

    server.decode = checked


def loops(tokens):
    return max(len(list(run)) for _, run in groupby(tokens)) > 30


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.05}, {"temperature": 0.05, "top_k": 3, "top_p": 0.9}])
@pytest.mark.parametrize("takes", [("text", "chat"), ("chat",)])
def test_nothing_that_tgi_validates_is_out_of_its_range(tiny, fake, sampling, takes):
    with fake("openai", takes=takes) as server:
        audited(tiny, server, requests=1, probes=("front_end",), **sampling)
    assert server.requests
    for body in server.requests:
        assert 0 < body.get("top_p", 0.5) < 1 and body.get("top_k", 1) > 0, body
        assert "messages" not in body or body.get("top_logprobs", 0) <= 5, body
    assert all("top_p" in body for body in server.requests if body["temperature"]), "or a server takes its own default"


@pytest.mark.parametrize(("dialect", "good"), [("vllm", 0), ("vllm", 5), ("openai", 0)])
@pytest.mark.slow(inline=True)
def test_nan_that_a_server_cannot_write_is_drift_from_the_token_where_it_starts(tiny, fake, dialect, good):
    with fake(dialect) as server:
        failing(server, NAN, lambda tokens: len(tokens) > good)
        record = audited(tiny, server, requests=1, probes="auto")
    assert record["verdict"] == "drift"
    assert f"NaN or infinity, first at output token {good}." in record["finding"]


def test_minus_infinity_that_a_sampler_may_give_is_no_drift(tiny, fake):
    with fake("vllm") as server:
        failing(server, NAN.replace("nan", "-inf"), bool)
        assert audited(tiny, server, requests=1, temperature=0.5, top_k=2)["verdict"] == "error"


@pytest.mark.slow(inline=True)
@pytest.mark.parametrize(("own_right", "verdict"), [(False, "drift"), (True, "inconclusive")])
def test_ollamas_repeat_limit_is_judged_on_the_tokens_before_it(tiny, fake, own_right, verdict):
    with fake("ollama") as server:
        healthy = server.engine
        if own_right:  # the server's limit is reached, but each token up to there is the model's own
            failing(server, REPEATS, lambda tokens: len(tokens) > 1)
        else:
            server.engine = lambda ids: [logit + 30 * (token == LETTER) for token, logit in enumerate(healthy(ids))]
            failing(server, REPEATS, loops)
        record = audited(tiny, server, requests=1, output=40)
    assert (record["verdict"], "repeats one token" in record["finding"]) == (verdict, True), record["finding"]
