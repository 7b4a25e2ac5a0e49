"""Runs layers of the oracle and of the floor with live's tensors put in place of their own.

Each module is then computed from live's own inputs, so the error at its output is its own.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from driftmatrix.explain.operators.views import View
from driftmatrix.judge.modules import Reading, read
from driftmatrix.judge.ratio import rms
from driftmatrix.models.change import Change
from driftmatrix.models.model import Model
from driftmatrix.models.numerics import Numerics
from driftmatrix.models.sites import BEFORE, Layout, Site
from driftmatrix.models.tapping import TappedPass

Placed = Mapping[View, Site]

_DITHER = 0.22
"""The relative size of a dtype's rounding error, as a multiple of its eps."""


@dataclass(frozen=True)
class Computed:
    values: dict[Site, Tensor]
    """`[rows, width]` for the last rows of the sequence, as they were before live's took their place."""
    scores: dict[tuple[int, int], tuple[Tensor, int]]
    """For each layer and each choice in it: the router's scores, and how many it takes."""


@dataclass(eq=False)
class Runner:
    model: Model
    dither: torch.dtype | None = None
    """Live's tensors are blurred by this dtype's rounding, as if live had gone on with more digits than it showed."""
    entries: dict[int, Any] = field(default_factory=dict)
    """What each layer last returned, in a pass that was kept."""


@dataclass
class Bench:
    layout: Layout
    ids: tuple[int, ...]
    prompt: int
    numerics: Numerics
    oracle: Runner
    placed: dict[View, Site] = field(default_factory=dict)
    choices: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    """The experts that live is taken to have chosen, where it does not show them."""
    prefill_only: frozenset[int | None] = frozenset()
    """The layers whose decode steps are not judged."""

    @property
    def layers(self) -> range:
        """The numbers of all layers, with one more for what comes before the first and one for what comes after the
        last.
        """
        return range(BEFORE, self.layout.layers + 1)

    def views(self, placed: Placed | None = None) -> dict[Site, list[View]]:
        """The placed views of each site, in the order in which the sites are computed."""
        found: defaultdict[Site, list[View]] = defaultdict(list)
        for view, site in (self.placed if placed is None else placed).items():
            found[site].append(view)
        return {site: sorted(found[site], key=lambda v: v.rows.start) for site in self.layout.sites if site in found}

    def run(
        self, runner: Runner, first: int, last: int, placed: Placed | None = None, change: Change | None = None
    ) -> Computed:
        """Runs the layers `first` to `last`.

        With `placed` the run is a trial, and later passes do not go on from it.
        """
        total, computed = len(self.ids), Computed({}, {})
        shown = {
            site: [(view, self._given(view, runner)) for view in views if view.columns is None]
            for site, views in self.views(placed).items()
            if first <= site.layer <= last or site.layer == BEFORE
        }

        def tap(site: Site, tensor: Tensor) -> None:
            if site.layer >= first:
                computed.values[site] = tensor.reshape(len(tensor), -1).to("cpu", copy=True)
            for view, values in () if site.whole else shown.get(site, ()):
                start = total - len(tensor)
                target = tensor[max(view.rows.start - start, 0) : max(view.rows.stop - start, 0)]
                target.copy_(values[len(values) - len(target) :].reshape(target.shape))

        def choose(key: tuple[int, int], scores: Tensor, count: int) -> Tensor | None:
            computed.scores[key], chosen = (scores.to("cpu", copy=True), count), self.choices.get(key)
            for site, views in shown.items():
                for view, experts in views if site.whole and (site.layer, site.width) == (key[0], count) else ():
                    if 0 <= experts.min() <= experts.max() < scores.shape[1]:
                        chosen = (scores.cpu().topk(count).indices if chosen is None else chosen).clone()
                        chosen[view.rows.start : view.rows.stop] = experts
            return chosen

        tapped = TappedPass(runner.model, self.layout, tap, choose)
        tapped.run(self.ids, total - self.prompt + 1, first, last, runner.entries.get(first - 1), change or Change())
        if placed is None:
            runner.entries |= tapped.exits
        return computed

    def _given(self, view: View, runner: Runner) -> Tensor:
        values = view.read()
        if runner.dither is None or view.whole:
            return values
        noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
        return values.double() * (1 + _DITHER * torch.finfo(runner.dither).eps * noise.double())

    def beside(self, views: Iterable[View], *computed: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The positions that both sides have, live's values there, and those of each of `computed`."""
        start, parts = len(self.ids) - len(computed[0]), []
        for view in views:
            rows = torch.arange(view.rows.start, view.rows.stop)
            kept = rows >= start
            theirs = [values[rows[kept] - start].double() for values in computed]
            if view.columns is not None:
                theirs = [values.gather(1, view.columns[kept]) for values in theirs]
            parts.append([rows[kept], view.read()[kept].double(), *theirs])
        rows, live, *others = map(torch.cat, zip(*parts, strict=True))
        return rows, live, others

    def errors(self, site: Site, views: list[View], truth: Computed, floor: Computed) -> list[Tensor]:
        """Positions; live's error and the floor's there; and the oracle's values. The last three are 2-D."""
        if site.whole:
            return self._choice_errors(site, views, truth, floor)
        rows, live, (true, theirs) = self.beside(views, truth.values[site], floor.values[site])
        errors = [live - true, theirs - true]
        if site.port == "logits":  # a constant added to all logits is no error
            errors = [error - error.mean(-1, keepdim=True) for error in errors]
            larger = (rms(live) > rms(true)) & live.isfinite().all(-1)  # as logprobs are, which round more coarsely
            true = torch.where(larger[:, None], live, true)
        judged = rows < self.prompt if site.layer in self.prefill_only else slice(None)
        return [part[judged] for part in (rows, *errors, true)]

    def _choice_errors(self, site: Site, views: list[View], truth: Computed, floor: Computed) -> list[Tensor]:
        """The error of a choice is how far its experts' scores lie from the best scores, rank by rank."""
        key = max(key for key in truth.scores if key[0] == site.layer)
        rows, experts, (scores, theirs) = self.beside(views, truth.scores[key][0], floor.scores[key][0])
        best, leading = scores.topk(min(site.width + 1, scores.shape[1]))
        taken = scores.gather(1, experts.long().clamp(0, scores.shape[1] - 1))
        behind = (best[:, : site.width] - taken.sort(descending=True).values).abs().amax(-1, keepdim=True)
        behind[((experts < 0) | (experts >= scores.shape[1])).any(-1)] = torch.inf
        return [rows, behind, theirs.gather(1, leading) - best, best]

    def reading(self, site: Site, views: list[View], truth: Computed, floor: Computed) -> Reading:
        dtype = self.numerics.head if site.path == self.layout.head else self.numerics.compute
        rows, error, theirs, true = self.errors(site, views, truth, floor)
        return read(rows, error, theirs, true, dtype, self.prompt)

    def again(self, site: Site, views: list[View], before: Reading, truth: Computed, floor: Computed) -> Reading:
        """The reading `before`, measured again on other passes.

        Its floor, as a share of the values, is the new one's least.
        """
        now = self.reading(site, views, truth, floor)
        floors = torch.maximum(now.floor, before.floor / before.size * now.size)
        return replace(before, error=now.error, floor=floors, size=now.size)
