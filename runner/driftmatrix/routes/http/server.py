"""What all dialects share: the clock, the count of retries, the model's name, and keeping the key in."""

import operator
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from driftmatrix.errors import RouteError
from driftmatrix.routes.answer import Listed
from driftmatrix.routes.http.adapters import Adapters, ServedAdapter
from driftmatrix.routes.http.breakdown import up_to_a_breakdown
from driftmatrix.routes.http.client import Body, Budget, Client, Dropped, Endpoint, TimedOut, Unusable
from driftmatrix.routes.http.fields import base_name, dig, optional, required
from driftmatrix.routes.http.key import redact
from driftmatrix.routes.http.reply import Ask, Form, Reply, checked
from driftmatrix.routes.http.standard import Style, read_text_reply

T = TypeVar("T")

DESCRIBE_SECONDS = 15.0
LONGEST_FACT = 500


class Server(ABC):
    """A running server. Every method is thread-safe, and every failure is a RouteError."""

    avoids_cache = True
    """Whether a request can tell the server not to answer from its prefix cache."""

    sets_thinking = True
    """Whether a chat can tell the server's template to turn thinking on or off."""

    adapter_field = "model"
    """The field in which a request names its adapter."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.client = Client(endpoint)
        self.style, self._model = Style(), endpoint.model

    @abstractmethod
    def generate(self, ask: Ask, budget: Budget) -> Reply:
        """The dialect's calls for one request, passed through `reply.checked`."""

    @abstractmethod
    def facts(self, budget: Budget) -> dict[str, str]:
        """What the dialect's info endpoints say. Name each field: whole replies hold paths, and SGLang's its key."""

    def _find_style(self, ask: Ask) -> Style:
        """How it takes a prompt. `ask` is a short one to try with."""
        return Style()

    def front_fields(self) -> Body:
        """What a dialect adds to a standard request, so that the reply has the prompt's ids."""
        return {}

    def _through_front(self, ask: Ask, form: Form, budget: Budget) -> Reply:
        def sent(style: Style) -> Reply:
            body = {**style.body(ask, self.model_name(budget), self.endpoint.logprobs), **self.front_fields()}
            if form == "chat" and self.sets_thinking:
                body |= ask.template_options
            return read_text_reply(self.client.post(style.path, lambda: body, budget), ask)

        try:
            return sent(Style(form, "flag" if form == "chat" or self.style.logprobs == "flag" else "count"))
        except Unusable:
            return sent(Style(form, "none"))

    def picture_fields(self, ask: Ask) -> Body:
        """What a dialect adds to a standard chat that has pictures. Its caches stay on, as they are under test."""
        return {}

    @property
    def own_logprobs(self) -> Body:
        """For a dialect whose chats list more logprobs than the standard's few."""
        return {"logprobs": True, "top_logprobs": self.endpoint.logprobs} if self.endpoint.logprobs else {}

    def with_pictures(self, ask: Ask, budget: Budget) -> Reply:
        """No server takes pictures beside ids, so they go in a chat."""
        style = Style("chat", "none" if self.style.logprobs == "none" else "flag")
        body = {**style.body(ask, self.model_name(budget), self.endpoint.logprobs), **self.picture_fields(ask)}
        body |= {**(ask.template_options if self.sets_thinking else {}), **ask.adapter_fields}
        answer = self.client.post(style.path, lambda: body, budget)
        return checked(ask, read_text_reply(answer, ask), ended=dig(answer, "choices.0.finish_reason") != "length")

    def _prompt_logprobs(self, ask: Ask, last: int, budget: Budget) -> list[Listed] | None:
        """The logprobs that the `last` tokens of the prompt had, if the dialect gives a prompt's."""
        return None

    def prompt_logprobs(self, ask: Ask, last: int) -> list[Listed] | None:
        def asked() -> list[Listed] | None:
            try:
                return self._prompt_logprobs(ask, last, self.client.budget())
            except Unusable:  # some back ends refuse them
                return None

        found = self._without_key(asked)
        is_whole = found and len(found) == last and all(map(operator.contains, found, ask.ids[-last:]))
        return found if is_whole else None

    def find_style(self, ask: Ask) -> Style:
        return self._without_key(lambda: self._find_style(ask))

    def through_front(self, ask: Ask, form: Form) -> Reply:
        """The prompt as text or as a chat, so that the server's own tokenizer and template make its ids.

        The reply may be shorter than was asked for.
        """
        reply = self._without_key(lambda: self._through_front(ask, form, self.client.budget()))
        return replace(reply, text=self._redact(reply.text))

    def rehearse(self, ask: Ask) -> float | None:
        """The seconds that a request runs when it is left alone, or None if the server refuses it."""
        started = time.perf_counter()
        try:
            self.generate(ask, self.client.budget())
        except (Unusable, Dropped):
            return None
        except RouteError:
            pass  # it ran, and met an end token or the time limit
        return time.perf_counter() - started

    def abandon(self, ask: Ask, seconds: float) -> bool:
        """Sends a request and closes its connection after `seconds`. Returns whether it was still running then."""
        try:
            self.generate(ask, Budget(time.monotonic() + seconds))
        except RouteError as error:  # it may also have met an end token first
            return isinstance(error, TimedOut)
        return False

    def model_name(self, budget: Budget) -> str:
        if self._model is None:
            try:
                cards = optional(self.client.get("/v1/models", budget), "data", list) or []
            except Unusable as error:
                raise RouteError(f"{error} With server.model set, the list of models is not needed.") from None
            cards = [card for card in cards if not _is_adapter(card)]
            if len(cards) != 1:
                raise RouteError(f"The server lists {len(cards)} models at /v1/models. Name one with server.model.")
            self._model = required(cards[0], "id", str)
        return self._model

    def adapters(self) -> Adapters:
        return self._without_key(lambda: self._adapters(self.client.budget()))

    def _adapters(self, budget: Budget) -> Adapters:
        """vLLM and SGLang list each adapter as a model with a parent."""
        cards = dig(self.info("/v1/models", budget), "data")
        cards = list(filter(_is_adapter, cards)) if isinstance(cards, list) else []
        loaded = tuple(
            ServedAdapter(name := str(dig(card, "id")), {self.adapter_field: name}, str(dig(card, "root") or ""))
            for card in cards
        )
        base = {"model": dig(cards[0], "parent")} if cards and self.adapter_field == "model" else {}
        return Adapters(ServedAdapter(None, base), loaded)

    def complete(self, ask: Ask) -> Reply:
        started, budget = time.perf_counter(), self.client.budget()
        generate = self.with_pictures if ask.chat and ask.chat.pictures else self.generate
        reply = self._without_key(lambda: up_to_a_breakdown(lambda one: generate(one, budget), ask))
        seconds = time.perf_counter() - started
        return replace(reply, text=self._redact(reply.text), retries=budget.retries, seconds=seconds)

    def describe(self) -> dict[str, str]:
        """Facts for provenance: few or none behind a proxy that hides them, but an error if nothing answers."""
        budget = Budget(time.monotonic() + min(self.endpoint.timeout, DESCRIBE_SECONDS))
        facts = {name: self._redact(fact) for name, fact in self._without_key(lambda: self.facts(budget)).items()}
        if "model" in facts:
            facts["model"] = base_name(facts["model"])
        return {name: fact[:LONGEST_FACT] for name, fact in facts.items()}

    def close(self) -> None:
        self.client.close()

    def info(self, path: str, budget: Budget) -> object:
        """An info endpoint's reply, or None where the server or a proxy withholds it."""
        try:
            return self.client.get(path, budget)
        except Unusable:
            return None

    def model_card(self, budget: Budget) -> object:
        """The entry of /v1/models for `server.model`, or the first where that is not set."""
        cards = dig(self.info("/v1/models", budget), "data")
        for card in cards if isinstance(cards, list) else []:
            if self.endpoint.model in (None, dig(card, "id")):
                return card
        return {"id": self.endpoint.model}

    def _redact(self, text: str) -> str:
        return redact(text, self.endpoint.api_key_env)

    def _without_key(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except RouteError as error:
            message = self._redact(str(error))
        raise RouteError(message)  # Outside the handler, so that no chained exception keeps the server's words.


def _is_adapter(card: object) -> bool:
    return dig(card, "parent") not in (None, "", dig(card, "id"))
