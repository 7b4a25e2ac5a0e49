"""A quantized cache in a dump: each array of K or V is multiplied by the scales that were saved beside it."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from driftmatrix.errors import InputError
from driftmatrix.kv.dumps import names
from driftmatrix.kv.dumps.stored import Contents, StoredArray

_SCALES, _ZEROS = {"scale", "scales", "scaler"}, {"zero", "zeros", "zp"}
_NAMING = "Name each scale after its array, as layers.0.key_scale is after layers.0.key."


def is_factor(name: str) -> bool:
    return bool(set(names.words(name)) & (_SCALES | _ZEROS))


def _kind(array: StoredArray) -> str | None:
    words = set(names.words(array.name))
    return "scale" if words & _SCALES else "zero" if words & _ZEROS else None


def dequantized(contents: Contents) -> Contents:
    """A bare `scale` beside a cache of 16 bits or more is attention's, and is left as it is."""
    data = [one for one in contents.arrays if len(one.shape) >= 2 and not _kind(one) and not names.role(one.name)]
    narrow = any(one.dtype and one.dtype.itemsize == 1 for one in data)
    factors = [one for one in contents.arrays if _kind(one) and (narrow or names.is_of_the_cache(one.name))]
    if not any(_kind(one) == "scale" for one in factors):
        return contents
    arrays, used = [], set()
    for array in contents.arrays:
        found = {kind: _beside(contents, array, factors, kind) for kind in ("scale", "zero")} if array in data else {}
        used |= {one.name for one in found.values() if one}
        arrays += (
            []
            if array in factors
            else [_scaled(contents, array, found["scale"], found["zero"]) if found.get("scale") else array]
        )
    if idle := next((one for one in factors if one.name not in used and not _is_one(one)), None):
        raise InputError(f"{contents.path}: no array of K or V goes with {idle}. {_NAMING}")
    return replace(contents, arrays=tuple(arrays))


def _is_one(scale: StoredArray) -> bool:
    return scale.dtype is not None and math.prod(scale.shape) == 1 and scale.load(None).item() == 1


def _beside(contents: Contents, array: StoredArray, factors: list[StoredArray], kind: str) -> StoredArray | None:
    """The one for the same side and layer. One that names no side or no layer serves all."""
    numbers = re.findall(r"[0-9]+", array.name)
    found = [
        one
        for one in factors
        if _kind(one) == kind
        and names.is_of_the_cache(one.name)
        and names.side(one.name) in (None, names.side(array.name))
        and re.findall(r"[0-9]+", one.name) in ([], numbers)
    ]
    if len(found) > 1:
        raise InputError(f"{contents.path}: both {found[0]} and {found[1]} could be the {kind} of {array}. {_NAMING}")
    return next(iter(found), None)


def _scaled(contents: Contents, array: StoredArray, scale: StoredArray | None, zero: StoredArray | None) -> StoredArray:
    assert scale
    if _is_one(scale) and not zero and not array.is_integer:
        return array
    if array.dtype is None or array.dtype.itemsize > 1 or (array.dtype == torch.uint8 and not zero):
        raise InputError(
            f"{contents.path}: {array} has a scale, but is {str(array.dtype).removeprefix('torch.')}, so it may be "
            "packed, raw or already scaled. Save it as int8 or FP8, as uint8 with a zero_point beside its scale, or as "
            "floats without the scale."
        )
    shapes = [_lined_up(contents, array, one) for one in filter(None, (scale, zero))]

    def load(index: int | None) -> Tensor:
        values = array.load(index).float()
        scales, *zeros = (
            _spread(one, shape, index, values) for one, shape in zip((scale, zero), shapes, strict=False) if one
        )
        return (values - sum(zeros)) * scales

    return replace(array, dtype=torch.float32, load=load)


def _lined_up(contents: Contents, array: StoredArray, factor: StoredArray) -> tuple[int, ...]:
    """The factor's shape with an axis for each of the array's. Along the last, groups of values may share one."""
    full, own = array.shape, factor.shape
    if math.prod(own) == 1:
        options = [(1,) * len(full)]
    elif re.search("[0-9]", array.name) and not re.search("[0-9]", factor.name):
        options = []  # it may have an entry for each layer
    elif len(own) == 1:
        options = [tuple(own[0] if at == axis else 1 for at in range(len(full))) for axis in range(len(full))]
        options = [one for one in options if all(size in (1, whole) for size, whole in zip(one, full, strict=True))]
    else:
        options = [(*own, *[1] * (len(full) - len(own)))]
    fitting = [
        one
        for one in options
        if len(one) == len(full) and factor.dtype is not None and all(one) and full[-1] % one[-1] == 0
        if all(size in (1, whole) for size, whole in zip(one[:-1], full, strict=False))
    ]
    if len(fitting) != 1:
        raise InputError(
            f"{contents.path}: it is not clear which values of {array} each of {factor} is for. Give each array its "
            "own, with as many axes, each as long as the array's or 1; along the last it may be one for each group."
        )
    return fitting[0]


def _spread(factor: StoredArray, shape: tuple[int, ...], index: int | None, values: Tensor) -> Tensor:
    found = factor.load(None).float().reshape(shape)
    found = found if index is None else found[min(index, len(found) - 1)]
    return found if found.shape[-1] == 1 else found.repeat_interleave(values.shape[-1] // found.shape[-1], -1)
