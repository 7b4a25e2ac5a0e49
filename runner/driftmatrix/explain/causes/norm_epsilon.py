"""Another epsilon in one norm."""

from collections.abc import Iterator
from functools import partial

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.fitting import Setting
from driftmatrix.explain.hypothesis import Family, Hypothesis
from driftmatrix.explain.places import Place
from driftmatrix.models.edits import with_attribute
from driftmatrix.models.traits import epsilon_name
from driftmatrix.statement import state


def hypotheses(clues: Clues) -> Iterator[Family]:
    for place in clues.modules("norm"):
        if (name := epsilon_name(clues.part(place))) and (own := getattr(clues.part(place), name)):
            setting = Setting(own, (own * 10, own * 1e3, 1.0), least_change=0.05)
            yield Family(partial(_member, place, name, own), setting)


def _member(place: Place, name: str, own: float, epsilon: float) -> Hypothesis:
    found = state("norm_epsilon", epsilon=epsilon, model_epsilon=own)
    return place.edited("norm_epsilon", found, with_attribute(name, epsilon))
