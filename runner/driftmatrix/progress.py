"""A progress bar for work inside one cell."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_DELAY = 2
"""Seconds. Shorter work shows no bar."""


def counted(items: Iterable[Item], doing: str, unit: str, total: int | None = None) -> Iterable[Item]:
    bar: Iterable[Item] = tqdm(items, doing, total, False, sys.stderr, unit=unit, mininterval=_DELAY, delay=_DELAY)
    return bar
