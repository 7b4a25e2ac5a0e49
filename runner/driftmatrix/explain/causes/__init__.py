"""Names the cause of a drift, but only once it is confirmed.

Each cause is a file here with `in_cache(span)`, `in_output(case)` or both, which return a `Fit` or None.
Flags in the file say when to try it: `IN_STORAGE` for a fault of stored values, `IN_NAN` for one that can be tried on a
cache that is not finite, `REACHES_THE_END` for one that cannot be confined to a part of the prompt, and `LAST_RESORT`
for one that other faults resemble.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import torch

from driftmatrix.errors import describe
from driftmatrix.explain.case import Case
from driftmatrix.explain.causes.fit import Fit
from driftmatrix.explain.causes.other_floor import with_other_floor
from driftmatrix.explain.causes.plugin import plugin_cause
from driftmatrix.explain.causes.sampling import fitted_temperature
from driftmatrix.explain.causes.span import Span
from driftmatrix.explain.causes.states import starts_in_a_state, state_faults
from driftmatrix.explain.causes.trying import wrong_span
from driftmatrix.judge.choices import OFF
from driftmatrix.judge.judgement import prompt_change
from driftmatrix.judge.onset import onset_in_decoding
from driftmatrix.plan.plugins import plugins
from driftmatrix.secret import scrubbed
from driftmatrix.statement import Statement, state

# Simplest first: where two fit, the earlier is named.
CAUSES = (
    "overflow",
    "missing_slots",
    "dtype_bits",
    "head_order",
    "layer_order",
    "rope_pairing",
    "qk_norm",
    "rope_precision",
    "layout",
    "token_shift",
    "norm_epsilon",
    "scale",
    "positions",  # far into a sequence, a small offset looks like a slight RoPE scaling too
    "rope_theta",
    "kv_quantized",
    "mask",
    "prompt_ids",
    "foreign_block",
    "sampling",
)


@dataclass(frozen=True)
class Diagnosis:
    name: str
    """A cause's name, or `unexplained`."""
    detail: Statement
    also: tuple[str, ...] = ()
    """Other causes that fit."""

    @property
    def parameters(self) -> dict[str, Any]:
        """What was fitted; or for `unexplained`, where the error starts."""
        values = dict(self.detail.values)
        return {**values.pop("fit").values, **values} if "fit" in values else values

    @property
    def stated(self) -> Statement:
        return state("cause", name=self.name, detail=self.detail, also=self.also)

    @property
    def shortfall(self) -> float:
        """How many wrong positions the cause leaves unexplained; infinity without a cause."""
        return math.inf if self.name == "unexplained" else len(self.parameters.get("other_positions", ()))


def of_choices(model_is_right: bool) -> Diagnosis:
    """The cause of sampled tokens that do not fit the declared sampler."""
    if model_is_right:
        return Diagnosis("sampling", state("sampling.declared"))
    return Diagnosis("unexplained", state("choices.unnamed"))


def diagnose(case: Case) -> Diagnosis | None:
    """The drift is proven already, so a search that fails, as for want of memory, costs only its own cause."""
    if change := prompt_change(case.request, case.live):
        return Diagnosis("prompt_ids", change)
    if case.judgement.verdict != "drift" or not case.judgement.yardstick:
        return None
    if case.judgement.reason.kind in OFF:
        return of_choices(case.judgement.model_is_right)
    found = _searched(case)
    with suppress(Exception):  # what the first search found still stands
        if found.shortfall and (other := with_other_floor(case)):
            found = min(found, _searched(other), key=lambda one: one.shortfall)
    return found


def _searched(case: Case) -> Diagnosis:
    search, span, part = _Search(), None, None
    fits: dict[str, Fit] = {}
    with search.guarded():
        fits = state_faults(case)
    with search.guarded():
        span = None if fits or starts_in_a_state(case) else wrong_span(case)
        fits, part = search.in_cache(span) if span else (fits or search.tried("in_output", case), None)
    for name, point in () if fits else plugins("causes").items():
        with search.guarded():
            if fit := plugin_cause(point.load(), case, span):
                fits[name] = fit
    if not fits:
        return Diagnosis("unexplained", _first_sign(case, span, next(iter(search.failures), None)))
    name, fit = next(iter(fits.items()))
    left = {"ratio": fit.left and fit.left.ratio, "other_positions": fit.left.strays if fit.left else ()}
    in_output = bool(span and span.start)
    only = in_output and not part and onset_in_decoding(case.judgement, len(case.request.ids)) == 0
    detail = state("fitted", name=name, fit=fit.found, part=part, in_output=in_output, decoder_only=only, **left)
    return Diagnosis(name, detail, tuple(fits)[1:])


class _Search:
    def __init__(self) -> None:
        self.failures: list[str] = []

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures.append(scrubbed(describe(error)))

    def in_cache(self, span: Span) -> tuple[dict[str, Fit], list[int] | None]:
        """The causes that fit, and the positions where, if they are not the whole span. The strictest reading wins."""
        if not span.finite:
            return self.tried("in_cache", span, _having("IN_NAN")), None  # nothing can be fitted to a NaN
        last_resort = _having("LAST_RESORT")
        exact = [name for name in CAUSES if name not in last_resort]
        # A fault in how values are stored also reaches later layers if attention read the stored values.
        if fits := self.tried("in_cache", span, exact) or self.tried(
            "in_cache", span.given_live, _having("IN_STORAGE")
        ):
            return fits, None
        local = [name for name in exact if name not in _having("REACHES_THE_END")]
        if (part := span.wrong_part()) and (fits := self.tried("in_cache", part, local)):
            return fits, part.positions.tolist()
        forgiving = span.forgiving()
        unguided = [(replace(forgiving, strays=()), exact)] if forgiving.strays else []
        for evidence, names in ((forgiving, exact), *unguided, (span, last_resort), (forgiving, last_resort)):
            if fits := self.tried("in_cache", evidence, names):
                break
        return fits, None

    def tried(self, function: str, evidence: Span | Case, names: Sequence[str] = CAUSES) -> dict[str, Fit]:
        if isinstance(evidence, Span) and not evidence.off:
            return {}
        fits: dict[str, Fit] = {}
        for name in names:
            if hasattr(module := import_module(f"{__name__}.{name}"), function):
                with self.guarded():
                    if fit := getattr(module, function)(evidence):
                        fits[name] = fit
        return fits


def _having(flag: str) -> list[str]:
    return [name for name in CAUSES if getattr(import_module(f"{__name__}.{name}"), flag, False)]


def _first_sign(case: Case, span: Span | None, failure: str | None) -> Statement:
    if wrong := None if span else next((one for one in case.judgement.states if one.off), None):
        return state("unexplained.state", where=wrong.where, failure=failure)
    if not (span and (first := span.slots.first_off())):
        # A wrong model's greedy choices fit a temperature too, so with ids alone this is a hint and no cause.
        heat = fitted_temperature(case) if case.judgement.evidence == ["ids"] else None
        return state(
            "unexplained", where=None, cache="kv" in case.judgement.evidence, temperature=heat, failure=failure
        )
    layer, side, head, position = first
    # An error that goes on into later layers was computed, and a layer's K and V are the first things it computes.
    computed = layer > 0 and (span.off[-1][0] > layer or layer == span.shape.attending[-1])
    dtype = span.live[layer][0].dtype  # an engine or a file can hold another than its cell claims
    stored = str(dtype).removeprefix("torch.") if torch.finfo(dtype).eps > torch.finfo(span.dtype).eps else None
    where = span.slots.slot_place(layer, side, head, span.start + position)
    return state(
        "unexplained", where=where, layer=layer, computed=computed, stored=stored, temperature=None, failure=failure
    )
