"""Reads a checkpoint one layer at a time, under transformers' names and in its layout."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from driftmatrix.errors import RouteError

Tensors = dict[str, Tensor]

NOT_FOR_TEXT = re.compile(r"(^|\.)(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|connector)\.")
_TOWER = -1
"""The part that holds all weights for pictures, which is read only if a prompt has one."""


def _layer_of(name: str) -> int | None:
    if NOT_FOR_TEXT.search(name):
        return _TOWER
    return next((int(step) for step in name.split(".") if step.isdecimal()), None)


class Stored(Protocol):
    """A checkpoint's tensors under the names that its files give them."""

    @property
    def names(self) -> list[str]: ...

    def read(self, names: Sequence[str]) -> Tensors: ...


class Shards:
    """The tensors of safetensors files. `unpack` dequantizes those that are read together."""

    def __init__(self, shards: Sequence[Path], unpack: Callable[[Tensors], Tensors]) -> None:
        self._unpack = unpack
        self._shard_of: dict[str, Path] = {}
        for shard in shards:
            with safe_open(shard, "pt") as file:
                self._shard_of |= dict.fromkeys(file.keys(), shard)

    @property
    def names(self) -> list[str]:
        return list(self._shard_of)

    def read(self, names: Sequence[str]) -> Tensors:
        """The tensors are mapped from their files where they can be, so those that are not used cost nothing."""
        tensors: Tensors = {}
        for shard, group in groupby(names, self._shard_of.__getitem__):
            with safe_open(shard, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in group}
        return self._unpack(tensors)


class CheckpointParts:
    """A part is all tensors with one layer number, or those of one module outside the layers.

    `skeleton` is the model without weights, in the checkpoint's dtype.
    """

    def __init__(self, name: str, stored: Stored, skeleton: Any) -> None:
        self._name, self._stored, self._skeleton = name, stored, skeleton
        self._keys: dict[Hashable, list[str]] = {}
        self._names: dict[Hashable, set[str]] = {}
        for key in stored.names:
            part = key.rpartition(".")[0] if (layer := _layer_of(key)) is None else layer
            self._keys.setdefault(part, []).append(key)

    @cached_property
    def _outside_layers(self) -> dict[str, Hashable]:
        """transformers may rename them, so only reading each shows which weight it is."""
        return {name: part for part in self._keys if isinstance(part, str) for name in self.read(part)}

    def _names_in(self, part: Hashable) -> set[str]:
        """The names of the weights in one part.

        Where layers share a weight, as in Zamba, only one has it in the files.
        """
        if part not in self._names:
            self._names[part] = set(self.read(part))
        return self._names[part]

    def part_of(self, names: Sequence[str]) -> tuple[Hashable, str]:
        for name in names:
            layer = _layer_of(name)
            part = layer if layer is not None else self._outside_layers.get(name)
            if part in self._keys and (layer is None or len(names) == 1 or name in self._names_in(part)):
                return part, name
        raise self._lacks(names[0])

    @torch.inference_mode(False)
    def read(self, part: Hashable) -> Tensors:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import convert_and_load_state_dict_in_model
        from transformers.modeling_utils import LoadStateDictConfig

        model = self._skeleton
        before, dtype = model.state_dict(keep_vars=True), model.config.dtype
        mapping = get_model_conversion_mapping(model)
        config = LoadStateDictConfig(dtype=dtype, dtype_plan=model._get_dtype_plan(dtype), weight_mapping=mapping)
        convert_and_load_state_dict_in_model(model, self._stored.read(self._keys[part]), config)
        loaded = {name: one for name, one in model.state_dict(keep_vars=True).items() if one is not before[name]}
        for name in loaded:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, before[name])
        return _Checked({name: one.detach() for name, one in loaded.items()}, self._lacks)

    def _lacks(self, name: str) -> RouteError:
        return RouteError(
            f"model={self._name} lacks the weight {name}, or has it in another shape or under another layer's number. "
            "Fetch it again, or load it whole with reference.stream=false."
        )


class _Checked(Tensors):
    def __init__(self, tensors: Tensors, lacks: Callable[[str], RouteError]) -> None:
        super().__init__(tensors)
        self._lacks = lacks

    def __missing__(self, name: str) -> Tensor:
        raise self._lacks(name)
