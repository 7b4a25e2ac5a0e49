"""The bits of one 16-bit float, read as the other."""

from collections.abc import Iterator

import torch

from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.change import Change
from driftmatrix.statement import state

_TYPES = {"BF16": torch.bfloat16, "FP16": torch.float16}


def hypotheses(span: Span) -> Iterator[Hypothesis]:
    yield from _misread(span, "BF16", "FP16")
    yield from _misread(span, "FP16", "BF16")


def _misread(span: Span, written: str, read: str) -> Iterator[Hypothesis]:
    source, target, wide = _TYPES[written], _TYPES[read], span.oracle.model.dtype
    found = state("dtype_bits", written=written, read=read, tensors=span.where())
    yield Hypothesis(
        "dtype_bits", found, span.undoing(lambda layer, side: span.live[layer][side].to(target).view(source))
    )
    if target == torch.float16:
        # Stored as BF16 again, the misread values lost three bits, so this cannot be undone; but it can be redone.
        redone = Change(cache=lambda kv, layer, side: kv[layer][side].to(source).view(target).to(source).to(wide))
        yield Hypothesis("dtype_bits", found, redone)
