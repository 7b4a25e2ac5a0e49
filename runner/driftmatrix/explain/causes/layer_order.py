"""Layers paired wrongly: a layer matches another layer."""

from collections.abc import Iterator

from torch import Tensor

from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.kv.cache import KV, Layer
from driftmatrix.models.change import Change
from driftmatrix.statement import state


def hypotheses(span: Span) -> Iterator[Hypothesis]:
    def sketch(kv: KV) -> list[Layer]:
        """The last few positions are enough to tell layers apart."""
        last = slice(-max(8, 4 * span.slack), None)
        return [(key[:, last].double(), value[:, last].double()) for key, value in kv]

    def nearest(ours: Tensor, side: int) -> int:
        alike = [index for index, layer in enumerate(truth) if layer[side].shape == ours.shape]
        return min(alike, key=lambda index: float((truth[index][side] - ours).norm()))

    live, truth = sketch(span.live), sketch(span.oracle.kv)
    source = [[nearest(layer[side], side) for layer in live] for side in (0, 1)]
    moved = list(dict.fromkeys((layer, source[side][layer]) for layer, side in span.off))
    change = Change(cache=lambda kv, layer, side: kv[source[side][layer]][side])
    yield Hypothesis("layer_order", state("layer_order", moved=moved), change)
