"""Finds the number in a hypothesis that fits live best."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from torch import Tensor


def differs(fitted: float, own: float, share: float) -> bool:
    """Whether a fitted setting is another than the model's `own`, by more than this share of it.

    A free parameter also absorbs a little rounding, so a value next to the model's is no fault of that setting.
    """
    return abs(fitted - own) > share * abs(own)


def minimise(cost: Callable[[float], float], low: float, high: float, steps: int) -> float:
    """Golden-section search on a logarithmic scale, for a cost with one minimum."""
    shrink, a, b = (math.sqrt(5) - 1) / 2, math.log(low), math.log(high)
    left, right = b - shrink * (b - a), a + shrink * (b - a)
    at_left, at_right = cost(math.exp(left)), cost(math.exp(right))
    for _ in range(steps):
        if at_left <= at_right:
            b, right, at_right = right, left, at_left
            at_left = cost(math.exp(left := b - shrink * (b - a)))
        else:
            a, left, at_left = left, right, at_right
            at_right = cost(math.exp(right := a + shrink * (b - a)))
    return math.exp((a + b) / 2)


def roundest(value: float, cost: Callable[[float], float]) -> float:
    """`value` with the fewest digits that fit about as well: settings are round numbers, and the data has noise.

    A sixth digit mostly fits FP32's own rounding, so it is kept only if the cost is 20 % higher without it.
    """
    best = cost(value)
    rounded = (float(f"{value:.{digits}g}") for digits in range(1, 7))
    allowed = ((number, 1.02 if differs(number, value, 1e-5) else 1.2) for number in rounded)
    return next((number for number, slack in allowed if cost(number) <= slack * best), value)


@dataclass(frozen=True)
class Setting:
    """A positive number that a fault has another value of."""

    own: float | None
    """The model's value, if it has one."""
    starts: tuple[float, ...]
    power: float = 1.0
    """The fault's effect is about linear in this power of the number. A power near 0 stands for its logarithm."""
    least_change: float = 1e-6
    """The least change that counts as a fault, as a share of the model's value."""


def fitted(residual: Callable[[float], Tensor], setting: Setting, before: float) -> float | None:
    """The value whose `residual` is smallest, or None as soon as it is plain that none makes it smaller than `before`.

    Each step goes to where the line through the two best residuals is shortest, so it takes only a few evaluations.
    """
    at, power = cache(residual), setting.power
    tried = {value: float(at(value).norm()) for value in (*filter(None, [setting.own]), *setting.starts)}
    for _ in range(8):
        best, second = sorted(tried, key=tried.__getitem__)[:2]
        change = at(best) - at(second)
        share = float(at(best) @ change / (change @ change).clamp(min=1e-300))
        expected = float((at(best) - share * change).norm())
        if expected > 0.9 * before:
            return None
        factor = max(1 + share * ((second / best) ** power - 1), 1e-3) ** (1 / power)
        value = best * min(max(factor, 1e-2), 1e2)
        if value in tried or expected > (0.995 if tried[best] < before / 1.5 else 0.9) * tried[best]:
            break
        tried[value] = float(at(value).norm())
    best = min(tried, key=tried.__getitem__)
    return roundest(best, lambda value: float(at(value).norm())) if tried[best] <= 0.9 * before else None
