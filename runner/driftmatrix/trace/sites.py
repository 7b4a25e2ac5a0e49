"""A trace as tensors by site, for whatever treats logits, K and V, and states alike."""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from torch import Tensor

from driftmatrix.kv.cache import same_bits, states_of
from driftmatrix.trace import Trace


class TraceSite(NamedTuple):
    kind: Literal["kv", "state", "logits"]
    name: int | str | None = None
    """The number of a layer of the cache, or the name of a state."""
    decoded: bool = False
    """The decoder made it, and not the prefill."""


def tensors_of(trace: Trace) -> dict[TraceSite, Callable[[], tuple[Tensor, ...]]]:
    """Each site that the trace has, with a function that reads its tensors, since a cache may wait on disk.

    A module's tensors are not here: they have live's own names until `explain/operators` has matched them to sites.
    """
    sites: dict[TraceSite, Callable[[], tuple[Tensor, ...]]] = {}
    for decoded, kv in ((False, trace.kv), (True, trace.decoded_kv)):
        sites |= {TraceSite("kv", n, decoded): partial(kv.__getitem__, n) for n in range(len(kv))} if kv else {}
    for decoded, kv in ((False, trace.kv), (True, trace.decoded_kv)):
        sites |= {TraceSite("state", name, decoded): partial(tuple, [one]) for name, one in states_of(kv).items()}
    return sites if trace.logits is None else {TraceSite("logits"): partial(tuple, [trace.logits]), **sites}


def same_trace(a: Trace, b: Trace) -> bool:
    """Whether two traces are bit-equal in all that both show."""
    if a.tokens != b.tokens or a.top != b.top or (a.tokens is None and a.text != b.text):
        return False
    theirs = tensors_of(b)
    pairs = (
        pair
        for site, read in tensors_of(a).items()
        if site in theirs
        for pair in zip(read(), theirs[site](), strict=True)
    )
    return all(same_bits(x, y) for x, y in pairs if x.shape[:1] != (0,) != y.shape[:1])  # a layer may show no heads


def same_answer(a: Trace, b: Trace) -> bool:
    """Whether judging one of them is judging both: the same bits, the same sites, and the same said about them."""

    def said(trace: Trace) -> object:
        counts = trace.served and (trace.served["prompt_tokens"], trace.served["cached_tokens"])
        return (
            trace.text,
            trace.prompt_ids,
            trace.readback,
            trace.unscored,
            trace.aborted,
            counts,
            set(tensors_of(trace)),
        )

    return said(a) == said(b) and same_trace(a, b)
