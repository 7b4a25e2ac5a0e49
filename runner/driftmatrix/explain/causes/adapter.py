"""An adapter that is left out in whole or in part, scaled otherwise, or merged into weights too coarse to hold it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from driftmatrix.explain.causes.other_weights import run_by
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.fitting import Setting
from driftmatrix.explain.hypothesis import Family, Hypothesis, Proposal, Remainder
from driftmatrix.explain.places import enclosing
from driftmatrix.models.change import Change
from driftmatrix.models.edits import with_lora, with_lora_merged
from driftmatrix.models.lora import Lora, loras_of
from driftmatrix.statement import Statement, state

_MUCH_LOST = 1 / 3
"""Merging is a fault under the bounds only if its rounding is at least this share of the update. Any merge rounds."""
_FUSED = (("q_proj", "k_proj", "v_proj"), ("k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Modules that engines make into one, so that their updates need code of their own."""
_SAMPLED = 16
"""The share that merging loses is measured on so many modules."""


def left_out(clues: Clues) -> Iterator[Hypothesis]:
    if (weights := clues.case.reference.weights).adapter:
        yield run_by(clues, weights.adapted(None), "adapter", state("adapter.left_out"))


def misapplied(clues: Clues) -> Iterator[Proposal]:
    weights = clues.case.reference.weights
    if not weights.adapter:
        return
    loras = loras_of(clues.model.module)

    def with_each(
        found: Statement, make: Callable[[Lora], Lora | None], paths: Sequence[str] = (*loras,)
    ) -> Hypothesis:
        return Hypothesis("adapter", found, Change(with_lora(make), tuple(paths), far=True))

    for names, paths in _kinds(loras).items():
        module = enclosing(names)
        some = with_each(state("adapter.partly", paths=names), lambda _lora: None, paths)
        yield replace(some, module=module if "*" in module or not names[1:] else None)
    if weights.adapter.config.get("modules_to_save"):
        unsaved = weights.adapted(replace(weights.adapter, with_saved=False))
        yield run_by(
            clues, unsaved, "adapter", state("adapter.unsaved", names=weights.adapter.config["modules_to_save"])
        )
    if weights.adapter.config.get("use_dora"):
        yield with_each(state("adapter.no_magnitude"), lambda lora: replace(lora, magnitude=None))
    for formula, scale in _formulas(weights.adapter.config).items() if clues.effort >= Effort.DRIFT else ():
        if factors := {scale(lora) / lora.scale for lora in loras.values() if lora.scale} - {1}:
            found = state("adapter.scale", formula=formula, factor=None if len(factors) > 1 else factors.pop())
            yield with_each(found, partial(_scaled, scale))

    def times(factor: float) -> Hypothesis:
        found = state("adapter.scale", formula=None, factor=factor)
        return with_each(found, partial(_scaled, lambda lora: factor * lora.scale))

    yield Family(times, Setting(1.0, (0.9, 0.5, 2, 4) if clues.effort >= Effort.DRIFT else (0.9,), least_change=0.005))
    for dtype in (torch.bfloat16, torch.float16):
        said = partial(_merged, list(loras.values()), dtype, clues.effort >= Effort.DRIFT)
        yield Hypothesis("adapter", said, Change(with_lora_merged(dtype), tuple(loras), far=True))


def _kinds(loras: Mapping[str, Lora]) -> dict[tuple[str, ...], list[str]]:
    """Parts of the adapter that an engine may miss: their modules' names, with `*` for a layer, and their paths."""
    roles: defaultdict[str, list[str]] = defaultdict(list)
    for path in loras:
        roles[".".join("*" if step.isdecimal() else step for step in path.split("."))].append(path)
    groups = [[role] for role in roles]
    groups += [[one for one in roles if one.rpartition(".")[0] == role.rpartition(".")[0]] for role in roles]
    groups += [[one for one in roles if one.rpartition(".")[2] in names] for names in _FUSED]
    groups += [[one for one in roles if "*" not in one]]
    return {
        tuple(names): [path for one in names for path in roles[one]] for names in groups if 0 < len(names) < len(roles)
    }


def _formulas(config: Mapping[str, object]) -> dict[str, Callable[[Lora], float]]:
    """The ways in which engines work out the scale."""
    power = 0.5 if config.get("use_rslora") else 1
    usual = float(str(config.get("lora_alpha", 8))) / float(str(config.get("r", 8))) ** power
    return {
        "alpha / r": lambda lora: lora.alpha / lora.rank,
        "alpha / sqrt(r)": lambda lora: lora.alpha / lora.rank**0.5,
        "alpha": lambda lora: lora.alpha,
        "1": lambda _lora: 1.0,
        "the same for all modules, without rank_pattern and alpha_pattern": lambda _lora: usual,
    }


def _scaled(scale: Callable[[Lora], float], lora: Lora) -> Lora:
    return replace(lora, scale=scale(lora))


def _merged(loras: Sequence[Lora], dtype: torch.dtype, drifts: bool, _left: Remainder) -> Statement | None:
    rounding = update = 0.0
    for lora in loras[:: -(-len(loras) // _SAMPLED)]:
        merged = lora.merged()
        rounding += float((merged.to(dtype) - merged).square().sum())
        update += float((merged - lora.own).square().sum())
    lost = (rounding / max(update, 1e-300)) ** 0.5
    return state("adapter.merged", bf16=dtype == torch.bfloat16, lost=lost) if drifts or lost >= _MUCH_LOST else None
