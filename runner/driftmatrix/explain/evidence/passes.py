"""Many passes of the oracle, each with a change of its own."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from torch import Tensor

from driftmatrix.errors import UnrunnableError
from driftmatrix.explain.case import Case
from driftmatrix.models.change import Change
from driftmatrix.models.lockstep import together
from driftmatrix.models.model import Model

_TOGETHER = 32
"""Passes that share one read of the weights."""

Compute = Callable[[Change, Model], Tensor]


def for_each_change(case: Case, changes: Sequence[Change], compute: Compute) -> Iterator[Tensor | None]:
    """What `compute` gives for each change; None where the model cannot compute with it.

    A small model is edited in place, for one pass after another. A larger one's weights cost more to read or widen than
    to multiply with a few tokens, so its passes run in step, each on a twin that shares the weights.
    """
    oracle = case.models[0]
    if case.reference.weights.stays_wide or len(changes) < 2 or oracle.carrier.way != "store":
        yield from (_unless_unrunnable(compute, change, oracle) for change in changes)
        return
    twins = [oracle.copy() for _ in changes[:_TOGETHER]]
    for start in range(0, len(changes), _TOGETHER):
        pairs = zip(changes[start:], twins, strict=False)
        for outcome in together([partial(_unless_unrunnable, compute, *pair) for pair in pairs]):
            if isinstance(outcome, Exception):
                raise outcome
            yield outcome


def _unless_unrunnable(compute: Compute, change: Change, model: Model) -> Tensor | None:
    try:
        return compute(change, model)
    except (UnrunnableError, IndexError):  # the second is a position past the end of a learned table
        return None
