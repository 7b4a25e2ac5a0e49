"""The tensors of a quantized safetensors checkpoint, dequantized to FP32."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.checkpoint.scheme import Format, Scheme
from driftmatrix.errors import RouteError
from driftmatrix.models.quantized.compressed import decompressed

Tensors = dict[str, Tensor]

_NOT_OF_WEIGHTS = (
    *("input_scale", "input_scale_ub", "input_global_scale", "input_zero_point", "output_scale", "output_zero_point"),
    *("activation_scale", "k_scale", "v_scale", "kv_scale", "q_scale"),
)
_OF_WEIGHTS = ("weight_scale", "weight_scale_inv", "weight_packed", "weight_g_idx", "qweight", "scales")
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""Where in a word each of eight consecutive outputs lies."""


def dequantized(checkpoint: Checkpoint, scheme: Scheme, tensors: Tensors) -> Tensors:
    """`tensors` are all of the checkpoint's, or all of some of its modules."""
    try:
        plain = _READERS[scheme.format](dict(tensors), scheme)
    except (KeyError, ValueError, RuntimeError, IndexError) as error:
        raise RouteError(
            f"model={checkpoint.name}: its tensors do not fit the {scheme.format} scheme that config.json states "
            f"({type(error).__name__}: {str(error)[:200]}). Fetch or convert it again."
        ) from None
    plain = {name: tensor for name, tensor in plain.items() if not name.endswith(_NOT_OF_WEIGHTS)}
    unpacked = {
        name for name in _owners(plain, ".weight") if plain[f"{name}.weight"] is not tensors.get(f"{name}.weight")
    }
    for name, tensor in plain.items():
        if _is_left_over(name, tensor, unpacked):
            raise RouteError(
                f"model={checkpoint.name}: {name} is quantized in a way that its {scheme.format} scheme does not "
                "explain, or its scale is missing. Convert it again, or save the weights dequantized."
            )
    return plain


def _is_left_over(name: str, tensor: Tensor, unpacked: set[str]) -> bool:
    """transformers would drop such a tensor, or take its levels for weights. `unpacked` are modules."""
    steps = name.split(".")
    if steps[-1] in _OF_WEIGHTS or (
        tensor.element_size() == 1 and (tensor.is_floating_point() or steps[-1] == "weight")
    ):
        return True
    below = [steps[end:] for end in range(1, len(steps)) if ".".join(steps[:end]) in unpacked]
    return any(rest not in (["weight"], ["bias"]) for rest in below)


def _owners(tensors: Tensors, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def _groups(name: str, length: int, count: int, stated: Iterable[object]) -> Tensor:
    """Which of `count` scales each of `length` values has. The module's own tensors give those two numbers.

    Where the last group may be short, several sizes give that count, and the one that config.json has is taken.
    """
    sizes = {size for size in stated if isinstance(size, int) and size > 0 and math.ceil(length / size) == count}
    if count == 1 or (not sizes and count and length % count == 0):
        sizes = {length // count}
    if len(sizes) != 1:
        raise ValueError(f"{name} has {count} scales for {length} values, which does not tell its group size")
    return torch.arange(length) // sizes.pop()


def _fp8(tensors: Tensors, scheme: Scheme) -> Tensors:
    """transformers' own reader refuses a matrix that ends inside a block, which DeepSeek has."""
    blocks = [one for one in scheme.stated("weight_block_size", "group_size") if isinstance(one, list)]
    # GPTQModel's `weight_scale_inv` is a divisor. In all other checkpoints, the tensor of that name is a factor.
    apply = torch.div if scheme.stated("weight_scale_semantics") else torch.mul
    for suffix in ("_scale_inv", "_scale"):
        for name in _owners(tensors, suffix):
            if name in tensors and tensors[name].element_size() == 1 and tensors[name].is_floating_point():
                weight, scale = tensors[name].float(), tensors.pop(name + suffix)
                scale = (scale.float() - 127).exp2() if scale.dtype == torch.uint8 else scale.float()
                if scale.ndim < 2 and scale.numel() in (1, len(weight)):  # for the tensor, each row, or each expert
                    scale = scale.reshape(-1, *[1] * (weight.ndim - 1))
                if scale.ndim != weight.ndim:
                    raise ValueError(f"{name} has the shape {list(weight.shape)}, and its scales {list(scale.shape)}")
                for axis in (-2, -1):
                    if (count := scale.shape[axis]) > 1:
                        sizes = (block[axis] for block in blocks)
                        scale = scale.index_select(axis, _groups(name, weight.shape[axis], count, sizes))
                tensors[name] = apply(weight, scale)
    return tensors


def _fields(words: Tensor, bits: int) -> Tensor:
    """The numbers in each 32-bit word, lowest first, on a new last axis."""
    if words.dtype != torch.int32:
        raise ValueError(f"its words are {words.dtype}")
    return words[..., None].bitwise_right_shift(torch.arange(0, 32, bits, dtype=torch.int32)).bitwise_and(2**bits - 1)


def _gptq(tensors: Tensors, scheme: Scheme) -> Tensors:
    """The makers' libraries would bring in compilers and pin other packages, so the words are unpacked here."""
    sizes = scheme.stated("group_size")
    reordered = scheme.settings.get("desc_act") and not scheme.settings.get("static_groups")
    for name in _owners(tensors, ".qweight"):
        words, zeros, scales = (tensors.pop(f"{name}.{part}") for part in ("qweight", "qzeros", "scales"))
        if (width := 32 * zeros.shape[1] / scales.shape[1]) not in (2, 4, 8):
            raise ValueError(f"{name} has {width:g} bits")
        bits = int(width)
        if scheme.settings["packing"] != "gptq_v2":  # the first format stores each zero point less 1
            zeros = (zeros.long() + sum(1 << shift for shift in range(0, 32, bits))).to(torch.int32)
        levels = _fields(words, bits).transpose(1, 2).flatten(0, 1)
        if (groups := tensors.pop(f"{name}.g_idx", None)) is None:
            if reordered and len(scales) > 1:
                raise ValueError(f"{name} lacks the g_idx that desc_act needs")
            groups = _groups(name, len(levels), len(scales), sizes)
        if (groups := groups.long()).min() < 0:  # torch would count from the end
            raise ValueError(f"{name}.g_idx has a negative group")
        weight = (levels[: len(groups)] - _fields(zeros, bits).flatten(1)[groups]) * scales.float()[groups]
        tensors[f"{name}.weight"] = weight.T.contiguous()
    return tensors


def _awq(tensors: Tensors, scheme: Scheme) -> Tensors:
    sizes = scheme.stated("group_size", "q_group_size")
    for name in _owners(tensors, ".qweight"):
        words, zeros, scales = (tensors.pop(f"{name}.{part}") for part in ("qweight", "qzeros", "scales"))
        if 8 * words.shape[1] != scales.shape[1]:
            raise ValueError(f"{name} is not packed for GEMM with 4 bits")
        levels, zeros = (_fields(one, 4)[..., _AWQ_ORDER].flatten(1) for one in (words, zeros))
        groups = _groups(name, len(levels), len(scales), sizes)
        tensors[f"{name}.weight"] = ((levels - zeros[groups]) * scales.float()[groups]).T.contiguous()
    return tensors


def _mxfp4(tensors: Tensors, _scheme: Scheme) -> Tensors:
    for name in _owners(tensors, "_blocks"):
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        if (blocks.dtype, scales.dtype, blocks.shape) != (torch.uint8, torch.uint8, (*scales.shape, 16)):
            raise ValueError(f"{name} is not blocks of 16 bytes with one byte of scale each")
        tensors[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    return tensors


_READERS: dict[Format, Callable[[Tensors, Scheme], Tensors]] = {
    "fp8": _fp8,
    "compressed-tensors": decompressed,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
}
