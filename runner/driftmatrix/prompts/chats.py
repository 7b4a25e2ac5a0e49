"""Requests that are chats."""

from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from driftmatrix.chat import Chat
from driftmatrix.errors import InputError
from driftmatrix.prompts.requests import Encoder
from driftmatrix.trace import Request

_MARK = "QZQZQ"
"""Stands for a message's text, to find what a template writes around it."""
_MOST_MESSAGES = 32


class Coder(Encoder, Protocol):
    def decode(self, ids: tuple[int, ...], special: bool = True) -> str: ...


def rendered(chat: Chat, encoder: Encoder, thinking: bool | None) -> tuple[int, ...]:
    return tuple(encoder.encode_chat(chat, thinking))


def as_chat(request: Request, text: str, coder: Coder, thinking: bool | None) -> Request:
    """The request itself if it is a chat or has a chat's ids, and otherwise one in which the user says `text`."""
    chat = request.chat or _messages_behind(request.ids, coder, thinking) or Chat.of_turns(("user", text))
    return replace(request, ids=rendered(chat, coder, thinking), chat=chat)


def _messages_behind(ids: tuple[int, ...], coder: Coder, thinking: bool | None) -> Chat | None:
    """The fewest messages that the template turns into these very ids, as with a prompt from a record or a log."""
    text = coder.decode(ids)
    for count in range(1, _MOST_MESSAGES + 1):
        roles = ["system"] * (1 - count % 2) + ["user", "assistant"] * count
        with suppress(InputError):  # a template may refuse a system message
            frame = coder.decode(
                rendered(Chat.of_turns(*((role, _MARK) for role in roles[:count])), coder, thinking)
            ).split(_MARK)
            if not text.endswith(frame[-1]):
                return None
            said = _between(frame, text)
            messages = Chat.of_turns(*zip(roles, said, strict=False))
            if (
                len(said) == count
                and not any(_has_special_tokens(one, coder) for one in said)
                and rendered(messages, coder, thinking) == ids
            ):
                return messages
    return None


def _between(frame: list[str], text: str) -> list[str]:
    """What `text` has in each gap between the parts of `frame`; nothing if it lacks a part."""
    if len(frame) < 2 or not text.startswith(frame[0]):
        return []
    rest, said = text.removeprefix(frame[0]).removesuffix(frame[-1]), []
    for part in frame[1:-1]:
        if not part or part not in rest:
            return []
        one, rest = rest.split(part, 1)
        said.append(one)
    return [*said, rest]


def _has_special_tokens(text: str, coder: Coder) -> bool:
    ids = tuple(coder.encode(text)[len(coder.encode("")) :])
    return coder.decode(ids) != coder.decode(ids, special=False)
