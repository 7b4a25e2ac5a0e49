"""Attention saw the wrong tokens."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.fitting import minimise
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.change import Change, Changed
from driftmatrix.reference.scoring import run_pass
from driftmatrix.statement import state

_NEAR = ("mask.window", "mask.everywhere", "mask.self")
"""The masks that change what the last tokens see."""
_SOME_PADS, _PROMISING = (2, 12, 72), 0.9
"""The number of pads is fitted only if one of these numbers leaves less than this share of live's error."""
_PROBED = 8
"""Tokens on which a model is asked whether it takes a mask."""


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    if clues.span and not _starts_after_attention(clues.span):
        return
    if _takes_masks(clues):
        yield from _from_cache(clues, clues.span) if clues.span else _usual(clues)
    if clues.span and _first_wrong(clues.span)[0] == 0 and clues.span.off[0][0] <= 2:
        for token in clues.span.pad_ids:
            for position in (0, 1):
                yield _best(clues, partial(_pads, token=token, position=position), 1, max(512, len(clues.span.ids)))


def seen_pads(clues: Clues) -> Iterator[Hypothesis]:
    """A batch that is padded on the left and run without its mask. Without a cache, each guess costs a pass."""
    for token in dict.fromkeys([clues.model.pad_id, 0]):
        if min(clues.left_by(_counted_pads(count, token)) for count in _SOME_PADS) < _PROMISING:
            for member in (partial(_counted_pads, token=token), partial(_pads, token=token, position=1)):
                yield _best(clues, member, 1, 512)


def _counted_pads(count: int, token: int) -> Hypothesis:
    return Hypothesis("mask", state("mask.pads", pads=count), Change(pads=(token,) * count))


def _seeing(kind: str, visible: Callable[[Tensor, Tensor], Tensor], later: bool = False, **fitted: int) -> Hypothesis:
    """`visible` takes the columns of queries and of keys. With `later`, the fault is in the decoder only."""
    return Hypothesis("mask", state(kind, **fitted), Change(visible=visible, decoder_only=later, far=kind not in _NEAR))


def _looking_ahead(end: int) -> Iterator[Hypothesis]:
    """`end` is the number of tokens that are computed together, here and below."""
    yield _seeing("mask.none", lambda q, k: (k <= q) | (k < end))
    yield _seeing("mask.next", lambda q, k: k <= torch.where(q < end - 1, q + 1, q))


def _open(end: int, size: int) -> Hypothesis:
    return _seeing("mask.open", lambda q, k: (k <= q) | ((k < end) & (k // size == q // size)), piece=size)


def _blind(end: int, size: int) -> Hypothesis:
    return _seeing("mask.blind", lambda q, k: (k <= q) & ((q >= end) | (k // size == q // size)), piece=size)


def _window(size: int) -> Hypothesis:
    return _seeing("mask.window", lambda q, k: (k <= q) & (q - k < size), window=size)


def _looking_back() -> Iterator[Hypothesis]:
    yield _seeing("mask.self", lambda q, k: (k < q) | (q + k == 0))
    yield _seeing("mask.self", lambda q, k: k < q, later=True)


def _pads(count: int, token: int, position: int) -> Hypothesis:
    def positions(columns: Tensor) -> Tensor:
        return torch.where(columns < count, position, columns - count)

    return Hypothesis("mask", state("mask.pads", pads=count), Change(positions=positions, pads=(token,) * count))


def _best(clues: Clues, member: Callable[[int], Hypothesis], least: int, most: int) -> Hypothesis:
    left = cache(lambda size: clues.left_by(member(size)))
    near = round(minimise(lambda size: left(round(size)), least - 0.4, most + 0.4, (most // least).bit_length() + 6))
    return member(min({least, most, *range(max(1, near - 2), near + 3)}, key=left))


def _usual(clues: Clues) -> Iterator[Hypothesis]:
    prompt, steps = clues.prompt, clues.case.judgement.steps
    yield from _looking_ahead(prompt)
    yield from _looking_back()
    if type(own := getattr(clues.model.config, "sliding_window", None)) is int and own < clues.length:
        yield _seeing("mask.everywhere", lambda q, k: (k <= q) & (q - k < own), window=own)
    for width in (width for width in clues.widths if prompt / 16 <= width < prompt):
        yield from (_blind(prompt, width), _open(prompt, width))
    # A window shows once the first token has left it. If that was before the output, its size is sought.
    if steps and steps.over.any() and (step := steps.index[int(steps.over.int().argmax())]):
        yield from (_window(size) for size in range(prompt + step - 3, prompt + step) if size > 0)
        return
    left = cache(lambda size: clues.left_by(_window(size), briefly=True))
    if left(best := min((2**power for power in range(1, prompt.bit_length() + 1)), key=left)) < 0.9:
        if best > clues.length:  # no window at all, which is the model's own setting ignored
            return
        yield from map(_window, (best - 1, best, best + 1))
        yield _best(clues, _window, best // 2, min(2 * best, prompt))


def _from_cache(clues: Clues, span: Span) -> Iterator[Hypothesis]:
    """Sizes come from where the error starts and stops, or from a search. The cheap hypotheses go first."""
    (first, by_position), end = _first_wrong(span), span.start + len(span.ids)
    # A window of nearly the whole prompt shows late. Each hypothesis costs a pass up to this layer, so few are tried.
    if span.off[0][0] > 2:
        in_any = (span.slots.error / span.slots.floor).mean((1, 2)).amax(0) > 3
        tail = end - int(in_any.flip(0).cumprod(0).sum())  # where the last run of wrong positions begins
        for size in dict.fromkeys(size for size in (tail, tail - 1, first, first - 1) if 0 < size < end):
            yield from (_window(size), _blind(end, size))
        return
    if first == span.start:  # the first token saw something that it should not
        yield from _looking_ahead(end)
        right = (by_position < 3).nonzero().flatten()  # the last token of a piece has nothing more to see
        yield from map(partial(_open, end), dict.fromkeys([*(int(last) + 1 for last in right[:3]), span.start or end]))
    if first:
        yield from (one for size in (first, first - 1) if size for one in (_window(size), _blind(end, size)))
        yield from _looking_back()
        yield _best(clues, _window, 1, end)


def _first_wrong(span: Span) -> tuple[int, Tensor]:
    """The first position that is off in the first wrong layer, and each position's error there over its floor."""
    layer = span.off[0][0]
    by_position = (span.slots.error[layer] / span.slots.floor[layer]).mean((0, 1))
    return span.start + int((by_position > 3).int().argmax()), by_position


def _starts_after_attention(span: Span) -> bool:
    """Whether the first layer's K and V are right, and the error goes on from where it starts."""
    layer = span.off[0][0]
    spreads = len({layer for layer, _ in span.off}) > 1 or layer == span.shape.attending[-1]
    return layer > span.shape.attending[0] and spreads


def _takes_masks(clues: Clues) -> bool:
    """Whether the model can be given a mask for each pair of tokens. One with ALiBi, or a recurrent one, may not."""
    return clues.case.route.session.once(("takes_masks", clues.prompt), partial(_runs_with_a_mask, clues))


def _runs_with_a_mask(clues: Clues) -> bool:
    causal = Changed(clues.model, Change(visible=lambda q, k: k <= q))
    ids, yardstick = clues.case.request.ids, clues.case.judgement.yardstick
    try:
        cache = run_pass(causal, ids[:_PROBED])[1]
        run_pass(causal, ids[:2], yardstick.oracle.kv if yardstick else cache)
    except Exception:  # each family fails in a way of its own
        return False
    return True
