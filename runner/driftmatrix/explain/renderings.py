"""How the prompt that a server ran differs from the one that the model's tokenizer and template give."""

from collections.abc import Iterator
from contextlib import suppress
from difflib import SequenceMatcher

from driftmatrix.chat import Chat, functions_in, text_of
from driftmatrix.errors import InputError
from driftmatrix.judge.tokens import first_difference
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Request, Trace

_SHOWN = 40
"""Tokens of an edit that a finding quotes."""
_AROUND = 150
"""Tokens on each side of an edit that the two renderings show."""
_TELLING = 3
"""A count alone names a slip only if it is off by so many tokens, since many things add one or two."""

Ids = tuple[int, ...]


def slips(request: Request, tokenizer: Tokenizer, thinking: bool | None) -> Iterator[tuple[str, Ids]]:
    """What front ends are known to make of a prompt."""
    ids = request.ids
    if (bos := tokenizer.bos_id) is not None:
        yield "doubled_bos" if ids[0] == bos else "added_bos", (bos, *ids)
        yield from [("missing_bos", ids[1:])] * (ids[0] == bos)
    if not (chat := request.chat):
        return
    for name, other, how in _chats(chat):
        for setting in (True, False) if name is None else (thinking,):
            with suppress(InputError):
                made = tuple(tokenizer.encode_chat(other, setting, **how))
                yield from [(name or f"thinking_{'on' if setting else 'off'}", made)] * (made != ids)
    yield "no_template", tuple(tokenizer.encode("\n".join(chat.texts)))
    if chat.messages[0]["role"] != "system" and (bare := _without_system(chat, tokenizer, thinking)):
        yield "no_system", bare


def _chats(chat: Chat) -> Iterator[tuple[str | None, Chat, dict[str, bool]]]:
    """Each has a name, and how it is rendered. The one without a name is rendered with thinking on and off."""
    messages = chat.messages
    yield (
        None,
        Chat.of(messages, chat.tools, {k: v for k, v in chat.options.items() if k != "enable_thinking"}, chat.pictures),
        {},
    )
    yield "no_options", Chat.of(messages, chat.tools, pictures=chat.pictures), {}
    yield "no_generation_prompt", chat, {"opens_a_turn": False}
    yield "no_tools", chat.but(tools=()), {}
    yield "no_tool_calls", chat.but([{k: v for k, v in one.items() if k != "tool_calls"} for one in messages]), {}
    if any(map(functions_in, messages)):
        yield "arguments_as_text", chat, {"as_given": True}
    if chat.pictures:
        yield (
            "no_pictures",
            Chat.of([{**one, "content": text_of(one)} for one in messages], chat.tools, chat.options),
            {},
        )
        return
    in_parts, empty = [isinstance(one["content"], list) for one in messages], [not one["content"] for one in messages]
    for picked in (in_parts, empty, [True] * len(messages)):
        printed = [
            {**one, "content": _printed(one["content"])} if on else one
            for one, on in zip(messages, picked, strict=True)
        ]
        yield "content_as_list", chat.but(printed), {}


def _printed(content: object) -> str:
    return repr(content if isinstance(content, list) else [{"type": "text", "text": content}])


def _without_system(chat: Chat, tokenizer: Tokenizer, thinking: bool | None) -> Ids | None:
    """The chat without the system prompt that the model's template adds by itself, if it adds one."""
    try:
        marked = tokenizer.render(chat.but([{"role": "system", "content": "\x01"}, *chat.messages]), thinking)
    except InputError:
        return None
    head, _, rest = marked.partition("\x01")
    opening = head.partition("system")[0]  # what starts any turn
    start = rest.find(opening) if opening else -1
    return tuple(tokenizer.encode(rest[start:])) if start >= 0 else None


def of_a_chat(request: Request, live: Trace, tokenizer: Tokenizer, thinking: bool | None) -> Statement | None:
    """For a chat that live ran as other ids, or as another number of them. None if nothing more can be said."""
    seen, count = live.prompt_ids, live.served and live.served["prompt_tokens"]
    known = [
        (name, ids) for name, ids in slips(request, tokenizer, thinking) if (ids == seen if seen else len(ids) == count)
    ]
    if (
        seen
        and request.pictures
        and (shown := seen.count(mark := tokenizer.processor.placeholder)) not in (0, request.ids.count(mark))
    ):
        return state("placeholders", seen=shown, asked=request.ids.count(mark), pictures=len(request.pictures))
    if seen:
        return edit(tokenizer, request.ids, seen, known[0][0] if known else None, "ids")
    if request.pictures:
        return state(
            "miscount.pictures",
            seen=count,
            asked=len(request.ids),
            placeholders=request.ids.count(tokenizer.processor.placeholder),
        )
    is_telling = len({ids for _, ids in known}) == 1 and abs(len(known[0][1]) - len(request.ids)) >= _TELLING
    return edit(tokenizer, request.ids, known[0][1], known[0][0], "count") if is_telling else None


def edit(tokenizer: Tokenizer, asked: Ids, seen: Ids, slip: str | None, evidence: str) -> Statement:
    """The first difference, and both renderings around it as `ours` and `theirs`."""
    start = first_difference(asked, seen) or 0
    blocks = SequenceMatcher(None, asked[start:][:2000], seen[start:][:2000], autojunk=False).get_matching_blocks()
    same = next((block for block in blocks if block.size >= 4), blocks[-1])  # a few tokens may agree by chance

    def around(ids: Ids, changed: int) -> str:
        first, last = max(0, start - _AROUND), start + min(changed, 2 * _AROUND) + _AROUND
        return "..." * (first > 0) + tokenizer.decode(ids[first:last]) + "..." * (last < len(ids))

    removed, added = (
        tokenizer.decode(ids[start:][: min(size, _SHOWN)]) for ids, size in ((asked, same.a), (seen, same.b))
    )
    shown = {"removed": removed, "added": added, "ours": around(asked, same.a), "theirs": around(seen, same.b)}
    return state("front_end.edit", **shown, start=start, seen=len(seen), asked=len(asked), slip=slip, evidence=evidence)
