"""Finds the first wrong module of a vision tower, by running each on live's own inputs."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from driftmatrix.explain.case import Case
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.ratio import rounding
from driftmatrix.models.attention import other_kernel
from driftmatrix.models.model import Model
from driftmatrix.models.parts import NOT_FOR_TEXT
from driftmatrix.models.sites import outputs_of, own_modules

_COMPARED, _ALIKE = 4096, 0.95
"""A tensor under another name is known by so many of its values, whose cosine with a module's must be this high."""
_FIRST_INPUT = re.compile(r"(\.0(\.\w*norm\w*)?|model|rotary_emb):input$")

Tap = Callable[[str, Tensor], None]
"""Gets a module's path and its output. The tower goes on with what it writes there."""


@dataclass(frozen=True)
class Tower:
    names: frozenset[str]
    """Those of live's activations that are the tower's."""
    judged: int
    output: Any
    """What the oracle's tower gives from live's own last tensors."""
    wrong: str | None = None
    ratio: float = 0.0
    is_first: bool = False
    """Nothing before the wrong module was shown, so the picture that it was given may be what is wrong."""


def after_the_tower(case: Case, tower: Tower) -> Case:
    """The case for judging the language model's modules, which are given what live's own tower made.

    On text, the first layer's input is the embedding's output. Here it is not, and so has no site.
    """
    sight, shown = case.reference.sight, case.live.activations
    assert sight

    def as_live(own: Any) -> Any:
        like = tree_leaves(own.pooler_output)[0]
        return type(own)(
            **{name: tree_map_only(Tensor, lambda x: x.to(like, copy=True), one) for name, one in tower.output.items()}
        )

    rest = {name: shown[name] for name in shown if name not in tower.names and not _FIRST_INPUT.search(name)}
    reference = replace(case.reference, sight=replace(sight, features=as_live)) if tower.judged else case.reference
    return replace(case, reference=reference, live=replace(case.live, activations=rest))


def inspect_tower(case: Case, drifts: bool) -> Tower:
    """Where nothing else `drifts`, a module needs a larger error to be called wrong.

    Healthy libraries resize a little differently, so the first tensor is then only taken as it is.
    """
    live, reference = case.live.activations, case.reference
    shown = _matched(case)
    truths: dict[str, Tensor] = {}
    floors: dict[str, float] = {}

    def forcing(look: Tap) -> Tap:
        def tap(path: str, own: Tensor) -> None:
            if path in shown:
                look(path, own)
                own.copy_(live[shown[path]].reshape(own.shape))

        return tap

    def floor_at(path: str, own: Tensor) -> None:
        floors[path] = max(floors.get(path, 0.0), _distance(own, truths[path]))

    output = _run(case.models[0], forcing(lambda path, own: truths.update({path: own.to("cpu", copy=True)})))
    for kernel in dict.fromkeys(
        [None, other_kernel(reference.floor_model()), *["summing"] * reference.numerics.in_fp32]
    ):
        _run(reference.floor_model(kernel), forcing(floor_at))  # type: ignore[arg-type]
    names = frozenset({*shown.values(), *(name for name in live if NOT_FOR_TEXT.search(f"{name}."))})
    for at, (path, truth) in enumerate(truths.items()):
        least = float(rounding(truth.square().mean().sqrt(), reference.numerics.compute))
        ratio = _distance(live[shown[path]].reshape(truth.shape), truth) / max(floors[path], least)
        if not ratio <= BOUNDS["layer" if drifts else "module_token"] and (
            at or (drifts and ratio > _first_bound(case, path, truth, floors[path]))
        ):
            return Tower(names, len(truths), output, path, ratio, is_first=not at)
    return Tower(names, len(truths), output)


def _first_bound(case: Case, first: str, truth: Tensor, floor: float) -> float:
    """In times `floor`, the most that another decoder's pixels may move the first tensor."""
    moved = [floor]
    _run(
        case.reference.floor_model("pixels"),
        lambda path, own: moved.append(_distance(own, truth)) if path == first else None,
    )
    return BOUNDS["layer"] * max(moved) / max(floor, 1e-30)


def _matched(case: Case) -> dict[str, str]:
    """For each module that live shows, its name there: the same path, or else that of the most alike tensor."""
    live, samples = case.live.activations, {}
    by_name: dict[str, str] = {}
    by_value: dict[str, tuple[float, str]] = {}
    for name, tensor in live.items():
        samples[name] = tensor.numel(), _sample(tensor)

    def tap(path: str, own: Tensor) -> None:
        alike, sample = [name for name, (size, _) in samples.items() if size == own.numel()], _sample(own)
        if named := [name for name in alike if f".{path}".endswith(f".{name}") or name.endswith(f".{path}")]:
            by_name.setdefault(path, named[0])
        for name in alike:
            if (cosine := float(torch.cosine_similarity(sample, samples[name][1], dim=0))) > by_value.get(
                name, (_ALIKE,)
            )[0]:
                by_value[name] = cosine, path

    _run(case.models[0], tap)
    others = {path: name for name, (_, path) in by_value.items() if name not in by_name.values() and ":" not in name}
    return by_name or others


def _run(model: Model, tap: Tap) -> Any:
    assert model.sight

    def seen(path: str, _part: Any, _given: Any, output: Any) -> None:
        if (first := next(outputs_of(output), (None, None))[1]) is not None and first.is_floating_point():
            if path not in ran:
                tap(path, first)
            ran.add(path)

    ran: set[str] = set()
    with ExitStack() as undo, model.computing():
        for path, part in own_modules(model.module):
            if NOT_FOR_TEXT.search(f"{path}."):
                undo.enter_context(part.register_forward_hook(partial(seen, path)))
        return model.sight.seen_by(model.module, None, model.sight.inputs_for(model.device, model.dtype))


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: max(1, tensor.numel() // _COMPARED) | 1].double().cpu()


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one.cpu().to(other.dtype) - other).square().mean().sqrt())
