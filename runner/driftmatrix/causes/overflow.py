"""NaN or infinity, with every earlier layer at the floor."""

from driftmatrix.causes.case import Case
from driftmatrix.causes.fit import Fit
from driftmatrix.causes.span import Span
from driftmatrix.judge.slots import SIDES


def in_cache(span: Span) -> Fit | None:
    layer = span.off[0][0]
    for name, tensor in zip(SIDES, span.live[layer], strict=True):
        if (broken := ~tensor.double().isfinite().all(-1)).any():
            position, head = broken.T.nonzero()[0].tolist()
            place = f"layer {layer} {name}, head {head}, position {span.start + position}"
            return Fit(
                f"NaN or infinity first appears in {place}" + ", and earlier layers are at the floor" * (layer > 0)
            )
    return None


def in_output(case: Case) -> Fit | None:
    if case.live.kv and case.live.logits is not None and not case.live.logits.isfinite().all():
        return Fit("the cache is at the floor, and NaN or infinity first appears after the last layer's K and V")
    return None
