"""One way to draw each kind of fault. Places and strengths are random; benchmarks/README.md lists the ranges."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from driftmatrix.kv.cache import KV, mapped
from driftmatrix.kv.shape import Shape
from driftmatrix.routes.paged.producers import Producer
from driftmatrix.selftest import edits
from driftmatrix.selftest.planted import Fault


@dataclass(frozen=True)
class Site:
    """What a fault is drawn for."""

    rng: random.Random
    shape: Shape
    tokens: int
    other: tuple[int, ...]
    """Another request's prompt."""
    bos: int
    model: Any
    """The transformers model, to see which faults it can have."""
    uses_positions: bool

    def between(self, low: float, high: float) -> float:
        """A random number that is uniform on a logarithmic scale, so that subtle faults are as common as gross ones."""
        return math.exp(self.rng.uniform(math.log(low), math.log(high)))

    def count(self, low: int, high: int) -> int:
        return round(self.between(low, max(low, high)))

    def layers(self) -> tuple[Sequence[int], str]:
        one = self.rng.randrange(self.shape.layers)
        return self.rng.choice([([one], f"layer {one}"), (range(self.shape.layers), "every layer")])


def _stored(site: Site, what: str, edit: Callable[[Tensor], Tensor], sides: Sequence[int] = (0, 1)) -> Fault:
    layers, where = site.layers()

    def cache(kv: KV, _producer: Producer) -> KV:
        return mapped(kv, lambda layer, side, x: edit(x.clone()) if layer in layers and side in sides else x)

    return Fault(f"{what} in {' and '.join('KV'[side] for side in sides)} of {where}", cache=cache)


def layout(site: Site) -> Fault | None:
    page = site.count(2, min(64, site.tokens))

    def swap(x: Tensor) -> Tensor:
        return torch.cat([part.transpose(0, 1).reshape(part.shape) for part in x.split(page, dim=1)], dim=1)

    return _stored(site, f"heads and tokens swapped in pages of {page}", swap) if site.shape.kv_heads > 1 else None


def head_order(site: Site) -> Fault | None:
    if site.shape.kv_heads == 1:
        return None
    order = list(range(site.shape.kv_heads))
    a, b = site.rng.sample(order, 2)
    order[a], order[b] = b, site.rng.choice([a, b])
    return _stored(site, f"heads {order}", lambda x: x[order])


def layer_order(site: Site) -> Fault | None:
    if site.shape.layers == 1:
        return None
    a, b = site.rng.sample(range(site.shape.layers), 2)
    return Fault(
        f"layers {a} and {b} swapped", cache=lambda kv, _: [kv[{a: b, b: a}.get(i, i)] for i in range(len(kv))]
    )


def token_shift(site: Site) -> Fault:
    shift, wraps = site.rng.choice([-1, 1]) * site.count(1, site.tokens // 4), site.rng.random() < 0.5

    def move(x: Tensor) -> Tensor:
        x = x.roll(shift, dims=1)
        if not wraps:
            x[:, slice(shift) if shift > 0 else slice(shift, None)] = 0
        return x

    return _stored(site, f"a shift by {shift}", move)


def missing_slots(site: Site) -> Fault:
    length = site.rng.choice([1, site.count(1, site.tokens // 4)])
    start = site.rng.choice([site.tokens - length, site.rng.randrange(site.tokens - length)])
    head = site.rng.randrange(site.shape.kv_heads)
    heads = slice(head, head + 1) if length == 1 or site.rng.random() < 0.5 else slice(None)

    def blank(x: Tensor) -> Tensor:
        x[heads, start : start + length] = 0
        return x

    what = f"{length} zeroed from {start}" + (f", head {head}," if heads.stop else "")
    return _stored(site, what, blank, site.rng.choice([(0,), (1,), (0, 1)]))


def foreign_block(site: Site) -> Fault:
    size = site.count(4, min(32, site.tokens // 3))
    start, (layers, where) = size * site.rng.randrange(site.tokens // size), site.layers()

    def cache(kv: KV, producer: Producer) -> KV:
        other = producer.prefill([site.other[: start + size]])[0].kv

        def edit(layer: int, side: int, x: Tensor) -> Tensor:
            parts = [x[:, :start], other[layer][side][:, start:], x[:, start + size :]]
            return torch.cat(parts, dim=1) if layer in layers else x

        return mapped(kv, edit)

    return Fault(f"another request's {size} tokens from {start} in {where}", cache=cache)


def dtype_bits(site: Site) -> Fault:
    written, read = site.rng.sample([torch.bfloat16, torch.float16], 2)
    what = "BF16 read as FP16" if read == torch.float16 else "FP16 read as BF16"
    return _stored(site, what, lambda x: x.to(written).view(read).to(x.dtype))


def scale(site: Site) -> Fault:
    factor = site.between(0.02, 1.0) + 1
    factor = site.rng.choice([factor, 1 / factor])
    return _stored(
        site,
        f"a scale of {factor:.4g}",
        lambda x: (x.cpu().double() * factor).to(x.dtype).to(x.device),
        site.rng.choice([(0,), (1,)]),
    )


def kv_quantized(site: Site) -> Fault:
    def through(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        return lambda x: x.clamp(-448, 448).to(dtype).to(x.dtype)

    def int8(x: Tensor) -> Tensor:
        step = x.float().abs().max() / 127
        return ((x.float() / step).round() * step).to(x.dtype)

    grids = {"FP8 e4m3": through(torch.float8_e4m3fn), "FP8 e5m2": through(torch.float8_e5m2), "INT8": int8}
    return _stored(site, *site.rng.choice(list(grids.items())))


def overflow(site: Site) -> Fault:
    first, position = site.rng.randrange(site.shape.layers), site.rng.randrange(site.tokens)

    def edit(layer: int, _side: int, x: Tensor) -> Tensor:
        x = x.clone()
        if layer >= first:  # infinite at one token, and from the next layer on NaN in all that attend to it
            x[:, position : None if layer > first else position + 1] = torch.nan if layer > first else torch.inf
        return x

    return Fault(f"infinity from layer {first}, position {position}", cache=lambda kv, _: mapped(kv, edit))


def rope_pairing(site: Site) -> Fault | None:
    dim, turned = site.shape.head_dim, site.shape.rotary_dim
    if not edits.rope_base(site.model):
        return None
    if site.rng.random() < 0.5 and turned == dim and edits.parts(site.model, "k_proj"):
        return Fault("the producer pairs adjacent dimensions", producer=edits.with_weights_for_adjacent_pairs(dim))

    def interleave(key: Tensor) -> Tensor:
        key[..., :turned] = torch.stack(key[..., :turned].chunk(2, dim=-1), dim=-1).flatten(-2)
        return key

    return _stored(site, "adjacent pairs", interleave, (0,))


def rope_theta(site: Site) -> Fault | None:
    if not (own := edits.rope_base(site.model)):
        return None
    base = own * site.between(1.1, 100) ** site.rng.choice([-1, 1])
    return Fault(f"RoPE base {base:,.0f}", producer=edits.with_rope_base(base))


def rope_precision(site: Site) -> Fault | None:
    if not edits.rope_base(site.model):
        return None
    name, dtype = site.rng.choice([("BF16", torch.bfloat16), ("FP16", torch.float16)])
    if site.rng.random() < 0.5:
        return Fault(f"RoPE angles in {name}", producer=edits.with_rope_angles_in(dtype))
    return Fault(f"RoPE frequencies in {name}", producer=edits.with_rope_table_in(dtype))


def positions(site: Site) -> Fault | None:
    piece, offset = site.count(max(4, site.tokens // 8), site.tokens - 1), site.count(1, 32)
    step = site.rng.choice([-1, 1])
    faults = [
        Fault(f"positions restart every {piece}", producer=edits.with_positions(lambda p: p % piece)),
        Fault(f"positions count {offset} pads", producer=edits.with_positions(lambda p: p + offset)),
        Fault(f"decode positions off by {step}", decoder=edits.with_positions(lambda p: p + step)),
    ]
    return site.rng.choice(faults) if site.uses_positions else None


def qk_norm(site: Site) -> Fault | None:
    return (
        Fault("Q and K norms skipped", producer=edits.without_qk_norms) if edits.parts(site.model, "k_norm") else None
    )


def norm_epsilon(site: Site) -> Fault | None:
    if not (own := edits.norm_epsilon(site.model)):
        return None
    epsilon = own * site.between(10, 1000) ** site.rng.choice([-1, 1])
    return Fault(f"epsilon {epsilon:.3g}", producer=edits.with_epsilon(epsilon))


def mask(site: Site) -> Fault:
    window = site.rng.randint(max(2, site.tokens // 8), site.tokens - 1)

    def in_blocks(ones: Tensor) -> Tensor:
        blocks: Tensor = torch.block_diag(*(rows[:, : len(rows)].tril() for rows in ones.split(window)))
        return blocks

    masks: dict[str, Callable[[Tensor], Tensor]] = {
        "no causal mask": lambda ones: ones,
        "each token sees the next": lambda ones: ones.tril(1),
        f"a window of {window}": lambda ones: ones.tril().triu(1 - window),
        f"pieces of {window} blind to earlier ones": in_blocks,
    }
    label, make = site.rng.choice(list(masks.items()))
    return Fault(label, producer=edits.with_mask(make))


def prompt_ids(site: Site) -> Fault:
    place, token = site.rng.randrange(site.tokens), site.rng.randrange(site.shape.vocab - 1)

    def swap(ids: Sequence[int]) -> Sequence[int]:
        return [*ids[:place], token + (token >= ids[place]), *ids[place + 1 :]]

    return site.rng.choice(
        [Fault("an extra BOS", ids=lambda ids: [site.bos, *ids[:-1]]), Fault(f"token {place} replaced", ids=swap)]
    )


def sampling(site: Site) -> Fault:
    penalty = 1 + site.between(0.05, 0.6)

    def choose(logits: Tensor, seen: Sequence[int]) -> int:
        logits, ids = logits.to(torch.float32, copy=True), list(set(seen))
        logits[ids] = torch.where(logits[ids] > 0, logits[ids] / penalty, logits[ids] * penalty)
        return int(logits.argmax())

    return Fault(f"a repetition penalty of {penalty:.3g}", choose=choose)


KINDS: dict[str, Callable[[Site], Fault | None]] = {
    draw.__name__: draw
    for draw in (
        *(layout, head_order, layer_order, token_shift, missing_slots, foreign_block, dtype_bits, scale, kv_quantized),
        *(
            rope_pairing,
            rope_theta,
            rope_precision,
            positions,
            qk_norm,
            norm_epsilon,
            mask,
            overflow,
            prompt_ids,
            sampling,
        ),
    )
}
"""The function that draws each kind, by the name of its cause. A kind that the model cannot have draws None."""
