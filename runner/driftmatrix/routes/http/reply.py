"""What is asked of a server, what comes back, and the checks that every reply must pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from driftmatrix.chat import Chat
from driftmatrix.errors import RouteError
from driftmatrix.routes.answer import Listed
from driftmatrix.sampler import Sampler
from driftmatrix.statement import Statement

Form = Literal["ids", "text", "chat"]
"""How a prompt is sent."""


class Speller(Protocol):
    def id_of(self, spelt: bytes) -> int | None: ...
    def usual_id_of(self, spelt: bytes) -> int | None: ...
    def spellings(self, token: int) -> list[bytes]: ...


@dataclass(frozen=True)
class Ask:
    """`count` tokens after `ids`: fewer only with `stop_at_eos`, and then the last is an end token."""

    ids: tuple[int, ...]
    count: int
    eos_ids: frozenset[int]
    stop_at_eos: bool
    vocab: int
    use_cache: bool = False
    sampler: Sampler | None = None
    text: str | None = None
    """The prompt for a server that takes text. None if no text is tokenized to `ids`."""
    chat: Chat | None = None
    speller: Speller | None = None
    thinking: bool = False
    adapter_fields: Mapping[str, object] = field(default_factory=dict)
    """What a request's body holds to be served with the right adapter."""

    @property
    def prompt_text(self) -> str:
        if self.text is None:
            raise RouteError(
                "The server takes only text, and no text is tokenized to this prompt's ids. Give the prompt as text."
            )
        return self.text

    @property
    def chat_fields(self) -> dict[str, Any]:
        """Its messages, with any tools and options of the template."""
        if self.chat is None:
            raise RouteError("The server takes only chat messages, and this prompt is none. Use prompts=chat.")
        return self.chat.body()

    @property
    def template_options(self) -> dict[str, Any]:
        return {"chat_template_kwargs": {"enable_thinking": self.thinking, **(self.chat.options if self.chat else {})}}

    def sampling(self, no_top_k: int) -> dict[str, float]:
        """The three settings that every dialect spells alike. `no_top_k` is its value for no limit."""
        sampler = self.sampler or Sampler(0)
        return {"temperature": sampler.temperature, "top_k": sampler.top_k or no_top_k, "top_p": sampler.top_p}


@dataclass(frozen=True)
class Reply:
    """`tokens` is None where the server gave text alone. `text` leaves out special tokens.

    `top` holds one entry a token: logprobs in nats by id. An entry is empty where nothing trustworthy came
    back for that token. `prompt_tokens` and `prompt_ids` are what the server says it saw, which may not be what
    was sent.
    """

    tokens: tuple[int, ...] | None
    text: str
    top: tuple[Listed, ...] | None
    returned: int
    prompt_tokens: int | None = None
    prompt_ids: tuple[int, ...] | None = None
    cached_tokens: int | None = None
    retries: int = 0
    seconds: float = 0.0
    ambiguous: bool = False
    """The server listed its tokens, but not so that their ids are certain."""
    assumed: int | None = None
    """The first step whose id is the likely one and not the only one. No drift may rest on it, or on later steps."""
    calls: tuple[tuple[str, Any], ...] | None = None
    """For a chat, each tool call's name and arguments as the server parsed them."""
    aborted: Statement | None = None
    """Why the server gave up on the whole request. The reply is then that to the longest one which it finished."""


def inconsistent(fault: str) -> RouteError:
    return RouteError(f"The server's reply is inconsistent: {fault}. Look in its log, and in that of any proxy.")


def checked(ask: Ask, reply: Reply, *, ended: bool) -> Reply:
    """The reply, cut after the first end token if the ask stops there. `ended`: the server says it met an end token."""
    if reply.returned > ask.count:
        raise inconsistent(f"{reply.returned} tokens came back where {ask.count} were asked for")
    if reply.tokens is None:
        complete = ask.stop_at_eos and ended and reply.returned >= 0
    else:
        _check_ids(ask, reply, reply.tokens)
        ends = [index + 1 for index, token in enumerate(reply.tokens) if token in ask.eos_ids]
        if complete := ask.stop_at_eos and bool(ends):
            top = None if reply.top is None else reply.top[: ends[0]]
            reply = replace(reply, tokens=reply.tokens[: ends[0]], top=top, returned=ends[0])
    if reply.returned < ask.count and not complete:
        raise RouteError(f"The server returned {reply.returned} of {ask.count} tokens. {_why_short(ask, reply, ended)}")
    return reply


def _check_ids(ask: Ask, reply: Reply, tokens: tuple[int, ...]) -> None:
    if len(tokens) != reply.returned:
        raise inconsistent(f"it counts {reply.returned} tokens but lists {len(tokens)} ids")
    if reply.top is not None and len(reply.top) != len(tokens):
        raise inconsistent(f"it has logprobs for {len(reply.top)} of {len(tokens)} tokens")
    for token in (*tokens, *(token for step in reply.top or () for token in step)):
        if not 0 <= token < ask.vocab:
            raise RouteError(
                f"The server returned token id {token}, outside the model's vocabulary of {ask.vocab}. "
                "Set `model` to the checkpoint that the server serves."
            )


def _why_short(ask: Ask, reply: Reply, ended: bool) -> str:
    if not ended:
        return f"Check that its context holds {len(ask.ids) + ask.count} tokens, and that it does not cap the output."
    if reply.tokens is None or (reply.tokens and reply.tokens[-1] in ask.eos_ids):
        return "It stopped at an end token, and cannot be made to go on past one. Set eos=stop."
    return (
        f"It stopped without one of the model's end tokens {sorted(ask.eos_ids)}. "
        "Remove its stop strings and extra stop tokens, or lower output."
    )
