"""The checks that a run makes once, and not in every cell, as long as they find nothing."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from driftmatrix.plan.cell import Cell

_ENOUGH = 64
"""Activations of so many tokens stand for any request. Fewer stand for one of up to twice their number."""


@dataclass(frozen=True)
class Cleared:
    """What earlier cells found to be right. A check that fails is made in every cell, so that all of them fail."""

    _tokenizers: set[Hashable] = field(default_factory=set)
    _tokens: dict[Cell, int] = field(default_factory=dict)

    def add_tokenizer(self, cell: Cell) -> None:
        self._tokenizers.add((cell.server, cell.thinking))

    def has_tokenizer(self, cell: Cell) -> bool:
        return (cell.server, cell.thinking) in self._tokenizers

    def add_modules(self, cell: Cell, tokens: int) -> None:
        self._tokens[cell.configuration] = max(tokens, self._tokens.get(cell.configuration, 0))

    def has_modules(self, cell: Cell, tokens: int) -> bool:
        return self._tokens.get(cell.configuration, 0) >= min(_ENOUGH, tokens / 2)
