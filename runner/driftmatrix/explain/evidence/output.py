"""Live's logits or logprobs, as evidence."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from statistics import median_low

import torch
from torch import Tensor

from driftmatrix.errors import UnrunnableError
from driftmatrix.explain.case import Case
from driftmatrix.explain.evidence.other_floor import other_rounding
from driftmatrix.explain.evidence.passes import for_each_change
from driftmatrix.explain.hypothesis import Remainder, fall_of, resembles
from driftmatrix.judge.bounds import IMPROVEMENT, PROJECTION
from driftmatrix.judge.judgement import step_errors
from driftmatrix.judge.logits import Steps, counted_columns
from driftmatrix.judge.logprobs import Processing
from driftmatrix.judge.onset import onset_in_decoding
from driftmatrix.kv.cache import mapped, states_of, with_states
from driftmatrix.models.change import Change, Changed
from driftmatrix.models.model import Model
from driftmatrix.plan.names import Rounding
from driftmatrix.reference.scoring import prefill, run_pass, score
from driftmatrix.trace import Prefilled, Trace

_STEPS = 32
"""Output tokens that a projection uses, unless the error sets in later. More would cost more, and add little."""
_VALUES = 96
"""Where live shows few logprobs a token, a projection goes on until it has so many."""
_LEADING = 20
"""Where live shows all logits, a residual has this many of the oracle's best tokens at each step."""
_ANY_FALL = 1e-9
FAR = 1e6
"""Each value of the residual of a change that the model cannot compute with."""


@dataclass(frozen=True)
class Output:
    """The error of each value that live shows, with its sign."""

    case: Case
    _residuals: dict[Change, Tensor] = field(default_factory=dict)
    _latest: list[tuple[Change, int, Tensor]] = field(default_factory=list)
    """The last pass of the oracle, which a hypothesis that fits will ask for again."""

    def accepts(self, change: Change) -> bool:
        case, steps = self.case, self.case.judgement.steps
        if steps is None or change.cache or change.ids or (change.pads and not case.request.given):
            return False
        if change.undone_output:
            return not all(ratio.within for ratio in steps.ratios())
        if case.recomputes:  # a pass from the prompt's cache keeps the keys that such a model must compute again
            return not (
                change.prefill_only
                or change.prefix
                or (change.decoder_only and replace(change, decoder_only=False).computes)
            )
        prefill_is_right = case.judgement.slots and onset_in_decoding(case.judgement, len(case.request.ids)) is not None
        return not (prefill_is_right and change.computes and not (change.decoder_only or change.visible))

    @cached_property
    def error(self) -> Tensor:
        return self.weighed(self._healthy)

    def residual(self, change: Change) -> Tensor:
        self.look_ahead([change])
        return self._residuals[change]

    def look_ahead(self, changes: Iterable[Change]) -> None:
        """Computes these residuals, in one read of the weights where that is what a pass costs."""

        def compute(change: Change, model: Model) -> Tensor:
            logits = self._logits(change, model, self.case.yardstick.oracle, self.count)
            self._latest[:] = [(change, self.count, logits)]
            return self.weighed(logits)

        missing = [change for change in dict.fromkeys(changes) if change not in self._residuals]
        for change, residual in zip(missing, for_each_change(self.case, missing, compute), strict=True):
            self._residuals[change] = torch.full_like(self.error, FAR) if residual is None else residual

    def least_fall(self, change: Change) -> float:
        return 0 if change.undone_output else IMPROVEMENT**2

    def remainder(self, change: Change) -> Remainder | None:
        return self.left_within_bounds(change)

    def left_within_bounds(self, change: Change) -> Remainder | None:
        case, count = self.case, len(self.case.live.tokens or ())
        oracle = self.oracle_logits(change, count)
        for rounding in self._roundings(change):
            floor = self._logits(change, case.reference.floor_model(rounding), case.yardstick.floor, count)
            steps = self._steps(change, oracle, floor)
            if steps and all(ratio.within for ratio in steps.ratios()):
                return Remainder(steps.ratios()[0].ratio)
        return None

    def oracle_logits(self, change: Change, count: int) -> Tensor:
        for known, steps, logits in self._latest:
            if known == change and (steps == count or len(logits) == count < steps):
                return logits
        return self._logits(change, self.case.models[0], self.case.yardstick.oracle, count)

    def _roundings(self, change: Change) -> list[Rounding | None]:
        return [self.case.yardstick.rounding]

    def _steps(self, change: Change, oracle: Tensor, floor: Tensor) -> Steps | None:
        live, undone, before = self.case.live, change.undone_output, self.case.judgement.steps
        live = replace(live, logits=undone.logits, top=undone.top) if undone else live
        steps = step_errors(live, self.case.yardstick.with_logits(oracle, floor))
        return steps if steps and before and steps.index == before.index else None  # no step may go unjudged

    @property
    def count(self) -> int:
        """How many steps a residual covers."""
        return len(self.case.live.tokens or ())

    @cached_property
    def _healthy(self) -> Tensor:
        return self.oracle_logits(Change(), self.count)

    def _columns(self, live: Tensor, oracle: Tensor) -> Tensor:
        """Which of one step's logits a residual has: the best, and those that are furthest off, as under a penalty."""
        apart = ((live - oracle).abs() * counted_columns(oracle)).nan_to_num(0, 0, 0)
        ids: Tensor = torch.cat([_leading(oracle), _leading(apart)]).unique()
        return ids

    @cached_property
    def _listed(self) -> list[tuple[int, Tensor, Tensor]]:
        """Each step that has evidence, the ids that count there, and live's values for them."""
        oracle, live, vocab = self._healthy, self.case.live.head(self.count), self.case.yardstick.vocab
        if live.logits is not None:
            columns = map(self._columns, live.logits[:, :vocab], oracle[:, :vocab])
            return [(step, ids, live.logits[step, ids].double()) for step, ids in enumerate(columns)]
        kept = (
            {token: value for token, value in top.items() if counted[token]}
            for top, counted in zip(live.top or (), counted_columns(oracle), strict=False)
        )
        return [
            (step, torch.tensor(list(top)), torch.tensor(list(top.values()), dtype=torch.float64))
            for step, top in enumerate(kept)
            if top
        ]

    @property
    def steps(self) -> Tensor:
        """The step of each value in `error`."""
        return torch.cat([torch.full_like(ids, step) for step, ids, _ in self._listed])

    def _errors(self, logits: Tensor, first: int = 0, centred: bool = True) -> dict[int, Tensor]:
        """By step, for `logits` that begin at the step `first`."""
        listed = [one for one in self._listed if first <= one[0] < first + len(logits)]
        processing = (self.case.yardstick.processing if self.case.live.logits is None else None) or Processing.RAW
        errors = {step: processing.error(logits[step - first], ids, values) for step, ids, values in listed}
        return {step: error - error.mean() if centred and len(error) > 2 else error for step, error in errors.items()}

    def weighed(self, logits: Tensor, first: int = 0, centred: bool = True) -> Tensor:
        """Live's error against these logits, at their steps. Unless `centred`, it has each step's common offset."""
        errors = (error * self.weight(step) for step, error in self._errors(logits, first, centred).items())
        return torch.cat([*errors]).nan_to_num(FAR, FAR, -FAR)

    def weight(self, step: int) -> float:
        return 1.0

    def _logits(self, change: Change, model: Model, healthy: Trace, count: int) -> Tensor:
        """The first `count` steps of `model` with the change. `healthy` is its pass without."""
        ids, tokens, scratch = self.case.request.ids, (self.case.live.tokens or ())[:count], self.case.reference.scratch
        logits, kv, stored = healthy.logits, healthy.kv, change.stored
        assert logits is not None
        if change.states and kv:
            start = Prefilled(with_states(kv, {**states_of(kv), **change.states(model)}), logits[0])
            logits = score(model, ids, start, tokens).logits
            assert logits is not None
        elif change.decoder_only and kv and tokens[1:]:
            kv = mapped(kv, lambda _layer, _side, own: stored(own) if own.numel() else own) if stored else kv
            later = run_pass(Changed(model, change), tokens[:-1], kv, len(tokens) - 1, scratch)[0]
            logits = torch.cat([logits[:1], later])
        elif change.prefill_only:
            prefilled = prefill(Changed(model, change), ids, scratch)
            if kv and [key.shape for key, _ in prefilled.kv] != [key.shape for key, _ in kv]:
                raise UnrunnableError  # the decoder could not go on from that cache
            logits = score(model, ids, prefilled, tokens, scratch).logits
            assert logits is not None
        elif change.prefix:
            if cached := change.prefix(len(ids)):
                start = prefill(Changed(model, change), ids[:cached], scratch)
                logits = run_pass(model, (*ids[cached:], *tokens[:-1]), start.kv, len(tokens), scratch)[0]
        elif change.computes and not change.decoder_only:
            fed = (*change.pads, *ids, *tokens[:-1])
            logits = run_pass(Changed(model, change), fed, keep=len(tokens), scratch=scratch)[0]
        return change.logits(logits.to(self.case.models[0].dtype)) if change.logits else logits[:count]


@dataclass(frozen=True)
class Projection(Output):
    """The first steps, each with about the same weight, which shows a fault of computation even under the bounds.

    Rounding is unrelated to the change that a fault makes, so taking that change away leaves more error than before. If
    live has the fault, it leaves much less.
    """

    _parts: dict[tuple[range, bool], Tensor] = field(default_factory=dict)

    def least_fall(self, change: Change) -> float:
        return _ANY_FALL if self._resembles(change) else PROJECTION.fall

    def remainder(self, change: Change) -> Remainder | None:
        """Where live cannot meet a grid exactly, what is left is held against the grid's own error."""
        case, count = self.case, len(self.case.live.tokens or ())
        if fall_of(change, self) >= PROJECTION.fall and (left := self.left_within_bounds(change)):
            return left
        if self._resembles(change):
            oracle = self.oracle_logits(Change(), count)
            floor = self._logits(change, case.reference.floor_model(), case.yardstick.floor, count)
        elif lenient := case.reference.without_found_grid():
            oracle = self.oracle_logits(change, count)
            floor = self._logits(change, lenient.oracle_model(), case.yardstick.oracle, count)
        else:
            return None
        steps = self._steps(change, oracle, floor)
        return Remainder(steps.ratios()[0].ratio) if steps and all(ratio.within for ratio in steps.ratios()) else None

    def _resembles(self, change: Change) -> bool:
        drifts = change.rounds and self.case.judgement.verdict == "drift"
        return drifts and resembles(change, self)

    @cached_property
    def floor_error(self) -> Tensor:
        """What `error` would be if live were the floor."""
        floor = self.case.yardstick.floor.logits
        assert floor is not None
        return self.effect_of(floor[: self.count])

    def effect_of(self, logits: Tensor) -> Tensor:
        """What it would add to `error` if the oracle's logits `[steps, vocab]` were these."""
        return self.error - self.weighed(logits)

    @property
    def share(self) -> float:
        """Live's error at a typical step, as a share of the spread of the oracle's logits."""
        spreads = (row[counted_columns(row, self.case.yardstick.vocab)].std() for row in self._healthy)
        assert self.case.judgement.steps
        return float(self.case.judgement.steps.error.median() / torch.stack(list(spreads)).median())

    def healthy_error(self, steps: range, centred: bool) -> Tensor:
        if (steps, centred) not in self._parts:
            self._parts[steps, centred] = self.weighed(self._healthy[steps.start : steps.stop], steps.start, centred)
        return self._parts[steps, centred]

    @cached_property
    def _flatness(self) -> dict[int, Tensor]:
        """At each step with enough values, the unit vector along the oracle's logprobs."""
        own = self._errors(self._healthy)
        oracle = {step: values - values.mean() - own[step] for step, _, values in self._listed if len(values) > 3}
        return {step: torch.nn.functional.normalize(one, dim=0) for step, one in oracle.items()}

    def apart_from_flatness(self, error: Tensor, steps: range) -> Tensor:
        """`error`, which covers these steps, without its share along the logprobs themselves at each of them.

        Any damage makes live surer of other tokens than the oracle, so that share says nothing of where the damage is.
        """
        sizes = {step: len(ids) for step, ids, _ in self._listed if step in steps}
        parts = zip(map(self._flatness.get, sizes), error.split([*sizes.values()]), strict=True)
        return torch.cat([part if unit is None else part - part.mean() - unit * (part @ unit) for unit, part in parts])

    def spares_the_prefill(self, change: Change) -> bool:
        """Whether the same fault in the prefill too fits clearly worse, or is no change to the prefill at all."""
        everywhere = replace(change, decoder_only=False)
        untouched = torch.allclose(self.oracle_logits(everywhere, 1)[0], self._healthy[0], atol=1e-4)
        return untouched or PROJECTION.again * fall_of(everywhere, self) <= fall_of(change, self)

    def _roundings(self, change: Change) -> list[Rounding | None]:
        """A fault that explains nearly all of a drift may also be confirmed against another stock rounding."""
        clear = self.case.judgement.verdict == "drift" and fall_of(change, self) > PROJECTION.decisive
        return [*super()._roundings(change), *filter(None, [other_rounding(self.case) if clear else None])]

    @property
    def count(self) -> int:
        steps = self.case.judgement.steps
        late = steps.index[int(steps.over.int().argmax())] if steps and steps.over.any() else 0
        listed = list(accumulate(map(len, self.case.live.top or ()))) if self.case.live.logits is None else []
        return max(_STEPS, late + _STEPS // 2, bisect_left(listed, min([_VALUES, *listed[-1:]])) + 1)

    def _columns(self, live: Tensor, oracle: Tensor) -> Tensor:
        return _leading(oracle)

    @cached_property
    def sizes(self) -> dict[int, float]:
        """The size of the error at each step, before it is weighed."""
        return {step: float(error.norm()) for step, error in self._errors(self._healthy).items()}

    @cached_property
    def _typical(self) -> float:
        return max(median_low(self.sizes.values()), max(self.sizes.values()) / 100, 1e-12)

    def weight(self, step: int) -> float:
        """A few sensitive steps hold most of any error, so no step may count more than the median step."""
        return 1 / max(self.sizes[step], self._typical)


def _leading(values: Tensor) -> Tensor:
    return values.topk(min(_LEADING, len(values))).indices
