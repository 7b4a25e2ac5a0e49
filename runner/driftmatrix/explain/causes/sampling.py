"""An inherited penalty or temperature: the raw logits are right, and the choice or the logprobs are not."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.clues import Clues
from driftmatrix.explain.fitting import Setting, minimise
from driftmatrix.explain.hypothesis import Family, Hypothesis
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.logits import choice_ratio, first_not_greedy, leading_floor
from driftmatrix.models.change import Change
from driftmatrix.statement import Statement, state

_Process = Callable[[Tensor, float], Tensor]
"""Raw logits `[steps, vocab]` and a strength, to the logits that were chosen from."""


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    case = clues.case
    live, steps = case.live, case.judgement.steps
    if clues.span or not case.judgement.ratios or not live.tokens:
        return
    if steps and not all(ratio.within for ratio in steps.ratios()):
        yield from _in_logprobs(clues)
    elif not case.request.sampler and (found := _in_choices(case)):
        yield Hypothesis("sampling", found, None)


def _in_choices(case: Case) -> Statement | None:
    skipped = first_not_greedy(case.live)
    if penalty := _penalty(case, proven=skipped is not None):
        return penalty
    # With logprobs at the floor the model is right, so what is left is the choice.
    if case.judgement.steps and (heat := fitted_temperature(case)):
        return state("sampling.temperature", temperature=heat)
    return None if skipped is None else state("sampling.unknown", step=skipped)


def fitted_temperature(case: Case) -> float | None:
    """The temperature at which output that claims to be greedy is likeliest, if it looks sampled at all.

    It must pass over two different best tokens, which a banned token would not make it do.
    """
    tokens, oracle, floor = case.live.tokens or (), case.yardstick.oracle.logits, case.yardstick.floor.logits
    assert oracle is not None and floor is not None
    chosen = oracle[range(len(tokens)), list(tokens)]
    behind = oracle.amax(-1) - chosen > BOUNDS["choice"] * leading_floor(oracle, floor, case.yardstick.numerics.head)
    if case.request.sampler or len(oracle.argmax(-1)[behind].unique()) < 2:
        return None
    heat = minimise(lambda heat: float(((oracle / heat).logsumexp(-1) - chosen / heat).sum()), 0.02, 4, 20)
    return float(f"{heat:.2g}") if heat <= 2 else None


def _penalties(case: Case) -> dict[str, _Process]:
    tokens, logits = case.live.tokens or (), case.yardstick.oracle.logits
    assert logits is not None
    counts = torch.zeros(logits.shape, dtype=torch.int16)
    for step, token in enumerate(tokens[:-1]):
        counts[step + 1 :, token] += 1
    anywhere = counts > 0
    anywhere[:, list(case.request.ids)] = True

    def repetition(seen: Tensor) -> _Process:
        return lambda raw, extra: torch.where(seen, torch.where(raw > 0, raw / (1 + extra), raw * (1 + extra)), raw)

    return {
        "repetition": repetition(anywhere),
        "output_repetition": repetition(counts > 0),
        "presence": lambda raw, size: raw - size * (counts > 0),
        "frequency": lambda raw, size: raw - size * counts,
    }


def _as_set(name: str, strength: float) -> float:
    """The value that a user would have set: a repetition penalty counts from 1."""
    return float(f"{strength + (name in ('repetition', 'output_repetition')):.4g}")


def _penalty(case: Case, proven: bool) -> Statement | None:
    """Fits a penalty to live's choices, which only bracket it.

    Without logits to prove it, it must explain at least two.
    """
    tokens, oracle, floor = case.live.tokens or (), case.yardstick.oracle.logits, case.yardstick.floor.logits
    assert oracle is not None and floor is not None
    before = choice_ratio(tokens, oracle, floor, case.yardstick.numerics.head)
    raw = oracle if case.live.logits is None else case.live.logits.float()

    def behind(logits: Tensor) -> Tensor:
        return logits.amax(-1) - logits[range(len(tokens)), list(tokens)]

    unit = float(behind(oracle).max()) / before.ratio if before.ratio else 0.0
    if not proven and (behind(oracle) > BOUNDS["choice"] * unit).sum() < 2:
        return None
    slack = unit * (BOUNDS["choice"] / 2 if case.live.logits is None else 0.5)
    for name, process in _penalties(case).items():
        fits = [size for size in torch.logspace(-2.5, 0.7, 120).tolist() if behind(process(raw, size)).max() <= slack]
        if fits and behind(raw).max() > slack:
            low, high = _as_set(name, fits[0]), _as_set(name, fits[-1])
            return state("sampling.choices", setting=state("setting", name=name), low=low, high=high)
    return None


def _in_logprobs(clues: Clues) -> Iterator[Hypothesis]:
    """Some servers report logprobs after their processing."""
    penalties = _penalties(clues.case)

    def member(name: str, value: float) -> Hypothesis:
        """`value` is 1 without the fault: a temperature, or one more than a penalty's strength."""
        change = Change(
            logits=lambda raw: penalties[name](raw, max(value - 1, 0)) if name in penalties else raw / value
        )
        setting, as_set = state("setting", name=name), _as_set(name, value - (name in penalties))
        return Hypothesis("sampling", state("sampling.logprobs", setting=setting, value=as_set), change)

    yield from clues.fitted(
        Family(partial(member, "temperature"), Setting(1.0, (1.005,), power=-1, least_change=0.005))
    )
    for name in penalties:
        yield from clues.fitted(Family(partial(member, name), Setting(1.0, (1.005,), least_change=0.005)))
