"""An output head that has the embedding's weight, or lacks its soft cap."""

from collections.abc import Iterator

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.edits import with_parameter, with_setting
from driftmatrix.models.traits import weight_of
from driftmatrix.statement import state

_NO_CAP = 2.0**20
"""A cap that changes no logit. Some configs refuse to have none."""


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    for place in (place for place in clues.places if place.path == clues.case.layout.head):
        shapes = {weight_of(clues.model, path).shape for path in (place.path, clues.case.layout.embedding)}
        if len(shapes) == 1 and not getattr(clues.model.config, "tie_word_embeddings", False):
            tied = with_parameter(lambda model, _path: weight_of(model, clues.case.layout.embedding))
            yield place.edited("tied_head", state("tied_head"), tied)
        if cap := getattr(clues.model.config, "final_logit_softcapping", None):
            uncapped = with_setting(lambda model, _path: (model.config, "final_logit_softcapping"), _NO_CAP)
            yield place.edited("soft_cap", state("soft_cap", cap=0, own=cap, of="logits"), uncapped)
