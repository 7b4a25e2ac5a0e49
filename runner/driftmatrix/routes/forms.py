"""One prompt in the forms that put a server's own tokenizer to the test."""

from dataclasses import replace

from driftmatrix.models.tokenizer import Tokenizer
from driftmatrix.trace import Request

_TOKENS = 128
"""A longer prompt would cost more, and test the tokenizer no better."""


def text_of(request: Request, tokenizer: Tokenizer) -> str:
    text = request.chat.texts[-1] if request.chat else tokenizer.decode(request.ids[:_TOKENS], special=False)
    return tokenizer.undisputed(text.rstrip("\ufffd"))


def forms_of(request: Request, tokenizer: Tokenizer, takes_ids: bool) -> dict[str, Request]:
    """The request to send as `text`, and the one to send as `ids` that do not survive being tokenized again."""
    has_pictures, request = bool(request.pictures), replace(request, pictures=())
    forms = {"text": replace(request, ids=tuple(tokenizer.encode(text_of(request, tokenizer))), chat=None)}
    if (
        takes_ids
        and not has_pictures
        and tokenizer.spelling
        and (split := tokenizer.spelling.split(request.ids[:_TOKENS]))
    ):
        forms["ids"] = replace(request, ids=tuple(split), chat=None)
    return forms
