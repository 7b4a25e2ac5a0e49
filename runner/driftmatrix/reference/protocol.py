"""What a verdict needs of a reference. Probes and causes need more: a model that they can change and run."""

from collections.abc import Sequence
from typing import Protocol

from driftmatrix.judge.judgement import Yardstick
from driftmatrix.kv.shape import Shape
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.plan.names import Rounding
from driftmatrix.trace import Request, Trace


class Reference(Protocol):
    def for_request(self, request: Request) -> "Reference":
        """This reference, shown the request's pictures."""

    @property
    def shape(self) -> Shape: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    def own_output(self, request: Request, live: Trace, stepwise: bool) -> Trace:
        """What the reference itself decodes, where live could be equal to that; otherwise an empty trace."""

    def scored(self, request: Request, live: Trace, own: Trace, rounding: Rounding | None) -> Yardstick:
        """The oracle and the floor, forced along live's tokens. `own` is what `own_output` gave."""

    def other_roundings(self) -> list[Rounding]:
        """The other healthy ways to compute the floor, in the order in which they are tried."""

    def flipped(self, request: Request, tokens: Sequence[int]) -> Trace:
        """The oracle's pass over these tokens, with each near tie between experts decided the other way."""

    def without_found_grid(self) -> "Reference | None":
        """If the oracle has a grid that was found in live's weights, the reference that only allows for its error."""
