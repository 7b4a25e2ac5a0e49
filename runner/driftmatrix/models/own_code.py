"""A checkpoint's own modelling code, which runs only with `model.remote_code=true`."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from driftmatrix.checkpoint.locate import Checkpoint
from driftmatrix.errors import InputError, RouteError, describe


def own_class(checkpoint: Checkpoint, *kinds: str) -> Any:
    """The class that config.json names for the first of these auto classes. None if it names none, or may not run."""
    named = checkpoint.config.get("auto_map") if checkpoint.runs_with == "own code" else None
    if not (name := next((named[kind] for kind in kinds if isinstance(named, dict) and kind in named), None)):
        return None
    where = (checkpoint.name, checkpoint.revision) if checkpoint.on_hub else (checkpoint.folder, None)
    try:
        return get_class_from_dynamic_module(name, where[0], revision=where[1])
    except Exception as error:  # the code raises whatever its author chose
        raise InputError(f"model={checkpoint.name}: its own code, {name}, does not load ({describe(error)}).") from None


def commit_of(checkpoint: Checkpoint, kind: Any) -> str:
    """Which code runs. config.json may name another repository's, and transformers files that under its commit."""
    commit = re.search(r"[0-9a-f]{40}", kind.__module__)
    return f"{kind.__name__} at {commit[0] if commit else checkpoint.revision}"


def filled(skeleton: Any, tensors: Mapping[str, Tensor]) -> tuple[Any, list[str]]:
    """The module with its weights, and the names of those that it lacks.

    transformers' loader leaves the constants of code that it does not know unset, such as RoPE's frequencies.
    """
    made: dict[int, nn.Parameter] = {}
    places = list(skeleton.named_parameters(remove_duplicate=False))
    for name, blank in places:
        if (stored := tensors.get(name, tensors.get(name.removeprefix(f"{skeleton.base_model_prefix}.")))) is not None:
            if stored.shape != blank.shape:
                raise RouteError(f"{name} has the shape {list(stored.shape)}, and the code needs {list(blank.shape)}.")
            made[id(blank)] = nn.Parameter(stored.to(blank.dtype), requires_grad=False)
    head = skeleton.get_output_embeddings()
    if head is not None and id(head.weight) not in made and getattr(skeleton.config, "tie_word_embeddings", True):
        made[id(head.weight)] = made[id(skeleton.get_input_embeddings().weight)]
    for name, blank in (place for place in places if id(place[1]) in made):
        owner, _, leaf = name.rpartition(".")
        setattr(skeleton.get_submodule(owner), leaf, made[id(blank)])
    with torch.no_grad():
        for name, buffer in skeleton.named_buffers():
            buffer.copy_(tensors.get(name, buffer))
    return skeleton, [name for name, blank in places if id(blank) not in made]
