"""Ollama's own API. It takes text, lists each token by its bytes, and neither avoids nor reports its prefix cache."""

import re

from driftmatrix.chat import functions_in, parsed, text_of
from driftmatrix.routes.http.breakdown import REPEATS
from driftmatrix.routes.http.client import Body, Budget, Unusable
from driftmatrix.routes.http.fields import dig, optional, pick, required
from driftmatrix.routes.http.recovery import with_ids
from driftmatrix.routes.http.reply import Ask, Form, Reply, checked
from driftmatrix.routes.http.server import Server
from driftmatrix.routes.http.standard import Style

_MOST_LOGPROBS = 20
_LOOP = re.compile(r"(.{1,40})\1{20}$", re.DOTALL)


class Ollama(Server):
    avoids_cache = False

    def _find_style(self, ask: Ask) -> Style:
        return Style("text", "flag")

    def generate(self, ask: Ask, budget: Budget) -> Reply:
        answer = self._answer(ask, "text", budget)
        if dig(answer, "done") is False and _LOOP.search(str(dig(answer, "response"))[-1000:]):
            raise Unusable(REPEATS)  # some versions only leave the reply unfinished
        return checked(ask, _read(answer, ask), ended=dig(answer, "done_reason") == "stop")

    def with_pictures(self, ask: Ask, budget: Budget) -> Reply:
        answer = self._answer(ask, "chat", budget)
        return checked(ask, _read(answer, ask), ended=dig(answer, "done_reason") == "stop")

    def _through_front(self, ask: Ask, form: Form, budget: Budget) -> Reply:
        return _read(self._answer(ask, form, budget), ask)

    def _answer(self, ask: Ask, form: Form, budget: Budget) -> object:
        # A setting that is left out comes from the Modelfile, or is Ollama's own, such as a repetition penalty of 1.1.
        options = {"min_p": 0, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "stop": []}
        body: Body = {
            "model": self.model_name(budget),
            **(_chat(ask) if form == "chat" else {"prompt": ask.prompt_text, "raw": True}),
            "options": {**options, **ask.sampling(no_top_k=0), "num_predict": ask.count},
            "logprobs": self.endpoint.logprobs > 0,
            "top_logprobs": min(self.endpoint.logprobs, _MOST_LOGPROBS),
            "stream": False,
            "truncate": False,
            "shift": False,
        }
        return self.client.post("/api/chat" if form == "chat" else "/api/generate", lambda: body, budget)

    def facts(self, budget: Budget) -> dict[str, str]:
        facts = pick(self.info("/api/version", budget), version="version")
        for card in optional(self.info("/api/tags", budget), "models", list) or []:
            if self.endpoint.model in (None, dig(card, "name"), str(dig(card, "name")).removesuffix(":latest")):
                return facts | pick(card, model="name", digest="digest", quantization="details.quantization_level")
        return facts


def _read(answer: object, ask: Ask) -> Reply:
    text = required(answer, "response" if dig(answer, "message") is None else "message.content", str)
    returned, prompt = (optional(answer, name, int) for name in ("eval_count", "prompt_eval_count"))
    reply = Reply(
        None, text, None, returned or 0, prompt, cached_tokens=optional(answer, "prompt_eval_cached_count", int)
    )
    return with_ids(reply, optional(answer, "logprobs", list) or [], ask, dig(answer, "done_reason") == "stop")


def _chat(ask: Ask) -> Body:
    """Ollama's own form has a message's pictures beside its text, and a call's arguments as an object."""
    messages = (fields := ask.chat_fields)["messages"]
    for message in messages:
        parts = message["content"] if isinstance(message["content"], list) else []
        images = [part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part]
        message |= {"content": text_of(message), **({"images": images} if images else {})}
        for function in functions_in(message):
            function["arguments"] = parsed(function["arguments"])
    return {"messages": messages, "think": ask.thinking, **({"tools": fields["tools"]} if "tools" in fields else {})}
