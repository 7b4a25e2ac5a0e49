"""What a route may be able to do besides serving requests. Callers ask with `route.offers(Ability)`."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Protocol, Self, runtime_checkable

from driftmatrix.judge.sides import Sides
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import Side
from driftmatrix.sampler import Sampler
from driftmatrix.statement import Statement
from driftmatrix.trace import Exchange, Exchanges, Prefilled, Request, Trace
from driftmatrix.trace.rollout import Rollout

if TYPE_CHECKING:
    from driftmatrix.routes.route import Route


@runtime_checkable
class Prefills(Protocol):
    @property
    def prefill_batch(self) -> int:
        """How many requests are prefilled together."""

    def prefill(self, requests: Sequence[Request]) -> Iterator[Prefilled]:
        """The prefill alone, in batches as `serve` would form them."""


@runtime_checkable
class Resumes(Protocol):
    def resume(self, requests: Sequence[Request], caches: Iterable[Prefilled]) -> Exchanges:
        """Runs the decoder alone, from these caches."""


@runtime_checkable
class Varies(Prefills, Protocol):
    def varied(self, cell: Cell) -> Self:
        """The same route with other keys."""

    def serve(self, requests: Sequence[Request]) -> Exchanges: ...


@runtime_checkable
class ShowsLanes(Varies, Resumes, Protocol):
    def after_cancelled(self, request: Request, prefilled: Prefilled) -> Trace:
        """The request on blocks that a cancelled one has just left."""

    def imported(self, request: Request, prefilled: Prefilled) -> tuple[Trace, Trace]:
        """The request from a KV file, through two importers that share no code."""


@runtime_checkable
class Observes(Protocol):
    def observed(self, request: Request) -> Trace:
        """The request alone, with its activations."""


@runtime_checkable
class Warms(Protocol):
    def warm(self) -> "Route":
        """The same route with its prefix cache on."""


@runtime_checkable
class HasFrontEnd(Protocol):
    def through_front(self, request: Request, form: Literal["text", "chat"]) -> Trace:
        """The request as text or as its messages, for live's own tokenizer and template. The output may end early."""


@runtime_checkable
class Cancels(Protocol):
    def beside_cancelled(
        self, requests: Sequence[Request], dropped: Request, seconds: float
    ) -> tuple[Statement | None, list[Exchange]]:
        """Serves `requests` together with one that is given up within `seconds`. Says why if that was not cut short."""


@runtime_checkable
class SwitchesAdapters(Protocol):
    def under_another_adapter(self, request: Request) -> Statement | None:
        """Serves the request with other weights than the cell's, and says which. None if live has no others."""


@runtime_checkable
class HasSecond(Protocol):
    def second(self) -> "Route | None":
        """The other server that the cell names, if it names one."""


@runtime_checkable
class Replays(Protocol):
    """Live made only the cache, and the output is what the reference decodes from it."""

    def from_offset(self, offset: int) -> "Route":
        """The same replay, for a cache whose first token has this position."""


@runtime_checkable
class Recording(Protocol):
    def recorded(self) -> Exchanges:
        """The requests that live was given elsewhere, with their traces. There may be too many to hold."""


@runtime_checkable
class HoldsRollouts(Protocol):
    """A batch of RL rollouts, of which the cell judges one side."""

    @property
    def side(self) -> Side: ...

    @property
    def key(self) -> Hashable:
        """Cells that agree in this read the same rollouts."""

    @property
    def count(self) -> int: ...

    @property
    def sample(self) -> list[Rollout]:
        """The starts of some rollouts from all over the batch."""

    @property
    def settings(self) -> Mapping[Sampler | None, Sides]:
        """What each side's logprobs come after, for each sampler that is declared."""

    def rollouts(self) -> Iterator[Rollout]: ...

    def exchange(self, rollout: Rollout) -> Exchange: ...
