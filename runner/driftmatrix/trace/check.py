"""The check that every trace passes before it is judged, whichever route made it."""

from collections.abc import Iterator

from torch import Tensor

from driftmatrix.errors import RouteError
from driftmatrix.kv.cache import KV
from driftmatrix.kv.shape import Shape
from driftmatrix.trace import Request, Trace


def check_trace(trace: Trace, request: Request, shape: Shape) -> None:
    """Raises RouteError unless `trace` is a whole answer to `request`. A part of one would be judged on that part."""
    if fault := next(_faults(trace, request, shape), None):
        raise RouteError(f"Live's answer to {request.name} cannot be judged: {fault}.")


def _faults(trace: Trace, request: Request, shape: Shape) -> Iterator[str]:
    if trace.tokens is None:
        if trace.text is None and not (trace.activations or trace.aborted):
            yield "it has neither token ids nor text"
        if any(part is not None for part in (trace.logits, trace.top, trace.kv, trace.decoded_kv)):
            yield "it has logits, logprobs or a KV cache, but no token ids to say what they belong to"
        return
    steps = len(trace.tokens)
    if not steps or steps > request.output or not (trace.aborted or request.finished(list(trace.tokens))):
        yield f"it has {steps} of the {request.output} tokens that were asked for"
    if not request.stop.isdisjoint(trace.tokens[:-1]):
        yield "it goes on past an end token, in spite of eos=stop"
    for token in (*trace.tokens, *(token for listed in trace.top or () for token in listed)):
        if not isinstance(token, int) or not 0 <= token < shape.vocab:
            yield f"it has the token id {token!r}, and the model's ids are the whole numbers up to {shape.vocab - 1}"
    if trace.top is not None and len(trace.top) != steps:
        yield f"it has logprobs for {len(trace.top)} steps, and {steps} tokens"
    if trace.logits is not None:
        yield from _misshapen("its logits", trace.logits, "[steps, vocab]", (steps, shape.vocab))
    if trace.decoded_kv is not None and trace.kv is None:
        yield "it has the KV cache of the output, but not that of the prompt"
    sent = trace.produced.kv if trace.produced and trace.produced.kv is not trace.kv else None
    for name, kv, tokens in (
        ("the prompt's KV cache", trace.kv, len(request.ids)),
        ("the producer's KV cache", sent, len(request.ids)),
        ("the output's KV cache", trace.decoded_kv, steps - 1),
    ):
        if kv is not None:
            yield from _cache_faults(name, kv, tokens, shape)


def _cache_faults(name: str, kv: KV, tokens: int, shape: Shape) -> Iterator[str]:
    if len(kv) != shape.layers:
        yield f"{name} has {len(kv)} of the model's {shape.layers} layers"
    for index, layer in enumerate(kv):
        if len(layer) != 2:
            yield f"layer {index} of {name} holds {len(layer)} tensors in place of K and V"
        for side, tensor, (heads, dim) in zip(shape.side_names, layer, shape.sides(index), strict=True):
            wanted = (0, tokens, 1) if shape.states and not len(tensor) else (heads, tokens, dim)  # not shown
            yield from _misshapen(f"layer {index} {side} of {name}", tensor, "[kv_heads, tokens, head_dim]", wanted)


def _misshapen(name: str, tensor: Tensor, axes: str, wanted: tuple[int, ...]) -> Iterator[str]:
    if tuple(tensor.shape) != wanted or not tensor.is_floating_point():
        given = f"{str(tensor.dtype).removeprefix('torch.')} of shape {list(tensor.shape)}"
        yield f"{name} must be floats of shape {axes} = {list(wanted)}, not {given}"
