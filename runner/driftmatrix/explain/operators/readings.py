"""Judges every site that live shows, a layer at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch

from driftmatrix.explain.operators.bench import Bench, Computed, Runner
from driftmatrix.explain.operators.views import View
from driftmatrix.judge.bounds import BOUNDS, IMPROVEMENT
from driftmatrix.judge.modules import Reading
from driftmatrix.judge.ratio import rms, rounding
from driftmatrix.models.sites import Site


@dataclass
class Readings:
    bench: Bench
    floor: Runner
    by_site: dict[Site, Reading] = field(default_factory=dict)
    contradicted: list[View] = field(default_factory=list)
    """Tensors that were taken out again, since what follows them was not computed from them."""
    routed: set[int] = field(default_factory=set)
    """The layers in which live's choice of experts is known."""

    @property
    def wrong(self) -> list[Site]:
        return [site for site, reading in self.by_site.items() if reading.off]

    def take(self, other_floors: Sequence[Runner]) -> None:
        while True:
            self._walk()
            for runner in other_floors:
                if self.wrong:
                    self.reconsider(self.wrong, runner)
            if not (doubtful := self._contradicted()):
                if not self._lead_away():
                    return
                self.contradicted += [view for view in self.bench.placed if view.name]
                self.bench.placed = {view: site for view, site in self.bench.placed.items() if not view.name}
                continue
            roles, wrong = {self.bench.layout.role(site.name) for site in doubtful}, self.wrong
            for view, site in list(self.bench.placed.items()):
                if self.bench.layout.role(site.name) in roles and site in wrong:
                    del self.bench.placed[view]
                    self.contradicted.append(view)

    def position(self, site: Site) -> int:
        """A typical one at which the site is wrong."""
        reading = self.by_site[site]
        return int((reading.rows[reading.wrong] if reading.off else reading.rows).median())

    def behind(self, site: Site, position: int) -> tuple[set[int], set[int]]:
        """The operations that make the site at this position from what live shows, and from which of that."""
        known = {one.node for view, one in self.bench.placed.items() if position in view.rows}
        return self.bench.layout.behind(site, known)

    def in_prefill(self, site: Site, position: int) -> set[int]:
        """The operations of the prefill that the site depends on. A decode step does through the prompt's K and V."""
        if position < self.bench.prompt:
            return self.behind(site, position)[0]
        region, sources = self.behind(site, position)
        known = {one.node for view, one in self.bench.placed.items() if 0 in view.rows}
        read = (region | sources) - known
        cache = (one for one in self.bench.layout.sites if one.port in ("key", "value") and one.node in read)
        return {node for one in cache for node in self.bench.layout.behind(one, known)[0]}

    def _walk(self) -> None:
        bench, views = self.bench, self.bench.views()
        self.by_site, bench.choices = {}, {}
        self.routed.clear()
        for layer in range(bench.layers.start, max((site.layer for site in views), default=-2) + 1):
            here = {site: shown for site, shown in views.items() if site.layer == layer}
            truth, floor = (bench.run(runner, layer, layer) for runner in (bench.oracle, self.floor))
            if truth.scores and self._follow_routers(layer, here, truth, floor):
                truth, floor = (bench.run(runner, layer, layer) for runner in (bench.oracle, self.floor))
            for site, shown in here.items():
                if len((reading := bench.reading(site, shown, truth, floor)).rows):
                    self.by_site[site] = replace(reading, by_token=self._follows_known_choices(site, reading))

    def _follows_known_choices(self, site: Site, reading: Reading) -> bool:
        layout = self.bench.layout
        ends = {int(reading.rows[0]), int(reading.rows[-1])} if layout.routers else ()
        region = (layout.operations[node] for at in ends for node in self.behind(site, at)[0])
        return {layout.layer_of(one.scope or "") for one in region if one.name == "topk"} <= self.routed

    def _follow_routers(self, layer: int, here: dict[Site, list[View]], truth: Computed, floor: Computed) -> bool:
        """Makes both sides take live's experts: those that it shows, or at a near tie the one that fits its output."""
        bench, operations = self.bench, self.bench.layout.operations
        if any(site.whole and sum(len(view.rows) for view in shown) == len(bench.ids) for site, shown in here.items()):
            self.routed.add(layer)
            return False
        start = min((site.node for site in bench.layout.between(layer, layer)), default=0)
        after = [
            site
            for site, shown in here.items()
            if any(operations[node].name == "topk" and node > start for node in self.behind(site, shown[0].rows[0])[0])
        ]
        if not (after := [site for site in after if site.path not in bench.layout.routers]):
            return False

        def errors(computed: Computed) -> torch.Tensor:
            rows, error, *_ = bench.errors(after[-1], here[after[-1]], computed, computed)
            return torch.zeros(len(bench.ids), dtype=error.dtype).index_copy(0, rows, rms(error))

        least = errors(truth)
        for key, (scores, count) in truth.scores.items():
            best, experts = scores.topk(min(count + 2, scores.shape[1]))
            usual = rms(floor.scores[key][0].gather(1, experts) - best).median()
            reach = BOUNDS["choice"] * torch.maximum(usual, rounding(best[:, count - 1].abs(), bench.numerics.compute))
            own = kept = experts[:, :count]
            for out, into in ((count - 1, count), (count - 2, count), (count - 1, count + 1)):
                if out >= 0 and into < best.shape[1] and (near := best[:, out] - best[:, into] <= reach).any():
                    bench.choices[key] = own.clone()
                    bench.choices[key][near, out] = experts[near, into]
                    now = errors(bench.run(bench.oracle, layer, layer, bench.placed))
                    kept = torch.where((near & (now < least))[:, None], bench.choices[key], kept)
                    least = torch.where(near, torch.minimum(now, least), least)
            bench.choices[key] = kept
        self.routed.add(layer)
        return True

    def _contradicted(self) -> list[Site]:
        """Wrong sites without which a wrong site after them is right. Such a tensor is not the site's, or was changed
        after it was used. Q and K may be so together, and so may a whole chain."""
        wrong = self.wrong
        sources = {site: self.behind(site, self.position(site))[1] for site in wrong}
        parents = {site: [one for one in wrong if one.node in sources[site]] for site in wrong}
        chains: dict[Site, list[Site]] = {}
        for site in wrong:
            chains[site] = list(dict.fromkeys(one for parent in parents[site] for one in (*chains[parent], parent)))
            is_end = not any(site in others for others in parents.values())
            groups = [*([parent] for parent in parents[site]), parents[site], chains[site] * is_end]
            for group in dict.fromkeys(map(tuple, filter(None, groups))):
                if self._right_without(site, group):
                    return list(group)
        return []

    def _right_without(self, site: Site, group: Collection[Site]) -> bool:
        bench, before = self.bench, self.by_site[site]
        placed = {view: one for view, one in bench.placed.items() if one not in group}
        span = (min(one.layer for one in group), site.layer, placed)
        truth = bench.run(bench.oracle, *span)
        error = rms(bench.errors(site, views := bench.views()[site], truth, truth)[1])
        if not IMPROVEMENT * error.norm() < before.error.norm():
            return False
        return not bench.again(site, views, before, truth, bench.run(self.floor, *span)).off

    def _lead_away(self) -> bool:
        """Whether live's logits are wrong with its activations and right without any, so that those are misread."""
        site, named = self.bench.layout.sites[-1], {site for view, site in self.bench.placed.items() if view.name}
        return bool(named) and site in self.wrong and self._right_without(site, named)

    def reconsider(self, sites: list[Site], runner: Runner) -> None:
        """Widens the sites' floors by another stock rounding. Blurred inputs widen every floor a little, so they count
        only where they widen it clearly."""
        bench, views = self.bench, self.bench.views()
        for layer in range(bench.layers.start, max(site.layer for site in sites) + 1):
            floor = bench.run(runner, layer, layer)
            if here := [site for site in sites if site.layer == layer]:
                truth = bench.run(bench.oracle, layer, layer)
                for site in here:
                    before = self.by_site[site]
                    wider = before.with_floor(bench.reading(site, views[site], truth, floor))
                    rows = before.rows[before.wrong] if before.off else before.rows
                    if runner.dither == self.floor.dither or IMPROVEMENT * (wider.at(rows) or 0) <= before.ratio:
                        self.by_site[site] = wider
