"""The weights of a compressed-tensors checkpoint, each dequantized by that library under its own module's scheme."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from driftmatrix.checkpoint.scheme import Scheme


def decompressed(tensors: dict[str, Tensor], scheme: Scheme) -> dict[str, Tensor]:
    """The library's reader of whole checkpoints is not used, since it gives each module the first group that fits."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    if scheme.bits >= 16:  # only the KV cache is quantized
        return tensors
    config = QuantizationConfig.model_validate(scheme.settings)
    groups = {target: group for group in config.config_groups.values() if group.weights for target in group.targets}
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        group = _group_of(module, groups)
        stored = group.format or config.format
        compressor = BaseCompressor.get_value_from_registry(getattr(stored, "value", stored))
        parts = {part: tensors.pop(f"{module}.{part}") for part in compressor.compression_param_names(group)}
        _check(module, parts, group.weights.num_bits)
        if parts["weight_scale"].element_size() == 2:  # it computes in the scales' dtype, which would round the weights
            parts["weight_scale"] = parts["weight_scale"].float()
        # It computes NVFP4 in BF16, which is exact only until the tensor's own scale divides.
        if (divisor := parts.get("weight_global_scale")) is not None:
            parts["weight_global_scale"] = torch.ones_like(divisor)
        weight = compressor.decompress(parts, group)["weight"].float()
        tensors[f"{module}.weight"] = weight if divisor is None else weight / divisor
    return tensors


def _group_of(module: str, groups: Mapping[str, Any]) -> Any:
    """As when the library runs a model, a module's name counts first, then the patterns in order, then its class."""
    patterns = sorted(target for target in groups if target.startswith("re:") and re.match(target[3:], module))
    kind = "Embedding" if "embed" in module.rpartition(".")[2] else "Linear"
    if not (target := next((one for one in (module, *patterns, kind) if one in groups), None)):
        raise ValueError(f"no group has {module} among its targets")
    return groups[target]


def _check(module: str, parts: Mapping[str, Tensor], bits: int) -> None:
    """The library would read either of these without a word."""
    if "weight" in parts and parts["weight"].element_size() > 1:
        raise ValueError(f"{module}.weight is {parts['weight'].dtype}, which is not compressed")
    if "weight_shape" in parts and parts["weight_packed"].shape[-1] != math.ceil(parts["weight_shape"][-1] * bits / 32):
        raise ValueError(f"{module} is not packed with the {bits} bits of its group")
