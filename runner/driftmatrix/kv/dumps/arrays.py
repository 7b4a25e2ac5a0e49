"""A container's arrays, read in the declared layout."""

import math
import re

import torch
from torch import Tensor

from driftmatrix.errors import InputError
from driftmatrix.kv.cache import Layer, LazyKV
from driftmatrix.kv.dumps import names
from driftmatrix.kv.dumps.declared import Declared
from driftmatrix.kv.dumps.integers import pick_row
from driftmatrix.kv.dumps.layouts import as_bits, fit
from driftmatrix.kv.dumps.placement import find_placement, find_row
from driftmatrix.kv.dumps.scales import dequantized
from driftmatrix.kv.dumps.stored import Contents, StoredArray
from driftmatrix.kv.dumps.tokens import dump_tokens
from driftmatrix.kv.file import Dump, are_prompt_logits, check_model
from driftmatrix.kv.safetensors_file import DTYPES
from driftmatrix.kv.shape import Shape

RAW_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

_FLOATS = [dtype for dtype in DTYPES.values() if dtype.is_floating_point]
_RAW = (torch.uint16, torch.int16)


def read_arrays(contents: Contents, shape: Shape, model: str, declared: Declared) -> Dump:
    """K is left in the RoPE order that it was stored in."""
    path = contents.path
    check_model(path, contents.model, model)
    layers = names.find_layers(contents := dequantized(contents), shape.layers)
    form = fit(path, layers, declared.layout, shape)
    dtypes = [[_dtype(contents, array, declared) for array in layer] for layer in layers]
    row = find_row(contents, form, declared)
    placement = find_placement(contents, form, declared)
    whole_blocks = declared.layout == "vllm"  # its connector saves no part of a block, and never pads
    tokens = dump_tokens(contents, declared, shape, placement.held if whole_blocks else None)
    if whole_blocks and declared.length is None and len(tokens.ids) < placement.held:
        raise InputError(
            f"{path}: holds {placement.held} tokens, more than the {len(tokens.ids)} token ids, and vLLM saves no "
            f"padding. Give this request's ids, or judge only the start with kv.length={len(tokens.ids)}."
        )
    slots = placement.slots(path, len(tokens.ids))

    def read(index: int) -> Layer:
        arrays = [as_bits(array.load(None)) for array in layers[index]]
        key = form.take(arrays[0], 0, row, slots, shape).view(dtypes[index][0])
        return key, form.take(arrays[-1], 1, row, slots, shape).view(dtypes[index][-1])

    read(0)  # one that is too large to inflate is refused now
    logits = None if tokens.cut else _logits_array(contents, shape, len(tokens.ids))
    last_logits = _last_logits(contents, logits, shape, declared) if logits else None
    contents.verify()
    return Dump(LazyKV(shape.layers, read), tokens.ids, last_logits, contents.model, _unread(contents, layers, logits))


def _unread(contents: Contents, layers: list[names.StoredLayer], logits: StoredArray | None) -> tuple[str, ...]:
    of_layers = {re.sub(r"\[\d+\]$", "", array.name) for layer in layers for array in layer}  # or of their stack
    return tuple(
        array.name
        for array in contents.arrays
        if array is not logits
        and array.name not in of_layers
        and names.role(array.name) in (None, *names.LAST_LOGITS, *names.LOGITS)
    )


def _dtype(contents: Contents, array: StoredArray, declared: Declared, is_cache: bool = True) -> torch.dtype:
    stored = str(array.dtype or "of no numeric dtype").removeprefix("torch.")
    if array.dtype in _RAW:
        if declared.dtype is None:
            raise InputError(f"{contents.path}: {array} holds raw 16-bit values. Give kv.dtype=bf16 or kv.dtype=fp16.")
        return RAW_DTYPES[declared.dtype]
    if array.dtype is None or array.dtype not in _FLOATS:
        raise InputError(
            f"{contents.path}: {array} is {stored}. Save it as floats, or with its scales, as in layers.0.key_scale."
        )
    if is_cache and declared.dtype is not None and RAW_DTYPES[declared.dtype] != array.dtype:
        raise InputError(
            f"{contents.path}: {array} is {stored}, and kv.dtype={declared.dtype} is only for raw 16-bit values. "
            "Drop it; precision=... says what the cache was computed in."
        )
    return array.dtype


def _logits_array(contents: Contents, shape: Shape, tokens: int) -> StoredArray | None:
    if array := names.find(contents, names.LAST_LOGITS):
        return array
    ids, everything = names.find(contents, names.IDS), [array.name for array in contents.arrays]
    found = [array for array in contents.arrays if names.role(array.name) in names.LOGITS and array.dtype in _FLOATS]
    batched = ids is not None and math.prod(ids.shape[:-1]) > 1
    fits = len(found) == 1 and not batched and are_prompt_logits(found[0].shape, everything, tokens, shape)
    return found[0] if fits else None


def _last_logits(contents: Contents, array: StoredArray, shape: Shape, declared: Declared) -> Tensor:
    if names.role(array.name) in names.LOGITS:
        return array.load(None).reshape(-1, shape.vocab)[-1].clone()
    ids = names.find(contents, names.IDS)
    rows = array.shape[0] if len(array.shape) == 2 else 1
    batch = ids.shape[0] if ids and len(ids.shape) == 2 else rows if declared.row is not None else 1
    if array.shape[-1:] != (shape.vocab,) or len(array.shape) > 2 or rows != batch:
        raise InputError(
            f"{contents.path}: {array} is not one row of the model's {shape.vocab} logits for each request. "
            "Save the last position's logits alone, or leave them out."
        )
    index = pick_row(contents.path, str(array), rows, declared.row) if len(array.shape) == 2 else None
    dtype = _dtype(contents, array, declared, is_cache=False)
    return as_bits(array.load(index)).clone().view(dtype)
