"""The faults of computation that can be tried where live shows only logits or logprobs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.causes.fit import Setting
from driftmatrix.models.alteration import Alteration, epsilon_of, rope_of, window_of
from driftmatrix.models.grids import on_grid
from driftmatrix.statement import Statement, state

_PIECES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)


@dataclass(frozen=True, eq=False)
class ModelFault:
    cause: str
    found: Statement
    alteration: Alteration
    decoder_only: bool = False
    """The prefill is computed as it should be."""


@dataclass(frozen=True)
class Fitted:
    """Faults that differ in one positive number."""

    fault: Callable[[float], ModelFault]
    setting: Setting
    """The number to fit. Its first starting value is a small step from the model's own."""
    least_change: float
    """The least change that counts as a fault, as a share of the model's value."""


def slight_faults(case: Case) -> Iterator[ModelFault | Fitted]:
    """The faults that can be small enough to stay under the verdict's bounds."""
    model = case.models[0]
    if model.takes_positions:
        yield from (_in_decoding(offset) for offset in (1, -1))
    if (rope := rope_of(model)) and not model.shape.is_switched(
        len(case.request.ids) + len(case.live.tokens or ()) - 1
    ):
        exponents = torch.arange(len(rope.frequencies)).double() / len(rope.frequencies)

        def turning(kind: str, table: Tensor, **fitted: float) -> ModelFault:
            angles = Alteration(angles=lambda positions: positions[..., None] * table)
            return ModelFault("rope_theta", state(kind, **fitted, no_gain=False, logprobs=True), angles)

        def rebased(base: float) -> ModelFault:
            table = rope.frequencies * (rope.base / base) ** exponents
            return turning("rope_theta.base", table, base=base, model_base=rope.base, unscaled=False)

        def scaled(factor: float) -> ModelFault:
            return turning("rope_theta.scaling", rope.frequencies.double() / factor, scaling=factor)

        others = (rope.base * factor for factor in (0.8, 2, 10, 0.3, 0.1, 0.01))
        yield Fitted(rebased, Setting(rope.base, tuple(dict.fromkeys([*others, 1e4, 1e6])), power=-0.1), 0.01)
        yield Fitted(scaled, Setting(1.0, (1.02, 2, 4, 8), power=-1), 0.001)
        if not torch.allclose(plain := rope.base**-exponents, rope.frequencies.double(), rtol=1e-4, atol=0):
            yield turning("rope_theta.table", plain)
            if rope.gain != 1:
                found = state("rope_theta.table", no_gain=True, logprobs=True)
                yield ModelFault(
                    "rope_theta", found, Alteration(angles=lambda at: at[..., None] * plain, rope_gain=1.0)
                )
    if own := epsilon_of(model):

        def with_epsilon(epsilon: float) -> ModelFault:
            found = state("norm_epsilon", epsilon=epsilon, model_epsilon=own, one=False)
            return ModelFault("norm_epsilon", found, Alteration(epsilon=epsilon))

        yield Fitted(with_epsilon, Setting(own, (own * 10, own * 1e3)), 0.05)
    if model.shape.attending and not case.reference.weights.claim.kv:  # one that is declared is no fault
        yield _stored("FP8 e4m3", None, False)


def switch_faults(case: Case) -> Iterator[ModelFault]:
    """The ways to get a sequence wrong that is so long that RoPE switches its frequencies."""
    shape, rope = case.models[0].shape, rope_of(case.models[0])
    if shape.switch and rope and shape.is_switched(len(case.request.ids) + len(case.live.tokens or ()) - 1):
        unswitched = Alteration(angles=lambda positions: positions[..., None] * rope.frequencies)
        yield ModelFault("rope_theta", state("rope_theta.unswitched", length=shape.switch.length), unswitched)
    if shape.switch and case.recomputes:
        yield ModelFault("rope_theta", state("rope_theta.old_keys", length=shape.switch.length), Alteration(), True)


def gross_faults(case: Case) -> Iterator[ModelFault]:
    """The faults that `slight_faults` leaves out, except for windows, whose size needs a search of its own."""
    model, prompt = case.models[0], len(case.request.ids)
    widths = [width for width in dict.fromkeys([*case.cell.probe_widths, case.cell.width, *_PIECES]) if width]
    if model.takes_positions:
        padded = [-prompt % width for width in widths if width < 4 * prompt]
        yield from (_in_decoding(offset) for offset in dict.fromkeys([2, -2, -prompt, *padded]) if abs(offset) > 1)
        frozen = Alteration(positions=lambda true: true.clamp(max=prompt))
        yield ModelFault("positions", state("positions.frozen", position=prompt), frozen, True)
        for offset in () if rope_of(model) else (1, 2):
            found = state("positions", tokens=[0], positions=[offset], offset=offset)
            yield ModelFault("positions", found, Alteration(positions=partial(torch.add, other=offset)))
    yield _seeing("mask.none", lambda q, k: (k <= q) | (k < prompt))
    yield _seeing("mask.next", lambda q, k: k <= torch.where(q < prompt - 1, q + 1, q))
    yield _seeing("mask.self", lambda q, k: (k < q) | (q + k == 0))
    yield _seeing("mask.self", lambda q, k: k < q, decoder_only=True)
    if (own := window_of(model)) and own < prompt + len(case.live.tokens or ()):
        yield _seeing("mask.no_window", lambda q, k: k <= q, window=own)
    for width in (width for width in widths if prompt / 16 <= width < prompt):
        yield from _in_pieces(width, prompt, model.takes_positions)
    if not model.shape.attending:
        return
    dim = math.gcd(*(size for layer in model.shape.attending for _, size in model.shape.sides(layer)))
    grids = [("FP8 e4m3", None), ("FP8 e5m2", None), ("INT8", dim), ("INT4", dim), ("UINT4", dim)]
    grids += [("INT8", 32), ("Q4_0", 32)] if dim % 32 == 0 else []
    yield from (_stored(*grid, later) for grid in grids for later in (False, True) if later or grid != grids[0])


def window(size: int) -> ModelFault:
    return _seeing("mask.window", lambda q, k: (k <= q) & (q - k < size), window=size)


def _seeing(
    kind: str, visible: Callable[[Tensor, Tensor], Tensor], decoder_only: bool = False, **fitted: int
) -> ModelFault:
    return ModelFault("mask", state(kind, **fitted), Alteration(visible=visible), decoder_only)


def _in_decoding(offset: int) -> ModelFault:
    moved = Alteration(positions=lambda true: (true + offset).clamp(min=0))
    return ModelFault("positions", state("positions.decode", shift=offset), moved, True)


def _in_pieces(width: int, prompt: int, has_positions: bool) -> Iterator[ModelFault]:
    yield _seeing("mask.blind", lambda q, k: (k <= q) & ((q >= prompt) | (k // width == q // width)), piece=width)
    yield _seeing("mask.open", lambda q, k: (k <= q) | ((k < prompt) & (k // width == q // width)), piece=width)
    if has_positions:
        restarting = Alteration(positions=lambda true: torch.where(true < prompt, true % width, true))
        yield ModelFault("positions", state("positions.restart", piece=width), restarting)


def _stored(grid: str, group: int | None, decoder_only: bool) -> ModelFault:
    found = state("kv_quantized.logprobs", grid=grid, group=group)
    rounded = Alteration(stored=lambda values: on_grid(values.float(), grid, group).to(values.dtype))
    return ModelFault("kv_quantized", found, rounded, decoder_only)
