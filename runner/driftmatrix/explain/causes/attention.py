"""Attention with another scale, another soft cap, or query heads that read the wrong KV heads."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.fitting import Setting
from driftmatrix.explain.hypothesis import Family, Hypothesis, Proposal
from driftmatrix.explain.places import Place
from driftmatrix.models.change import Change
from driftmatrix.models.edits import with_attention
from driftmatrix.statement import state

_HEAD_MAPS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "modulo": lambda heads, count: heads % count,
    "first": lambda heads, _count: heads * 0,
    "next": lambda heads, count: (heads * count // len(heads) + 1) % count,
    "previous": lambda heads, count: (heads * count // len(heads) - 1) % count,
    "reversed": lambda heads, count: count - 1 - heads * count // len(heads),
}


_EVERYWHERE = Place("", ("",), "attention")
"""Every attention, for a search that blames no module. In a drift, a later search finds the very module."""


def hypotheses(clues: Clues) -> Iterator[Proposal]:
    if not clues.places and clues.case.judgement.verdict != "drift":
        yield Family(partial(_scaled, _EVERYWHERE), Setting(1.0, (1.05,)))
    for place in clues.modules("attention"):
        layout, own = clues.case.layout, getattr(clues.model.config, "attn_logit_softcapping", None)
        root = layout.head_dim**0.5
        yield Family(
            partial(_scaled, place, far=clues.effort >= Effort.GROSS), Setting(1.0, (1.05, 3, 0.3, root, 1 / root))
        )
        yield from [_capped(place, own, 0)] if own else []
        yield Family(partial(_capped, place, own), Setting(own, (200, 20, 5, 50), power=-2))
        for name, kv_head in _HEAD_MAPS.items() if layout.kv_heads > 1 and clues.effort >= Effort.DRIFT else ():
            yield place.edited("head_mapping", state("head_mapping", rule=name), with_attention(kv_head=kv_head))


def _scaled(place: Place, factor: float, far: bool = False) -> Hypothesis:
    """An excerpt of the prompt, which a gross error is screened on, has too few keys to show this."""
    change = Change(with_attention(factor), place.paths, far=far)
    return Hypothesis("attention_scale", state("attention_scale", factor=factor), change, place.name or None)


def _capped(place: Place, own: float | None, cap: float) -> Hypothesis:
    return place.edited("soft_cap", state("soft_cap", cap=cap, own=own), with_attention(cap=cap))
