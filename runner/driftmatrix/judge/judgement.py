"""The verdict on one trace."""

import math
from dataclasses import dataclass, field, replace

from torch import Tensor

from driftmatrix.judge import logits as logit_metrics
from driftmatrix.judge.bounds import CEILING, PROJECTION
from driftmatrix.judge.choices import ALONE, Choices, choice_slack, choices_of, first_impossible
from driftmatrix.judge.errors import HUGE
from driftmatrix.judge.logits import Steps
from driftmatrix.judge.logprobs import Excerpt, Processing, excerpts, logprobs_of, processings
from driftmatrix.judge.ratio import Ratio
from driftmatrix.judge.slots import Slots, in_sequence, slot_errors
from driftmatrix.judge.states import StateError, state_errors, state_ratios
from driftmatrix.judge.tokens import first_edit
from driftmatrix.judge.weighing import Judge
from driftmatrix.kv.cache import KV, states_of, token_count
from driftmatrix.kv.shape import SIDES
from driftmatrix.models.numerics import Numerics
from driftmatrix.plan.names import Rounding
from driftmatrix.sampler import Sampler
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request, Trace
from driftmatrix.trace.sites import same_trace, tensors_of
from driftmatrix.verdict import Evidence, Verdict


@dataclass(frozen=True)
class Yardstick:
    """The oracle, and the reference at the floor's precision, both forced along live's own tokens."""

    oracle: Trace
    floor: Trace
    numerics: Numerics
    experts: bool = False
    vocab: int | None = None
    """How many tokens the tokenizer has. Columns of the logits past them are padding."""
    rounding: Rounding | None = None
    """The other stock way of computing that gave `floor`, if it is not the reference's own."""
    sides: tuple[str, str] = SIDES
    excerpt: Excerpt | None = None
    """The part of live's logits or logprobs that is measured, if it is not the fullest."""
    processing: Processing | None = None
    """After which of the sampler's settings live took its logprobs; None if they are raw."""
    allowance: float = 1.0
    """The factor on the bounds for a request that is one of very many."""

    @property
    def judge(self) -> Judge:
        return Judge(self.numerics, self.experts)

    def with_logits(self, oracle: Tensor, floor: Tensor) -> "Yardstick":
        return replace(self, oracle=replace(self.oracle, logits=oracle), floor=replace(self.floor, logits=floor))


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reason: Statement
    evidence: list[Evidence]
    yardstick: Yardstick | None = None
    """What live was held against. None for text alone."""
    ratios: list[Ratio] = field(default_factory=list)
    steps: Steps | None = None
    slots: Slots | None = None
    by_size: bool = False
    """The verdict rests on the size of the error, so another floor could change it."""
    choices: Choices | None = None
    """The evidence in sampled ids, which also adds up over all of the cell's requests."""
    notes: tuple[Statement, ...] = ()
    """What qualifies the verdict."""
    states: tuple[StateError, ...] = ()

    @property
    def model_is_right(self) -> bool:
        """Whether live showed logits or logprobs, and no error is over its bound."""
        return self.steps is not None and all(ratio.within for ratio in self.ratios)

    @property
    def is_over(self) -> bool:
        """Whether this is a drift, or some error is over its bound though not clearly enough to be one."""
        return self.verdict == "drift" or not all(ratio.within for ratio in self.ratios)

    def noting(self, note: Statement | None) -> "Judgement":
        return replace(self, notes=(*self.notes, note)) if note else self


def evidence_in(trace: Trace) -> list[Evidence]:
    states = (read()[0] for site, read in tensors_of(trace).items() if site.kind == "state")
    shown: dict[Evidence, bool] = {
        "kv": has_heads(trace.kv) or any(one.is_floating_point() for one in states),
        "logits": trace.logits is not None,
        "top_logprobs": any(trace.top or ()),
    }
    return [name for name, seen in shown.items() if seen] or ["text" if trace.tokens is None else "ids"]


def has_heads(kv: KV | None) -> bool:
    return any(len(key) for key, _ in kv or ())


def prompt_change(request: Request, live: Trace) -> Statement | None:
    """How the prompt that live saw differs from the one sent, if it does."""
    if live.misplaced:
        return live.misplaced
    if live.prompt_ids is not None and live.prompt_ids != request.ids:
        return first_edit(request.ids, live.prompt_ids)
    if live.served and live.served["prompt_tokens"] not in (None, len(request.ids)):
        return state("miscount", seen=live.served["prompt_tokens"], asked=len(request.ids))
    return None


def judge(request: Request, live: Trace, reference: Trace, yardstick: Yardstick | None, forced: int = 0) -> Judgement:
    """The verdict on live's trace. `reference` decoded freely, and text alone has no `yardstick`.

    Live's first `forced` tokens were given to it, and were not its choice.
    """
    evidence = evidence_in(live)
    if prompt_change(request, live):
        return Judgement("drift", state("other_prompt"), evidence, yardstick)
    if live.tokens is None or yardstick is None:
        if live.aborted:
            return Judgement("drift", live.aborted, [])
        if live.text is None:
            return Judgement("inconclusive", state("no_output"), [])
        if request.sampler:
            return Judgement("inconclusive", state("choices.text"), evidence)
        if live.text and live.text == reference.text:
            return Judgement("noise", state("within.text"), evidence)
        return Judgement("inconclusive", state("other_text", empty=not live.text and not reference.text), evidence)
    oracle, floor = yardstick.oracle.logits, yardstick.floor.logits
    assert oracle is not None and floor is not None
    forced = len(live.tokens) if request.sampler else forced  # no sampled token need be the best
    slots, states = cache_errors(live, yardstick), states_off(live, yardstick)
    in_cache = _cache_not_finite(live, slots, states)
    if place := in_cache or _logits_not_finite(live, yardstick):
        unbounded = Ratio("slot" if in_cache else "position", math.inf, math.inf, math.inf, place)
        return Judgement(
            "drift", state("not_finite", where=place), evidence, yardstick, [unbounded], slots=slots, states=states
        )
    no_floor = state("where.cache", layer=None) if slots and not slots.floor.isfinite().all() else None
    no_floor = no_floor or next((one.where for one in states if not one.floor.isfinite().all()), None)
    if (
        place := no_floor
        or _logits_not_finite(yardstick.oracle, yardstick)
        or _logits_not_finite(yardstick.floor, yardstick)
    ):
        unfit = yardstick.judge.without_floor(state("far.not_finite", where=place))
        return Judgement(*(_broken(live, forced) or ("inconclusive", unfit)), evidence, yardstick)
    yardstick = _with_processing(live, request, yardstick)
    steps = step_errors(live, yardstick)
    ratios = [*(slots.ratios(yardstick.experts) if slots else ()), *(steps.ratios(yardstick.experts) if steps else ())]
    ratios += state_ratios(states)
    if chosen := live.tokens[forced:]:
        ratios.append(
            logit_metrics.choice_ratio(
                chosen, oracle[forced:], floor[forced:], yardstick.numerics.head, yardstick.vocab
            )
        )
    if broken := _broken(live, forced):
        return Judgement(*broken, evidence, yardstick, ratios, steps, slots, states=states)
    measured = Judgement("exact", state("exact"), evidence, yardstick, ratios, steps, slots, states=states)
    if not ratios:
        measured = replace(measured, verdict="inconclusive")  # sampled ids alone
    elif live.logits is not None and same_trace(live, reference):
        measured = _under_ceiling(measured)
    elif (measured := weighed(measured)).verdict != "drift":
        measured = _in_an_excerpt(measured, live) or measured
    if request.sampler and not request.given and measured.verdict != "drift":
        return _with_choices(measured, live.tokens[: live.assumed], request.sampler)
    return measured


def _with_processing(live: Trace, request: Request, yardstick: Yardstick) -> Yardstick:
    """The yardstick for the kind of logprobs that live's fit best. Raw ones are taken unless another is clearly it."""
    oracle, floor, sampler = yardstick.oracle.logits, yardstick.floor.logits, request.declared
    if not (sampler and any(live.top or ())) or oracle is None or floor is None:
        return yardstick

    def error(processing: Processing | None) -> float:
        steps = step_errors(live, replace(yardstick, excerpt=Excerpt(False), processing=processing))
        return steps.ratios(yardstick.experts)[0].ratio if steps else 0.0

    kinds = list(processings(sampler, choice_slack(oracle, floor, yardstick.numerics.head)))
    if request.given:  # whose settings were found from the logprobs of a whole batch
        return replace(yardstick, processing=kinds[-1] if kinds else None)
    best, least = None, error(None)
    for processing in kinds:
        if PROJECTION.again * (left := error(processing)) < least:
            best, least = processing, left
    return replace(yardstick, processing=best)


def _in_an_excerpt(whole: Judgement, live: Trace) -> Judgement | None:
    """The drift that a part of live's logits or logprobs shows, so that showing more never hides a fault."""
    assert whole.yardstick
    others = [ratio for ratio in whole.ratios if ratio.name not in ("logits", "position")]
    for excerpt in list(excerpts(live))[1:]:
        yardstick = replace(whole.yardstick, excerpt=excerpt)
        if steps := step_errors(live, yardstick):
            ratios = [*steps.ratios(yardstick.experts), *others]
            part = weighed(replace(whole, yardstick=yardstick, ratios=ratios, steps=steps, notes=()))
            if part.verdict == "drift":
                return part
    return None


def _with_choices(measured: Judgement, tokens: tuple[int, ...], sampler: Sampler) -> Judgement:
    """Tests the sampled tokens themselves. They can show drift beside any other evidence, and decide without any."""
    yardstick, alone = measured.yardstick, not measured.ratios
    assert yardstick and yardstick.oracle.logits is not None and yardstick.floor.logits is not None
    if sampler.unmodelled:
        return replace(measured, reason=state("choices.unmodelled", setting=sampler.unmodelled)) if alone else measured
    oracle, floor = yardstick.oracle.logits, yardstick.floor.logits
    given = (tokens, sampler, oracle, floor, yardstick.numerics.head)
    if outside := first_impossible(*given):
        return replace(measured, verdict="drift", reason=outside)
    verdict, reason = (choices := choices_of(*given)).weigh(ALONE)
    if alone or verdict == "drift":
        return _under_ceiling(replace(measured, verdict=verdict, reason=reason, choices=choices))
    return replace(measured, choices=None if measured.reason.kind == "no_floor" else choices)


def weighed(judgement: Judgement) -> Judgement:
    """`judgement` with the verdict that its ratios give."""
    assert judgement.yardstick
    ratios = [replace(ratio, allowance=judgement.yardstick.allowance) for ratio in judgement.ratios]
    verdict, reason = judgement.yardstick.judge.weigh(ratios, judgement.steps, judgement.slots)
    return _under_ceiling(replace(judgement, verdict=verdict, reason=reason, ratios=ratios, by_size=True))


def _under_ceiling(judgement: Judgement) -> Judgement:
    """The judgement, but no pass against a reference that is itself far off.

    Too coarse logits leave it to the cache.
    """
    yardstick, slots = judgement.yardstick, judgement.slots
    assert yardstick and yardstick.oracle.logits is not None and yardstick.floor.logits is not None
    if judgement.verdict == "drift":
        return judgement
    shares = logit_metrics.floor_shares(
        yardstick.oracle.logits, yardstick.floor.logits, yardstick.numerics.head, yardstick.vocab
    )
    in_logits = yardstick.judge.logits_over_ceiling(shares)
    if why := yardstick.judge.cache_over_ceiling(slots) if slots else in_logits:
        return replace(
            judgement, verdict="inconclusive", reason=yardstick.judge.without_floor(why), by_size=False, choices=None
        )
    judgement = judgement.noting(in_logits and state("note.coarse_logits", why=in_logits))
    coarse = [one for one in judgement.states if one.share > CEILING]
    judgement = judgement.noting(
        state("note.coarse_states", where=coarse[0].where, count=len(coarse)) if coarse else None
    )
    return judgement.noting(yardstick.judge.blind_heads(slots) if slots else None)


def step_errors(live: Trace, yardstick: Yardstick) -> Steps | None:
    oracle, floor = yardstick.oracle.logits, yardstick.floor.logits
    assert oracle is not None and floor is not None
    excerpt = yardstick.excerpt or Excerpt(live.logits is not None)
    if live.logits is not None and excerpt == Excerpt(True):
        return logit_metrics.logit_errors(live.logits, oracle, floor, yardstick.numerics.head, yardstick.vocab)
    listed = logprobs_of(live, excerpt)
    if yardstick.processing and not excerpt.of_logits:
        listed = yardstick.processing.undone(listed, oracle)
    return logit_metrics.logprob_errors(listed, oracle, floor, yardstick.numerics.head)


def cache_errors(live: Trace, yardstick: Yardstick) -> Slots | None:
    """The error of live's cache at the prompt's positions and then the decoder's, as far as live shows them."""
    if not has_heads(live.kv):
        return None
    spans = (
        (live.kv, yardstick.oracle.kv, yardstick.floor.kv, 0),
        (
            live.decoded_kv,
            yardstick.oracle.decoded_kv,
            yardstick.floor.decoded_kv,
            token_count(live.kv) if live.kv else 0,
        ),
    )
    parts = [
        slot_errors(ours, truth, theirs, yardstick.numerics.compute, start)
        for ours, truth, theirs, start in spans
        if ours and truth and theirs and has_heads(ours)
    ]
    return replace(in_sequence(parts), sides=yardstick.sides) if parts else None


def states_off(live: Trace, yardstick: Yardstick) -> tuple[StateError, ...]:
    """The error of each state that live shows: those after the prompt, and then those after the output."""
    traces, dtype = (live, yardstick.oracle, yardstick.floor), yardstick.numerics.compute
    first, last = ([states_of(getattr(trace, part)) for trace in traces] for part in ("kv", "decoded_kv"))
    return (*state_errors(first[0], first[1], first[2], dtype), *state_errors(last[0], last[1], last[2], dtype, True))


def _cache_not_finite(trace: Trace, slots: Slots | None, states: tuple[StateError, ...]) -> Statement | None:
    """The first place with NaN or infinity in K, V or a state. The tensors are read only if an error suggests one."""
    if not any((errors.error >= HUGE).any() for errors in (slots, *states) if errors):
        return None
    places = {(one.name, one.final): one.where for one in states}
    for site, read in tensors_of(trace).items():
        for side in (side for side, tensor in enumerate(read()) if not tensor.double().isfinite().all()):
            if slots and site.kind == "kv":
                return state("where.cache", layer=site.name, side=slots.sides[side])
            if place := places.get((str(site.name), site.decoded)):
                return place
    return None


def _logits_not_finite(trace: Trace, yardstick: Yardstick) -> Statement | None:
    assert yardstick.oracle.logits is not None
    step = next((at for at, top in enumerate(trace.top or ()) if not all(map(math.isfinite, top.values()))), None)
    if step is None and trace.logits is not None:
        step = logit_metrics.first_not_finite(trace.logits, yardstick.oracle.logits, yardstick.vocab)
    return None if step is None else state("where.logits", step=step)


def _broken(live: Trace, forced: int) -> tuple[Verdict, Statement] | None:
    """The verdict for a fault that needs no floor, such as NaN or a choice that is not greedy; otherwise None."""
    if live.readback and live.readback["exact"] < live.readback["total"]:
        return "drift", state("readback", **live.readback)
    step = logit_metrics.first_not_greedy(live, forced)
    return None if step is None else ("drift", state("not_greedy", step=step))
