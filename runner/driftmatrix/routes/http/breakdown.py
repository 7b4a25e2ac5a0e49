"""A server's errors that are about its model: NaN that JSON cannot hold, or one token over and over."""

import re
from collections.abc import Callable
from dataclasses import replace

from driftmatrix.routes.http.client import Unusable
from driftmatrix.routes.http.reply import Ask, Reply
from driftmatrix.statement import state

REPEATS = "token repeat limit reached"
"""Ollama's words when it stops a request in which one token has come more than 30 times in a row."""
_NAN = re.compile(r"JSON compliant: nan|unsupported value: NaN|probability tensor contains|NaN in the logits")
_NOT_FINITE = "Out of range float values"
"""Python's words for NaN and infinity alike. A healthy sampler's logprobs may hold minus infinity."""


def breakdown(error: Exception, ask: Ask) -> str | None:
    """The kind of statement for an error that the model's own output caused; None for any other error."""
    said = str(error)
    if _NAN.search(said) or (_NOT_FINITE in said and not ask.sampler):
        return "aborted.not_finite"
    return "aborted.repeats" if REPEATS in said else None


def up_to_a_breakdown(generate: Callable[[Ask], Reply], ask: Ask) -> Reply:
    """The reply; or if the model breaks down, the longest start of it that the server gives, found by bisection."""
    reply, done, broken, kind = Reply(None, "", None, 0), 0, ask.count + 1, None
    while broken - done > 1:
        count = (done + broken) // 2 if kind else ask.count
        try:
            reply, done = generate(replace(ask, count=count)), count
        except Unusable as error:
            if not (kind := breakdown(error, ask)):
                raise
            broken = count
    return replace(reply, aborted=state(kind, step=done)) if kind else reply
