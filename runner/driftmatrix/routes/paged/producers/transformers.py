"""Prefills with transformers' own layers at a static width."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from driftmatrix.kv.cache import KV, with_states
from driftmatrix.models.model import Model
from driftmatrix.models.rope_switch import prompts_of
from driftmatrix.models.weights import Weights
from driftmatrix.plan.cell import Cell
from driftmatrix.routes.paged.pieces import Piece, pieces
from driftmatrix.session import Session
from driftmatrix.trace import Prefilled


class _Columns:
    """The batch's cache so far.

    transformers measures windows in columns. So a piece's left pads are moved in front of the earlier tokens, which
    leaves every two tokens of a prompt as many columns apart as they are positions.
    """

    def __init__(self, batch: int) -> None:
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        self.valid = torch.zeros(batch, 0, dtype=torch.bool)
        self.past = 0
        self.states: dict[str, Tensor] = {}
        self._order: Tensor | None = None

    def begin(self, piece: Piece) -> Tensor | None:
        """Returns the mask for this piece. Pads on the right need none: nothing valid comes after them."""
        self.past, self._order = self.valid.shape[1], None
        self.valid = torch.cat([self.valid, piece.valid], dim=1)
        if not (piece.valid[:, -1] & ~piece.valid[:, 0]).any():
            return None
        if self.past:
            self._order = self.valid.byte().argsort(dim=1, stable=True)
            self.valid = self.valid.gather(1, self._order)
        return self.valid

    def update(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        sides = [key.contiguous(), value.contiguous()]
        if layer in self.layers:
            sides = [torch.cat(pair, dim=2) for pair in zip(self.layers[layer], sides, strict=True)]
        if self._order is not None:
            sides = [side.take_along_dim(self._order.to(side.device)[:, None, :, None], dim=2) for side in sides]
        self.layers[layer] = (sides[0], sides[1])
        return self.layers[layer]

    def row(self, row: int) -> KV:
        kept = self.valid[row]
        layers = [(key[row][:, kept].cpu(), value[row][:, kept].cpu()) for key, value in self.layers.values()]
        return with_states(layers, {name: state[row].to("cpu", copy=True) for name, state in self.states.items()})


@dataclass(frozen=True)
class TransformersProducer:
    model: Model
    width: int | None
    padding: str
    precision: str

    @property
    def module(self) -> Any:
        return self.model.module

    def prefill(self, prompts: Sequence[Sequence[int]]) -> list[Prefilled]:
        """A pad would enter a state, whatever the mask says. So such a model gets none, and only prompts of one length
        share a batch."""
        model = self.model
        if not model.shape.states:
            return self._batch(prompts, self.width, self.padding)
        width = self.width if model.carrier.takes_pieces else None
        batches = [prompts] if len(set(map(len, prompts))) == 1 else [[prompt] for prompt in prompts]
        return [result for batch in batches for result in self._batch(batch, width, "none")]

    def _batch(self, prompts: Sequence[Sequence[int]], width: int | None, padding: str) -> list[Prefilled]:
        columns = _Columns(len(prompts))
        results: dict[int, Prefilled] = {}
        for piece in pieces(prompts, width, padding, self.model.pad_id):
            kept = sorted(set(piece.ends.values())) or [0]
            # The last column is asked for as the reference does: a slice and an index reach different kernels.
            keep = 1 if kept == [piece.ids.shape[1] - 1] else torch.tensor(kept)
            with prompts_of(list(map(len, prompts))):
                logits = self.model.forward(piece.ids, columns, piece.positions, columns.begin(piece), keep)
            for row, column in piece.ends.items():
                results[row] = Prefilled(columns.row(row), logits[row, kept.index(column)].clone())
        return [results[row] for row in range(len(prompts))]


def padding_for(cell: Cell, weights: Weights) -> str:
    """The cell's, unless the model cannot mask pads on the left."""
    unmasked = (
        cell.padding == "left" and not weights.shape.states and not weights.masks_left_pads(cell.reference_device)
    )
    return "right" if unmasked else cell.padding


def make(cell: Cell, session: Session) -> TransformersProducer:
    model = session.weights.claimed_by(cell).live(
        cell.prefill.precision, cell.prefill.device, cell.prefill.attention, cell.prefill.matmul
    )
    return TransformersProducer(model, cell.width, padding_for(cell, session.weights), cell.prefill.precision)
