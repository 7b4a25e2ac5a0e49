"""Whether the two sides of an RL run take their logprobs after the same settings, and if not, which side is wrong."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

from torch import Tensor

from driftmatrix.judge.sampler_fit import RAW, Fitted, Rows, fit_logprobs
from driftmatrix.plan.names import Side
from driftmatrix.sampler import Sampler
from driftmatrix.statement import Statement, state

_DECIDED = 3.0
"""Nats by which the tokens must be likelier under one side's temperature than under the other's: odds of 20 to 1."""
_OTHER, _APART = 12.0, 1.15
"""The tokens were drawn with other settings if those make them so many nats likelier. Training keeps only some
rollouts, which moves the best temperature a little, so another one must also differ by this factor."""


@dataclass(frozen=True)
class Sides:
    taken_after: dict[Side, Sampler]
    """The settings that each side's logprobs come after."""
    wrong: dict[Side, Statement]
    """Why a side's logprobs, or its tokens, are not those of the distribution that should have been sampled."""
    undecided: Statement | None = None
    """The two differ, and the tokens cannot tell which is right."""
    sampled: Statement | None = None
    """The settings that the tokens fit, if they are not those of the logprobs."""
    shares: dict[Side, float] = field(default_factory=dict)
    """Each side's error, as a share of what BF16 gives."""


def read_sides(values: Mapping[Side, Tensor], floor: float, declared: Sampler | None, oracles: Iterator[Rows]) -> Sides:
    """`oracles` gives the model's logits at these tokens, and then those of other weights that a side may have run."""
    stated = [replace(declared, unmodelled=None), Sampler(declared.temperature)] if declared else []
    fits: dict[Side, Fitted] = {}
    own = drawn_from = next(oracles)
    for rows in chain([own], oracles):
        for side in (side for side in values if side not in fits):
            expected = [*(one.sampler for one in fits.values()), *stated]
            if (found := fit_logprobs(rows, values[side], floor, expected)).is_settled:
                fits[side], drawn_from = found, rows if side == "rollout" or not fits else drawn_from
        if len(fits) == len(values):
            break
    for side in (side for side in values if side not in fits):
        expected = [*(one.sampler for one in fits.values()), *stated]
        fits[side] = fit_logprobs(own, values[side], floor, expected)
    after = {side: fits[side].sampler for side in values}
    shares = {side: one.share for side, one in fits.items()}
    if not all(one.is_settled for one in fits.values()):  # the tokens say little about a sampler of other logits
        return Sides(after, {}, shares=shares)
    return replace(
        (_differing if len(set(after.values())) > 1 else _agreeing)(after, drawn_from, declared), shares=shares
    )


def _differing(after: dict[Side, Sampler], rows: Rows, declared: Sampler | None) -> Sides:
    (first, one), (second, other) = after.items()
    any_cut = one.temperature != other.temperature
    lead = rows.likelihood(one, any_cut)[0] - rows.likelihood(other, any_cut)[0]
    right: Side | None = first if lead > 0 else second
    if any_cut and abs(lead) < _DECIDED:
        as_stated = [side for side, own in after.items() if declared and own.temperature == declared.temperature]
        round_ones = [side for side, own in after.items() if round(own.temperature * 20, 6).is_integer()]
        right = next((sides[0] for sides in (as_stated, round_ones) if len(sides) == 1), None)
    if right is None:
        return Sides(
            after, {}, state("sides.undecided", rollout=said(after["rollout"]), trainer=said(after["trainer"]))
        )
    wrong = second if right == first else first
    return Sides(after, {wrong: state("sides.differ", side=wrong, own=said(after[wrong]), right=said(after[right]))})


def _agreeing(after: dict[Side, Sampler], rows: Rows, declared: Sampler | None) -> Sides:
    own, (best, likeliest) = next(iter(after.values())), rows.likeliest()
    if declared and "rollout" in after:
        factor = likeliest.temperature / declared.temperature
        if best - rows.likelihood(declared, True)[0] > _OTHER and max(factor, 1 / factor) > _APART:
            found = state("sides.declared", declared=declared.temperature, temperature=likeliest.temperature)
            return Sides(after, {"rollout": found})
    is_other = best - rows.likelihood(own)[0] > _OTHER
    return Sides(after, {}, sampled=state("note.sampled", tokens=said(likeliest)) if is_other else None)


def said(sampler: Sampler) -> Statement:
    return state(
        "sampler", temperature=sampler.temperature, top_k=sampler.top_k, top_p=sampler.top_p, raw=sampler == RAW
    )
