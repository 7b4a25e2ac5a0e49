"""A GGUF file's tensors as the weights of transformers' model, in FP32."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from driftmatrix.checkpoint.gguf_rope import DIVISORS
from driftmatrix.checkpoint.gguf_settings import unreadable
from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.errors import InputError
from driftmatrix.models.quantized.gguf_config import gguf_config
from driftmatrix.models.quantized.gguf_layout import Source, source_of


class GgufTensors:
    """Making one reads no weights. It refuses a file whose tensors are not exactly those of the model."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.gguf
        self._header, self._config = checkpoint.gguf, gguf_config(checkpoint)
        with torch.device("meta"):
            weights = transformers.AutoModelForCausalLM.from_config(self._config).state_dict()
        tied = "lm_head.weight" if self._config.tie_word_embeddings else None
        self._shapes = {name: one.shape for name, one in weights.items() if name != tied}
        self._sources = {name: self._source(name) for name in self._shapes}
        used = {name for source in self._sources.values() for name in source.tensors}
        for name in self._header.tensors:
            if name in used:
                self._bytes_of(name)
            elif not self._is_spare(name):
                raise unreadable(self._header, f"the model that its settings describe has no use for its tensor {name}")

    @property
    def names(self) -> list[str]:
        return list(self._sources)

    def read(self, names: Sequence[str]) -> dict[str, Tensor]:
        sources = {name: self._sources[name] for name in names}
        return {
            name: one.restore(*map(self._dequantized, one.tensors)).reshape(self._shapes[name]).contiguous()
            for name, one in sources.items()
        }

    def _source(self, weight: str) -> Source:
        header = self._header
        if not (source := source_of(weight, header.architecture, self._config, header.tensors)):
            raise unreadable(header, f"driftmatrix knows no tensor for the weight {weight}")
        if missing := [name for name in source.tensors if name not in header.tensors]:
            raise unreadable(header, f"it lacks the tensor {missing[0]}")
        shapes = [header.tensors[name].shape for name in source.tensors]
        try:
            fits = _squeezed(source.restore(*(torch.empty(one, device="meta") for one in shapes)).shape)
        except (RuntimeError, IndexError):
            fits = None
        if fits != _squeezed(self._shapes[weight]):
            raise unreadable(
                header, f"the shape {list(shapes[0])} of its tensor {source.tensors[0]} contradicts its settings"
            )
        return source

    def _is_spare(self, name: str) -> bool:
        """Whether a tensor is in the config by now, or is one that llama.cpp does not decode with either."""
        architecture, layers = self._header.architecture, int(self._config.num_hidden_layers)
        if not (found := re.fullmatch(r"blk\.(\d+)\.(.*)", name)):
            return name == DIVISORS and architecture in ("llama", "gemma4")
        if architecture == "gemma4" and found[2] in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"):
            return layers - int(self._config.num_kv_shared_layers) <= int(found[1]) < layers
        blocks = int(self._header.metadata[f"{architecture}.block_count"])
        return layers <= int(found[1]) < blocks  # those after the layers are for multi-token prediction

    def _bytes_of(self, name: str) -> tuple[int, ...]:
        """The shape of a tensor's bytes. It refuses one that could not be read."""
        import gguf

        place = self._header.tensors[name]
        try:
            kind = gguf.GGMLQuantizationType(place.kind)
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
            shape: tuple[int, ...] = gguf.quant_shape_to_byte_shape(place.shape, kind)
        except (ValueError, NotImplementedError):
            raise unreadable(
                self._header, f"the gguf package cannot dequantize its tensor {name}, of ggml type {place.kind}"
            ) from None
        if place.offset + math.prod(shape) > self._header.path.stat().st_size:
            raise InputError(
                f"{self._header.path}: not a whole GGUF file (it ends before {name} does). Fetch it again."
            )
        return shape

    def _dequantized(self, name: str) -> Tensor:
        import gguf

        # Each tensor is mapped by itself: with one map of the whole file, every page that was read would stay resident.
        place = self._header.tensors[name]
        data = np.memmap(self._header.path, np.uint8, "r", place.offset, self._bytes_of(name))
        values = gguf.dequantize(data, gguf.GGMLQuantizationType(place.kind))
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def _squeezed(shape: Any) -> list[int]:
    return [size for size in shape if size != 1]
