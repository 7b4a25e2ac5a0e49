"""Another epsilon in the norms."""

from collections.abc import Iterator
from typing import Any

from driftmatrix.explain.clues import Clues
from driftmatrix.explain.fitting import Setting
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.change import Change
from driftmatrix.models.edits import with_setting
from driftmatrix.models.model import Model
from driftmatrix.models.traits import epsilon_name, epsilons_of
from driftmatrix.statement import state


def in_all_norms(clues: Clues) -> Iterator[Hypothesis]:
    span, epsilons = clues.span, epsilons_of(clues.model)
    if epsilons and not (span and (span.off[0][0] > 1 or span.shape.attending[0])):  # it would show in the first layers
        yield from _fitted(clues, tuple(epsilons), next(iter(epsilons.values())), None)


def in_one_norm(clues: Clues) -> Iterator[Hypothesis]:
    for place in clues.modules("norm"):
        if name := epsilon_name(clues.part(place)):
            yield from _fitted(clues, place.paths, getattr(clues.part(place), name), place.name)


def _fitted(clues: Clues, paths: tuple[str, ...], own: float, module: str | None) -> Iterator[Hypothesis]:
    def member(epsilon: float) -> Hypothesis:
        found = state("norm_epsilon", epsilon=epsilon, model_epsilon=own, one=module is not None)
        return Hypothesis("norm_epsilon", found, Change(with_setting(_epsilon, epsilon), paths), module)

    if own:
        yield from clues.fitted(member, Setting(own, (own * 10, own * 1e3, 1.0), least_change=0.05))


def _epsilon(model: Model, path: str) -> tuple[Any, str]:
    part = model.module.get_submodule(path)
    return part, epsilon_name(part) or "eps"
