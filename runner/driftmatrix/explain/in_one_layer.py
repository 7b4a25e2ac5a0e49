"""A screen for faults in one layer: only that layer is run with the change, and the gradient tells the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from driftmatrix.explain.glance import explained
from driftmatrix.explain.suspects import Slopes
from driftmatrix.models.change import Change
from driftmatrix.models.sites import Layout, Site
from driftmatrix.models.tapping import TappedPass


@dataclass(frozen=True)
class LayerScreen:
    slopes: Slopes
    layout: Layout
    _products: dict[Change, tuple[float, float]] = field(default_factory=dict)
    _entries: dict[int, Any] = field(default_factory=lambda: {0: None})
    """What the healthy model gives each layer that was asked for. It has a row for every token, so no other is kept."""
    _healthy: dict[int, Tensor] = field(default_factory=dict)

    def look_ahead(self, changes: Sequence[Change]) -> None:
        for change in (one for one in changes if one not in self._products):
            layer = self.layout.layer_of(change.paths[0])
            if layer not in self._healthy:
                self._healthy[layer] = self._run(layer, self._entry(layer), Change())[0]
            effect = self._run(layer, self._entry(layer), change)[0] - self._healthy[layer]
            products = (self.slopes.exits[self._exit(layer)] * effect).sum(-1) / self.slopes.error**0.5
            overlap, size = products[0].sum() / self.slopes.error**0.5, products[1:].square().sum(1).mean()
            self._products[change] = float(overlap), float(size)

    def promise(self, change: Change, any_size: bool) -> float:
        self.look_ahead([change])
        return explained(*self._products[change], any_size)

    def _entry(self, layer: int) -> Any:
        entry = self._entries[known := max(one for one in self._entries if one <= layer)]
        for earlier in range(known, layer):
            entry = self._run(earlier, entry, Change())[1]
        return self._entries.setdefault(layer, entry)

    def _exit(self, layer: int) -> Site:
        return self.layout.by_name[f"{self.layout.stack}.{layer}"]

    def _run(self, layer: int, entry: Any, change: Change) -> tuple[Tensor, Any]:
        """The layer's output at the tokens that have a gradient, and all that it returned."""
        case, steps, outputs = self.slopes.evidence.case, self.slopes.steps, []

        def tap(site: Site, tensor: Tensor) -> None:
            if site is self._exit(layer):
                outputs.append(tensor[-len(steps) :].flatten(1).to("cpu", copy=True).float())

        tapped = TappedPass(case.models[0], self.layout, tap, lambda *_: None)
        tapped.run((*case.request.ids, *(case.live.tokens or ())[: steps.stop - 1]), 1, layer, layer, entry, change)
        return outputs[0], tapped.exits[layer]
