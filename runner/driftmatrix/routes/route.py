"""What every route is: something that serves requests. `abilities.py` has what else one may be able to do."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, TypeVar

from driftmatrix.checkpoint.stated import position_limit
from driftmatrix.errors import InputError
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.names import Precision
from driftmatrix.plan.route_options import ROUTE_KEYS
from driftmatrix.prompts.requests import make_requests
from driftmatrix.prompts.sources import load_prompts
from driftmatrix.records.types import Provenance, Record
from driftmatrix.routes.tool_calls import shows_tools
from driftmatrix.sampler import sampler_of
from driftmatrix.session import Session
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Exchanges, Request
from driftmatrix.verdict import Basis

Ability = TypeVar("Ability")


@dataclass(frozen=True)
class Route(ABC):
    cell: Cell
    session: Session
    reruns: ClassVar[bool] = True
    """`serve` really runs live again, and does not read what it once did."""
    decodes_with_reference: ClassVar[bool] = False
    """Its decoder is the reference's own code, so it can be bit-equal only to stepwise decoding."""

    @abstractmethod
    def serve(self, requests: Sequence[Request]) -> Exchanges:
        """Yields a trace for each request, as they finish."""

    def requests(self) -> list[Request]:
        weights = self.session.weights
        made = make_requests(self.cell, self.session.tokenizer, weights.shape.vocab, position_limit(weights.checkpoint))
        for request in made:
            self.session.check_prompt(f"prompts={self.cell.prompts}, {request.name}", request.ids, request.pictures)
            if request.pictures and (why := self.why_no_pictures()):
                raise InputError(f"prompts={self.cell.prompts}, {request.name}: it has a picture, and {why}")
            if request.chat and request.chat.tools and not shows_tools(self.session.tokenizer):
                raise InputError(
                    f"prompts={self.cell.prompts}, {request.name}: it has tools, and the model's chat template has no "
                    "place for them. Remove them."
                )
        sampler = sampler_of(self.cell.temperature, self.cell.top_k, self.cell.top_p)
        return [replace(request, declared=sampler) for request in made]

    def why_no_pictures(self) -> str | None:
        """Why live cannot be given a picture, and what to do about it. None if it can."""
        return f"{self.label} takes none. Add engine=FILE.py:NAME, or server=NAME server.url=URL."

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

    def offers(self, ability: type[Ability]) -> Ability | None:
        """This route as one that has `ability`, which is a protocol in `abilities.py`; None if it lacks that."""
        return self if isinstance(self, ability) else None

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
        return

    def own_precision(self, provenance: Provenance) -> tuple[Precision, Basis] | None:
        """Live's precision and how it is known, if the route can tell. Asked once the route has started."""
        return None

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
