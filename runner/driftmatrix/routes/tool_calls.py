"""Holds a reply's tool calls against the text that the model generated, to tell a parser's fault from the model's."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from driftmatrix.chat import Chat, parsed
from driftmatrix.errors import InputError
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.statement import Statement, state

Call = tuple[str, Any]
"""A function's name, and its arguments."""

_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "get_weather", "description": "Today's weather.", "parameters": _CITY}}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'}}
ASKING = Chat.of([{"role": "user", "content": "What is the weather in Oslo?"}], [TOOL])
CALLING = ASKING.but([*ASKING.messages, {"role": "assistant", "content": "", "tool_calls": [_CALL]}])
ANSWERED = ASKING.but([*CALLING.messages, {"role": "tool", "tool_call_id": _CALL["id"], "content": "Snow, -3 C"}])
_SHOWN = 120


def shows_tools(tokenizer: Tokenizer) -> bool:
    """Whether the model's template has a place for tools."""
    with suppress(InputError):
        return "get_weather" in tokenizer.render(ASKING, None)
    return False


def check_calls(
    text: str, calls: Sequence[Call], chat: Chat, tokenizer: Tokenizer
) -> tuple[Statement | None, Statement | None]:
    """A fault of the parser, and a fault of the model. `text` is that of the tokens, with the special ones.

    A call counts as written only after the mark that the model's own template puts before one.
    """
    text, mark = text.rpartition("</think>")[2].strip(), _mark(tokenizer)
    offered = {tool.get("function", tool).get("name") for tool in chat.tools}
    parts = [] if mark is None else text.split(mark)[1:] if mark else [text]
    written = [call for part in parts for call in _calls_at(part.strip())]
    given = [(name, parsed(arguments)) for name, arguments in calls]
    for name, arguments in (call for call in given if call not in written):
        others = [own for other, own in written if other == name]
        if others or not all(_is_in(word, text) for word in (name, *_words(arguments))):
            shown = {"given": _short(arguments), "written": _short(others[0]) if others else text[:_SHOWN]}
            return state("parser.changed", name=name, **shown), None
    for name, arguments in written:
        if name in offered and written.count((name, arguments)) > given.count((name, arguments)):
            return state("parser.dropped", name=name, written=_short(arguments)), None
    is_malformed = (mark and any(not any(_calls_at(part.strip())) for part in parts)) or any(
        isinstance(arguments, str) for _, arguments in given
    )
    return None, state("note.malformed_call") if is_malformed else None


def _mark(tokenizer: Tokenizer) -> str | None:
    """What the template writes just before a call's JSON, such as `<tool_call>`. None if it writes calls otherwise."""
    with suppress(InputError):
        before, after = (
            tokenizer.render(chat, None, opens_a_turn=opens) for chat, opens in ((ASKING, True), (CALLING, False))
        )
        start = next(
            (at for at, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), len(before)
        )
        turn = after[start:].rpartition("</think>")[2]
        for at in (at for at, letter in enumerate(turn) if letter == "{"):
            if any(_calls_at(turn[at:])):
                return "".join(turn[:at].rstrip("[ \n").split()[-1:])
    return None


def _calls_at(text: str) -> Iterator[Call]:
    """The calls in the JSON that the text starts with."""
    with suppress(ValueError, RecursionError):
        value = json.JSONDecoder().raw_decode(text)[0]
        for one in value if isinstance(value, list) else [value]:
            if isinstance(one, dict) and isinstance(one.get("name"), str) and one.keys() & {"arguments", "parameters"}:
                yield one["name"], parsed(one.get("arguments", one.get("parameters")))


def _words(arguments: Any) -> Iterator[str]:
    """The keys and the texts in a call's arguments. A parser may rightly spell a number or a truth value otherwise."""
    if isinstance(arguments, dict | list):
        for item in (*arguments, *arguments.values()) if isinstance(arguments, dict) else arguments:
            yield from _words(item)
    elif isinstance(arguments, str):
        yield arguments.strip()


def _is_in(word: str, text: str) -> bool:
    return any(
        form in text
        for form in (word, repr(word)[1:-1], *(json.dumps(word, ensure_ascii=flag)[1:-1] for flag in (True, False)))
    )


def _short(arguments: Any) -> str:
    return (arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))[:_SHOWN]
