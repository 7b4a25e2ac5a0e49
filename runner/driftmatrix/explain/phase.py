"""Tells a fault of the prefill from one of decoding, where live shows only logits or logprobs.

Output token 0 comes from the prefill alone. Any later token can be had from the prefill too, by making all the tokens
before it the prompt.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Literal

from torch import Tensor

from driftmatrix.errors import RouteError
from driftmatrix.explain.case import Case
from driftmatrix.judge.bounds import BOUNDS, SUDDEN
from driftmatrix.judge.judgement import Yardstick, prompt_change, step_errors
from driftmatrix.judge.logits import Steps
from driftmatrix.kv.cache import joined, span
from driftmatrix.models.model import Model
from driftmatrix.reference.scoring import run_pass
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Trace
from driftmatrix.trace.check import check_trace
from driftmatrix.verdict import Stage

_ASKED = 3
"""How many of the worst steps are asked for again."""
_SHORTEST = 8
"""Tokens of the shortest prompt that is tried. The first few tokens of a sequence magnify rounding."""


def _ratios(steps: Steps) -> Tensor:
    """Each step's error over its floor. One draw of the floor says little, so a typical floor is its least."""
    return steps.error / steps.floor.clamp(min=steps.floor.median())


def first_token(case: Case) -> Literal["wrong", "right"] | None:
    """`right` only if the tokens straight after it are far more wrong."""
    steps = case.judgement.steps
    if steps is None or steps.index[0]:
        return None
    ratios = _ratios(steps)
    if ratios[0] > BOUNDS["logits"]:
        return "wrong"
    return "right" if len(ratios) > 1 and ratios[1:4].median() > SUDDEN * ratios[0].clamp(min=1) else None


def phase_of(cases: Sequence[Case]) -> tuple[Stage, Statement] | None:
    """From requests that have the same fault, the worst first. Live is asked again for that one, if it can be."""
    case, firsts = cases[0], [first_token(one) for one in cases]
    if not (steps := case.judgement.steps):
        return None
    is_sure = len(cases) > 1 or (float(_ratios(steps)[0]) > BOUNDS["position"] and not case.yardstick.experts)
    is_wrong = 2 * firsts.count("wrong") > len(cases) and is_sure
    if _can_ask(case):
        try:
            if found := _from_live(case, steps, is_wrong):
                return found
        except RouteError:  # live need not take other prompts than the cell's
            pass
    if is_wrong:
        return "producer", state("phase.prefill", step=0, length=None, start=None)
    if 2 * firsts.count("right") > len(cases) and "wrong" not in firsts:
        return "decode", state("phase.decode", steps=None)
    return None


def _can_ask(case: Case) -> bool:
    """Another prompt would not meet the cache that a workload made."""
    route, cell = case.route, case.cell
    is_asked = cell.probes == "auto" and cell.workload == "single" and not case.request.sampler
    is_asked &= not case.request.pictures
    return is_asked and route.reruns and route.form == "ids" and not case.recomputes


def _from_live(case: Case, steps: Steps, first_is_wrong: bool) -> tuple[Stage, Statement] | None:
    prompt, ratios, after = len(case.request.ids), _ratios(steps), cache(partial(_after, case))
    worst = [steps.index[at] for at in ratios.argsort(descending=True).tolist() if ratios[at] > BOUNDS["position"]]
    asked = [0] if first_is_wrong else sorted([step for step in worst if step][:_ASKED])
    wrong = [step for step in asked if after(prompt + step) > SUDDEN]
    if asked and 2 * len(wrong) > len(asked):
        start = _start(after, prompt + wrong[0])
        return "producer", state("phase.prefill", step=wrong[0], length=min(_SHORTEST, prompt), start=start)
    if first_is_wrong or not asked or wrong or not _comes_again(case, asked[0]):
        return None
    return "decode", state("phase.decode", steps=asked)


def _comes_again(case: Case, step: int) -> bool:
    """A fault that needs other requests beside it is gone in a prefill too, and is no fault of decoding for that."""
    short = replace(case.request, output=step + 1)
    ((_, trace),) = case.route.serve([short])
    check_trace(trace, short, case.reference.shape)
    same = (trace.tokens or ())[:step] == (case.live.tokens or ())[:step]
    steps = step_errors(trace, _cut(case, step + 1)) if same and len(trace.tokens or ()) > step else None
    return steps is not None and bool(_ratios(steps)[-1] > SUDDEN)


def _cut(case: Case, count: int) -> Yardstick:
    oracle, floor = case.yardstick.oracle.logits, case.yardstick.floor.logits
    assert oracle is not None and floor is not None
    return case.yardstick.with_logits(oracle[:count], floor[:count])


def _start(after: Callable[[int], float], wrong: int) -> int | None:
    """The prompt length from which the first token is wrong; 0 if it always is; None if there is no sharp edge."""
    if wrong <= _SHORTEST or after(_SHORTEST) > SUDDEN:
        return 0 if wrong > _SHORTEST else None
    start = bisect_left(range(wrong), True, _SHORTEST + 1, key=lambda length: after(length) > SUDDEN)
    before = max(after(start - 1), after(start - 2), 1.0)
    later = max(after(start), after(min(start + 1, wrong)))
    return start if before <= BOUNDS["logits"] and later > SUDDEN * before else None


def _after(case: Case, length: int) -> float:
    """The error of live's first token, in times the floor, when the prompt is so many of the request's tokens."""
    ids = (*case.request.ids, *(case.live.tokens or ()))[:length]
    request = replace(case.request, ids=ids, output=1, chat=None)
    ((_, trace),) = case.route.serve([request])
    check_trace(trace, request, case.reference.shape)
    yardstick, known = case.yardstick, case.judgement.steps
    oracle, floor = (_logits(*pair, ids) for pair in zip(case.models, (yardstick.oracle, yardstick.floor), strict=True))
    steps = step_errors(trace, yardstick.with_logits(oracle, floor))
    if not (steps and known) or prompt_change(request, trace) or (trace.served and trace.served["cached_tokens"]):
        raise RouteError("Live did not prefill that prompt.")
    return float(steps.error[0] / steps.floor[0].clamp(min=known.floor.median()))


def _logits(model: Model, trace: Trace, ids: Sequence[int]) -> Tensor:
    """`[1, vocab]` after `ids`, which begin the tokens that `trace` was forced along."""
    if model.shape.states or model.shape.switch or not trace.kv:
        return run_pass(model, ids)[0]
    kv = joined(trace.kv, trace.decoded_kv) if trace.decoded_kv else trace.kv
    return run_pass(model, ids[-1:], span(kv, 0, len(ids) - 1))[0]
