"""Finds the very grid to which live rounds its weights, so that the oracle can have it and the floor stay narrow."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from driftmatrix.judge.logits import counted_columns
from driftmatrix.models.model import Model
from driftmatrix.models.quantized.emulation import WeightGrid
from driftmatrix.models.upcast import Upcast
from driftmatrix.reference.reference import ModelReference
from driftmatrix.reference.scoring import run_pass
from driftmatrix.trace import Request, Trace

_STEPS = 32
_SHARE = 0.8
"""Of the change that a grid makes to the oracle's logits, live must show this much. benchmarks/README.md has the shares
of the right grid and of others."""


def with_live_grid(reference: ModelReference, request: Request, trace: Trace) -> ModelReference:
    """`reference`, settled on live's grid if it is one of the usual ones."""
    claim, live = reference.weights.claim, trace.head(_STEPS)
    if not (claim.weights and live.tokens and (live.logits is not None or any(live.top or ()))):
        return reference
    stored, ids = reference.weights.stored(reference.cell.reference_device), (*request.ids, *live.tokens[:-1])

    def logits(model: Model) -> Tensor:
        return run_pass(model, ids, keep=len(ids) - len(request.ids) + 1, scratch=reference.scratch)[0]

    plain = logits(reference.oracle_model())

    @cache
    def error(grid: WeightGrid) -> Tensor:
        return _error(live, logits(Upcast(stored, torch.float32, grid)), plain, reference.tokenizer.size)

    best = closest_grid(claim.weights, lambda grid: float(error(grid).norm()))
    before = _error(live, plain, plain, reference.tokenizer.size)
    change = before - error(best)
    found = before @ change > _SHARE * (change @ change) and error(best).norm() < before.norm()
    return reference.under(replace(claim, weights=best, settled=True)) if found else reference


def closest_grid(start: WeightGrid, misfit: Callable[[WeightGrid], float]) -> WeightGrid:
    """The best of the usual grids that the same value of `quant.weights` declares. Each choice is made in turn."""
    best, is_integer = start, isinstance(start.levels, int)
    choices: dict[str, tuple[Any, ...]] = {
        "group": ("row", "tensor", *["block"] * (not is_integer)) if best.group == "row" else (),
        "rule": ("peak", "span", "signed", "range", "zero_point", "signed_zero_point") if is_integer else (),
        "ends": ("neither", "head", "both"),
        "scales": (torch.float32, torch.float16, torch.bfloat16),
    }
    for field, values in choices.items():
        best = min((replace(best, **{field: value}) for value in values), key=misfit, default=best)
    return best


def _error(live: Trace, logits: Tensor, plain: Tensor, vocab: int | None) -> Tensor:
    """Live's values less those of `logits`, at every step."""
    parts = []
    for step, row in enumerate(logits.double()):
        if live.logits is not None:
            error = (live.logits[step] - row)[counted_columns(plain[step], vocab)]
            parts.append(error - error.mean())
        elif live.top and (listed := live.top[step]):
            parts.append(torch.tensor(list(listed.values()), dtype=torch.float64) - row.log_softmax(-1)[list(listed)])
    return torch.cat(parts)
