"""A trusted server, which scores live's tokens in place of the oracle."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from driftmatrix.errors import RouteError
from driftmatrix.judge.judgement import prompt_change
from driftmatrix.plan.cell import Cell
from driftmatrix.plan.route_options import ServerOptions
from driftmatrix.routes.answer import without_nulls
from driftmatrix.routes.http.route import ServerRoute, as_trace
from driftmatrix.session import Session
from driftmatrix.trace import Request, Trace

Scores = dict[int, dict[int, float]]
"""For some output positions, logprobs in nats by token id."""


@dataclass(frozen=True)
class TrustedServer(ServerRoute):
    @classmethod
    def of(cls, cell: Cell, session: Session) -> "TrustedServer":
        given, live = cell.reference, cell.server
        server = ServerOptions(
            given.server, given.url, None, given.model, given.api_key_env, live.timeout, live.retries
        )
        return cls(replace(cell, server=replace(server, logprobs=live.logprobs or server.logprobs)), session)

    def decoded(self, request: Request) -> Trace:
        """Its own greedy output."""
        ((_, trace),) = self.serve([replace(request, declared=None)])
        return _for_the_same_prompt(request, trace)

    def can_score(self, request: Request) -> bool:
        """A chat cannot be given the start of its answer."""
        return self.form != "chat" and not request.pictures

    def scored(self, request: Request, tokens: Sequence[int]) -> Scores:
        """Along `tokens`: by the prompt's logprobs, or else token by token on its cache."""
        with self._connect() as server:
            whole = Request(request.name, (*request.ids, *tokens), 1)
            listed = server.prompt_logprobs(self._ask(whole), len(tokens))
        if listed:
            return dict(enumerate(without_nulls(tuple(listed))[0] or ()))
        return self.at(request, tokens, range(len(tokens)), warm=True)

    def at(self, request: Request, tokens: Sequence[int], steps: Iterable[int], warm: bool = False) -> Scores:
        """Each of these steps as the first token of a request. A step that no text is tokenized to is left out."""
        scores: Scores = {}
        with self._connect() as server:
            for step in steps:
                one = Request(request.name, (*request.ids, *tokens[:step]), 1)
                ask = replace(self._ask(one), use_cache=warm and step > 0, stop_at_eos=True)
                if self.form == "ids" or ask.text:
                    trace = _for_the_same_prompt(one, as_trace(server.complete(ask)))
                    scores |= {step: trace.top[0]} if trace.top and trace.top[0] else {}
        return scores


def _for_the_same_prompt(request: Request, trace: Trace) -> Trace:
    if prompt_change(request, trace) or trace.aborted:
        why = "gave up on it" if trace.aborted else "ran other ids than the tokenizer of `model` gives"
        raise RouteError(f"It was sent {request.name}, and {why}.")
    return trace
