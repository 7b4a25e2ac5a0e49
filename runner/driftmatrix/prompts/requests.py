"""Prompts become requests: token ids of the length that the cell asks for."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Protocol

from driftmatrix.chat import Chat, text_of
from driftmatrix.errors import InputError
from driftmatrix.plan.cell import Cell
from driftmatrix.prompts.files import Prompt
from driftmatrix.prompts.long_text import leading_ids, surely_exceeds
from driftmatrix.prompts.sources import load_set
from driftmatrix.trace import SEEN_BEFORE, Request

MAX_TOKENS = 2**18
"""The longest prompt that is taken as written where the model names no position limit."""


class Encoder(Protocol):
    @property
    def eos_ids(self) -> frozenset[int]: ...
    def encode(self, text: str) -> list[int]: ...
    def encode_chat(self, chat: Chat, thinking: bool | None) -> list[int]: ...


def make_requests(cell: Cell, encoder: Encoder, vocab: int, limit: int | None = None) -> list[Request]:
    """`limit` is the model's position limit, if it has one. The caller checks that the output fits in it too."""
    loaded = load_set(cell.prompts)
    prompts, stopped = loaded.prompts, f" {loaded.stopped}" if loaded.stopped else ""
    if len(prompts) < cell.requests:
        raise InputError(
            f"requests={cell.requests}, but prompts={cell.prompts} has {len(prompts)}. "
            f"Lower requests, or add prompts.{stopped}"
        )
    stop = encoder.eos_ids if cell.eos == "stop" else frozenset()
    requests: list[Request] = []
    for index, prompt in enumerate(prompts[: cell.requests]):
        try:
            if cell.input:
                following = chain(islice(prompts, index + 1, None), islice(prompts, index))
                ids = _cut_to(cell.input, prompt, following, encoder)
                if len(ids) < cell.input:
                    raise InputError(
                        f"input={cell.input}, but there are only {len(ids)} tokens, and text is never repeated. "
                        f"Lower input, give longer prompts, or use input=null to run them as written.{stopped}"
                    )
            else:
                ids = _as_written(prompt, cell.thinking, encoder, limit)
            if not ids:
                raise InputError("it has no tokens. Give it some text.")
            if not 0 <= min(ids) <= max(ids) < vocab:
                raise InputError(
                    f"it has token id {max(ids)}, but the model's ids end at {vocab - 1}. Check the model."
                )
        except InputError as error:
            raise InputError(f"prompts={cell.prompts}, {prompt.name}: {error}") from None
        # An expected answer belongs to the prompt as it was written.
        expect, shown = None if cell.input else prompt.expect, prompt.pictures
        before = tuple(one.pictures for one in requests if one.pictures)[-SEEN_BEFORE:] if shown else ()
        request = Request(prompt.name, tuple(ids), cell.output, stop, expect, chat=prompt.chat)
        requests.append(replace(request, pictures=shown, pictures_before=before))
    return requests


def _cut_to(length: int, prompt: Prompt, following: Iterator[Prompt], encoder: Encoder) -> list[int]:
    """The first `length` ids of the prompt and the texts that follow it, or all of them if there are fewer."""
    if prompt.messages is not None or prompt.pictures:
        raise InputError(
            f"a chat prompt, or one with pictures, is never cut, so input={length} cannot hold. Use input=null."
        )
    if prompt.text is None:
        return list((prompt.ids or ())[:length])
    texts, rest = [prompt.text], (other.text for other in following if other.text is not None)
    ids = leading_ids(encoder.encode, prompt.text, length)
    while len(ids) < length and (more := list(islice(rest, len(texts)))):
        texts += more
        ids = leading_ids(encoder.encode, "\n\n".join(texts), length)
    return ids


def _as_written(prompt: Prompt, thinking: bool, encoder: Encoder, limit: int | None) -> list[int]:
    most = limit or MAX_TOKENS
    text = prompt.text or "\n".join(f"{turn['role']}\n{text_of(turn)}" for turn in prompt.messages or ())
    if not surely_exceeds(encoder.encode, text, most):
        if prompt.chat:
            ids = encoder.encode_chat(prompt.chat, thinking)
        else:
            ids = list(prompt.ids or ()) if prompt.text is None else encoder.encode(prompt.text)
        if limit or len(ids) <= most:
            return ids
    bound = "the model's position limit" if limit else "the limit for a model that names none"
    mend = "Shorten it." if prompt.messages else "Shorten it, or cut it with input=N."
    raise InputError(f"it has more than {most:,} tokens, which is {bound}. {mend}")
