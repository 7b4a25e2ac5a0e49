"""Producers prefill prompts. Each is a file here with a function `make(cell, workshop)`, named in `plan.names`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, TypeVar

from driftmatrix.models.weights import Weights
from driftmatrix.plan.cell import Cell
from driftmatrix.trace import Prefilled

Built = TypeVar("Built")


class Producer(Protocol):
    @property
    def precision(self) -> str:
        """What it really computes in, as far as it can tell."""

    def prefill(self, prompts: Sequence[Sequence[int]]) -> list[Prefilled]:
        """One batch. Each result holds valid positions only, on the host."""


@dataclass(frozen=True)
class Workshop:
    """What producers are made from."""

    weights: Weights
    out: Path
    _built: dict[Hashable, Any] = field(default_factory=dict)

    def built(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """A loaded or compiled graph. Each holds a copy of the weights, so only the latest is kept."""
        if key not in self._built:
            self._built.clear()
            self._built[key] = build()
        result: Built = self._built[key]
        return result


def make_producer(cell: Cell, workshop: Workshop) -> Producer:
    producer: Producer = import_module(f"{__name__}.{cell.prefill}").make(cell, workshop)
    return producer


def check_producer(cell: Cell) -> None:
    """Runs the producer's own `check(cell)`, if it has one: what can be refused before any weights load."""
    if check := getattr(import_module(f"{__name__}.{cell.prefill}"), "check", None):
        check(cell)
