"""Requests and replies in OpenAI's standard forms, which every dialect also has for text and for chats."""

from dataclasses import dataclass, replace
from typing import Literal

from driftmatrix.errors import RouteError
from driftmatrix.routes.http.client import Body
from driftmatrix.routes.http.fields import dig, id_list, optional, required
from driftmatrix.routes.http.recovery import spelt, with_ids, with_logprobs
from driftmatrix.routes.http.reply import Ask, Form, Reply, inconsistent

MOST_STANDARD_LOGPROBS = 5
_MOST_LISTED = 10  # mlx_lm.server refuses more than 11
_ALL = 0.9999999
"""A top-p that cuts nothing. TGI refuses 1, and without one, other servers take a default of their own."""


@dataclass(frozen=True)
class Style:
    form: Form = "ids"
    logprobs: Literal["count", "flag", "none"] = "count"
    """`count`: `logprobs` is a number. `flag`: it is true, and `top_logprobs` is the number, as in a chat."""

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.form == "chat" else "/v1/completions"

    def body(self, ask: Ask, model: str, logprobs: int) -> Body:
        body: dict[str, object] = {
            "model": model,
            "max_tokens": ask.count,
            "temperature": 0,
            "stream": False,
        }
        if sampler := ask.sampler:
            body |= {"temperature": sampler.temperature, "top_p": min(sampler.top_p, _ALL)}
            body |= {"top_k": sampler.top_k} if sampler.top_k else {}
        if self.form == "chat":
            body |= ask.chat_fields
        else:
            body["prompt"] = ask.ids if self.form == "ids" else ask.prompt_text
        if self.form == "ids":  # some servers that take no ids refuse these too, even at their defaults
            body |= {"frequency_penalty": 0, "presence_penalty": 0, "n": 1, "echo": False}
        if logprobs and self.logprobs == "count":
            body["logprobs"] = min(logprobs, MOST_STANDARD_LOGPROBS)
        elif logprobs and self.logprobs == "flag":
            most = MOST_STANDARD_LOGPROBS if self.form == "chat" else _MOST_LISTED  # TGI refuses more in a chat
            body |= {"logprobs": True, "top_logprobs": min(logprobs, most)}
        return body


STYLES = (
    Style(),
    Style("text"),
    Style("text", "flag"),
    Style("ids", "none"),
    Style("text", "none"),
    Style("chat", "flag"),
    Style("chat", "none"),
)
"""The forms of request in the order in which `openai` tries them: the best evidence first."""


def only_choice(answer: object) -> object:
    choices = required(answer, "choices", list)
    if len(choices) != 1:
        raise inconsistent(f"it has {len(choices)} choices where one was asked for")
    if (finish := optional(choices[0], "finish_reason", str)) in ("abort", "error", "content_filter"):
        raise RouteError(f"The server gave up on the request (finish_reason {finish}). Look in its log.")
    return choices[0]


def read_text_reply(answer: object, ask: Ask) -> Reply:
    """A completion or a chat whose ids, if it shows any, are taken only where they spell its text."""
    choice = only_choice(answer)
    ended = dig(choice, "finish_reason") == "stop"
    text = required(choice, "text", str) if dig(choice, "message") is None else optional(choice, "message.content", str)
    returned = optional(answer, "usage.completion_tokens", int)
    if returned is None and dig(choice, "finish_reason") != "length":
        raise RouteError("The server's reply has neither ids nor usage, so its length is unknown. Turn usage on.")
    seen = id_list(choice, "prompt_token_ids") or id_list(answer, "prompt_token_ids")
    count = optional(answer, "usage.prompt_tokens", int) if seen is None else len(seen)
    cached = optional(answer, "usage.prompt_tokens_details.cached_tokens", int)
    reply = Reply(None, text or "", None, ask.count if returned is None else returned, count, seen, cached)
    pairs = zip(
        optional(choice, "logprobs.tokens", list) or [],
        optional(choice, "logprobs.token_logprobs", list) or [],
        strict=False,
    )
    entries = optional(choice, "logprobs.content", list) or [
        {"token": token, "logprob": value} for token, value in pairs
    ]
    if dig(choice, "message") is None:
        return with_ids(reply, entries, ask, ended)
    calls = optional(choice, "message.tool_calls", list) or []
    reply = replace(
        reply, calls=tuple((str(dig(one, "function.name")), dig(one, "function.arguments")) for one in calls)
    )
    is_parsed = calls or dig(choice, "message.reasoning_content") or dig(choice, "message.reasoning")
    if (tokens := id_list(choice, "token_ids")) and len(tokens) == reply.returned:
        top = with_logprobs(tokens, entries, ask) if len(entries) == len(tokens) else None
        return replace(reply, tokens=tokens, top=top, text="" if is_parsed else reply.text)
    if not is_parsed:
        return with_ids(reply, entries, ask, ended)
    # A parser has taken the text apart, so only the listed tokens still spell all of it.
    found = with_ids(replace(reply, text=spelt(entries)), entries, ask, ended or bool(calls))
    return replace(found, text="" if found.tokens else reply.text)
