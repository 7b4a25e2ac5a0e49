"""Finds which site each of live's tensors belongs to.

A healthy tensor is known by its values. A faulty one is known by its name, by the names of its like in other layers, or
by its effect: with it in its true place, the tensors that follow it come out as live has them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from driftmatrix.errors import InputError, suggest
from driftmatrix.explain.operators.bench import Bench, Computed
from driftmatrix.explain.operators.names import Patterns, templates
from driftmatrix.explain.operators.views import View, Viewer, distance
from driftmatrix.models.sites import Site
from driftmatrix.statement import Statement, state

By = Literal["map", "name", "value", "pattern", "effect"]

_SAME = 0.05
"""A distance under which two tensors are taken to be one. Healthy BF16 modules are within about 0.01."""
_ALIKE = 0.7
"""Unrelated tensors are 1 or more apart."""
_TRIALS = 600
"""Passes over two layers that may be spent on tensors that resemble no site."""

_Near = tuple[float, View, Site]


@dataclass
class Matching:
    by: dict[View, By] = field(default_factory=dict)
    unmatched: dict[str, Statement] = field(default_factory=dict)
    """With the reason."""


def match(bench: Bench, viewer: Viewer, tensors: Mapping[str, Tensor], stated: Mapping[str, str | None]) -> Matching:
    """Adds the matches to `bench.placed`. `stated` is the user's map."""
    matcher = _Matcher(bench, {name: viewer.of(name, tensors) for name in tensors}, stated)
    matcher.place_named()
    if matcher.free():
        for layer in bench.layers:
            matcher.search(layer)
        matcher.follow_patterns()
    return matcher.finished(lambda name: list(tensors[name].shape), viewer)


class _Matcher:
    def __init__(self, bench: Bench, views: dict[str, list[View]], stated: Mapping[str, str | None]) -> None:
        self.bench, self.layout, self.views, self.stated = bench, bench.layout, views, stated
        self.by: dict[View, By] = {}
        self._sketches: dict[View, Tensor] = {}
        self._repeats: dict[str, Site] = {}
        self._tried: set[tuple[str, Site]] = set()
        self._trials = _TRIALS
        self._far: set[View] = set()
        """Known to belong to other layers than those being searched."""

    def free(self) -> list[View]:
        labels, splits = {view.label for view in self.by}, {view.name: view.split for view in self.by}
        return [
            view
            for name, views in self.views.items()
            for view in views
            if view.label not in labels
            and splits.get(name, view.split) == view.split
            and self.stated.get(name, name)
            and self.stated.get(view.label, name)
        ]

    def place_named(self) -> None:
        """A tensor that can be read in several ways waits for `search`. So does the last layer's output where the final
        norm's is not shown, since transformers' own `hidden_states` has the one in place of the other."""
        layout, by_label = self.layout, self._by_label(self.free())
        if self.stated and not any(label in by_label or label in self.views for label in self.stated):
            raise InputError(
                f"activation.map: live has no activation named {next(iter(self.stated))}, nor any other in it."
            )
        for label, target in self.stated.items():
            if target and (label in by_label or label in self.views):
                if target not in layout.by_name:
                    raise InputError(f"activation.map names {target}, which the model lacks. {self._mend(target)}")
                if not any(view.fits(layout.by_name[target]) for view in by_label.get(label, ())):
                    wanted = f"a token axis and {layout.by_name[target].width} channels"
                    raise InputError(
                        f"activation.map: {label} cannot be {target}, which has {wanted}. Check that line."
                    )
        after = any(site.name in self.views for site in layout.between(layout.layers, layout.layers))
        for label, views in by_label.items():
            if (named := self._named(label)) and (after or label != f"{layout.stack}.{layout.layers - 1}"):
                fitting = [view for view in views if view.fits(named[0]) and len(view.rows) > 1] or views
                if len(fitting) == 1:
                    self._place(fitting[0], *named)

    def _mend(self, target: str) -> str:
        return suggest(target, [site.name for site in self.layout.between(-1, 0) + list(self.layout.sites[-4:])])

    def _named(self, label: str) -> tuple[Site, By] | None:
        site = self.layout.by_name.get(self.stated.get(label) or label)
        return (site, "map" if label in self.stated else "name") if site and site.port != "logits" else None

    def search(self, layer: int) -> None:
        """Places what it can in one layer. The next layer is run too, so that nothing is taken that belongs there."""
        patterns, free = self._patterns(), self.free()
        homes = {view: self._repeats.get(view.label) or patterns.site_of(view.label) for view in free}
        self._far = {view for view, home in homes.items() if home and not -1 <= home.layer - layer <= 2}
        while True:
            computed = self.bench.run(self.bench.oracle, layer, layer + 1)
            apart = self._distances(computed)
            nearest = self._nearest(apart)
            if not (
                self._by_value(layer, nearest)
                or self._by_expectation(layer, apart, nearest)
                or self._by_effect(layer, computed, apart, nearest)
            ):
                return

    def _by_value(self, layer: int, nearest: dict[str, _Near]) -> bool:
        placed = False
        for apart, view, site in sorted(nearest.values(), key=lambda near: near[0]):
            named = self._named(view.label)
            if apart < _SAME and site.layer == layer and (not named or site.layer > named[0].layer):
                if self._place(view, site, "value"):
                    placed = True
                else:
                    self._repeats[view.label] = site
        return placed

    def _by_expectation(self, layer: int, apart: dict[tuple[View, Site], float], nearest: dict[str, _Near]) -> bool:
        patterns, placed = self._patterns(), False
        for label, views in self._by_label(self.free()).items():
            site, by = self._named(label) or (patterns.site_of(label), "pattern")
            if site and site.layer == layer and (fitting := [view for view in views if view.fits(site)]):
                view = min(fitting, key=lambda view: (round(apart.get((view, site), 2), 1), -len(view.rows)))
                near, _, other = nearest.get(label, (2, view, site))
                normed = other.layer == self.layout.layers > layer and near < apart.get((view, site), 2) / 2
                placed |= (by == "map" or not normed) and self._place(view, site, by)
        return placed

    def _by_effect(
        self, layer: int, computed: Computed, apart: dict[tuple[View, Site], float], nearest: dict[str, _Near]
    ) -> bool:
        """Tries the tensors that resemble a site here. If live and the oracle have parted, it tries the others too."""
        before = self._fit(computed, self.bench.placed, nearest)
        taken = self.bench.views()
        here = [
            (view, site)
            for view, site in apart
            if site.layer == layer and not any(map(view.overlaps, taken.get(site, ())))
        ]
        alike = [near for near in nearest.values() if near[0] < _ALIKE and near[2].layer == layer]
        for _, view, _ in sorted(alike, key=lambda near: near[2].node):
            pairs = sorted((pair for pair in here if pair[0] is view and apart[pair] < _ALIKE), key=apart.__getitem__)
            if self._best_of(pairs[:3], before, proven=False):
                return True
        own = [before[view] for view, site in self.bench.placed.items() if site.layer == layer and view in before]
        if any(near[0] < _SAME and near[2].layer > layer for near in nearest.values()) and max(own, default=0) < _SAME:
            return False
        numbered = {view for view, _ in here if any(0 <= n - layer <= 1 for _, n in templates(view.label))}
        loose = [pair for pair in here if nearest[pair[0].label][0] >= _SAME and len(pair[0].rows) > 1]
        return self._best_of([pair for pair in loose if pair[0] in numbered or not numbered], before, proven=True)

    def _best_of(self, pairs: list[tuple[View, Site]], before: dict[object, float], proven: bool) -> bool:
        """Places the pair that brings the other tensors nearest. With `proven`, one of them must then be the same."""
        gains = {}
        for view, site in pairs:
            if (view.label, site) in self._tried or (proven and self._trials <= 0):
                continue
            self._tried.add((view.label, site))
            self._trials -= proven
            placed = {**self.bench.placed, view: site}
            computed = self.bench.run(self.bench.oracle, site.layer, site.layer + 1, placed)
            after = self._fit(computed, placed, self._nearest(self._distances(computed)))
            own = {one.label for one in self.views[view.name]}
            moves = [(before[key], after[key]) for key in before if key in after and key not in own]
            if not proven or any(now < min(_SAME, was / 3) for was, now in moves):
                gains[view, site] = sum(math.log(_within(was) / _within(now)) for was, now in moves)
        best = max(gains, key=gains.__getitem__, default=None)
        return best is not None and gains[best] > math.log(1.1) and self._place(*best, "effect")

    def _fit(self, computed: Computed, placed: Mapping[View, Site], nearest: dict[str, _Near]) -> dict[object, float]:
        """How far each placed view is from its site, and each other tensor from its nearest."""
        fit: dict[object, float] = {label: near[0] for label, near in nearest.items()}
        for view, site in placed.items():
            if site in computed.values and view.columns is not None:
                _, live, (ours,) = self.bench.beside([view], computed.values[site])
                fit[view] = float(distance(*(x - x.mean(-1, keepdim=True) for x in (live, ours))))
            elif site in computed.values:
                fit.update(zip([view], self._apart(self._sketched([view]), view, computed.values[site]), strict=False))
        return fit

    def _distances(self, computed: Computed) -> dict[tuple[View, Site], float]:
        groups: defaultdict[object, list[View]] = defaultdict(list)
        for view in (view for view in self.free() if view not in self._far):
            groups[view.width, view.whole, view.rows].append(view)
        stacked = [(group, self._sketched(group)) for group in groups.values()]
        return {
            (view, site): apart
            for site, values in computed.values.items()
            for group, sketches in stacked
            if group[0].fits(site) and site.port != "logits" and (not site.repeats or site.name in self.views)
            for view, apart in zip(group, self._apart(sketches, group[0], values), strict=False)
            if not site.repeats or view.label == site.name
        }

    def _sketched(self, views: list[View]) -> Tensor:
        for view in (view for view in views if view not in self._sketches):
            sketch = view.read()[view.sketch_rows - view.rows.start]
            self._sketches[view] = sketch if view.whole else sketch.float()
        return torch.stack([self._sketches[view] for view in views])

    def _apart(self, sketches: Tensor, view: View, values: Tensor) -> list[float]:
        """`sketches` are of views that have the rows of `view`. It is empty if the site has none of those."""
        rows = view.sketch_rows - (len(self.bench.ids) - len(values))
        skipped = int((rows < 0).sum())
        return distance(sketches[:, skipped:], values[rows[skipped:]]).tolist() if skipped < len(rows) else []

    def _nearest(self, apart: dict[tuple[View, Site], float]) -> dict[str, _Near]:
        nearest: dict[str, _Near] = {}
        for (view, site), value in apart.items():
            if view.label not in nearest or value < nearest[view.label][0]:
                nearest[view.label] = value, view, site
        return nearest

    def follow_patterns(self) -> None:
        """A fault can give a tensor the values of another site, as when two weights are swapped. Its name says more."""
        patterns, placed = self._patterns(), self.bench.placed
        for view in [view for view, by in self.by.items() if by in ("value", "effect")]:
            site = patterns.site_of(view.label)
            if site and site is not placed[view] and view.fits(site) and placed[view].layer < self.layout.layers:
                del placed[view], self.by[view]
        for label, views in self._by_label(self.free()).items():
            if site := patterns.site_of(label):
                any(view.fits(site) and self._place(view, site, "pattern") for view in views)

    def _patterns(self) -> Patterns:
        found = {view.label: self.bench.placed[view] for view, by in self.by.items() if by in ("value", "effect")}
        return Patterns.of(self.layout, found)

    def _place(self, view: View, site: Site, by: By) -> bool:
        clash = any(one.name == view.name and (one.split != view.split or one.part == view.part) for one in self.by)
        taken = any(other is site and view.overlaps(one) for one, other in self.bench.placed.items())
        if clash or taken or not view.fits(site):
            return False
        self.bench.placed[view], self.by[view] = site, by
        return True

    def _by_label(self, views: Iterable[View]) -> dict[str, list[View]]:
        found: defaultdict[str, list[View]] = defaultdict(list)
        for view in views:
            found[view.label].append(view)
        return found

    def finished(self, shape_of: Callable[[str], list[int]], viewer: Viewer) -> Matching:
        used, unmatched = {view.name for view in self.by}, {}
        left = [name for name in self.views if name not in used]
        for label in dict.fromkeys([*left, *(view.label for view in self.free() if view.name in used)]):
            if not self.stated.get(label, label):
                unmatched[label] = state("unmatched.mapped")
            elif label in self.views and not self.views[label] and viewer.total == 1:
                unmatched[label] = state("unmatched.short")
            elif label in self.views and not self.views[label]:
                counts = sorted({viewer.prompt, viewer.total})
                unmatched[label] = state("unmatched.shape", shape=shape_of(label), tokens=counts)
            elif label in self._repeats:
                unmatched[label] = state("unmatched.repeats", site=self.layout.role(self._repeats[label].name))
            else:
                unmatched[label] = state("unmatched.unlike")
        return Matching(self.by, unmatched)


def _within(apart: float) -> float:
    """Beyond these ends, a change of distance says nothing."""
    return min(max(apart, 1e-8), _ALIKE)
