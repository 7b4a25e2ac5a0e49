"""A conversation, with its tools, its template's options and its pictures."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from driftmatrix.picture import Picture

Message = dict[str, Any]
"""In OpenAI's form. Its content is a text or a list of parts, of which a picture's is just `{"type": "image"}`."""


@dataclass(frozen=True)
class Chat:
    _json: str
    """Keeps it hashable, and its keys in their order, which a template may print."""
    pictures: tuple[Picture, ...] = ()

    @classmethod
    def of(
        cls,
        messages: Sequence[Message],
        tools: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
        pictures: Sequence[Picture] = (),
    ) -> "Chat":
        return cls(json.dumps([list(messages), list(tools), dict(options or {})]), tuple(pictures))

    @classmethod
    def of_turns(cls, *turns: tuple[str, str]) -> "Chat":
        """Each turn is a role and its text."""
        return cls.of([{"role": role, "content": text} for role, text in turns])

    @property
    def messages(self) -> list[Message]:
        return list(json.loads(self._json)[0])

    @property
    def tools(self) -> list[Any]:
        return list(json.loads(self._json)[1])

    @property
    def options(self) -> dict[str, Any]:
        """Its `chat_template_kwargs`."""
        return dict(json.loads(self._json)[2])

    @property
    def texts(self) -> list[str]:
        return list(map(text_of, self.messages))

    def but(self, messages: Sequence[Message] | None = None, tools: Sequence[Any] | None = None) -> "Chat":
        own_messages, own_tools = (
            self.messages if messages is None else messages,
            self.tools if tools is None else tools,
        )
        return Chat.of(own_messages, own_tools, self.options, self.pictures)

    def body(self) -> dict[str, Any]:
        """As the fields of a request to a server, or of an entry in a prompt file."""
        urls, messages = iter([picture.url for picture in self.pictures]), self.messages
        for message in messages:
            if isinstance(content := message.get("content"), list):
                message["content"] = [
                    {"type": "image_url", "image_url": {"url": next(urls)}} if part["type"] == "image" else part
                    for part in content
                ]
            for function in functions_in(message):
                if not isinstance(arguments := function.get("arguments", {}), str):
                    function["arguments"] = json.dumps(arguments, ensure_ascii=False)
        more = {"tools": self.tools, "chat_template_kwargs": self.options}
        return {"messages": messages, **{name: value for name, value in more.items() if value}}


def text_of(message: Message) -> str:
    """vLLM and llama.cpp join a message's parts with a line break."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content if "text" in part)


def functions_in(message: Message) -> list[dict[str, Any]]:
    """The name and the arguments of each of its tool calls."""
    return [call.get("function", call) for call in message.get("tool_calls") or ()]


def parsed(arguments: Any) -> Any:
    """A call's arguments travel as JSON in a string, and a template expects an object."""
    with suppress(ValueError, RecursionError):
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    return arguments
