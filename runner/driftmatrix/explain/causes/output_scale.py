"""A module's output times a constant."""

from collections.abc import Iterator
from functools import partial

from driftmatrix.explain.clues import Clues, Place
from driftmatrix.explain.fitting import Setting
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.edits import with_output
from driftmatrix.statement import state


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    for place in clues.modules("norm", "linear", "embedding"):
        yield from clues.fitted(partial(_scaled, place), Setting(1.0, (1.05,)))


def _scaled(place: Place, factor: float) -> Hypothesis:
    scaled = with_output(lambda _model, _path, _given, own: own * factor)
    return place.edited("output_scale", state("output_scale", factor=factor), scaled)
