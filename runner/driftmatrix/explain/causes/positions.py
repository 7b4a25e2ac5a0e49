"""Tokens at other positions than their own: restarted in each piece, counting pads, or off in decode."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from driftmatrix.explain.causes.angles import retuned, suspect_rope
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.ratio import rms
from driftmatrix.models.change import Change
from driftmatrix.models.traits import Rope, rope_of
from driftmatrix.statement import state


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    if clues.span:
        yield from _seen(clues.span, suspect_rope(clues))
    elif clues.model.takes_positions:
        yield from map(_in_decoding, (1, -1))
        yield from _usual(clues) if clues.effort > Effort.SLIGHT else ()


def _in_decoding(offset: int) -> Hypothesis:
    moved = Change(positions=lambda true: (true + offset).clamp(min=0), decoder_only=True)
    return Hypothesis("positions", state("positions.decode", shift=offset), moved)


def _usual(clues: Clues) -> Iterator[Hypothesis]:
    prompt = clues.prompt
    padded = [-prompt % width for width in clues.widths if width < 4 * prompt]
    yield from (_in_decoding(offset) for offset in dict.fromkeys([2, -2, -prompt, *padded]) if abs(offset) > 1)
    frozen = Change(positions=lambda true: true.clamp(max=prompt), decoder_only=True)
    yield Hypothesis("positions", state("positions.frozen", position=prompt), frozen)
    tables = [place for place in clues.modules("embedding") if place.path != clues.case.layout.embedding]
    # OPT's table and RoBERTa's begin with rows that no position has, and live may not skip them.
    skipped = clues.model.carrier.first_position or (getattr(clues.part(tables[0]), "offset", 0) if tables else 0)
    for offset in () if rope_of(clues.model) else (1, 2, *range(-skipped, 0)):
        found = state("positions", tokens=[0], positions=[offset], offset=offset)
        moved = Change(positions=partial(torch.add, other=offset), far=True)
        yield Hypothesis("positions", found, moved, tables[0].name if tables else None)

    def restarting(width: int, true: Tensor) -> Tensor:
        return torch.where(true < prompt, true % width, true)

    for width in (width for width in clues.widths if prompt / 16 <= width < prompt):
        change = Change(positions=partial(restarting, width), far=True)
        yield Hypothesis("positions", state("positions.restart", piece=width), change)


def _seen(span: Span, rope: Rope | None) -> Iterator[Hypothesis]:
    """Reads each token's position from layer 0's K and V."""
    if not span.shape.plain or span.off[0][0] or (rope is None and rope_of(span.oracle.model)):
        return
    fitted = _fitted(span, learned=rope is None)
    if fitted is None:
        return
    offsets = fitted - span.positions
    jumps = torch.diff(offsets, prepend=torch.zeros(1, dtype=offsets.dtype)).nonzero().flatten().tolist()
    # With a position for each token, RoPE left out or doubled would fit too.
    if not jumps or len(jumps) > max(1, len(fitted) / 4):
        return
    offset, tokens = int(fitted[0]) if jumps == [0] and span.start == 0 else None, [span.start + jump for jump in jumps]
    found = state("positions", tokens=tokens, positions=fitted[jumps].tolist(), offset=offset)
    if rope:
        stored = retuned(span, rope, lambda _true: fitted[:, None] * rope.frequencies.double())
        yield Hypothesis("positions", found, Change(cache=stored))
    yield Hypothesis("positions", found, Change(positions=lambda _true: fitted[None]))
    # Left padding without a mask: the same slip that counts the pads lets attention see them.
    limit = getattr(span.oracle.model.config, "max_position_embeddings", None) or 2 * len(span.ids)
    for pad in span.pad_ids if offset and 0 < offset <= limit - len(span.ids) else ():
        yield Hypothesis("positions", state("positions.pads", pads=offset), Change(pads=(pad,) * (offset or 0)))


def _fitted(span: Span, learned: bool) -> Tensor | None:
    """Finds the first token that is wrong in layer 0, the position that makes it right, counts on, and repeats."""
    live = torch.stack([span.pair(0, side)[0] for side in (0, 1)]).permute(2, 0, 1, 3)
    reach = BOUNDS["slot"] * span.slots.floor[0].amax(-1)
    end = span.start + len(span.ids)
    limit = getattr(span.oracle.model.config, "max_position_embeddings", None) or end
    # Learned positions end with their table; RoPE goes on both ways.
    options = torch.arange(limit) if learned else torch.arange(-end, end + min(limit, 16384))
    fitted = span.positions
    for _ in range(2 + min(256, len(span.ids) // 4)):
        wrong = (rms(span.first_layer(span.ids, fitted) - live) > reach).flatten(1).any(1).nonzero()
        index = next((index for index in wrong.flatten().tolist() if index not in span.strays), None)
        if index is None:
            return fitted
        for nearby in (options[(options > -64) & (options < end + 256)], options):
            errors = (
                (rms(span.first_layer([span.ids[index]] * len(nearby), nearby) - live[index]) / reach)
                .flatten(1)
                .amax(1)
            )
            if errors.min() <= 1:
                break
        else:
            return None
        counted = nearby[errors.argmin()] + torch.arange(len(fitted) - index)
        fitted = torch.cat([fitted[:index], counted.clamp(max=int(options[-1]))])
    return None
