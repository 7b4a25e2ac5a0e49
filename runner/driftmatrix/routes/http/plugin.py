"""A dialect that another package registered: one function, which gets this client's retries, limits and key."""

from collections.abc import Callable, Mapping
from typing import Any

from driftmatrix.errors import RouteError, describe
from driftmatrix.routes.answer import logprobs_in, token_ids, wrong
from driftmatrix.routes.http.adapters import Adapters
from driftmatrix.routes.http.client import Budget, Endpoint
from driftmatrix.routes.http.fields import optional
from driftmatrix.routes.http.reply import Ask, Reply, checked
from driftmatrix.routes.http.server import Server


class PluginDialect(Server):
    avoids_cache = sets_thinking = False

    def __init__(self, endpoint: Endpoint, complete: Callable[..., Any]) -> None:
        super().__init__(endpoint)
        self._complete = complete

    def generate(self, ask: Ask, budget: Budget) -> Reply:
        request = {
            "prompt_ids": list(ask.ids),
            "steps": ask.count,
            "stop_ids": sorted(ask.eos_ids) if ask.stop_at_eos else [],
            "logprobs": self.endpoint.logprobs,
            "model": self.endpoint.model,
            "use_cache": ask.use_cache,
            **ask.sampling(no_top_k=0),
        }
        try:
            answer = self._complete(lambda path, body: self.client.post(path, lambda: body, budget), request)
        except Exception as error:
            raise RouteError(f"The dialect plug-in failed: {describe(error)}") from None
        if not isinstance(answer, Mapping):
            raise wrong("What a dialect returns", "a dict with output_ids", answer)
        tokens = token_ids("output_ids", answer.get("output_ids"), ask.vocab)
        prompt_tokens, cached = (optional(dict(answer), name, int) for name in ("prompt_tokens", "cached_tokens"))
        top = logprobs_in(answer, tokens, ask.vocab)
        return checked(ask, Reply(tokens, "", top, len(tokens), prompt_tokens, cached_tokens=cached), ended=False)

    def _adapters(self, budget: Budget) -> Adapters:
        return Adapters()

    def facts(self, budget: Budget) -> dict[str, str]:
        return {}
