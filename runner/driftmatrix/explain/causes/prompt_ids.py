"""Live ran other ids than were sent, without saying so. Layer 0's V gives the tokens away."""

from collections.abc import Iterator

import torch

from driftmatrix.explain.evidence.cache import Span
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.ratio import rms
from driftmatrix.judge.tokens import first_edit
from driftmatrix.models.change import Change
from driftmatrix.models.traits import rope_of
from driftmatrix.statement import state


def hypotheses(span: Span) -> Iterator[Hypothesis]:
    wrong = span.slots.over[0].flatten(0, 1).any(0).nonzero().flatten().tolist()
    if not span.shape.plain or span.start or (0, 0) not in span.off or (0, 1) not in span.off or not wrong:
        return
    if (span.slots.off_heads[0].float().mean() < 1) or len({layer for layer, _ in span.off}) < len(span.live):
        return  # another token changes every head and layer
    model = span.oracle.model
    special = [token for token in (getattr(model.config, "bos_token_id", None), model.pad_id) if isinstance(token, int)]
    own = sorted({*span.ids, *special})
    ids, everything = list(span.ids), range(model.config.vocab_size)
    if rope_of(model):  # V does not depend on position, so one table serves all
        found = _tokens(span, wrong, own, 0) or (_plausible(span, wrong) and _tokens(span, wrong, list(everything), 0))
    else:
        found = []
        for index in wrong:
            token = _tokens(span, [index], own, index) or (
                len(wrong) <= 4 and _tokens(span, [index], list(everything), index)
            )
            if not token:
                return
            found += token
    if not found:
        return
    for index, token_id in zip(wrong, found, strict=True):
        ids[index] = token_id
    yield Hypothesis("prompt_ids", state("prompt_ids", ids=ids, edit=first_edit(span.ids, ids)), Change(ids=tuple(ids)))


def _plausible(span: Span, wrong: list[int]) -> bool:
    """Whether the wrong V could be other tokens': of the usual size, and far from the true ones.

    This spares a slow search.
    """
    live, truth = (values[:, wrong] for values in span.pair(0, 1))
    return bool(
        0.3 < live.norm() / truth.norm() < 3 and torch.cosine_similarity(live.flatten(), truth.flatten(), dim=0) < 0.9
    )


def _tokens(span: Span, wrong: list[int], options: list[int], position: int) -> list[int] | None:
    """For each wrong position, the token among `options` whose V is live's; None if some position has none."""
    live = span.pair(0, 1)[0].transpose(0, 1)[wrong].flatten(1)
    distance, tokens = torch.full((len(wrong),), torch.inf, dtype=live.dtype), torch.zeros(len(wrong), dtype=torch.long)
    for part in torch.tensor(options).split(max(64, min(8192, 2**24 // len(wrong)))):
        table = span.first_layer(part.tolist(), torch.full_like(part, position))[:, 1].flatten(1)
        nearest = torch.cdist(live, table).argmin(1)
        here = rms(live - table[nearest])
        tokens, distance = torch.where(here < distance, part[nearest], tokens), torch.minimum(here, distance)
    return tokens.tolist() if (distance <= BOUNDS["slot"] * span.slots.floor[0, 1].max()).all() else None
