"""Sequences that a trainer packs into one row, and that attention does not keep apart."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.change import Change
from driftmatrix.statement import state


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    """The row is taken to hold the sequences that come straight before this one in the file."""
    before = clues.case.request.packed_after
    for count in range(1, len(before) + 1):
        ids = tuple(token for sequence in before[-count:] for token in sequence)
        restarted = torch.cat([torch.arange(size) for size in (*map(len, before[-count:]), clues.length)])
        for positions in (partial(_looked_up, restarted), None):
            found = state("mask.packed", name=clues.case.request.name, count=count, restarts=positions is not None)
            yield Hypothesis("mask", found, Change(pads=ids, positions=positions, far=True))


def _looked_up(positions: Tensor, columns: Tensor) -> Tensor:
    return positions[columns]
