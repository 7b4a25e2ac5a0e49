"""RoPE's frequencies, positions or angles rounded to 16 bits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from driftmatrix.explain.causes.angles import suspect_rope, turning_or_storing
from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.edits import Angles
from driftmatrix.statement import state


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    if rope := suspect_rope(clues):
        for name, dtype in (("BF16", torch.bfloat16), ("FP16", torch.float16)):
            for what, angles in _roundings(rope.frequencies.float(), dtype):
                found = state("rope_precision", rounded=what, dtype=name)
                yield from turning_or_storing(clues, rope, "rope_precision", found, angles)


def _roundings(table: Tensor, dtype: torch.dtype) -> Iterator[tuple[list[str], Angles]]:
    coarse = table.to(dtype)
    yield ["frequencies"], lambda positions: positions[..., None] * coarse.double()
    yield ["angles"], lambda positions: (positions[..., None] * table).to(dtype)
    yield ["positions"], lambda positions: positions[..., None].to(dtype) * table.double()
    yield ["frequencies", "angles"], lambda positions: (positions[..., None] * coarse.float()).to(dtype)
    yield ["frequencies", "positions", "angles"], lambda positions: positions[..., None].to(dtype) * coarse
