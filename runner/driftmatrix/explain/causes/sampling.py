"""An inherited penalty or temperature: the raw logits are right, and the choice or the logprobs are not."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.causes.fit import Fit, confirmed, differs, minimise, roundest
from driftmatrix.explain.causes.trying import with_logits
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.judgement import step_errors
from driftmatrix.judge.logits import choice_ratio, first_not_greedy, leading_floor
from driftmatrix.statement import state

_Process = Callable[[Tensor, float], Tensor]
"""Raw logits `[steps, vocab]` and a strength, to the logits that were chosen from."""


def in_output(case: Case) -> Fit | None:
    live, steps = case.live, case.judgement.steps
    if not case.judgement.ratios or not live.tokens:
        return None
    if steps and not all(left.within for left in steps.ratios()):
        return _in_logprobs(case)
    if case.request.sampler:
        return None
    skipped = first_not_greedy(live)
    penalty = _in_choices(case, proven=skipped is not None)
    # With logprobs at the floor the model is right, so what is left is the choice.
    if not penalty and steps and (heat := fitted_temperature(case)):
        return Fit(state("sampling.temperature", temperature=heat))
    if skipped is None:
        return penalty
    return penalty or Fit(state("sampling.unknown", step=skipped))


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


def _in_choices(case: Case, proven: bool) -> Fit | None:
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
            return Fit(state("sampling.choices", setting=state("setting", name=name), low=low, high=high))
    return None


def _in_logprobs(case: Case) -> Fit | None:
    """Some servers report logprobs after their processing."""
    oracle, floor = case.yardstick.oracle.logits, case.yardstick.floor.logits
    assert oracle is not None and floor is not None
    processes = {"temperature": lambda raw, temperature: raw / temperature, **_penalties(case)}
    for name, process in processes.items():

        def cost(strength: float, process: _Process = process) -> float:
            steps = step_errors(case.live, case.yardstick.with_logits(process(oracle, strength), floor))
            return float(steps.error.norm()) if steps else 0.0

        strength = roundest(minimise(cost, 0.003, 10, 26), cost)
        # A temperature is a divisor, and a penalty is an amount on top of none.
        if not differs(strength if name == "temperature" else 1 + strength, 1, 0.005):
            continue
        left = with_logits(case, process(oracle, strength), partial(process, floor.to(oracle.dtype), strength))
        setting, value = state("setting", name=name), _as_set(name, strength)
        if fit := confirmed(left, "sampling.logprobs", setting=setting, value=value):
            return fit
    return None
