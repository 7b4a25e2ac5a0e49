"""An output head that has the embedding's weight."""

from collections.abc import Iterator

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.edits import with_parameter
from driftmatrix.models.traits import weight_of
from driftmatrix.statement import state


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    for place in (place for place in clues.places if place.path == clues.case.layout.head):
        shapes = {weight_of(clues.model, path).shape for path in (place.path, clues.case.layout.embedding)}
        if len(shapes) == 1 and not getattr(clues.model.config, "tie_word_embeddings", False):
            tied = with_parameter(lambda model, _path: weight_of(model, clues.case.layout.embedding))
            yield place.edited("tied_head", state("tied_head"), tied)
