"""What a trace shows besides its numbers that weakens a pass, or forbids one."""

import re
from collections.abc import Sequence
from dataclasses import replace

from driftmatrix.judge.judgement import Judgement
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request, Trace


def with_caveats(judgement: Judgement, request: Request, live: Trace, spellings: Sequence[str]) -> Judgement:
    """`spellings` are the texts that a server may give for live's ids, the plainest first; none without a tokenizer."""
    judgement = judgement.noting(live.lessened)
    if live.misparsed:
        is_drift = judgement.verdict == "drift"
        judgement = (
            judgement if is_drift else replace(judgement, verdict="drift", reason=state("misparsed"), by_size=False)
        )
    if live.unread:
        judgement = judgement.noting(state("note.unread", names=live.unread))
    if live.aborted and live.tokens:
        judgement = _aborted(judgement, live.aborted)
    if live.unscored is not None:
        null = state("null_logprob", step=live.unscored)
        is_drift = judgement.verdict == "drift"
        judgement = judgement.noting(null) if is_drift else replace(judgement, verdict="inconclusive", reason=null)
    elif live.top and not request.given and (empty := sum(not listed for listed in live.top)):
        judgement = judgement.noting(state("note.logprobs", count=empty, total=len(live.top)))
    if live.served and (cached := live.served["cached_tokens"]):
        judgement = _withheld(judgement) if live.cold else judgement
        judgement = judgement.noting(
            None if request.in_workload else state("note.cached", count=cached, cold=live.cold)
        )
    if spellings and live.text and not any(_spells(live.text, spelt) for spelt in spellings):
        judgement = _withheld(judgement).noting(state("note.text", text=live.text[:40], spelt=spellings[0][:40]))
    return judgement


def _aborted(judgement: Judgement, why: Statement) -> Judgement:
    """NaN is never right. A model may repeat one token by right, so there the tokens before the end decide."""
    if judgement.verdict == "drift":
        return judgement.noting(why)
    if why.kind == "aborted.not_finite":
        return replace(judgement, verdict="drift", reason=why, by_size=False)
    return replace(judgement, verdict="inconclusive", reason=state("aborted.rightly", why=why), choices=None)


def _withheld(judgement: Judgement) -> Judgement:
    """A doubt that more evidence could settle is withheld too."""
    may_pass = judgement.choices or judgement.reason.kind in ("few_positions", "maybe_router", "near_bound")
    if judgement.verdict not in ("noise", "exact") and (judgement.verdict == "drift" or not may_pass):
        return judgement
    return replace(judgement, verdict="inconclusive", reason=state("withheld"), choices=None)


def _spells(text: str, decoded: str) -> bool:
    """Detokenizers differ in white space, and in what they make of bytes that are no whole character.

    The text may be longer, since ids are cut at the first end token that the model names.
    """
    ignored = r"[^!-~]" if "\ufffd" in text + decoded else r"\s"
    return re.sub(ignored, "", text).startswith(re.sub(ignored, "", decoded))
