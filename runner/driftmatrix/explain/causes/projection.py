"""Names a fault of computation from logits or logprobs alone, even one that stays under the verdict's bounds.

Each fault is put into the oracle, and live's error is projected on the change that this makes. Rounding is unrelated to
that change, so taking the change away leaves more error than before. If live has the fault, it leaves much less.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, islice

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.causes import Diagnosis
from driftmatrix.explain.causes.fit import differs, fitted, minimise
from driftmatrix.explain.causes.model_faults import (
    Fitted,
    ModelFault,
    gross_faults,
    slight_faults,
    switch_faults,
    window,
)
from driftmatrix.explain.causes.other_floor import other_rounding
from driftmatrix.explain.causes.trying import wrong_span
from driftmatrix.judge.bounds import BOUNDS, ENOUGH, PROJECTION
from driftmatrix.judge.judgement import has_heads, step_errors
from driftmatrix.judge.logits import counted_columns
from driftmatrix.judge.onset import onset_in_decoding
from driftmatrix.kv.cache import mapped
from driftmatrix.models.alteration import Altered
from driftmatrix.models.model import Model
from driftmatrix.reference.scoring import run_pass
from driftmatrix.statement import state
from driftmatrix.trace import Trace

_STEPS = 32
"""Output tokens that are used. More would cost more, and add little."""
_LEADING = 20
"""Where live shows all logits, only this many of the oracle's best tokens are used at each step."""
_WITNESSES = 2
"""Other requests on which a fault under the bounds must show too."""


@dataclass(frozen=True)
class Projection:
    case: Case

    @cached_property
    def live(self) -> Trace:
        return self.case.live.head(_STEPS)

    @cached_property
    def _listed(self) -> list[tuple[int, Tensor, Tensor]]:
        """Each step that has evidence, the ids that live shows there, and its values for them."""
        oracle, live = self._healthy(self.case.yardstick.oracle), self.live
        if live.logits is not None:
            best = oracle[:, : self.case.yardstick.vocab].topk(min(_LEADING, oracle.shape[1])).indices
            return [(step, ids, live.logits[step, ids].double()) for step, ids in enumerate(best)]
        processing = self.case.yardstick.processing
        raw = processing.undone(live.top or (), oracle) if processing else live.top or ()
        kept = (
            {token: value for token, value in top.items() if counted[token]}
            for top, counted in zip(raw, counted_columns(oracle), strict=False)
        )
        return [
            (step, torch.tensor(list(top)), torch.tensor(list(top.values()), dtype=torch.float64))
            for step, top in enumerate(kept)
            if top
        ]

    def _healthy(self, trace: Trace) -> Tensor:
        assert trace.logits is not None
        return trace.logits[:_STEPS]

    def _errors(self, logits: Tensor) -> list[Tensor]:
        errors = [values - logits[step].double().log_softmax(-1)[ids] for step, ids, values in self._listed]
        return [error - error.mean() if len(error) > 2 else error for error in errors]

    @cached_property
    def _weights(self) -> list[Tensor]:
        """A weight for each step.

        A few sensitive steps hold most of any error, so none may count more than the median step.
        """
        sizes = torch.stack([error.norm() for error in self._errors(self._healthy(self.case.yardstick.oracle))])
        return list(1 / sizes.clamp(min=max(float(sizes.median()), float(sizes.max()) / 100, 1e-12)))

    def residual(self, fault: ModelFault | None) -> Tensor:
        """Live's error against the oracle with this fault in it."""
        oracle = self.case.yardstick.oracle
        logits = self.logits(fault, self.case.models[0], oracle) if fault else self._healthy(oracle)
        weighed = torch.cat([error * weight for error, weight in zip(self._errors(logits), self._weights, strict=True)])
        return weighed.nan_to_num(1e6, 1e6, -1e6)

    @cached_property
    def before(self) -> Tensor:
        return self.residual(None)

    def fall(self, fault: ModelFault) -> float:
        """How many times smaller live's error is with the fault."""
        try:
            return float(self.before.norm() / self.residual(fault).norm().clamp(min=1e-12))
        except IndexError:  # a position past the end of a learned table
            return 0.0

    def logits(self, fault: ModelFault, model: Model, healthy: Trace) -> Tensor:
        altered, fed = Altered(model, fault.alteration), (self.live.tokens or ())[:-1]
        scratch, stored = self.case.reference.scratch, fault.alteration.stored
        if not fault.decoder_only:
            return run_pass(altered, (*self.case.request.ids, *fed), keep=len(fed) + 1, scratch=scratch)[0]
        assert healthy.kv
        earlier = (
            mapped(healthy.kv, lambda _layer, _side, values: stored(values) if len(values) else values)
            if stored
            else healthy.kv
        )
        later = [run_pass(altered, fed, earlier, len(fed), scratch)[0]] if fed else []
        return torch.cat([self._healthy(healthy)[:1], *later])

    def left(self, fault: ModelFault, fall: float) -> float | None:
        """Live's error over the floor, both measured in a model with the fault, if that is within the bounds.

        A fault that explains nearly all of a drift may also be confirmed against another stock rounding.
        """
        case, yardstick = self.case, self.case.yardstick
        oracle, roundings = self.logits(fault, case.models[0], yardstick.oracle), [yardstick.rounding]
        if case.judgement.verdict == "drift" and fall > PROJECTION.decisive and (other := other_rounding(case)):
            roundings.append(other)
        for rounding in roundings:
            floor = self.logits(fault, case.reference.floor_model(rounding), yardstick.floor)
            steps = step_errors(self.live, yardstick.with_logits(oracle, floor))
            if steps and all(ratio.within for ratio in steps.ratios()):
                return steps.ratios()[0].ratio
        return None

    def spares_the_prefill(self, fault: ModelFault, fall: float) -> bool:
        """Whether the same fault in the prefill too fits clearly worse, or is no change to the prefill at all."""
        everywhere = replace(fault, decoder_only=False)
        first = self.logits(everywhere, self.case.models[0], self.case.yardstick.oracle)[0]
        untouched = torch.allclose(first, self._healthy(self.case.yardstick.oracle)[0], atol=1e-4)
        return untouched or PROJECTION.again * self.fall(everywhere) <= fall

    def faults(self, gross: bool) -> Iterator[ModelFault]:
        """The faults to try, each with its number fitted.

        If the prompt's cache is seen to be right, only the decoder's.
        """
        case, prompt = self.case, len(self.case.request.ids)
        prefill_is_right = case.judgement.slots and onset_in_decoding(case.judgement, prompt) is not None
        # A pass from the prompt's cache keeps keys that such a model must compute again.
        recomputes = case.reference.weights.shape.recomputes(prompt, len(self.live.tokens or ()))
        yield from switch_faults(case)
        for fault in chain(slight_faults(case), gross_faults(case) if gross else ()):
            if recomputes if isinstance(fault, ModelFault) and fault.decoder_only else prefill_is_right:
                continue
            if isinstance(fault, ModelFault):
                yield fault
            elif value := self._fitted(fault, gross):
                yield fault.fault(value)
        if gross:
            yield self._window()

    def _fitted(self, family: Fitted, gross: bool) -> float | None:
        def residual(value: float) -> Tensor:
            return self.before if value == setting.own else self.residual(family.fault(value))

        setting = family.setting if gross else replace(family.setting, starts=family.setting.starts[:1])
        value = fitted(residual, setting, float(self.before.norm()))
        return value if value and differs(value, setting.own or 0, family.least_change) else None

    def _window(self) -> ModelFault:
        """A window shows once the first token has left it. If that was before the output, its size is sought."""
        prompt, cost = len(self.case.request.ids), cache(lambda size: -self.fall(window(size)))
        steps = self.case.judgement.steps
        assert steps
        beyond = steps.error > BOUNDS["position"] * steps.floor.max()
        off = [step for step, over in zip(steps.index, beyond, strict=True) if over]
        if off and off[0]:
            return window(min((size for size in range(prompt + off[0] - 3, prompt + off[0]) if size > 0), key=cost))
        best = min((2**power for power in range(1, prompt.bit_length() + 1)), key=cost)
        if cost(best) < -1.1:
            near = round(minimise(lambda size: cost(round(size)), max(1, best / 2), min(2 * best, prompt), 8))
            best = min({best - 1, best, best + 1, *range(max(1, near - 2), near + 3)}, key=cost)
        return window(best)


def worth_projecting(case: Case) -> bool:
    steps, verdict = case.judgement.steps, case.judgement.verdict
    cache_tells = has_heads(case.live.decoded_kv) or (case.judgement.slots and (verdict != "drift" or wrong_span(case)))
    if cache_tells or steps is None or not case.judgement.by_size or not steps.error.isfinite().all():
        return False
    if verdict == "drift":
        return not all(ratio.within for ratio in steps.ratios())
    least = PROJECTION.streamed_from_ratio if case.reference.cannot_decode else PROJECTION.from_ratio
    return len(steps.index) >= ENOUGH and steps.ratios()[0].ratio > least


def project(case: Case, others: Iterable[Case]) -> Diagnosis | None:
    """The fault that explains most of live's error, if it is confirmed. `others` are the cell's other requests."""
    drifts, projection = case.judgement.verdict == "drift", Projection(case)
    falls: list[tuple[float, ModelFault]] = []
    left = cache(projection.left)
    with case.reference.weights.staying_wide():
        for fault in projection.faults(gross=drifts):
            falls.append((projection.fall(fault), fault))
            if falls[-1][0] > PROJECTION.decisive and left(fault, falls[-1][0]) is not None:
                break
    falls = sorted((pair for pair in falls if pair[0] >= PROJECTION.fall), key=lambda pair: -pair[0])
    for fall, fault in falls[:3]:
        if (ratio := left(fault, fall)) is not None and (drifts or _shows_again(fault, others)):
            only = fault.decoder_only and projection.spares_the_prefill(fault, fall)
            said = {"ratio": ratio, "other_positions": (), "part": None, "in_output": only, "decoder_only": only}
            detail = state("fitted", name=fault.cause, fit=fault.found, **said, fall=fall)
            rivals = (other.cause for size, other in falls if size > fall / 1.1 and other.cause != fault.cause)
            return Diagnosis(fault.cause, detail, tuple(dict.fromkeys(rivals)))
    return None


def _shows_again(fault: ModelFault, others: Iterable[Case]) -> bool:
    """The request was chosen as the worst, and the fault fitted to it, so others are the fairer test."""
    usable = (Projection(other) for other in others if other.judgement.steps and other.judgement.by_size)
    witnesses = list(islice(usable, _WITNESSES))
    before = sum(float(one.before.square().sum()) for one in witnesses)
    return sum(float(one.residual(fault).square().sum()) for one in witnesses) * PROJECTION.again**2 <= before
