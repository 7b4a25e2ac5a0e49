"""RoPE on adjacent dimensions where the model pairs a head's halves, or K stored in the other order."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from driftmatrix.explain.causes.angles import first_layer_fits, suspect_rope, true_angles, turned
from driftmatrix.explain.clues import Clues
from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.kv.cache import KV
from driftmatrix.models.change import Change
from driftmatrix.models.edits import with_output
from driftmatrix.models.model import Model
from driftmatrix.models.traits import Rope, paths_named, rope_of
from driftmatrix.statement import state


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    span, shape = clues.span, clues.model.shape
    rope = suspect_rope(clues) if span else rope_of(clues.model)
    if not rope or shape.latent or not shape.attending:
        return
    same, pairs = torch.arange(shape.head_dim), len(rope.frequencies)
    into_halves = torch.cat([same[: 2 * pairs : 2], same[1 : 2 * pairs : 2], same[2 * pairs :]])
    into_adjacent = into_halves.argsort()
    # Each has an order of K ahead of RoPE and one behind it. The second shows only in a cache.
    for pairing, before, after in (
        ("stored_adjacent", same, into_adjacent),
        ("stored_reordered", same, into_halves),
        ("adjacent", into_halves, into_adjacent),
        ("adjacent", into_halves, same),
        ("reordered", into_adjacent, same),
        ("reordered", into_adjacent, into_halves),
    ):
        computed = _reordered(clues.model, before)
        changes = _in_cache(span, rope, computed, before, after) if span else [computed] * (after is same)
        yield from (Hypothesis("rope_pairing", state("rope_pairing", pairing=pairing), change) for change in changes)


def _reordered(model: Model, order: Tensor) -> Change:
    """Q and K have each head's dimensions in this order when RoPE turns them."""
    edit = with_output(lambda *given: given[-1].unflatten(-1, (-1, len(order)))[..., order].flatten(-2))
    return Change(edit, paths_named(model, "q_norm", "k_norm") or paths_named(model, "q_proj", "k_proj"), far=True)


def _in_cache(span: Span, rope: Rope, computed: Change, before: Tensor, after: Tensor) -> list[Change]:
    """Either only the stored K is so, or the model computed with it."""
    angles = true_angles(span, rope)

    def stored(kv: KV, layer: int, side: int) -> Tensor:
        own = kv[layer][side]
        return own if side else turned(turned(own.double(), -angles)[..., before], angles)[..., after].to(own.dtype)

    def reordered(kv: KV, layer: int, side: int) -> Tensor:
        return kv[layer][side] if side else kv[layer][side][..., after]

    return [Change(cache=stored), replace(computed, cache=reordered)] if first_layer_fits(span, stored) else []
