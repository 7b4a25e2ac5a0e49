"""Another request's KV in one span: values that look like the model's, but have nothing to do with this prompt."""

from collections.abc import Iterator

import torch
from torch import Tensor

from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.judge.ratio import rms
from driftmatrix.statement import state


def hypotheses(span: Span) -> Iterator[Hypothesis]:
    block = _longest_run(span.slots.over) if span.slack else _extent(span.slots.over)
    if _confined(span, block) and {side for _, side in span.off} == {0, 1} and not _looks_computed(span, block):
        yield from _in_block(span, block)


def was_read(span: Span) -> bool:
    """Whether attention seems to have read a wrong block, which spoilt all that follows it in later layers."""
    first, whole = _extent(span.slots.over[span.off[0][0]]), _extent(span.slots.over)
    return _confined(span, first) and first.stop < whole.stop and _extent(span.given_live.slots.over).stop < whole.stop


def _extent(off: Tensor) -> slice:
    wrong = off.flatten(0, -2).any(0).nonzero().flatten().tolist()
    return slice(wrong[0], wrong[-1] + 1) if wrong else slice(0, 0)


def _longest_run(off: Tensor) -> slice:
    wrong, counts = off.flatten(0, -2).any(0).unique_consecutive(return_counts=True)
    longest = int((counts * wrong).argmax())
    return slice(int(counts[:longest].sum()), int(counts[: longest + 1].sum()))


def _confined(span: Span, block: slice) -> bool:
    """Whether some part of the cache is right. If none is, the cache may as well be another model's."""
    return bool(2 <= block.stop - block.start < len(span.ids))


def _looks_computed(span: Span, block: slice) -> bool:
    """A gross fault of computation also leaves unrelated values. But they go on to the last position and the last
    layer, and they spare layer 0's V, which depends on nothing but the tokens."""
    first, last = span.off[0][0], span.off[-1][0]
    goes_on = block.stop - block.start > 0.75 * len(span.ids) or (block.stop == len(span.ids) and first < last)
    return goes_on and last == span.shape.attending[-1] and not {(0, 0), (0, 1)} <= set(span.off)


def _in_block(span: Span, block: slice) -> Iterator[Hypothesis]:
    if span.slots.over[span.slots.off_heads][:, block].float().mean() < 0.7:
        return
    layers = [tensor for tensor in span.off if tensor[0] > 0] or span.off  # equal tokens are equal in layer 0
    measures = torch.stack([_likeness(span, *tensor, block) for tensor in layers])
    strangeness, kinship = measures[[side == 0 for _, side in layers]][:, 0].mean(), measures[:, 1].median()
    if not (strangeness < 1 and kinship < 0.5 and measures[:, 2].median() < 0.5):
        return

    def restored(layer: int, side: int) -> Tensor:
        live, truth = span.pair(layer, side)
        return torch.cat([live[:, : block.start], truth[:, block], live[:, block.stop :]], dim=1)

    start, stop = span.start + block.start, span.start + block.stop
    found = state("foreign_block", start=start, stop=stop, tensors=span.where())
    yield Hypothesis("foreign_block", found, span.undoing(restored))


def _likeness(span: Span, layer: int, side: int, block: slice) -> Tensor:
    """How the block's values differ from the model's own, in three ways that are each small for a foreign block.

    Strangeness: how far its channels' sizes are from the model's, over how far flat noise would be.
    Kinship: how much of its variation from token to token follows the true values, or a single one.
    Size: how far its overall size is from the model's, in natural logarithms.
    """
    live, truth = (tensor[span.off_heads(layer, side)] for tensor in span.pair(layer, side))
    skip = slice(max(block.start, 1 - span.start), block.stop)  # the first token is unlike all others
    ours, theirs = live[:, skip], truth[:, skip]

    def profile(values: Tensor) -> Tensor:
        """Log size of each RoPE pair, which no position changes."""
        return rms(values.unflatten(2, (2, -1)).permute(0, 3, 1, 2).flatten(2)).clamp(min=1e-30).log()

    usual, found = profile(truth[:, 1:]), profile(ours)
    scatter = (ours.shape[1] ** -0.5) * 0.6
    strangeness = rms((found - usual).flatten()) / (0.8 * usual.std() + scatter)
    a, b = ((values - values.mean(1, keepdim=True)).flatten() for values in (ours, theirs))
    kinship = (
        torch.cosine_similarity(a, b, dim=0).abs()
        if a.norm() > 0.2 * b.norm() or ours.shape[1] == 1
        else torch.ones(())
    )
    return torch.stack([strangeness.float(), kinship.float(), (found - usual).mean().abs().float()])
