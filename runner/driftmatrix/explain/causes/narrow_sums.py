"""A matrix product whose running sum is kept in 16 bits."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.edits import with_output
from driftmatrix.models.model import Model
from driftmatrix.models.numerics import widest
from driftmatrix.models.traits import weight_of
from driftmatrix.statement import state

_MOST = 0.15
"""The most error that this gives, as a share of the module's output."""
_TYPES = {"BF16": torch.bfloat16, "FP16": torch.float16}


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    for place in clues.modules("linear") if clues.share <= _MOST else ():
        blocks = [size for size in (128, 64, 32, 16, 8, 4, 2, 1) if size < weight_of(clues.model, place.path).shape[1]]
        for name, block, rounded in product(_TYPES, blocks, (True, False)):
            summed = with_output(partial(_summed, clues.dtype, _TYPES[name], block, rounded))
            yield place.edited("narrow_sums", state("narrow_sums", dtype=name, block=block), summed)


def _summed(
    compute: torch.dtype | None,
    dtype: torch.dtype,
    block: int,
    rounded: bool,
    model: Model,
    path: str,
    x: Tensor,
    _own: Tensor,
) -> Tensor:
    """With `rounded`, each block's own sum is rounded before it is added."""
    total, bias = torch.zeros((), dtype=dtype), model.module.get_submodule(path).bias
    wide = widest(x.device)
    for values, weights in zip(x.to(compute).split(block, -1), weight_of(model, path).split(block, -1), strict=True):
        term = values.to(wide) @ weights.to(wide).T
        total = (total + (term.to(dtype) if rounded else term)).to(dtype)
    return total if bias is None else total + bias
