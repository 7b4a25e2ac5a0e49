"""What the route under test shows of its activations: all of them, some under names of its own, or one a layer."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from driftmatrix.selftest.planted import PlantedRoute
from driftmatrix.trace import Request, Trace

Shown = Mapping[str, Tensor]
_IN_LAYER = re.compile(r"[\w.]+?\.(\d+)(?:\.(.+))?")


def _own_names(shown: Shown, head_dim: int) -> Shown:
    """The same tensors as another engine might dump them: renamed, with a batch axis, fused, or with heads first."""
    tensors, roles = dict(shown), list(dict.fromkeys(re.sub(r"\.\d+", "", name) for name in shown))
    for name in shown:
        for first, *rest in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
            if name.endswith(first) and all(name.replace(first, other) in shown for other in rest):
                tensors[name] = torch.cat(
                    [shown[name], *(tensors.pop(name.replace(first, other)) for other in rest)], 1
                )
    renamed = {}
    for name, tensor in tensors.items():
        layer, letter = _IN_LAYER.fullmatch(name), chr(ord("A") + roles.index(re.sub(r"\.\d+", "", name)))
        by_head = name.endswith("o_proj:input")
        renamed[f"blk{layer[1]}_{letter}" if layer else letter] = (
            tensor.unflatten(1, (-1, head_dim)).transpose(0, 1) if by_head else tensor[None]
        )
    return renamed


def _one_a_layer(shown: Shown, _head_dim: int) -> Shown:
    """As transformers' `hidden_states`, but with the last layer's output from before the final norm."""
    layers = [tensor for name, tensor in shown.items() if (found := _IN_LAYER.fullmatch(name)) and not found[2]]
    return {f"hidden_{index}": tensor for index, tensor in enumerate([next(iter(shown.values())), *layers])}


WAYS: dict[str, Callable[[Shown, int], Shown]] = {
    "every module": lambda shown, _head_dim: shown,
    "its own names": _own_names,
    "one a layer": _one_a_layer,
}


@dataclass(frozen=True)
class ShowingRoute(PlantedRoute):
    way: str

    def observed(self, request: Request) -> Trace:
        trace = super().observed(request)
        return replace(trace, activations=WAYS[self.way](trace.activations, self.session.weights.shape.head_dim))
