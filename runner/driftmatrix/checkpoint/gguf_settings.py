"""The settings in a GGUF header, with an account of which were used, so that none is passed over in silence."""

import math
import struct
from typing import Any

from driftmatrix.checkpoint.gguf_header import GgufHeader
from driftmatrix.errors import InputError

_WITHOUT_EFFECT = (
    "vocab_size",  # the embedding has the size
    "pooling_type",  # for embeddings only
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",  # unless YaRN takes it
    # The converter may write both epsilons. An architecture has one kind of norm, and takes that one's.
    "attention.layer_norm_epsilon",
    "attention.layer_norm_rms_epsilon",
)
_NEUTRAL = {
    "attention.causal": (True,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
    "expert_count": (0,),
    "expert_used_count": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
}
"""The values with which a key changes nothing."""
_F32 = 0


def unreadable(header: GgufHeader, reason: str) -> InputError:
    return InputError(
        f"{header.path}: {reason}, so the oracle cannot be built from this file. Give the checkpoint that it was "
        "converted from as model, and declare any quantization with quant.weights."
    )


class Settings:
    """Keys are given without the architecture's name in front, as in `rope.freq_base`."""

    def __init__(self, header: GgufHeader) -> None:
        self.header, prefix = header, f"{header.architecture}."
        self._stated = {key.removeprefix(prefix): one for key, one in header.metadata.items() if key.startswith(prefix)}
        self._used = set(_WITHOUT_EFFECT)

    def take(self, key: str) -> Any:
        """The value as it stands, or None. The caller answers for applying it."""
        self._used.add(key)
        return self._stated.get(key)

    def number(self, key: str, default: float | None = None) -> float:
        """One value for all layers. Without a default, the file must state it."""
        value = default if (stated := self.take(key)) is None else stated
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.refusal(key)
        return float(value)

    def count(self, key: str, default: int | None = None) -> int:
        """A whole number, which is 0 only where that is the default."""
        if not (value := self.number(key, default)).is_integer() or (not value and default != 0):
            raise self.refusal(key)
        return int(value)

    def by_layer(self, key: str, layers: int) -> list[int]:
        value = self.take(key)
        if not isinstance(value, list):
            return [self.count(key)] * layers
        if len(value) != layers:
            raise self.refusal(key)
        return [int(one) for one in value]

    def only(self, key: str, *allowed: object) -> None:
        """For a setting that transformers' model cannot vary: the file must leave it out, or agree."""
        value = self.take(key)
        if value is not None and not all(one in allowed for one in (value if isinstance(value, list) else [value])):
            raise self.refusal(key)

    def has(self, tensor: str) -> bool:
        return tensor in self.header.tensors

    def shape(self, tensor: str) -> tuple[int, ...]:
        if not self.has(tensor) or not self.header.tensors[tensor].shape:
            raise unreadable(self.header, f"it lacks the tensor {tensor}")
        return self.header.tensors[tensor].shape

    def vector(self, tensor: str, length: int) -> list[float]:
        """A setting that the file stores as a tensor."""
        if self.shape(tensor) == (length,) and (place := self.header.tensors[tensor]).kind == _F32:
            with self.header.path.open("rb") as file:
                file.seek(place.offset)
                if len(data := file.read(4 * length)) == 4 * length:
                    return list(struct.unpack(f"<{length}f", data))
        raise unreadable(self.header, f"its tensor {tensor} is not {length} numbers in FP32")

    def refusal(self, key: str) -> InputError:
        name = f"{self.header.architecture}.{key}"
        if key not in self._stated:
            return unreadable(self.header, f"it lacks the setting {name}")
        return unreadable(self.header, f"driftmatrix cannot apply its setting {name} = {str(self._stated[key])[:80]}")

    def refuse_the_rest(self) -> None:
        for key in sorted(self._stated.keys() - self._used):
            self.only(key, *_NEUTRAL.get(key, ()))
