"""The verdict on one trace."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from driftmatrix.judge import logits as logit_metrics
from driftmatrix.judge.bounds import ENOUGH
from driftmatrix.judge.logits import Steps
from driftmatrix.judge.ratio import Ratio, times
from driftmatrix.judge.slots import HUGE, SIDES, Slots, in_sequence, slot_errors
from driftmatrix.judge.tokens import describe_edit
from driftmatrix.kv.cache import same_bits, same_kv
from driftmatrix.trace import Request, Trace
from driftmatrix.verdict import Evidence, Verdict


@dataclass(frozen=True)
class Yardstick:
    """The oracle, and the reference at the floor's precision, both forced along live's own tokens."""

    oracle: Trace
    floor: Trace
    kv_dtype: torch.dtype
    logit_dtype: torch.dtype
    experts: bool = False
    """In a mixture of experts a healthy router can flip, and throw a few positions far off."""

    def with_logits(self, oracle: Tensor, floor: Tensor) -> "Yardstick":
        return replace(self, oracle=replace(self.oracle, logits=oracle), floor=replace(self.floor, logits=floor))


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: str
    evidence: list[Evidence]
    ratios: list[Ratio] = field(default_factory=list)
    steps: Steps | None = None
    slots: Slots | None = None


def evidence_in(trace: Trace) -> list[Evidence]:
    shown: dict[Evidence, bool] = {
        "kv": trace.kv is not None,
        "logits": trace.logits is not None,
        "top_logprobs": any(trace.top or ()),
    }
    return [name for name, seen in shown.items() if seen] or ["text" if trace.tokens is None else "ids"]


def same_trace(a: Trace, b: Trace) -> bool:
    """Bit for bit, in all that both show."""
    if a.tokens != b.tokens or a.top != b.top or (a.tokens is None and a.text != b.text):
        return False
    if a.logits is not None and b.logits is not None and not same_bits(a.logits, b.logits):
        return False
    return all(x is None or y is None or same_kv(x, y) for x, y in ((a.kv, b.kv), (a.decoded_kv, b.decoded_kv)))


def prompt_change(request: Request, live: Trace) -> str | None:
    """How the prompt that live saw differs from the one sent, if it does."""
    if live.prompt_ids is not None and live.prompt_ids != request.ids:
        return describe_edit(request.ids, live.prompt_ids)
    if live.served and live.served["prompt_tokens"] not in (None, len(request.ids)):
        return f"the server counted {live.served['prompt_tokens']} prompt tokens, and {len(request.ids)} were sent"
    return None


def judge(request: Request, live: Trace, reference: Trace, stick: Yardstick | None, forced: int = 0) -> Judgement:
    """`reference` decoded freely. `stick` is None only for text. Live's first `forced` tokens were not its choice."""
    evidence = evidence_in(live)
    if prompt_change(request, live):
        return Judgement("drift", "Live ran another prompt than was sent.", evidence)
    if live.tokens is None or stick is None:
        if live.text and live.text == reference.text:
            return Judgement("noise", "The text is the reference's. Weak evidence: text alone.", evidence)
        state = "The text is empty" if not live.text and not reference.text else "The text differs"
        return Judgement(
            "inconclusive", f"{state}, and text alone cannot say why. Token ids would settle it.", evidence
        )
    if not live.tokens:
        return Judgement("error", "Live returned no tokens.", evidence)
    steps, slots = step_errors(live, stick), _slots(live, stick)
    in_cache = _cache_not_finite(live, slots)
    if place := in_cache or _logits_not_finite(live):
        unbounded = Ratio("slot" if in_cache else "position", math.inf, math.inf, math.inf, place)
        return Judgement("drift", f"NaN or infinity {place}.", evidence, [unbounded], slots=slots)
    no_floor = "in the cache" if slots and not slots.floor.isfinite().all() else None
    if place := no_floor or _logits_not_finite(stick.oracle) or _logits_not_finite(stick.floor):
        reason = f"The reference itself has NaN or infinity {place}, so there is no floor. Use a wider precision."
        return Judgement("inconclusive", reason, evidence)
    ratios = [*(slots.ratios(stick.experts) if slots else ()), *(steps.ratios(stick.experts) if steps else ())]
    assert stick.oracle.logits is not None and stick.floor.logits is not None
    if chosen := live.tokens[forced:]:
        oracle, floor = stick.oracle.logits[forced:], stick.floor.logits[forced:]
        ratios.append(logit_metrics.choice_ratio(chosen, oracle, floor, stick.logit_dtype))
    verdict, reason = _broken(live, forced) or _exact(live, reference) or weigh(ratios, steps, slots, stick.experts)
    return Judgement(verdict, reason, evidence, ratios, steps, slots)


def weigh(ratios: list[Ratio], steps: Steps | None, slots: Slots | None, experts: bool) -> tuple[Verdict, str]:
    """The verdict that the ratios alone give."""
    over = sorted((ratio for ratio in ratios if not ratio.within), key=lambda ratio: -ratio.low / ratio.bound)
    beyond = [ratio for ratio in over if ratio.beyond and not (experts and ratio.name not in ("layer", "logits"))]
    if beyond:
        return "drift", f"The error is {beyond[0]}."
    if over and experts and over[0].beyond:
        return "inconclusive", (
            f"The error is {over[0]}, but most positions are at the floor. In a mixture of experts that decides "
            "nothing, as a healthy router can flip; running live itself in FP32 would settle it."
        )
    if over:
        return "inconclusive", (
            f"The error is {over[0]}, but its interval ({times(over[0].low)} to {times(over[0].high)}) includes "
            f"the bound of {times(over[0].bound)}. More tokens, or running live itself in FP32, would settle it."
        )
    if steps is None and slots is None:
        return "noise", "The oracle ranks each chosen token first, or within rounding of it. Weak evidence: ids alone."
    if slots is None and steps and len(steps.index) < ENOUGH and any(ratio.high > ratio.bound for ratio in ratios):
        return "inconclusive", f"Only {len(steps.index)} positions were compared. output={ENOUGH} would settle it."
    pooled = max(ratio.ratio for ratio in ratios if ratio.name in ("layer", "logits"))
    return "noise", f"The error is of the floor's size ({times(pooled)} overall)."


def drifting(spans: Sequence[Slots], experts: bool, leads: bool = True) -> list[bool]:
    """Which spans of a cache drift. If none does on its own, one that is merely over a bound counts, with `leads`."""
    clear = [bool((s.error >= HUGE).any()) or weigh(s.ratios(experts), None, s, experts)[0] == "drift" for s in spans]
    return clear if any(clear) or not leads else [bool(span.off_tensors.any()) for span in spans]


def step_errors(live: Trace, stick: Yardstick) -> Steps | None:
    oracle, floor = stick.oracle.logits, stick.floor.logits
    assert oracle is not None and floor is not None
    if live.logits is not None:
        return logit_metrics.logit_errors(live.logits, oracle, floor, stick.logit_dtype)
    return logit_metrics.logprob_errors(live.top or (), oracle, floor, stick.logit_dtype)


def _slots(live: Trace, stick: Yardstick) -> Slots | None:
    spans = (
        (live.kv, stick.oracle.kv, stick.floor.kv),
        (live.decoded_kv, stick.oracle.decoded_kv, stick.floor.decoded_kv),
    )
    parts = [
        slot_errors(ours, truth, theirs, stick.kv_dtype) for ours, truth, theirs in spans if ours and truth and theirs
    ]
    return in_sequence(parts) if parts else None


def _cache_not_finite(trace: Trace, slots: Slots | None) -> str | None:
    if slots and trace.kv and (slots.error >= HUGE).any():
        for part in (trace.kv, trace.decoded_kv or []):
            for layer, sides in enumerate(part):
                for name, side in zip(SIDES, sides, strict=True):
                    if not side.double().isfinite().all():
                        return f"in the cache, first in layer {layer} {name}"
    return None


def _logits_not_finite(trace: Trace) -> str | None:
    rows = [torch.tensor(list(listed.values())) for listed in trace.top or ()] if trace.logits is None else trace.logits
    return next(
        (f"in the logits, first at output {step}" for step, row in enumerate(rows) if not row.isfinite().all()), None
    )


def _broken(live: Trace, forced: int) -> tuple[Verdict, str] | None:
    """What is wrong whatever its size."""
    assert live.tokens is not None
    if live.readback and live.readback["exact"] < live.readback["total"]:
        exact, total = live.readback["exact"], live.readback["total"]
        return "drift", f"The decoder does not hold what the producer sent: {exact}/{total} tensors read back exactly."
    logits = None if live.logits is None else live.logits[forced:]
    step = logit_metrics.first_not_greedy(live.tokens[forced:], logits, live.top and live.top[forced:])
    if step is not None:
        return "drift", f"Not greedy: at output {forced + step} live passed over its own best token."
    return None


def _exact(live: Trace, reference: Trace) -> tuple[Verdict, str] | None:
    if live.logits is not None and same_trace(live, reference):
        return "exact", "Bit-equal to the reference."
    return None
