"""RoPE's frequencies, positions or angles rounded to 16 bits."""

from collections.abc import Iterator

import torch
from torch import Tensor

from driftmatrix.explain.causes.angles import suspect_rope, turning_or_storing
from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis, size_of
from driftmatrix.models.edits import Angles
from driftmatrix.statement import state

_OF_A_SIZE = 6
"""Without a cache, a dtype is tried if the error of rounding the angles to it is within this factor of live's."""


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    if not (rope := suspect_rope(clues)):
        return
    for name, dtype in (("BF16", torch.bfloat16), ("FP16", torch.float16)):
        found = [
            one
            for what, angles in _roundings(rope.frequencies.float(), dtype)
            for one in turning_or_storing(
                clues, rope, "rope_precision", state("rope_precision", rounded=what, dtype=name), angles
            )
        ]
        probe = None if clues.span else found[1].change
        if not probe or (clues.evidence.accepts(probe) and _is_of_a_size(size_of(probe, clues.evidence))):
            yield from found


def _is_of_a_size(size: float) -> bool:
    return 1 / _OF_A_SIZE < size < _OF_A_SIZE


def _roundings(table: Tensor, dtype: torch.dtype) -> Iterator[tuple[list[str], Angles]]:
    coarse = table.to(dtype)
    yield ["frequencies"], lambda positions: positions[..., None] * coarse.double()
    yield ["angles"], lambda positions: (positions[..., None] * table).to(dtype)
    yield ["positions"], lambda positions: positions[..., None].to(dtype) * table.double()
    yield ["frequencies", "angles"], lambda positions: (positions[..., None] * coarse.float()).to(dtype)
    yield ["frequencies", "positions", "angles"], lambda positions: positions[..., None].to(dtype) * coarse
