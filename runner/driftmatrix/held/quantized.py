"""Reads the weights of a model object that torchao or bitsandbytes has quantized, and saves them for the oracle."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

_SHARD_BYTES = 2**30
_WRAPPING = re.compile(r"(base_layer|original_module|_orig_mod)\.")
_ADDED = re.compile(r"\.(lora_\w+|modules_to_save)\.")
"""peft's own weights, which are saved as the adapter."""


def quantization_of(model: nn.Module) -> str | None:
    """The library and its classes of weight, as in `torchao Int8Tensor`."""
    kinds = {type(weight) for weight in model.parameters() if _is_quantized(weight)}
    return ", ".join(sorted(f"{kind.__module__.partition('.')[0]} {kind.__name__}" for kind in kinds)) or None


def activations_of(model: nn.Module) -> str | None:
    """The value of `quant.activations` for what its linear layers round their inputs to."""
    for weight in filter(_is_quantized, model.parameters()):
        how = getattr(weight, "act_quant_kwargs", None) or getattr(weight, "activation_quantization", None)
        if how or type(weight).__name__ == "Int8Params":
            return "fp8_e5m2" if "e5m2" in str(how) else "fp8_e4m3" if "float8" in str(how).lower() else "int8"
    return None


def save_dequantized(model: nn.Module, folder: Path) -> None:
    """Writes safetensors files and their index, a shard at a time."""
    folder.mkdir()
    shard: dict[str, Tensor] = {}
    places: dict[str, str] = {}

    def write() -> None:
        save_file(shard, folder / (file := f"model-{len(places)}.safetensors"), {"format": "pt"})
        places.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in _tensors(model):
        if sum(one.nbytes for one in shard.values()) > _SHARD_BYTES:
            write()
        shard[name] = tensor.detach().to("cpu", copy=True).contiguous()
    write()
    (folder / "generation_config.json").write_text("{}")  # without which transformers loads no folder
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _is_quantized(weight: Tensor) -> bool:
    return type(weight).__module__.startswith(("torchao", "bitsandbytes"))


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """As `state_dict` would give them, which a quantized module may change itself for."""
    seen: set[int] = set()
    for path, part in model.named_modules():
        stored = (
            one
            for one in part.named_buffers(path, False)
            if one[0].rpartition(".")[2] not in part._non_persistent_buffers_set
        )
        for name, tensor in (*part.named_parameters(path, False), *stored):
            if id(tensor) not in seen and not _ADDED.search(name):
                seen.add(id(tensor))
                yield _WRAPPING.sub("", name), _dequantized(part, tensor).float() if _is_quantized(tensor) else tensor


@torch.no_grad()
def _dequantized(part: Any, weight: Any) -> Tensor:
    """By the library's own function. A weight that is packed for a kernel is read by multiplying the identity."""
    values: Tensor
    if type(weight).__name__ == "Int8Params":
        return torch.mul(weight.data.float(), (part.state.SCB if weight.SCB is None else weight.SCB)[:, None] / 127)
    if type(weight).__name__ == "Params4bit":
        import bitsandbytes

        if not getattr(weight.quant_state, "packing_format_for_cpu", False):
            values = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
        else:
            identity = torch.eye(part.in_features, dtype=torch.bfloat16, device=weight.device)
            values = bitsandbytes.matmul_4bit(identity, weight, quant_state=weight.quant_state).T
    elif type(weight).dequantize is not Tensor.dequantize and getattr(weight, "act_pre_scale", None) is None:
        values = weight.dequantize()
    else:
        values = F.linear(torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device), weight).T
    return values
