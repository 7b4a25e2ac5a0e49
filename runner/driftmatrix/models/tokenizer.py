"""Text to ids and back, and the model's end tokens."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from driftmatrix.chat import Chat
from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.errors import InputError
from driftmatrix.models.fetching import fetch
from driftmatrix.models.processor import Processor
from driftmatrix.models.sights import Sights
from driftmatrix.models.spelling import Spelling
from driftmatrix.models.template import render

# tokenizer.json is fetched last, so that a fetch that was cut off is taken up again.
_VOCABULARIES = ("tokenizer.model", "vocab.json", "vocab.txt", "spiece.model", "tekken.json", "tokenizer.json")
_SETTINGS = (
    *("generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "merges.txt"),
)
_DISPUTES = 64
"""The most tokens that are left out of a text so that both forms of the tokenizer agree on it."""


class Tokenizer:
    """A model without tokenizer files can still be audited on token ids."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._why_none = f"model={checkpoint.name} has no tokenizer. Add its files, or give prompts as input_ids."
        usual = ("tokenizer.json", "generation_config.json")
        if checkpoint.on_hub and not all((checkpoint.folder / name).exists() for name in usual):
            try:
                fetch(checkpoint, [*_SETTINGS, *_VOCABULARIES])
            except InputError as error:  # offline, what is cached has to do
                self._why_none = f"The tokenizer could not be fetched. {error}"
        self._native: Any = None
        self.processor = Processor(checkpoint)
        self.sights = Sights(self.processor)
        file = {"gguf_file": checkpoint.file.name} if checkpoint.file else {}
        inside = checkpoint.gguf and "tokenizer.ggml.tokens" in checkpoint.gguf.metadata
        if inside if file else any((checkpoint.folder / name).is_file() for name in _VOCABULARIES):
            try:
                # AutoTokenizer would first read a GGUF file's config in its own way, which fails for some.
                kind = PreTrainedTokenizerFast if file else AutoTokenizer
                where, is_trusted = {"revision": checkpoint.revision}, checkpoint.runs_with == "own code"
                self._native = (
                    kind.from_pretrained(checkpoint.name, trust_remote_code=True, **where)  # which fetches its code
                    if is_trusted and checkpoint.on_hub
                    else kind.from_pretrained(checkpoint.folder, trust_remote_code=is_trusted, **file)
                )
            except Exception as error:  # each tokenizer class has errors of its own
                raise InputError(f"model={checkpoint.name}: its tokenizer does not load ({error}).") from None

    @property
    def _encoder(self) -> Any:
        if self._native is None:
            raise InputError(self._why_none)
        return self._native

    def encode(self, text: str) -> list[int]:
        """The text's ids, with the model's BOS in front if it has one and the text does not already spell it."""
        ids: list[int] = self._encoder(text, add_special_tokens=False, verbose=False)["input_ids"]
        bos = self._encoder.bos_token_id
        adds_bos = bos is not None and self._encoder("a")["input_ids"][:1] == [bos]
        if (header := self.checkpoint.gguf) and bos is not None:
            adds_bos = header.metadata.get("tokenizer.ggml.add_bos_token", adds_bos)
        return [bos, *ids] if adds_bos and ids[:1] != [bos] else ids

    def encode_chat(self, chat: Chat, thinking: bool | None, **how: bool) -> list[int]:
        """The template writes any BOS itself, so none is added. `how` is as for `template.render`."""
        text = self.render(chat, thinking, **how)
        if chat.pictures:
            return self.processor.encode(text, [picture.rgb() for picture in chat.pictures])
        return list(self._encoder(text, add_special_tokens=False, verbose=False)["input_ids"])

    def render(self, chat: Chat, thinking: bool | None, **how: bool) -> str:
        if chat.pictures:
            _ = self.processor.native  # which says why, if the model takes none
        if not (template := self._template):
            raise InputError(f"model={self.checkpoint.name} has no chat template. Use plain-text prompts.")
        own = {"chat_template": template} if isinstance(template, str) else {}  # of several, transformers picks one
        return render(partial(self._encoder.apply_chat_template, **own), chat, thinking, **how)

    @cached_property
    def _template(self) -> Any:
        """A vision model's processor may have one of its own."""
        with suppress(InputError):
            if self.processor.placeholder is not None and isinstance(own := self.processor.native.chat_template, str):
                return own
        return getattr(self._native, "chat_template", None)

    @property
    def has_template(self) -> bool:
        return self._native is not None and bool(self._template)

    @property
    def is_dated(self) -> bool:
        """Whether its template writes today's date."""
        return "strftime_now" in str(self._template)

    @property
    def bos_id(self) -> int | None:
        return getattr(self._native, "bos_token_id", None)

    @cached_property
    def spelling(self) -> Spelling | None:
        return None if self._native is None else Spelling(self._native)

    def text_of(self, ids: Sequence[int]) -> str | None:
        """Text that a tokenizer which adds the model's BOS turns into these very ids, if there is any."""
        if self._native is None:
            return None
        text = self.decode(ids[len(self.encode("")) :])
        return text if text and self.encode(text) == list(ids) else None

    def texts_for(self, prompt: Sequence[int], output: Sequence[int]) -> list[str]:
        """What a server may show for an output. vLLM repeats a prompt that ends inside a character."""
        if not self.size:
            return []
        echoed = [(*prompt, *output)] if self.decode(prompt[-4:]).endswith("\ufffd") else []
        return [self.decode(ids, special) for ids in (output, *echoed) for special in (False, True)]

    def undisputed(self, text: str) -> str:
        """The text without the few tokens that tokenizer.json cuts otherwise than transformers' class for it does.

        That class may rebuild parts of the tokenizer: for SmolLM2 it drops the split at digits. A server may rightly
        follow either. If the two differ in very many places, the text is left as it is.
        """
        kept = text
        for _ in range(_DISPUTES if self._as_filed is not None else 0):
            own, filed = (
                one(kept, add_special_tokens=False, verbose=False)["input_ids"]
                for one in (self._native, self._as_filed)
            )
            if own == filed:
                return kept or text
            at = next((at for at, pair in enumerate(zip(own, filed, strict=False)) if pair[0] != pair[1]), len(own) - 1)
            kept = self.decode([*own[:at], *own[at + 1 :]])
        return text

    @cached_property
    def _as_filed(self) -> Any:
        path = self.checkpoint.folder / "tokenizer.json"
        return (
            PreTrainedTokenizerFast(tokenizer_file=str(path)) if path.is_file() and not self.checkpoint.file else None
        )

    def stable(self, ids: Sequence[int]) -> tuple[int, ...]:
        """The ids that their own text is tokenized to, without a character that they end inside."""
        start, stable = self.encode(""), list(ids)
        if (text := self.text_of(stable)) and (agreed := self.undisputed(text)) != text:
            stable = self.encode(agreed)
        for _ in range(3):  # a SentencePiece tokenizer may add a space once
            if self.text_of(stable) is None:
                body = stable[len(start) :] if stable[: len(start)] == start else stable
                stable = self.encode(self.undisputed(self.decode(body).rstrip("\ufffd")))
        return tuple(stable)

    def decode(self, ids: Sequence[int], special: bool = True) -> str:
        if self._native is None:
            return "".join(f"<{token}>" for token in ids)
        return str(self._native.decode(list(ids), skip_special_tokens=not special, clean_up_tokenization_spaces=False))

    @cached_property
    def size(self) -> int | None:
        """One more than the largest id. A model's vocabulary may be padded beyond that."""
        return None if self._native is None else int(max(self._native.get_vocab().values())) + 1

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """Every end token named anywhere. This is all that is read from `generation_config`."""
        named = [self.checkpoint.config.get("eos_token_id"), getattr(self._native, "eos_token_id", None)]
        with suppress(OSError, ValueError, AttributeError):
            path = (self.checkpoint.file or self.checkpoint.folder) / "generation_config.json"  # a GGUF has none
            named.append(json.loads(path.read_bytes()).get("eos_token_id"))
        listed = (item if isinstance(item, list) else [item] for item in named)
        return frozenset(token for item in listed for token in item if isinstance(token, int))
