"""The same values in another order: a page written with its axes one way and read with them another."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations, product

import torch
from torch import Tensor

from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.kv.cache import KV
from driftmatrix.models.change import Change
from driftmatrix.statement import state

_AXES = ("kv", "heads", "tokens", "dim")
_TOKENS = 2
_Order = tuple[int, ...]
_DIM_LAST = [(*order, 3) for order in permutations(range(3))]
_KV_FIRST = [(0, *order) for order in permutations(range(1, 4))]
_MIXUPS = [
    pair for pair in dict.fromkeys([*product(_KV_FIRST, repeat=2), *product(_DIM_LAST, repeat=2)]) if pair[0] != pair[1]
]


@dataclass(frozen=True)
class _Mixup:
    written: _Order
    read: _Order

    def source(self, index: list[Tensor], shape: torch.Size, first: Tensor, page: Tensor) -> list[Tensor]:
        """Where the values at `index` come from, in a page of `page` tokens that starts at token `first`."""
        sizes: list[int | Tensor] = [*shape[:_TOKENS], page, shape[3]]
        inside = [*index[:_TOKENS], index[_TOKENS] - first, index[3]]
        offset = torch.zeros((), dtype=torch.long)
        for axis in self.read:
            offset = offset * sizes[axis] + inside[axis]
        source = [offset] * 4
        for axis in reversed(self.written):
            source[axis], offset = offset % sizes[axis], offset // sizes[axis]
        source[_TOKENS] = source[_TOKENS] + first
        return source


def hypotheses(span: Span) -> Iterator[Hypothesis]:
    if len({side for layer in span.shape.attending for side in span.shape.sides(layer)}) > 1:
        return
    swapped = Change(cache=lambda kv, layer, side: kv[layer][1 - side])
    yield Hypothesis("layout", state("layout.sides", tensors=span.where()), swapped)
    for mixup, page in _candidates(span):
        written, read = ([_AXES[axis] for axis in order] for order in (mixup.written, mixup.read))
        found = state("layout", page=page, written=written, read=read, tensors=span.where())
        for tail in ("padded", "short", "untouched") if len(span.ids) % page else ("short",):
            if change := _mixed_up(span, mixup, page, tail):
                yield Hypothesis("layout", found, change)


def _candidates(span: Span) -> list[tuple[_Mixup, int]]:
    """Tries every mix-up at every page size on a sample of the wrong values, and keeps the few that match."""
    layer, tokens = span.off[0][0], len(span.ids)
    live, truth = (torch.stack(sides) for sides in zip(span.pair(layer, 0), span.pair(layer, 1), strict=True))
    wrong = span.slots.over[layer].nonzero()
    if not len(wrong):
        return []
    generator = torch.Generator().manual_seed(0)
    index = [*wrong[torch.randint(len(wrong), (128,), generator=generator)].T]
    index.append(torch.randint(live.shape[3], (128,), generator=generator))
    seen = live[tuple(index)]
    before = (seen - truth[tuple(index)]).abs()
    pages = torch.tensor(sorted({*range(1, min(tokens, 1024) + 1), tokens, *range(16, 2 * tokens + 256, 16)}))[:, None]
    found = []
    for written, read in _MIXUPS:
        mixup = _Mixup(written, read)
        source = mixup.source(index, live.shape, index[_TOKENS] // pages * pages, pages)
        inside = source[_TOKENS] < tokens
        source[_TOKENS] = source[_TOKENS].clamp(max=tokens - 1)
        share = (((seen - truth[tuple(source)]).abs() < before / 8) & inside).float().mean(1)
        found += [(float(share[best]), mixup, int(pages[best])) for best in share.topk(2).indices if share[best] > 0.3]
    return [(mixup, page) for _, mixup, page in sorted(found, key=lambda item: -item[0])[:8]]


def _mixed_up(span: Span, mixup: _Mixup, page: int, tail: str) -> Change | None:
    """The last page may have been padded, reordered at its own size, or left alone."""
    heads, tokens, dim = span.oracle.kv[span.off[0][0]][0].shape
    shape = torch.Size((2, heads, tokens, dim))
    index = list(torch.meshgrid(*map(torch.arange, shape), indexing="ij"))
    first = index[_TOKENS] // page * page
    size = (tokens - first).clamp(max=page) if tail == "short" else torch.tensor(page)
    source = mixup.source(index, shape, first, size)
    if tail == "untouched":
        source = [torch.where(first + page > tokens, own, other) for own, other in zip(index, source, strict=True)]
    known = source[_TOKENS] < tokens  # what came from a pad is not judged
    if known.float().mean() < 0.4:
        return None
    source[_TOKENS] = source[_TOKENS].clamp(max=tokens - 1)

    def change(kv: KV, layer: int, side: int) -> Tensor:
        values = torch.stack(kv[layer])[tuple(axis[side] for axis in source)]
        return torch.where(known[side], values, span.pair(layer, side)[0])

    return Change(cache=change)
