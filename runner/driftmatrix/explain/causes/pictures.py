"""Faults on a picture's way into the language model: preparing it, the vision tower, and placing its output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor
from torch.utils._pytree import tree_map_only

from driftmatrix.errors import InputError, UnrunnableError
from driftmatrix.explain.causes.preparing import Preparing, preparings
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.hypothesis import Hypothesis
from driftmatrix.models.change import Change
from driftmatrix.models.edits import with_output
from driftmatrix.models.parts import NOT_FOR_TEXT
from driftmatrix.models.processor import Processor
from driftmatrix.models.sight import Sight
from driftmatrix.models.sites import own_modules
from driftmatrix.models.traits import kind_of
from driftmatrix.picture import Picture
from driftmatrix.statement import Statement, state

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "quick GELU": lambda x: x * (1.702 * x).sigmoid(),
    "GELU": F.gelu,
    "SiLU": F.silu,
}
_AXES: dict[str, Callable[[Tensor], Tensor]] = {
    "flat": lambda table: torch.arange(table.shape[-1]).expand_as(table),
    "swapped": lambda table: table[[0, 2, 1]],
    "dropped": lambda table: table[[0, 0, 0]],
    "reversed": lambda table: table[[2, 1, 0]],
}


def hypotheses(clues: Clues) -> Iterator[Hypothesis]:
    """Those that need no pass of the vision tower come first."""
    request, processor = clues.case.request, clues.case.reference.tokenizer.processor
    if not (sight := clues.case.reference.sight):
        return

    def showing(cause: str, found: Statement, way: Preparing) -> Hypothesis:
        return Hypothesis(cause, found, Change(sight=partial(_prepared, processor, way), far=True), stage="image_input")

    yield from _placing(clues, sight)
    if clues.effort >= Effort.DRIFT:
        own = request.pictures
        for back, other in enumerate(reversed(request.pictures_before), 1):
            for pictures in dict.fromkeys([other[: len(own)], (*other[:1], *own[1:])]):
                if pictures != own and len(pictures) == len(own):
                    found = state("foreign_image", back=back, name=pictures[0].name)
                    yield showing("foreign_image", found, Preparing(partial(_instead, pictures)))
        if len(set(own)) > 1:
            for how, pictures in (("swapped", own[::-1]), ("first", own[:1] * len(own))):
                yield showing(
                    "foreign_image", state("foreign_image.own", how=how), Preparing(partial(_instead, pictures))
                )
    for found, way in preparings(request.pictures, processor.settings, gross=clues.effort >= Effort.DRIFT):
        yield showing("image_processing", found, way)
    yield from _in_the_tower(clues) if clues.effort >= Effort.DRIFT else ()


def _instead(others: Sequence[Picture], _own: Sequence[Picture]) -> list[Image]:
    return [picture.rgb() for picture in others]


@lru_cache(2)
def _prepared(processor: Processor, way: Preparing, sight: Sight) -> Sight:
    """Live had this prompt's placeholders, so a way that fills others is ruled out. So is one that changes nothing."""
    try:
        inputs, count = way.applied(processor, sight.pictures)
    except InputError:
        raise UnrunnableError from None
    if count != sight.count or all(one.equal(sight.inputs[name]) for name, one in inputs.items()):
        raise UnrunnableError
    return sight.of(inputs, way)


def _placing(clues: Clues, sight: Sight) -> Iterator[Hypothesis]:
    module = clues.model.module

    def placed(cause: str, found: Statement, **fields: Any) -> Hypothesis:
        return Hypothesis(cause, found, Change(**fields, far=True), stage="image_placement")

    if hasattr(module.base_model, "get_rope_index"):
        for name, axes in _AXES.items():
            yield placed("positions", state("positions.mrope", how=name), sight=partial(replace, axes=axes))
        flat = partial(replace, axes=_AXES["flat"])
        yield placed("positions", state("positions.mrope", how="decoded"), sight=flat, decoder_only=True)
    if clues.model.sees_both_ways:
        yield placed("mask", state("mask.image", causal=True), sight=partial(replace, is_causal=True))
    else:
        marks = F.pad(torch.tensor(sight.ids) == sight.placeholder, (0, clues.length))
        runs = torch.where(marks, (~marks).cumsum(0), -1 - torch.arange(len(marks)))
        yield placed("mask", state("mask.image", causal=False), visible=lambda q, k: (k <= q) | (runs[q] == runs[k]))
    if any("deepstack" in path for path, _ in own_modules(module)):
        yield placed("module", state("no_deepstack"), sight=partial(replace, features=_without_deepstack))


def _without_deepstack(output: Any) -> Any:
    blank = tree_map_only(Tensor, torch.zeros_like, output.deepstack_features)
    return type(output)(**{**output, "deepstack_features": blank})


def _in_the_tower(clues: Clues) -> Iterator[Hypothesis]:
    inner = [(path, part) for path, part in own_modules(clues.model.module) if NOT_FOR_TEXT.search(path)]
    roles: dict[str, list[str]] = {}
    for path in (path for path, part in inner if kind_of(part) == "activation"):
        roles.setdefault(".".join("*" if step.isdecimal() else step for step in path.split(".")), []).append(path)
    for role, paths in roles.items():
        for name, function in _ACTIVATIONS.items():
            edit = with_output(partial(_activated, function))
            found = state("tower.activation", name=name)
            yield Hypothesis("activation", found, Change(edit, tuple(paths), far=True), role, stage="vision_tower")


def _activated(function: Callable[[Tensor], Tensor], _model: Any, _path: str, given: Tensor, _own: Tensor) -> Tensor:
    return function(given)
