"""One request with all that is known of it: what a probe or a cause is handed."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from driftmatrix.errors import RouteError
from driftmatrix.explain.facts import Control
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.divergence import diverge
from driftmatrix.judge.judgement import Judgement, Yardstick
from driftmatrix.judge.logits import steps_apart
from driftmatrix.judge.ratio import Ratio
from driftmatrix.judge.slots import slot_errors
from driftmatrix.judge.states import state_errors, state_ratios
from driftmatrix.judge.tokens import first_difference
from driftmatrix.kv.cache import KV, same_bits, same_kv, states_of
from driftmatrix.models.model import Model
from driftmatrix.models.settings import Settings
from driftmatrix.models.sites import Layout, layout_of
from driftmatrix.models.tapping import checked_layout
from driftmatrix.plan.cell import Cell
from driftmatrix.records.types import Divergence
from driftmatrix.reference.judging import judge_against
from driftmatrix.reference.reference import ModelReference
from driftmatrix.routes.abilities import Resumes
from driftmatrix.routes.route import Ability, Route
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Prefilled, Request, Trace
from driftmatrix.trace.sites import same_answer, same_trace
from driftmatrix.verdict import Verdict


class DoesNotApplyError(Exception):
    """Raised by a probe that has nothing to test on this request or route."""

    def __init__(self, reason: Statement) -> None:
        self.reason = reason


@dataclass(frozen=True)
class Case:
    route: Route
    reference: ModelReference
    request: Request
    requests: Sequence[Request]
    """All requests of the cell in order, this one among them."""
    live: Trace
    judgement: Judgement
    expected: Trace
    """The reference's own decoding."""
    reruns: dict[str, dict[Request, Trace]]
    """The traces of whole reruns by their name. All cases of a cell share them."""

    @property
    def cell(self) -> Cell:
        return self.route.cell

    @property
    def yardstick(self) -> Yardstick:
        assert self.judgement.yardstick, "text alone has none"
        return self.judgement.yardstick

    @property
    def models(self) -> tuple[Model, Model]:
        """The oracle, and the model that set the floor."""
        yardstick = self.judgement.yardstick
        return self.reference.oracle_model(), self.reference.floor_model(yardstick.rounding if yardstick else None)

    @property
    def difference(self) -> int | None:
        if self.live.tokens is None or self.expected.tokens is None:
            return None
        return first_difference(self.live.tokens, self.expected.tokens)

    @property
    def recomputes(self) -> bool:
        """Whether the output crosses the length at which the model computes its whole cache again."""
        return self.reference.shape.recomputes(len(self.request.ids), len(self.live.tokens or ()))

    @property
    def layout(self) -> Layout:
        """The model's modules and the tensors between them. Raises NoLayoutError."""
        return self.route.session.once("layout", lambda: layout_of(self.reference.oracle_model()))

    @property
    def layered(self) -> Layout:
        """The same, for running one layer at a time. Raises NoLayoutError if the model does not allow that."""
        return self.route.session.once("layered", lambda: checked_layout(self.reference.oracle_model(), self.layout))

    @property
    def settings(self) -> Settings:
        return self.route.session.once("settings", lambda: Settings(self.reference.floor_model()))

    @cached_property
    def divergence(self) -> Divergence | None:
        if self.difference is None:
            return None
        ends, piece = self.reference.tokenizer.eos_ids, self.reference.piece
        return diverge(self.live, self.expected, self.yardstick, self.cell.precision, ends, piece)

    @property
    def short(self) -> Request:
        """The request as far as the first difference: past it, the two sides have other prefixes."""
        return self.request if self.difference is None else replace(self.request, output=self.difference + 1)

    @property
    def produced(self) -> Prefilled:
        if self.live.produced is None:
            raise DoesNotApplyError(self.cannot("cache"))
        return self.live.produced

    def cannot(self, lack: str) -> Statement:
        return state("cannot", route=self.route.label, ability=lack)

    def needs(self, ability: type[Ability]) -> Ability:
        """The route as one with this ability, without which the probe does not apply."""
        if (able := self.route.offers(ability)) is None:
            raise DoesNotApplyError(self.cannot(ability.__name__))
        return able

    @property
    def rerunning(self) -> Route:
        """The route, for a probe that applies only if live can be run again."""
        if not self.route.reruns:
            raise DoesNotApplyError(self.cannot("rerun"))
        return self.route

    def applies(self, key: str) -> bool:
        return key not in self.route.not_applied

    def together(self, name: str, serve: Callable[[], Iterable[tuple[Request, Trace]]]) -> Trace:
        """This request's part in a rerun of the whole cell, which is done once for all of its requests."""
        if name not in self.reruns:
            self.reruns[name] = dict(serve())
        return self._answered(self.reruns[name])

    def alone(self, route: Route) -> Trace:
        """Runs this request on `route` with no others beside it."""
        return self._answered(dict(route.serve([self.request])))

    def resumed(self, route: Resumes, cache: Prefilled) -> Trace:
        """As `alone`, from this cache."""
        return self._answered(dict(route.resume([self.request], [cache])))

    def _answered(self, traces: Mapping[Request, Trace]) -> Trace:
        if self.request not in traces:
            raise RouteError(f"Live gave no answer to {self.request.name}.")
        return traces[self.request]

    def apart(self, a: KV, b: KV) -> list[Ratio]:
        """The difference between two caches of the prompt, against the floor: by head, by slot, and in any states."""
        oracle, floor, dtype = self.yardstick.oracle.kv, self.yardstick.floor.kv, self.yardstick.numerics.compute
        assert oracle and floor
        slots = replace(slot_errors(a, oracle, floor, dtype), error=slot_errors(a, b, b, dtype).error)
        between = {one.name: one.error for one in state_errors(states_of(a), states_of(b), states_of(b), dtype)}
        own = state_errors(states_of(a), states_of(oracle), states_of(floor), dtype)
        states = tuple(replace(one, error=between[one.name]) for one in own if one.name in between)
        return [*slots.ratios(), *state_ratios(states)]

    def far_from(self, other: Trace, verdict: Verdict) -> bool:
        """Whether another run of live differs from this one by more than two roundings could."""
        ours = self.judgement
        if (ours.verdict == "drift") != (verdict == "drift"):
            return True
        if self.live.kv and other.kv and any(ratio.beyond for ratio in self.apart(self.live.kv, other.kv)):
            return True
        return bool(ours.steps and steps_apart(self.live, other) > BOUNDS["position"] * ours.steps.floor.max())

    def replayed(self, prefilled: Prefilled, label: Statement | None = None) -> Control:
        """The reference's decoder on another cache."""
        assert self.expected.produced
        if same_prefill(prefilled, self.expected.produced):
            trace = self.expected.head(self.short.output)
        else:
            trace = self.reference.stepwise().decode(self.short, prefilled)
        return replace(self.tried(trace, self.expected, self.short), label=label)

    def tried(self, trace: Trace, origin: Trace, request: Request | None = None) -> Control:
        """`origin` is the trace that the control was changed from. `request` is what it answers, if not the whole."""
        request = request or self.request
        again = request == self.request and same_answer(trace, self.live) and trace.cold == self.live.cold
        verdict = (self.judgement if again else judge_against(self.reference, request, trace)).verdict
        start, live, expected = (one.head(self.short.output) for one in (trace, self.live, self.expected))
        as_live, as_expected = (_output(start, side) == _output(side, start) for side in (live, expected))
        gives: Literal["live", "reference", "both", "neither"]
        gives = ("both" if as_expected else "live") if as_live else ("reference" if as_expected else "neither")
        cache = bool(trace.produced and live.produced and same_kv(trace.produced.kv, live.produced.kv))
        changed = not same_trace(trace, origin.head(request.output))
        own = self.reference.expected(request, trace) if self.reference.large and not again else self.expected
        differs = first_difference(trace.tokens, own.head(len(trace.tokens)).tokens or ()) if trace.tokens else None
        return Control(changed, gives, verdict, cache, same_trace(start, live), differs)


def _output(trace: Trace, other: Trace) -> object:
    """The output of `trace` in the form that can be compared with `other`: tokens if both have them, or else text."""
    return trace.text if trace.tokens is None or other.tokens is None else trace.tokens


def same_prefill(a: Prefilled, b: Prefilled) -> bool:
    return same_kv(a.kv, b.kv) and (a.logits is None or b.logits is None or same_bits(a.logits, b.logits))


def shape_of(width: int | None, tokens: int) -> Statement:
    """The pieces in which a prompt of this length is prefilled."""
    return state("shape", width=width if width and width < tokens else None)
