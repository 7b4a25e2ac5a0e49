"""Prompts given as a conversation."""

import re
import reprlib
from typing import Any

from driftmatrix.errors import InputError, suggest
from driftmatrix.prompts.fields import Fields, text_of
from driftmatrix.prompts.keys import BODY_KEYS, prompt_keys

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
}
_NOT_TEXT = ("tool_calls", "function_call", "tools", "images", "audio")


def is_message(value: object) -> bool:
    if not isinstance(value, dict) or not value.keys() & {"role", "from"} or value.keys() & set(BODY_KEYS):
        return False
    return bool(value.keys() & {"content", "value"}) or not prompt_keys(value)


def user_texts(turns: list[Any]) -> list[object]:
    """The content of each user turn, as it was written."""
    return [_written(turn) for number, turn in enumerate(turns, 1) if _role(turn, number) == "user"]


def to_messages(value: object, system: str | None) -> tuple[dict[str, str], ...]:
    """The turns up to where the model answers, after the `system` text if there is one."""
    if isinstance(value, str):
        value = {"role": "user", "content": value}
    turns: list[Any] = value if isinstance(value, list) else [value]
    roles = [_role(turn, number) for number, turn in enumerate(turns, 1)]
    if roles and roles[-1] == "assistant" and turns[-1].get("prefix") is True:
        raise InputError(
            f"message {len(turns)} has prefix, which asks the model to continue it and is not read. "
            "Give the rendered text as prompt."
        )
    while roles and roles[-1] == "assistant":
        roles.pop()
    if "user" not in roles:
        raise InputError("the conversation has no user turn, so there is nothing to answer. Add one.")
    messages = [{"role": role, "content": _content(turns[at], at + 1)} for at, role in enumerate(roles)]
    if system is not None and messages[0] != {"role": "system", "content": system}:
        if roles[0] == "system":
            raise InputError("has both a system key and a system message. Keep one.")
        messages.insert(0, {"role": "system", "content": system})
    return tuple(messages)


def _role(turn: object, number: int) -> str:
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise InputError(
            f'message {number} is {reprlib.repr(turn)}, with no role. Write {{"role": "user", "content": "..."}}.'
        )
    if (known := _ROLES.get(role.strip().lower())) is None:
        mend = suggest(role[:40], set(_ROLES.values()))
        raise InputError(f"message {number} has the unknown role {reprlib.repr(role)}. {mend}")
    return known


def _written(turn: Fields) -> object:
    return turn.get("content", turn.get("value"))


def _content(turn: Fields, number: int) -> str:
    for key in _NOT_TEXT:
        if turn.get(key):
            mend = "Only text is audited." if key in ("images", "audio") else "Give the rendered text as prompt."
            raise InputError(f"message {number} has {key}, which is not read. {mend}")
    content = _written(turn)
    if content is None:
        raise InputError(f'message {number} has no content. Add "content": "...".')
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and (medium := re.search("image|video|audio|file", f"{part.get('type')} {[*part]}")):
            raise InputError(f"message {number} holds a part of type {medium[0]}. Only text is audited, so remove it.")
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], dict):
        content = content[0].get("text", content)  # OpenAI's parts; servers differ on how they join several
    return text_of(f"the content of message {number}", content)
