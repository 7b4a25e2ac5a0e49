"""Traffic that uses live's prefix cache. Each request is sent only once the one that it builds on is answered."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

from driftmatrix.chat import Chat
from driftmatrix.checking.runs import Runs
from driftmatrix.errors import RouteError
from driftmatrix.judge.tokens import first_difference
from driftmatrix.plan.names import TURN_TOKENS, TURNS
from driftmatrix.prompts.chats import rendered
from driftmatrix.routes.abilities import Cancels, SwitchesAdapters, Warms
from driftmatrix.routes.route import Route
from driftmatrix.statement import Statement
from driftmatrix.trace import Exchange, Request, Trace

_LONGER = 4
"""The request that is to be cancelled asks for this many times the output."""


@dataclass
class Traffic:
    route: Route
    served: dict[Request, Runs] = field(default_factory=dict)
    untested: Statement | None = None
    """Why the workload did not do what it is for."""
    switched: dict[Request, Statement] = field(default_factory=dict)
    """The requests whose prompt live had just served under another adapter, and that adapter."""
    _seen: list[tuple[int, ...]] = field(default_factory=list)

    def named(self, request: Request, role: str) -> Request:
        """The request as it will be sent and judged, with its role in the workload added to its name."""
        request = self.route.sendable(request)
        shared = (first_difference(request.ids, ids) for ids in self._seen)
        shares = max((len(request.ids) if count is None else count for count in shared), default=0)
        shares = shares if shares > 1 else 0  # not a BOS alone
        return replace(request, name=f"{request.name} ({role})", in_workload=True, shares=shares)

    def send(self, request: Request, role: str) -> Exchange:
        self.served[request := self.named(request, role)] = Runs()
        self.note(answers := list(self.route.serve([request])))
        return answers[0]

    def note(self, answers: Sequence[Exchange]) -> None:
        for request, trace in answers:
            self.served.setdefault(request, Runs()).add(trace, self.route.session.out)
            self._seen.append((*request.ids, *(trace.tokens or ())))


def run_workload(route: Route, requests: Sequence[Request]) -> Traffic:
    """A failure ends the traffic, and is that of the request that met it."""
    traffic = Traffic(warms.warm() if (warms := route.offers(Warms)) else route)
    try:
        _WORKLOADS[route.cell.workload](traffic, requests)
    except Exception as error:
        unanswered = [runs for runs in traffic.served.values() if not runs.distinct]
        for runs in unanswered or [traffic.served.setdefault(requests[0], Runs())]:
            runs.failure = error
    return traffic


def _repeat(traffic: Traffic, requests: Sequence[Request]) -> None:
    for request in requests:
        traffic.send(request, "first")
        traffic.send(request, "again")


def _others(requests: Sequence[Request], index: int) -> Iterator[int]:
    """Tokens to continue a prompt with: those of the other prompts, or if there are none, its own from the middle."""
    later = [*requests[index + 1 :], *requests[:index]] or [requests[index]]
    return cycle([token for request in later for token in request.ids[len(request.ids) // 2 :]])


def _prefix(traffic: Traffic, requests: Sequence[Request]) -> None:
    block = traffic.route.cell.workload_block
    if any(request.pictures for request in requests):
        return _repeat(traffic, requests)
    if traffic.route.form == "chat":  # its template decides where a prompt parts
        _repeat(traffic, requests)
        return _alternate_adapters(traffic, requests)
    for index, request in enumerate(requests):
        edge, tail = (len(request.ids) - 3) // block * block, _others(requests, index)
        if edge < block:
            raise RouteError(
                f"workload=prefix needs prompts of {block + 3} tokens or more. Raise input, or lower workload_block."
            )
        traffic.send(request, "first")
        for shared, role in ((edge + 1, "after"), (edge, "at"), (edge - 1, "before")):  # one slot can serve this order
            for _ in range(32):  # a tokenizer may join the new tokens to the shared ones
                ids = (*request.ids[:shared], *islice(tail, len(request.ids) - shared))
                parted = traffic.route.sendable(replace(request, ids=ids, chat=None, expect=None))
                if first_difference(parted.ids, request.ids) == shared:
                    break
                next(tail)
            else:
                role = "near"
            traffic.send(parted, f"parts {role} a block's edge")
    return _alternate_adapters(traffic, requests)


def _alternate_adapters(traffic: Traffic, requests: Sequence[Request]) -> None:
    """A cache must not serve one adapter's K and V to another. The prompts are new, so the other's are the first."""
    switching = traffic.route.offers(SwitchesAdapters)
    for request in requests:
        fresh = traffic.route.sendable(replace(request, ids=(*request.ids[:1], *request.ids[3:]), chat=None))
        if switching and (other := switching.under_another_adapter(replace(fresh, output=1))):
            traffic.switched[traffic.send(replace(fresh, expect=None), "after another adapter")[0]] = other


def _reply_to(traffic: Traffic, request: Request, trace: Trace, said: Iterator[int]) -> Request:
    """The next turn: all so far, live's own output, and more from the user."""
    tokenizer, more = traffic.route.session.tokenizer, tuple(islice(said, TURN_TOKENS))
    if request.chat:
        answer = tokenizer.decode(trace.tokens, special=False) if trace.tokens else trace.text or ""
        turns = Chat.of_turns(("assistant", answer), ("user", tokenizer.decode(more, special=False)))
        chat = request.chat.but([*request.chat.messages, *turns.messages])
        return replace(request, ids=rendered(chat, tokenizer, traffic.route.thinking), chat=chat)
    output = trace.tokens or tokenizer.encode(trace.text or "")[len(tokenizer.encode("")) :]
    return replace(request, ids=(*request.ids, *output, *more))


def _conversation(traffic: Traffic, request: Request, said: Iterator[int]) -> list[tuple[Request, Trace]]:
    turns, request = [], replace(request, expect=None)
    for number in range(1, TURNS + 1):
        sent, trace = traffic.send(request, f"turn {number}")
        turns.append((replace(sent, name=request.name), trace))
        request = _reply_to(traffic, *turns[-1], said)
    return turns


def _turns(traffic: Traffic, requests: Sequence[Request]) -> None:
    for index, request in enumerate(requests):
        _conversation(traffic, request, _others(requests, index))


def _branch(traffic: Traffic, requests: Sequence[Request]) -> None:
    for index, request in enumerate(requests):
        turns = _conversation(traffic, request, said := _others(requests, index))
        next(said)  # so that a short supply of tokens does not give the same turn again
        traffic.send(_reply_to(traffic, *turns[0], said), "another turn 2")
        traffic.send(turns[-1][0], f"back at turn {TURNS}")


def _cancel(traffic: Traffic, requests: Sequence[Request]) -> None:
    if not (route := traffic.route.offers(Cancels)):
        return _repeat(traffic, requests)
    dropped, *others = requests
    _, trace = traffic.send(dropped, "first")
    longer = replace(dropped, output=_LONGER * dropped.output)
    beside = [traffic.named(request, "beside a cancelled one") for request in others or [dropped]]
    traffic.served |= {request: Runs() for request in beside}
    traffic.untested, answers = route.beside_cancelled(beside, longer, trace.seconds)
    traffic.note(answers)
    traffic.send(dropped, "after it was cancelled")
    for request in others:
        traffic.send(request, "after a cancelled one")
    return None


def _long(traffic: Traffic, requests: Sequence[Request]) -> None:
    cell = traffic.route.cell
    numbered = enumerate(islice(cycle(requests), cell.workload_length), 1)
    while group := [
        traffic.named(request, f"request {number}") for number, request in islice(numbered, cell.concurrency)
    ]:
        traffic.served |= {request: Runs() for request in group}
        traffic.note(list(traffic.route.serve(group)))


_WORKLOADS: dict[str, Callable[[Traffic, Sequence[Request]], None]] = {
    "repeat": _repeat,
    "prefix": _prefix,
    "turns": _turns,
    "branch": _branch,
    "cancel": _cancel,
    "long": _long,
}
