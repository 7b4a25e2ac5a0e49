"""Live runs other weights than the model's: earlier ones of the same training run, or those without the adapter."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.change import Change
from driftmatrix.models.edits import with_model
from driftmatrix.models.weights import Weights
from driftmatrix.statement import Statement, state

_BLOCKS = (16, 32, 64, 128, 256)
"""The usual sizes of a prefix cache's blocks, in tokens."""


def stale(clues: Clues) -> Iterator[Hypothesis]:
    for name, weights in clues.case.route.session.earlier(clues.case.cell).items():
        yield run_by(clues, weights, "stale_weights", state("stale_weights", earlier=name))


def run_by(clues: Clues, weights: Weights, cause: str, found: Statement) -> Hypothesis:
    """These weights compute all of it, quantized as the cell's are."""
    own = clues.case.reference
    other = replace(own, weights=weights.claimed_by(own.cell).under(own.weights.claim))
    edit = with_model(lambda is_oracle: other.oracle_model() if is_oracle else other.floor_model())
    return Hypothesis(cause, found, Change(edit, ("",), far=True))


def in_a_prefix(clues: Clues, whole: Hypothesis) -> Iterator[Hypothesis]:
    """The same weights made only the start of the cache, which then outlived them."""
    assert whole.change
    change, prompts = whole.change, {one.ids for one in clues.case.requests}

    def of(count: Callable[[int], int], **which: int | None) -> Hypothesis:
        found = state("in_prefix", fault=whole.found, **{"block": None, "tokens": None, **which})
        return replace(whole, found=found, change=replace(change, prefix=count))

    for block in (1, *_BLOCKS):
        if block < clues.prompt:  # a server computes at least the last token again
            yield of(lambda prompt, block=block: (prompt - 1) // block * block, block=block)  # type: ignore[misc]
    shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))))
    for tokens in sorted({shared, shared // _BLOCKS[0] * _BLOCKS[0], *_BLOCKS}):
        if 1 < tokens < clues.prompt:
            yield of(lambda prompt, tokens=tokens: min(tokens, prompt - 1), tokens=tokens)  # type: ignore[misc]
