"""Renders a conversation with a model's chat template, in whichever form of content that template reads."""

from collections.abc import Callable, Iterator
from typing import Any

from driftmatrix.chat import Chat, Message, functions_in, parsed, text_of
from driftmatrix.errors import InputError

Apply = Callable[..., str]
"""transformers' `apply_chat_template`."""


def render(apply: Apply, chat: Chat, thinking: bool | None, as_given: bool = False, opens_a_turn: bool = True) -> str:
    """With `thinking` None, the template decides. With `as_given`, the messages reach it just as they were sent."""
    options: dict[str, Any] = ({} if thinking is None else {"enable_thinking": thinking}) | chat.options
    options |= {"tools": chat.tools} if chat.tools else {}
    failure: object = "it prints a list of parts as it is, or leaves the text out"
    for messages in [chat.messages] if as_given else _forms(chat):
        try:
            text = apply(messages, tokenize=False, add_generation_prompt=opens_a_turn, **options)
        except Exception as error:  # a template raises whatever its author chose
            failure = error
            continue
        if as_given or _was_read(chat, messages, text):
            return text
    raise InputError(f"the model's chat template refuses these messages ({failure}). Reword them.")


def _forms(chat: Chat) -> Iterator[list[Message]]:
    """As it is, with all content in parts, and with all content as text."""
    messages = chat.messages
    for function in (function for message in messages for function in functions_in(message)):
        function["arguments"] = parsed(function.get("arguments", {}))
    yield messages
    yield [{**one, "content": _in_parts(one["content"])} for one in messages]
    if not chat.pictures:
        yield [{**one, "content": text_of(one)} for one in messages]


def _in_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _was_read(chat: Chat, messages: list[Message], text: str) -> bool:
    """A template for the other form prints a list as Python does, or takes a text's letters for parts."""
    last = next((one for one in reversed(chat.messages) if one["role"] == "user"), chat.messages[-1])
    words = text_of(last).split()
    is_printed = any(
        repr(part) in text for one in messages if isinstance(one["content"], list) for part in one["content"]
    )
    return not is_printed and (not words or words[0][:8] in text)
