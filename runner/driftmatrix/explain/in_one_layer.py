"""A screen for faults in one layer: only that layer is run with the change, and the gradient tells the rest."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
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
    _products: dict[object, tuple[float, float]] = field(default_factory=dict)

    def look_ahead(self, changes: Sequence[Change]) -> None:
        layout = self.layout
        for change in (one for one in changes if (one.edit, one.paths) not in self._products):
            layer = layout.layer_of(change.paths[0])
            site, (healthy, exits) = layout.by_name[f"{layout.stack}.{layer}"], self._healthy
            effect = self._run(layer, layer, exits.get(layer - 1), change)[0][site] - healthy[site]
            products = (self.slopes.exits[site] * effect).sum(-1) / self.slopes.error**0.5
            overlap, size = products[0].sum() / self.slopes.error**0.5, products[1:].square().sum(1).mean()
            self._products[change.edit, change.paths] = float(overlap), float(size)

    def promise(self, change: Change, any_size: bool) -> float:
        self.look_ahead([change])
        return explained(*self._products[change.edit, change.paths], any_size)

    @cached_property
    def _healthy(self) -> tuple[dict[Site, Tensor], dict[int, Any]]:
        return self._run(0, self.layout.layers - 1, None, Change())

    def _run(self, first: int, last: int, entry: Any, change: Change) -> tuple[dict[Site, Tensor], dict[int, Any]]:
        """Each layer's output at the tokens that have a gradient, and all that each layer returned."""
        case, steps, outputs = self.slopes.evidence.case, self.slopes.steps, {}

        def tap(site: Site, tensor: Tensor) -> None:
            if site in self.slopes.exits:
                outputs[site] = tensor[-len(steps) :].flatten(1).to("cpu", copy=True).float()

        tapped = TappedPass(case.models[0], self.layout, tap, lambda *_: None)
        tapped.run((*case.request.ids, *(case.live.tokens or ())[: steps.stop - 1]), 1, first, last, entry, change)
        return outputs, tapped.exits
