"""A progress bar for work inside one cell."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_DELAY = 2
"""Seconds. Shorter work shows no bar."""


def counted(
    items: Iterable[Item], doing: str, unit: str, total: int | None = None, delay: int = _DELAY
) -> Iterable[Item]:
    """With no `delay` the bar shows at once, and stays."""
    bar: Iterable[Item] = tqdm(items, doing, total, not delay, sys.stderr, unit=unit, mininterval=_DELAY, delay=delay)
    return bar
