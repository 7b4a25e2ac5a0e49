"""NaN or infinity, with every earlier layer at the floor."""

from collections.abc import Iterator

from torch import Tensor

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.evidence.cache import Span, side_by_side
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.statement import state


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    span, live = clues.span, clues.case.live
    if not span:
        if live.kv and live.logits is not None and not live.logits.isfinite().all():
            yield Hypothesis("overflow", state("overflow.head"), None)
        return
    layer = span.off[0][0]
    values = _values(span, layer)
    if values.isfinite().all() or is_unwritten(span) or (values.isnan().any() and not _spreads(span, layer)):
        return
    side, position, head = (~values.isfinite().all(-1)).transpose(1, 2).nonzero()[0].tolist()
    where = span.slots.slot_place(layer, side, head, span.start + position)
    yield Hypothesis("overflow", state("overflow", layer=layer, where=where), None)


def is_unwritten(span: Span) -> bool:
    """Whether the first wrong layer has whole slots of NaN that no computation would leave.

    Computed NaN needs a layer before it, and reaches every later token and layer through attention. So it starts at
    single tokens, or runs on to the last one.
    """
    layer = span.off[0][0]
    values = _values(span, layer)
    slots = values.isnan().all(-1)
    if not slots.any() or not values[~slots].isfinite().all():
        return False
    positions = slots.flatten(0, 1).any(0).nonzero().flatten()
    is_block = len(positions) > 1 and bool((positions.diff() == 1).all()) and int(positions[-1]) < len(span.ids) - 1
    return layer == 0 or is_block or not _spreads(span, layer)


def _values(span: Span, layer: int) -> Tensor:
    return side_by_side(span.live[layer])


def _spreads(span: Span, layer: int) -> bool:
    later = [index for index in span.shape.attending if index > layer]
    return not later or not _values(span, later[0]).isfinite().all()
