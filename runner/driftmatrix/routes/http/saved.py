"""A request and its reply as someone saved them, in any of the dialects. The reply's shape says which."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from driftmatrix.chat import Chat
from driftmatrix.errors import RouteError
from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.picture import read_pictures
from driftmatrix.prompts.prompt import Prompt, with_chat
from driftmatrix.routes.answer import token_ids
from driftmatrix.routes.http import openai, sglang
from driftmatrix.routes.http.fields import dig, id_list, optional
from driftmatrix.routes.http.llamacpp_decode import align
from driftmatrix.routes.http.reply import Ask, Reply, checked
from driftmatrix.routes.http.standard import read_text_reply
from driftmatrix.routes.http.streamed import joined
from driftmatrix.sampler import Sampler

_NEUTRAL = {
    **dict.fromkeys(("min_p", "presence_penalty", "frequency_penalty", "dry_multiplier", "xtc_probability"), 0),
    **dict.fromkeys(("mirostat", "dynatemp_range", "min_tokens", "min_new_tokens", "use_beam_search"), 0),
    **dict.fromkeys(("repetition_penalty", "repeat_penalty", "typical_p"), 1),
    **dict.fromkeys(("logit_bias", "grammar", "json_schema", "regex", "guided_json", "structured_outputs"), 0),
}
"""Settings that change which token is chosen, at the values where they do not. Empty counts as 0."""
_RENDERING = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "chat_template": "",
    "mm_processor_kwargs": {},
}
"""Fields that would change a chat's prompt, at the values where they do not."""
_OPTIONS = ("reasoning_effort", "documents")
"""Fields of a request that servers pass on to the template."""
_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d\d? [A-Z][a-z]+ \d{4}|[A-Z][a-z]+ \d\d?, \d{4}")
_WHEN_SAMPLING = ("min_p", "typical_p", "xtc_probability")


@dataclass(frozen=True)
class Saved:
    prompt: tuple[int, ...]
    reply: Reply
    settings: Mapping[str, Any]
    """The sampling settings that the request or the reply states."""
    unmodelled: str | None
    """A setting with which the choices cannot be tested."""
    chat: Chat | None = None


def read_saved(request: Any, answer: Any, tokenizer: Tokenizer, vocab: int, folder: Path) -> Saved:
    """A picture's path starts from `folder`."""
    if not isinstance(request, dict) or not isinstance(answer := joined(answer), dict):
        raise RouteError("the request and the reply must each be a JSON object, as they were sent.")
    if "messages" in request:
        return _read_chat(request, answer, tokenizer, vocab, folder)
    prompt, is_text = _prompt(request, answer, tokenizer.encode, vocab)
    settings = {**request, **(dig(request, "sampling_params") or {})}  # type: ignore[dict-item]
    ask = Ask(prompt, 0, frozenset(), False, vocab)
    if "choices" in answer:
        reply = openai.read_reply(answer, replace(ask, count=settings.get("max_tokens") or 16))
        if reply.tokens is not None and len(reply.tokens) != reply.returned:  # ids from logprobs may have gaps
            reply = replace(reply, tokens=None, top=None)
    elif "meta_info" in answer:
        reply = sglang.read_reply(answer, ask)
    elif "tokens_predicted" in answer:
        reply, settings = _llamacpp(answer), {**settings, **(optional(answer, "generation_settings", dict) or {})}
    else:
        raise RouteError("the reply is in none of the dialects: it has no choices, meta_info or tokens_predicted.")
    if is_text and reply.prompt_tokens not in (None, len(prompt)):
        raise RouteError(
            f"its prompt is text, of {reply.prompt_tokens} tokens for the server and {len(prompt)} for the model's "
            "tokenizer, so its ids are not known. Save requests of token ids."
        )
    if reply.returned:
        reply = checked(replace(ask, count=reply.returned), reply, ended=False)
    return Saved(prompt, reply, settings, _unmodelled(settings, "tokens_predicted" in answer))


def _read_chat(request: dict[str, Any], answer: Any, tokenizer: Tokenizer, vocab: int, folder: Path) -> Saved:
    """The prompt is what the model's template gives. The reply's own ids or count then show whether live ran that."""
    if unread := [key for key, usual in _RENDERING.items() if request.get(key) not in (None, usual)]:
        raise RouteError(f"the request sets {unread[0]}, which changes the prompt and is not read.")
    turns = request["messages"]
    if isinstance(turns, list) and turns and dig(turns[-1], "role") == "assistant":
        raise RouteError("its last message is the assistant's, which servers treat differently. Leave the request out.")
    chat = with_chat(Prompt(""), turns, None, request, partial(read_pictures, folder=folder)).chat
    assert chat
    chat = Chat.of(
        chat.messages,
        chat.tools,
        {key: request[key] for key in _OPTIONS if request.get(key)} | chat.options,
        chat.pictures,
    )
    prompt, most = (
        tuple(tokenizer.encode_chat(chat, None)),
        request.get("max_completion_tokens") or request.get("max_tokens"),
    )
    ask = Ask(prompt, most or 2**31, tokenizer.eos_ids, False, vocab, speller=tokenizer.spelling)
    reply = read_text_reply(answer, replace(ask, sampler=Sampler(1) if request.get("temperature") != 0 else None))
    if reply.returned >= 2**31:
        raise RouteError("the reply has neither ids nor usage, so its length is unknown.")
    reply = checked(replace(ask, count=reply.returned), reply, ended=False) if reply.returned else reply
    if (
        reply.prompt_ids
        and tokenizer.is_dated
        and len({_DATE.sub("", tokenizer.decode(ids)) for ids in (prompt, reply.prompt_ids)}) == 1
    ):
        prompt = reply.prompt_ids
    is_free = request.get("tool_choice") in (None, "auto")
    forced = None if is_free else "tool_choice"
    forced = forced or ("response_format" if dig(request, "response_format.type") not in (None, "text") else None)
    return Saved(
        prompt, reply if is_free else replace(reply, calls=None), request, forced or _unmodelled(request, False), chat
    )


def _prompt(request: Any, answer: Any, encode: Callable[[str], list[int]], vocab: int) -> tuple[tuple[int, ...], bool]:
    """The ids, and whether they had to be made from text."""
    given = next((request[name] for name in ("input_ids", "prompt", "text") if request.get(name)), None)
    given = given[0] if isinstance(given, list) and len(given) == 1 and not isinstance(given[0], int) else given
    if not isinstance(given, str):
        return token_ids("the request's prompt", given, vocab), False
    seen = id_list(answer, "choices.0.prompt_token_ids") or id_list(answer, "prompt_token_ids")
    return (token_ids("prompt_token_ids", seen, vocab), False) if seen else (tuple(encode(given)), True)


def _llamacpp(answer: Any) -> Reply:
    entries, returned = optional(answer, "completion_probabilities", list) or [], answer["tokens_predicted"]
    scored = tuple(token for entry in entries if isinstance(token := dig(entry, "id"), int))
    tokens = id_list(answer, "tokens") or (scored if len(scored) == returned else None)
    top = tuple(step or {} for step in align(tokens, entries)) if tokens and entries else None
    counts = optional(answer, "tokens_evaluated", int), None, optional(answer, "timings.cache_n", int)
    return Reply(tokens, optional(answer, "content", str) or "", top, returned, *counts)


def _unmodelled(settings: Mapping[str, Any], is_llamacpp: bool) -> str | None:
    sampled = settings.get("temperature") != 0
    for name, neutral in _NEUTRAL.items():
        if (
            settings.get(name) is not None
            and (settings[name] or 0) != neutral
            and (sampled or name not in _WHEN_SAMPLING)
        ):
            return name
    if is_llamacpp and settings.get("ignore_eos"):
        return "ignore_eos"  # which masks the end token there
    cuts_first = is_llamacpp and (settings.get("samplers") or [None])[0] != "temperature"
    return "top_p before the temperature" if sampled and cuts_first and settings.get("top_p", 1) < 1 else None
