"""Logprobs that are stored one token away from the token that they are about."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.judge.bounds import PROJECTION
from driftmatrix.judge.logprobs import Processing
from driftmatrix.models.change import Change
from driftmatrix.statement import state

_LEAST = 6
"""Fewer logprobs than this could fit a shift by chance."""


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    """A value at the edge of what is scored has no partner, and is not judged."""
    case, tokens = clues.case, clues.case.live.tokens or ()
    chosen = {step: top[tokens[step]] for step, top in enumerate(case.live.top or ()) if tokens[step] in top}
    if clues.span or len(chosen) < _LEAST or case.live.logits is not None or not case.judgement.steps:
        return
    oracle, processing = case.yardstick.oracle.logits, case.yardstick.processing or Processing.RAW
    assert oracle is not None
    right = processing.logprobs(oracle, torch.tensor(tokens)).tolist()

    def having(values: dict[int, float], said: str, shift: int) -> Iterator[Hypothesis]:
        """An output that repeats one token fits any shift, so the shift itself must be what removes the error."""
        before, after = (sum(abs(own[step] - right[step]) for step in values) for own in (chosen, values))
        if not before > PROJECTION.decisive * after:
            return
        top = tuple(
            {token: values.get(step, right[step])} if step in chosen else {} for step, token in enumerate(tokens)
        )
        change = Change(undone_output=replace(case.live, top=top))
        yield Hypothesis("token_shift", state("shifted_logprobs", what=said, shift=shift), change)

    for shift in (1, -1):
        if (
            len(moved := {step - shift: value for step, value in chosen.items() if step - shift in chosen})
            > len(chosen) / 2
        ):
            yield from having(moved, "values", shift)
    for shift in (1, -1):
        wrong = processing.logprobs(oracle.roll(-shift, 0), torch.tensor(tokens)).tolist()
        inside = (step for step in chosen if 0 <= step + shift < len(tokens))
        yield from having({step: right[step] + chosen[step] - wrong[step] for step in inside}, "logits", shift)
