"""A prompt, and how one entry of a file becomes one, whatever the file's format."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from driftmatrix.chat import Chat, Message, parsed
from driftmatrix.errors import InputError
from driftmatrix.picture import Picture, read_pictures
from driftmatrix.prompts.data_sets import has_nothing_to_answer, standard_entry
from driftmatrix.prompts.fields import Fields, filled, first_text, text_of
from driftmatrix.prompts.keys import BODY_KEYS, ID_KEYS, MESSAGE_KEYS, RECORDED_KEYS, SYSTEM_KEYS, prompt_keys
from driftmatrix.prompts.messages import is_message, to_messages
from driftmatrix.prompts.token_ids import id_rows, is_id_list
from driftmatrix.prompts.unsupported import check_entry

_OF_A_CHAT = ("tools", "chat_template_kwargs")
_NO_OPTIONS = ("chat_template", "tokenize", "tools", "conversation", "add_generation_prompt", "continue_final_message")
"""Arguments of transformers' own, which are no variables of a template."""


@dataclass(frozen=True)
class Prompt:
    """Exactly one of `text`, `messages` and `ids` is set."""

    name: str
    text: str | None = None
    messages: tuple[Message, ...] | None = None
    """Each has a `role` and a `content`. The last is never the assistant's."""
    ids: tuple[int, ...] | None = None
    expect: str | None = None
    unread: tuple[str, ...] = ()
    """The entry's keys that hold a recorded output, such as `output_ids`. Nothing is compared with them."""
    tools: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)
    """Its `chat_template_kwargs`."""
    pictures: tuple[Picture, ...] = ()

    @property
    def chat(self) -> Chat | None:
        return None if self.messages is None else Chat.of(self.messages, self.tools, self.options, self.pictures)


def to_prompts(entry: object, folder: Path = Path()) -> list[Prompt]:
    """The prompts of a JSON value or a table's row, with plain keys: one, but for a batch of ids or an empty row.

    The name is empty if the entry gives none. The caller adds the file and the line to an error. A picture's path
    starts from `folder`.
    """
    given = entry if isinstance(entry, dict) else {"prompt": entry}
    if has_nothing_to_answer(given):
        return []
    fields = standard_entry(filled(given))
    key = _body_key(fields, given)
    body, system = fields[key], system_text(fields)
    prompt = Prompt(
        (first_text(fields, "name", "id") or "").strip(),
        expect=first_text(fields, "expect", "expected"),
        unread=tuple(key for key in RECORDED_KEYS if key in fields and not _is_setting(key, fields[key])),
    )
    if key in MESSAGE_KEYS or is_message(body[0] if isinstance(body, list) else body):
        prompt = with_chat(prompt, body, system, fields, partial(read_pictures, folder=folder, anywhere=True))
        assert prompt.chat
        check_entry(
            {key: one for key, one in fields.items() if key not in _OF_A_CHAT}, "\n".join(prompt.chat.texts), True
        )
        return [prompt]
    if key in ID_KEYS or is_id_list(body):
        if system is not None:
            raise InputError(
                f"a system text cannot be put before the token ids in {key}. "
                "Remove it if the ids hold it already, or write both as messages."
            )
        if not prompt.unread and "attention_mask" not in fields:  # ids that a program made are final
            check_entry({key: value for key, value in fields.items() if key not in ("add_special_tokens", "images")})
        prompt = replace(prompt, pictures=read_pictures(fields.get("images"), folder, anywhere=True))
        rows = id_rows(key, body, fields.get("attention_mask"))
        numbered = prompt.name and len(rows) > 1
        return [
            replace(prompt, name=f"{prompt.name}, row {number}" if numbered else prompt.name, ids=ids)
            for number, ids in enumerate(rows, 1)
        ]
    text = text_of(key, body)
    if not text.strip():
        raise InputError(f"{key} is only white space. Fill it in, or remove the entry.")
    chat = system is not None and not _is_rendered(text, system)
    check_entry(fields, text, chat)
    return [replace(prompt, messages=to_messages(text, system)) if chat else replace(prompt, text=text)]


def with_chat(
    prompt: Prompt, turns: object, system: str | None, fields: Fields, read: Callable[[object], tuple[Picture, ...]]
) -> Prompt:
    """`prompt` with these turns, and the tools and options in `fields`. A table holds those as JSON in a text."""
    sources: list[object] = []
    messages = to_messages(turns, system, sources)
    tools, options = (parsed(fields.get(key)) for key in _OF_A_CHAT)
    if not isinstance(tools or [], list) or not all(isinstance(one, dict) for one in tools or ()):
        raise InputError("tools must be a list of objects, as in a request to OpenAI's API.")
    if not isinstance(options or {}, dict):
        raise InputError("chat_template_kwargs must be an object.")
    if refused := [name for name in options or () if name in _NO_OPTIONS]:
        raise InputError(f"chat_template_kwargs has {refused[0]}, which is not read. Give the rendered text as prompt.")
    return replace(prompt, messages=messages, tools=tuple(tools or ()), options=options or {}, pictures=read(sources))


def system_text(fields: Fields) -> str | None:
    texts = {key: first_text(fields, key) for key in SYSTEM_KEYS if key in fields}
    if len(set(texts.values())) > 1:
        raise InputError(f"has different system texts in {' and '.join(texts)}. Keep one.")
    return next(iter(texts.values()), None)


def _body_key(fields: Fields, given: Fields) -> str:
    bodies = [key for key in BODY_KEYS if key in fields]
    if len(bodies) > 1:
        raise InputError(f"has both {bodies[0]} and {bodies[1]}, and either could be the prompt. Keep one.")
    if bodies:
        return bodies[0]
    if empty := [key for key in prompt_keys(given) if key not in fields]:
        raise InputError(f"{empty[0]} is empty. Fill it in, or remove the entry.")
    raise InputError(f"no prompt among the keys {reprlib.repr(list(given))}. Give prompt, messages or input_ids.")


def _is_setting(key: str, value: object) -> bool:
    """In a request, `"logprobs": true` and `"top_logprobs": 5` are settings and record nothing."""
    return key.endswith("logprobs") and isinstance(value, int | str) and str(value).strip().isalnum()


def _is_rendered(text: str, system: str) -> bool:
    """Whether `text` holds the system text already: at its start, or after a template's markup."""
    return text.startswith(f"{system}\n") or (text.startswith(("<", "[")) and system in text)
