"""A convicted module as evidence. A fault is confirmed when, with it, every wrong tensor is at the floor again."""

from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor

from driftmatrix.errors import UnrunnableError
from driftmatrix.explain import causes
from driftmatrix.explain.case import Case
from driftmatrix.explain.clues import Clues, Effort
from driftmatrix.explain.hypothesis import Fit, Remainder, confirm, equally_best
from driftmatrix.explain.operators.convictions import Conviction
from driftmatrix.explain.operators.readings import Readings
from driftmatrix.explain.places import place_of
from driftmatrix.judge.bounds import IMPROVEMENT
from driftmatrix.judge.errors import HUGE
from driftmatrix.models.change import Change


@dataclass(frozen=True)
class Convicted:
    readings: Readings
    conviction: Conviction

    def accepts(self, change: Change) -> bool:
        """The layers run once over all tokens, and their K and V are compared as computed."""
        return change.computes and not (
            change.sight or change.decoder_only or change.ids or change.pads or change.stored
        )

    @cached_property
    def error(self) -> Tensor:
        return self.residual(Change())

    def residual(self, change: Change) -> Tensor:
        """Live's error at the first wrong site, in units of each token's floor."""
        bench, site = self.readings.bench, self.conviction.site
        reading = self.readings.by_site[site]
        truth = bench.run(bench.oracle, self._first(change), site.layer, bench.placed, change)
        if site not in truth.values:
            raise UnrunnableError  # live ran the module that this change leaves out
        error = bench.errors(site, bench.views()[site], truth, truth)[1] / reading.floor[:, None]
        return error[self._in_phase(reading.rows)].flatten().nan_to_num(HUGE, HUGE, -HUGE)

    def least_fall(self, change: Change) -> float:
        return IMPROVEMENT**2

    def remainder(self, change: Change) -> Remainder | None:
        if (ratio := self._worst_ratio(change)) is not None:
            return Remainder(ratio)
        everywhere = self.moved(change, range(self.readings.bench.layout.layers))
        if self.conviction.followers and everywhere.paths != change.paths:
            ratio = self._worst_ratio(everywhere)
        return None if ratio is None else Remainder(ratio, every_layer=True)

    def moved(self, change: Change, layers: range) -> Change:
        """The same edit, to the modules of the same roles in these layers."""
        layout, modules = self.readings.bench.layout, dict(self.readings.bench.oracle.model.module.named_modules())
        paths = (layout.in_layer(path, layer) for layer in layers for path in change.paths)
        return replace(change, paths=tuple(path for path in dict.fromkeys(paths) if path in modules))

    def outputs(self, path: str) -> tuple[Tensor, Tensor] | None:
        bench, site = self.readings.bench, self.conviction.site
        if (site.path, site.port) != (path, ""):
            return None
        computed = bench.run(bench.oracle, site.layer, site.layer).values[site]
        rows, live, (true,) = bench.beside(bench.views()[site], computed)
        return live[self._in_phase(rows)], true[self._in_phase(rows)]

    @cached_property
    def paths(self) -> list[str]:
        """The suspects near the wrong site. A norm hides the embedding's scale, so no right tensor clears that."""
        layout, site = self.readings.bench.layout, self.conviction.site
        paths = [path for path in self.conviction.suspects if layout.layer_of(path) >= site.layer - 1]
        behind = {layout.operations[node].scope for node in self.readings.behind(site, self.readings.position(site))[0]}
        return list(dict.fromkeys(paths + [layout.embedding] * (layout.embedding in behind and site.layer <= 1)))

    def _in_phase(self, rows: Tensor) -> Tensor:
        """A fault of the prefill or of the decoder alone is put in both, and judged only at its own positions."""
        return self.readings.by_site[self.conviction.site].in_wrong_phase(rows)

    def _first(self, change: Change) -> int:
        layout = self.readings.bench.layout
        return min(
            [self.conviction.site.layer, *(layout.layer_of(path) for path in change.paths if path in self.paths)]
        )

    def _worst_ratio(self, change: Change) -> float | None:
        """The worst ratio that is left, if no site of the conviction is wrong any longer."""
        readings, bench, views = self.readings, self.readings.bench, self.readings.bench.views()
        sites, ratios = [self.conviction.site, *self.conviction.followers], []
        # A setting holds in every layer, so it must also leave right what was right.
        right = [site for site, one in readings.by_site.items() if "" in change.paths and not one.off and site in views]
        runners = [replace(runner, entries=dict(runner.entries)) for runner in (bench.oracle, readings.floor)]
        first = min([self._first(change), *map(bench.layout.layer_of, change.paths)])
        for layer in range(first, max(site.layer for site in (*sites, *right)) + 1):
            truth, floor = (bench.run(runner, layer, layer, change=change) for runner in runners)
            for site in (site for site in sites if site.layer == layer):
                now = bench.again(site, views[site], readings.by_site[site], truth, floor)
                if (now := replace(now, error=now.error * self._in_phase(now.rows))).off:
                    return None
                ratios.append(now.typical)
            for site in (site for site in right if site.layer == layer):
                if bench.again(site, views[site], readings.by_site[site], truth, floor).off:
                    return None
        return max(ratios)


def explain(case: Case, evidence: Convicted, from_cache: bool, failures: list[str]) -> list[Fit]:
    """The faults that fit, the best first, and one for each module and cause."""
    places = [place_of(case, path) for path in evidence.paths]
    weighted = sum(place_of(case, path).kind in ("linear", "norm") for path in evidence.conviction.suspects)
    effort = Effort.GROSS if from_cache else Effort.ONE_SUSPECT if weighted <= 1 else Effort.ACTIVATIONS
    reading, dtype = evidence.readings.by_site[evidence.conviction.site], evidence.readings.bench.numerics.compute
    share = float((reading.error / reading.size)[reading.wrong].median())
    clues = Clues(case, evidence, effort, places, share, dtype, evidence.outputs, failures)
    own = [cause for cause in causes.CATALOGUE if cause.in_module]
    settings = [cause for cause in causes.CATALOGUE if cause.in_config and not from_cache]
    rounds = [[*(one for one in own if not one.last_resort), *settings], [one for one in own if one.last_resort]]
    if clues.modules("attention") and not from_cache:  # where faults of positions and masks show first
        rest = (
            one for one in causes.CATALOGUE if not (one.in_module or one.in_config or one.last_resort or one.pooled)
        )
        rounds.append([cause for cause in rest if cause.effort])
    searches = ([fit for fits in causes.search(clues, tried, every=True) for fit in fits] for tried in rounds)
    found = next(filter(None, searches), [])
    best = equally_best(found, ratio_of)
    return _first_of_each([*best[:1], *(fit for fit in best if fit.hypothesis.key), *best, *found])


def again(evidence: Convicted, earlier: list[Fit]) -> list[Fit]:
    """Those faults of earlier convictions that fit this one too, in its own layer."""
    layout, fits = evidence.readings.bench.layout, []
    for hypothesis in (fit.hypothesis for fit in earlier):
        change, module = hypothesis.change, hypothesis.module
        assert change
        tries = [] if module else [hypothesis]
        for path in (
            path for path in evidence.conviction.suspects if module and layout.role(path) == layout.role(module)
        ):
            layer = layout.layer_of(path)
            tries.append(replace(hypothesis, change=evidence.moved(change, range(layer, layer + 1)), module=path))
        fits += [fit for one in tries if (fit := confirm(one, evidence))]
    return _first_of_each(fits)


def ratio_of(fit: Fit) -> float:
    assert fit.remainder
    return fit.remainder.ratio


def _first_of_each(fits: list[Fit]) -> list[Fit]:
    kinds = [(fit.cause, fit.hypothesis.subject) for fit in fits]
    return [fit for index, fit in enumerate(fits) if kinds.index(kinds[index]) == index]
