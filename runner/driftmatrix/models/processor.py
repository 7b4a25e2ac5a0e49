"""A vision model's own processor, which turns pictures into pixel values and their places into placeholders."""

import importlib
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import transformers
from PIL.Image import Image
from torch import Tensor

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.errors import InputError
from driftmatrix.models.fetching import fetch
from driftmatrix.models.support import placeholders

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
"""Inputs that are 1 at a placeholder, and 0 elsewhere."""
_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.jinja", "chat_template.json")
_NEEDED = ("image_processor", "tokenizer")


class Processor:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    @cached_property
    def placeholder(self) -> int | None:
        """The token that stands for a part of a picture. None for a model that takes no pictures."""
        return next((token for token, medium in placeholders(self._checkpoint).items() if medium == "image"), None)

    @cached_property
    def native(self) -> Any:
        """transformers' processor without its parts for video and audio, which need more than Pillow."""
        checkpoint, name = self._checkpoint, self._checkpoint.name
        if self.placeholder is None:
            raise InputError(f"model={name} takes no pictures. Give a vision model in transformers' format.")
        if checkpoint.on_hub and not any((checkpoint.folder / file).is_file() for file in _FILES[:2]):
            fetch(checkpoint, _FILES[::-1])
        try:
            own = _class_of(checkpoint)
            kept = [one for one in own.get_attributes() if one in _NEEDED]
            lean: Any = type(own.__name__, (_without_extra_parts(kept), own), {})
            return lean.from_pretrained(checkpoint.folder, backend="pil", trust_remote_code=False)
        except ImportError as error:
            raise InputError(
                f"the processor of model={name} needs another package: {str(error).strip().splitlines()[0]}"
            ) from None
        except Exception as error:  # each processor has errors of its own
            raise InputError(f"model={name}: its processor for pictures does not load ({error}).") from None

    @property
    def settings(self) -> dict[str, Any]:
        """The keys of preprocessor_config.json."""
        return dict(self.native.image_processor.to_dict())

    def encode(self, text: str, images: Sequence[Image]) -> list[int]:
        """The ids of a rendered chat, with as many placeholders as each picture takes."""
        return list(self._run(text, images)["input_ids"][0].tolist())

    def prepare(self, images: Sequence[Image], **settings: Any) -> tuple[dict[str, Tensor], int]:
        """What the model is given besides the tokens, and how many placeholders that fills.

        `settings` replace those of preprocessor_config.json.
        """
        made = dict(
            self._run(
                str(getattr(self.native, "boi_token", None) or self.native.image_token) * len(images),
                images,
                **settings,
            )
        )
        marks = made.pop("input_ids") == self.placeholder
        for name in [name for name in made if name in ("attention_mask", *TOKEN_TYPES)]:
            if name != "attention_mask" and not made[name].bool().equal(marks):
                raise InputError(
                    f"model={self._checkpoint.name} marks its prompt in a way that is not modelled ({name})."
                )
            del made[name]
        if odd := [name for name in made if "cross_attention" in name]:
            raise InputError(
                f"model={self._checkpoint.name} reads pictures by cross-attention, which is not modelled ({odd[0]})."
            )
        return made, int(marks.sum())

    def _run(self, text: str, images: Sequence[Image], **settings: Any) -> Any:
        native = self.native
        try:
            return native(text=[text], images=[list(images)], return_tensors="pt", add_special_tokens=False, **settings)
        except Exception as error:
            raise InputError(f"the model's processor refuses the pictures ({error}).") from None


def _class_of(checkpoint: Checkpoint) -> Any:
    names = transformers.models.auto.processing_auto.PROCESSOR_MAPPING_NAMES
    stated = transformers.ProcessorMixin.get_processor_dict(checkpoint.folder)[0].get("processor_class")
    name = stated or names[checkpoint.config["model_type"]]
    return _pixtrals() if name == "PixtralProcessor" else getattr(transformers, name)


def _pixtrals() -> Any:
    """Mistral 3's processor asks for torchvision only to import one function, which its Pillow twin has too."""
    package = "transformers.models.pixtral"
    twin, own = (
        importlib.import_module(f"{package}.image_processing_pil_pixtral"),
        f"{package}.image_processing_pixtral",
    )
    lent = sys.modules.setdefault(own, twin) is twin
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        if lent:
            del sys.modules[own]


def _without_extra_parts(kept: list[str]) -> type:
    """A base class that keeps a processor from loading or checking any part but these."""

    class Lean:
        @classmethod
        def get_attributes(cls) -> list[str]:
            return kept

    return Lean
