"""A matrix rounded to 8 bits or fewer."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch

from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.edits import with_weight
from driftmatrix.models.grids import Grid, Group
from driftmatrix.models.traits import weight_of
from driftmatrix.statement import state

_MOST_AT_8_BITS = 0.15
"""The most error that 8 bits give, as a share of the module's output."""


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    """Which way a weight rounds can depend on the dtype that the scale was computed in, so 16 bits are tried too."""
    thorough = clues.effort == Effort.ONE_SUSPECT
    names = ["INT8", "INT4", "FP8 e4m3", *["UINT4", "Q4_0", "UINT8"] * thorough]
    for place in clues.modules("linear"):
        inputs = weight_of(clues.model, place.path).shape[1]
        groups: list[Group] = ["row", "tensor", *(size for size in (32, 64, 128) if inputs % size == 0)]
        for name, group in [("FP8 e4m3", None), *product(names, groups)]:
            if clues.share <= (_MOST_AT_8_BITS if "8" in name else 1):
                for dtype in (torch.float32, *[torch.bfloat16] * thorough):
                    rounded = with_weight(partial(Grid.named(name, group).rounded, dtype=dtype))
                    yield place.edited("weight_quantized", state("weight_quantized", grid=name, group=group), rounded)
