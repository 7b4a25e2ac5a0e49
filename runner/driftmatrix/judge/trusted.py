"""The verdict against a trusted server. There is no oracle, so the floor is that server's own variation."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from driftmatrix.judge.bounds import BETWEEN_SERVERS, BOUNDS, ENOUGH, USUAL_ROUNDING
from driftmatrix.judge.judgement import Judgement, evidence_in, prompt_change
from driftmatrix.judge.logits import Steps, first_not_greedy
from driftmatrix.judge.logprobs import Excerpt, logprobs_of
from driftmatrix.judge.ratio import Ratio, extreme, pooled, rms, typical
from driftmatrix.plan.names import Precision
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request, Trace
from driftmatrix.verdict import Verdict

Listed = Mapping[int, float]
Scores = Mapping[int, Listed]
"""For some output positions, logprobs in nats by token id."""
_CEILING = 0.5
"""Nats. A server that differs from itself by more, which is four times BF16's usual rounding, vouches for nothing."""


def apart(one: Listed, other: Listed) -> float | None:
    """The RMS difference of two lists in nats, or None if they say nothing of each other.

    A token that a list of the best ones lacks is no likelier there than that list's last.
    """
    gaps = [one[token] - other[token] for token in one.keys() & other.keys()]
    for own, rival in ((one, other), (other, one)):
        if len(rival) > 1 and (best := max(own, key=own.__getitem__, default=None)) is not None and best not in rival:
            gaps.append(max(0.0, own[best] - min(rival.values())))
    return float(rms(torch.tensor(gaps, dtype=torch.float64))) if gaps else None


def differences(one: Scores, other: Scores) -> dict[int, float]:
    found = ((step, apart(one[step], other[step])) for step in sorted(one.keys() & other.keys()))
    return {step: gap for step, gap in found if gap is not None}


@dataclass(frozen=True)
class Variation:
    size: float
    """Nats by which the trusted server differs from itself when it computes a position in another way."""
    claim: Precision | None
    """The precision that live is stated to have."""
    robust: bool
    """The model is a mixture of experts, where a few wild positions are healthy."""

    @classmethod
    def of(cls, ways: Iterable[list[float]], claim: Precision | None, robust: bool) -> "Variation":
        """Each way has its differences from the usual one. Two ways may share their kernels, so the furthest counts."""
        sizes = (float(typical(torch.tensor(gaps, dtype=torch.float64), robust)) for gaps in ways if gaps)
        return cls(max(sizes, default=0.0), claim, robust)

    @property
    def floor(self) -> float:
        """A server may give the same bits every time, and that asks too much of any other."""
        return max(self.size, USUAL_ROUNDING[self.claim or "fp32"])

    @property
    def doubt(self) -> float:
        """In times the floor, how much more a live of unknown precision may rightly round."""
        return 1.0 if self.claim else max(1.0, USUAL_ROUNDING["bf16"] / self.floor)


def judge_by_trusted(request: Request, live: Trace, own: Trace, scores: Scores, variation: Variation) -> Judgement:
    """`own` is the trusted server's own output, and `scores` are its logprobs along live's tokens."""
    evidence, tokens = evidence_in(live), (live.tokens or ())[: live.assumed]
    listed = dict(
        enumerate(logprobs_of(live, Excerpt(live.logits is not None, 20 if live.logits is not None else None)))
    )
    if fault := _without_a_floor(request, live, listed):
        return Judgement("drift", fault, evidence)
    gaps = differences({step: listed[step] for step in range(len(tokens)) if listed.get(step)}, scores)
    steps, ratios = None, list[Ratio]()
    if gaps:
        error = torch.tensor(list(gaps.values()), dtype=torch.float64)
        steps = Steps(error, floor := torch.full_like(error, variation.floor), floor, list(gaps))
        ratios.append(pooled("logits", error, floor, state("where.steps", count=len(gaps)), variation.robust))
    elif not request.sampler and (behind := _behind(tokens, scores)) is not None:
        step = int(behind.argmax())
        where = state("where.choice", step=step, nats=float(behind[step]))
        ratios.append(extreme("choice", float(behind[step]) / variation.floor, len(tokens), where))
    if not ratios:
        is_same = not request.sampler and (
            live.tokens == own.tokens if live.tokens and own.tokens else live.text and live.text == own.text
        )
        return Judgement("noise" if is_same else "inconclusive", state("trusted.output", same=bool(is_same)), evidence)
    ratios = [replace(ratios[0], allowance=BETWEEN_SERVERS if variation.floor == variation.size else 1.0)]
    return Judgement(*_weighed(ratios[0], len(gaps), request, variation), evidence, ratios=ratios, steps=steps)


def _without_a_floor(request: Request, live: Trace, listed: Scores) -> Statement | None:
    if change := prompt_change(request, live):
        return state("trusted.prompt", edit=change)
    step = next((step for step, one in listed.items() if not all(map(math.isfinite, one.values()))), None)
    if step is not None:
        return state("not_finite", where=state("where.logits", step=step))
    step = None if request.sampler else first_not_greedy(live)
    return None if step is None else state("not_greedy", step=step)


def _behind(tokens: tuple[int, ...], scores: Scores) -> Tensor | None:
    """The least that the trusted server puts each token behind its best, in nats. None unless it scored most."""
    lists = [scores.get(step, {}) for step in range(len(tokens))]
    if 2 * sum(len(one) > 1 for one in lists) <= len(tokens):
        return None
    pairs = zip(tokens, lists, strict=True)
    return torch.tensor([max(one.values()) - one.get(token, min(one.values())) if one else 0.0 for token, one in pairs])


def _weighed(ratio: Ratio, count: int, request: Request, variation: Variation) -> tuple[Verdict, Statement]:
    facts = {"ratio": ratio.ratio, "where": ratio.where, "nats": ratio.ratio * variation.floor}
    if variation.size > _CEILING:
        return "inconclusive", state("trusted.unsteady", nats=variation.size)
    if ratio.within:
        if 0 < count < ENOUGH and ratio.high > ratio.bound:
            return "inconclusive", state("few_positions", count=count, enough=ENOUGH)
        return "noise", state("trusted.within", **facts, by_choice=not count)
    sampler = request.declared
    may_be_processed = bool(
        count and sampler and (sampler.temperature not in (0, 1) or sampler.top_k or sampler.top_p < 1)
    )
    if (
        ratio.low > max(ratio.bound, BOUNDS[ratio.name] * variation.doubt)
        and not may_be_processed
        and (count or not variation.robust)
    ):
        return "drift", state("trusted.beyond", **facts)
    return "inconclusive", state("trusted.doubt", **facts, processed=may_be_processed, claimed=bool(variation.claim))
