"""Prompts given as a conversation."""

import re
import reprlib
from typing import Any

from driftmatrix.chat import Message, functions_in
from driftmatrix.errors import InputError, suggest
from driftmatrix.prompts.fields import Fields, filled, text_of
from driftmatrix.prompts.keys import BODY_KEYS, prompt_keys

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant"),
}
_NOT_READ = {
    "function_call": "Write it as tool_calls.",
    "tools": "Put tools beside messages.",
    "images": "Put each picture into content, as a part of type image_url.",
    "audio": "Audio is not audited.",
}
_KEPT = ("tool_calls", "tool_call_id", "name", "reasoning_content")
"""The fields besides content that a template may print."""


def is_message(value: object) -> bool:
    if not isinstance(value, dict) or not value.keys() & {"role", "from"} or value.keys() & set(BODY_KEYS):
        return False
    return bool(value.keys() & {"content", "value"}) or not prompt_keys(value)


def user_texts(turns: list[Any]) -> list[object]:
    """The content of each user turn, as it was written."""
    return [_written(turn) for number, turn in enumerate(turns, 1) if _role(turn, number) == "user"]


def to_messages(value: object, system: str | None, pictures: list[object] | None = None) -> tuple[Message, ...]:
    """The turns up to where the model answers, after the `system` text if there is one.

    The source of each picture is added to `pictures`.
    """
    pictures = [] if pictures is None else pictures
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
    messages = [{"role": role, **_said(turns[at], at + 1, pictures)} for at, role in enumerate(roles)]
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


def _said(turn: Fields, number: int, pictures: list[object]) -> Message:
    for key, mend in _NOT_READ.items():
        if turn.get(key):
            raise InputError(f"message {number} has {key}, which is not read. {mend}")
    kept, content = {key: turn[key] for key in _KEPT if turn.get(key)}, _written(turn)
    calls = kept.get("tool_calls", [])
    if not (isinstance(calls, list) and all(isinstance(one, dict) for one in calls)) or not all(
        isinstance(one, dict) and one.get("name") for one in functions_in(kept)
    ):
        raise InputError(f"the tool_calls of message {number} must be a list, each with a function that has a name.")
    if content is None and not calls:
        raise InputError(f'message {number} has no content. Add "content": "...".')
    parts = [
        _part(one, number, pictures)
        for one in (content if isinstance(content, list) else ["" if content is None else content])
    ]
    return {"content": parts[0]["text"] if len(parts) == 1 and "text" in parts[0] else parts or "", **kept}


def _part(part: object, number: int, pictures: list[object]) -> dict[str, str]:
    """OpenAI's forms, and transformers' own. A table fills the fields of other kinds of part with null."""
    fields = filled(part) if isinstance(part, dict) else {}
    medium = re.search("image|video|audio|file", f"{fields.get('type')} {[*fields]}")
    if medium and medium[0] != "image":
        raise InputError(f"message {number} holds a part of type {medium[0]}. Only text and pictures are audited.")
    if medium:
        source = next((fields[key] for key in ("image_url", "url", "path", "image") if key in fields), None)
        pictures.append(source.get("url") if isinstance(source, dict) else source)
        return {"type": "image"}
    text = part.get("text", part) if isinstance(part, dict) else part
    return {"type": "text", "text": text_of(f"the content of message {number}", text)}
