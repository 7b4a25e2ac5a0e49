"""What a model is shown of one prompt's pictures, and the arguments of a forward pass that show it."""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from driftmatrix.errors import UnrunnableError
from driftmatrix.models.processor import TOKEN_TYPES
from driftmatrix.picture import Picture


@dataclass(frozen=True, eq=False)
class Sight:
    ids: tuple[int, ...]
    """The whole prompt."""
    placeholder: int
    inputs: dict[str, Tensor]
    """The processor's pixel values, and what it says of their sizes."""
    pictures: tuple[Picture, ...]
    variant: Hashable = None
    """What sets `inputs` apart from those that the processor makes of `pictures`."""
    axes: Callable[[Tensor], Tensor] | None = None
    """Maps the positions `[3, 1, tokens]` of a model with M-RoPE to those that are used."""
    is_causal: bool = False
    """The model is not told which tokens are a picture's, so they do not attend both ways even if they should."""
    features: Callable[[Any], Any] | None = None
    """Maps the vision tower's output to what is placed among the tokens."""
    seen: dict[Hashable, Any] = field(default_factory=dict)
    """The vision tower's output for each model that has run it. It costs far more than the rest of a pass."""

    @property
    def key(self) -> Hashable:
        return self.ids, self.pictures, self.variant

    @property
    def count(self) -> int:
        return self.ids.count(self.placeholder)

    def of(self, inputs: dict[str, Tensor], variant: Hashable) -> "Sight":
        """The same prompt with other pixel values."""
        return replace(self, inputs=inputs, variant=variant, seen={})

    def arguments(
        self, module: Any, viewer: Hashable, dtype: torch.dtype, ids: Tensor, past: int, positions: Tensor | None
    ) -> dict[str, Any]:
        """For a pass over `ids` after `past` tokens. It must hold all of the prompt's placeholders, or none."""
        marks, takes = ids == self.placeholder, inspect.signature(module.forward).parameters
        shown = int((marks[:, : max(0, len(self.ids) - past)] if past else marks).sum())
        if shown not in (0, self.count):
            raise UnrunnableError("a pass cannot hold only a part of the pictures")
        arguments: dict[str, Any] = {}
        if (shown or past) and hasattr(module.base_model, "get_rope_index"):
            columns = torch.arange(past, past + ids.shape[1]) if positions is None else positions[0]
            arguments["position_ids"] = self._positions(module.base_model, columns).to(ids.device)
        if shown:
            arguments |= self.inputs_for(ids.device, dtype)
            arguments |= {name: marks.long() for name in TOKEN_TYPES if name in takes and not self.is_causal}
            if "mm_encoder_outputs" in takes:
                arguments["mm_encoder_outputs"] = {"image": self.seen_by(module, viewer, arguments)}
                del arguments["pixel_values"]
        return arguments

    def inputs_for(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        return {name: one.to(device, dtype if one.is_floating_point() else None) for name, one in self.inputs.items()}

    def seen_by(self, module: Any, viewer: Hashable, arguments: dict[str, Any]) -> Any:
        """The vision tower's output. With no `viewer`, it is computed anew and is not kept."""
        if (output := self.seen.get(viewer)) is None:
            encode = module.base_model.get_image_features
            given = {name: one for name, one in arguments.items() if name in inspect.signature(encode).parameters}
            with torch.inference_mode(False), torch.no_grad():  # a later pass may be one that a backward pass follows
                whole = encode(**given, return_dict=True)
            output = type(whole)(**{name: None if "hidden" in name else one for name, one in whole.items()})
            self.seen.update({} if viewer is None else {viewer: output})
        return self.features(output) if self.features else output

    def _positions(self, model: Any, columns: Tensor) -> Tensor:
        """M-RoPE gives a picture's tokens a row and a column, and the text after it goes on from the largest."""
        ids, takes = torch.tensor([self.ids]), inspect.signature(model.get_rope_index).parameters
        given = self.inputs | {"mm_token_type_ids": (ids == self.placeholder).int()}
        table = model.get_rope_index(ids, **{name: one for name, one in given.items() if name in takes})[0]
        table = self.axes(table) if self.axes else table
        beyond = (columns - len(self.ids) + 1).clamp(min=0)
        return torch.where(beyond > 0, table.max() + beyond, table[:, :, columns.clamp(0, len(self.ids) - 1)])
