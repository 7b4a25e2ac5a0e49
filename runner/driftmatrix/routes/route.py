"""What every route is: something that serves requests. Whatever else it can do is an ability that callers ask for."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from driftmatrix.checkpoint.stated import position_limit
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.route_options import ROUTE_KEYS
from driftmatrix.prompts.requests import make_requests
from driftmatrix.prompts.sources import load_prompts
from driftmatrix.records.types import Provenance, Record
from driftmatrix.sampler import sampler_of
from driftmatrix.session import Session
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Prefilled, Request, Trace

Ability = Literal[
    "rerun", "prefill", "resume", "vary", "warm", "second", "lanes", "replay", "stream", "observe", "front", "cancel"
]
"""`rerun`: `serve` really runs the requests again. Each other one names the methods under it in `Route`."""

Answer = tuple[Request, Trace]
Answers = Iterator[Answer]


@dataclass(frozen=True)
class Route:
    cell: Cell
    session: Session

    def serve(self, requests: Sequence[Request]) -> Answers:
        """Yields a trace for each request, as they finish."""
        raise NotImplementedError

    def requests(self) -> list[Request]:
        weights = self.session.weights
        made = make_requests(self.cell, self.session.tokenizer, weights.shape.vocab, position_limit(weights.checkpoint))
        for request in made:
            self.session.check_prompt(f"prompts={self.cell.prompts}, {request.name}", request.ids)
        sampler = sampler_of(self.cell.temperature, self.cell.top_k, self.cell.top_p)
        return [replace(request, declared=sampler) for request in made]

    @property
    def form(self) -> Literal["ids", "text", "chat"]:
        """How live takes a prompt. Known once the route has started."""
        return "ids"

    @property
    def thinking(self) -> bool | None:
        """How live's own template is set. None where it cannot be told, and so has its default."""
        return self.cell.thinking

    def sendable(self, request: Request) -> Request:
        """The nearest request that live can be given in its form."""
        return request

    @property
    def abilities(self) -> frozenset[Ability]:
        return frozenset({"rerun"})

    @property
    def label(self) -> str:
        return ROUTE_KEYS[self.cell.route].label

    @property
    def not_applied(self) -> tuple[str, ...]:
        """The keys that this route cannot honour, or this cell cannot reach: they were not tested."""
        unreached = self.cell.applies("concurrency") and self.cell.requests < self.cell.concurrency
        unreached |= self.cell.workload not in ("single", "long") and self.cell.concurrency > 1
        once = self.cell.workload != "single" and self.cell.repeats > 1
        return (*self.cell.hidden, *["concurrency"] * unreached, *["repeats"] * once)

    def start(self, provenance: Provenance) -> None:
        """Makes first contact, and adds what is learnt. A dead server or a failed export ends the cell here."""

    def check(self, here: bool) -> Hashable:
        """Raises InputError for what can be refused before any weights load. `here`: the cell will run on this machine.

        Returns what the route loads for this cell, so that cells that share that can run one after another.
        """
        return None

    def longest_prompt(self) -> tuple[int, str]:
        """The longest prompt's length and name.

        Ask longer `input` first: text that is enough for it is enough for shorter.
        """
        cell = self.cell
        source = ("longest", cell.prompts, cell.thinking, cell.requests, cell.input is None)
        return self.session.once(source, lambda: max((len(one.ids), one.name) for one in self.requests()))

    def unread_in_prompts(self) -> list[str]:
        """The keys of recorded output, such as `output_ids`, that the prompts come with. None of them is judged."""
        cell = self.cell

        def find() -> list[str]:
            prompts = load_prompts(cell.prompts)[: cell.requests]
            return list(dict.fromkeys(key for prompt in prompts for key in prompt.unread))

        return self.session.once(("unread", cell.prompts, cell.requests), find) if cell.applies("prompts") else []

    def notes(self) -> list[Statement]:
        """What it was offered and did not use. Asked once the requests have been served."""
        return [state("note.unread_prompts", names=unread)] if (unread := self.unread_in_prompts()) else []

    def still_answers(self, record: Record) -> bool:
        """Whether nothing that a fingerprint cannot see has changed since `record` was made."""
        return True

    # prefill
    @property
    def prefill_batch(self) -> int:
        """How many requests are prefilled together."""
        return self.cell.batch

    def prefill(self, requests: Sequence[Request]) -> Iterator[Prefilled]:
        """The prefill alone, in batches as `serve` would form them."""
        raise NotImplementedError

    # resume
    def resume(self, requests: Sequence[Request], caches: Iterable[Prefilled]) -> Answers:
        """Runs the decoder alone, from these caches."""
        raise NotImplementedError

    # vary
    def varied(self, cell: Cell) -> Self:
        """The same route with other keys. Whatever a subclass has changed stays."""
        return replace(self, cell=cell)

    # warm
    def warm(self) -> "Route":
        """The same route with its prefix cache on."""
        raise NotImplementedError

    # front
    def through_front(self, request: Request, form: Literal["text", "chat"]) -> Trace:
        """The request as text or as its messages, for live's own tokenizer and template. The output may end early."""
        raise NotImplementedError

    # cancel
    def beside_cancelled(
        self, requests: Sequence[Request], dropped: Request, seconds: float
    ) -> tuple[Statement | None, list[Answer]]:
        """Serves `requests` together with one that is given up within `seconds`. Says why if that was not cut short."""
        raise NotImplementedError

    # second
    def second(self) -> "Route | None":
        """The other server that the cell names, if it names one."""
        return None

    # lanes
    def after_cancelled(self, request: Request, prefilled: Prefilled) -> Trace:
        """The request on blocks that a cancelled one has just left."""
        raise NotImplementedError

    def imported(self, request: Request, prefilled: Prefilled) -> tuple[Trace, Trace]:
        """The request from a KV file, through two importers that share no code."""
        raise NotImplementedError

    # replay: live made only the cache, and the tokens are the reference's from it
    def from_offset(self, offset: int) -> "Route":
        """The same replay, for a cache whose first token has this position."""
        raise NotImplementedError

    # observe

    def observed(self, request: Request) -> Trace:
        """The request alone, with its activations."""
        raise NotImplementedError

    # stream
    def recorded(self) -> Answers:
        """Requests with their traces, of which there may be too many to hold."""
        raise NotImplementedError
