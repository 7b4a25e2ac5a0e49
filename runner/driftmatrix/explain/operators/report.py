"""An inspection as statements, and as fields of a request's record."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from driftmatrix.explain.diagnosis import Diagnosis
from driftmatrix.explain.operators import Fault, Inspection
from driftmatrix.explain.operators.explaining import ratio_of
from driftmatrix.explain.operators.names import folded
from driftmatrix.judge.divergence import finite
from driftmatrix.judge.errors import HUGE
from driftmatrix.models.sites import Layout
from driftmatrix.records.types import Match, Modules, Operator, Unmatched
from driftmatrix.statement import Statement, as_json, state
from driftmatrix.verdict import Stage
from driftmatrix.wording import words

HARMLESS = ("unmatched.mapped", "unmatched.repeats")
"""Reasons for which a tensor that is not matched leaves nothing unchecked."""
_NAMED = 5
"""Kinds of faulty module that a finding describes. The record has all."""


def findings(inspection: Inspection) -> list[Statement]:
    """One statement for each faulty module. A module that is wrong in the same way in several layers gets only one."""
    layout = inspection.readings.bench.layout
    groups: defaultdict[object, list[Fault]] = defaultdict(list)
    for fault in inspection.faults:
        groups[layout.role(fault.path), fault.explained[0].cause if fault.explained else None].append(fault)
    said = [_described(inspection, faults, leads=not at) for at, faults in enumerate(groups.values())]
    return said[:_NAMED] + [state("operator.more", count=len(said) - _NAMED)] * (len(said) > _NAMED)


def _described(inspection: Inspection, faults: Sequence[Fault], leads: bool = True) -> Statement:
    first, layout = faults[0], inspection.readings.bench.layout
    site, reading = first.conviction.site, inspection.readings.by_site[first.conviction.site]
    layers = sorted({layout.layer_of(fault.path) for fault in faults})
    if first.explained and (left := first.explained[0].remainder) and left.every_layer:
        layers = list(range(layout.layers))
    return state(
        "operator",
        first=leads,
        path=first.path,
        suspects=_outermost(layout, first.conviction.suspects) if first.path in _containers(layout) else [],
        layers=layers,
        total=layout.layers,
        site=site.name,
        tensor=state("tensor", path=site.path, port=site.port, whole=site.whole, own=site.path == first.path),
        ratio=None if (reading.error[reading.wrong] >= HUGE).all() else first.ratio,
        extent=first.extent,
        followers=0 if first.explained else len(first.conviction.followers),
        explanation=_explanation(first),
        narrowing=[path for path in first.narrowing if path not in _containers(layout)][:4],
    )


def _containers(layout: Layout) -> list[str]:
    return [".".join(layout.stack.split(".")[:depth]) for depth in range(layout.stack.count(".") + 2)]


def _outermost(layout: Layout, paths: Sequence[str]) -> list[str]:
    """The paths, without those that lie inside a layer which is listed itself."""
    inside = (0 <= layout.layer_of(path) < layout.layers for path in paths)
    whole = (f"{layout.stack}.{layout.layer_of(p)}" if within else p for p, within in zip(paths, inside, strict=True))
    return [path for path in dict.fromkeys(whole) if path not in _containers(layout)]


def _explanation(fault: Fault) -> Statement | None:
    if not fault.explained:
        return None
    best, *others = fault.explained
    module = best.hypothesis.module
    also = [
        state("explained.also", path=None if one.hypothesis.module == module else one.hypothesis.module, fit=one.found)
        for one in others[:2]
    ]
    where = None if module == fault.path else module
    return state("explained", name=best.cause, module=where, fit=best.found, ratio=ratio_of(best), also=also)


def diagnosis(inspection: Inspection) -> Diagnosis:
    """The first confirmed explanation, as the request's cause."""
    for fault in inspection.faults:
        if detail := _explanation(fault):
            return Diagnosis(fault.explained[0].cause, detail)
    return Diagnosis("unexplained", state("operator.unexplained", path=inspection.faults[0].path))


def stage(inspection: Inspection) -> Stage:
    bench, site = inspection.readings.bench, inspection.faults[0].conviction.site
    reading = inspection.readings.by_site[site]
    if site.layer == bench.layout.layers:
        return "head"
    return "producer" if reading.rows[reading.wrong][0] < bench.prompt else "decode"


def summary(inspection: Inspection) -> Statement:
    """What was judged, and what was not."""
    matching = inspection.matching
    missed = [label for label, why in matching.unmatched.items() if why.kind not in HARMLESS]
    ratios = [reading.typical for reading in inspection.readings.by_site.values()]
    return state(
        "note.modules",
        matched=len(matching.by),
        guessed=sum(by not in ("name", "map") for by in matching.by.values()),
        unmatched=len(missed),
        names=missed,
        stored=inspection.stored and str(inspection.stored).removeprefix("torch."),
        worst=None if inspection.faults else max(ratios, default=None),
    )


def operators(inspection: Inspection) -> list[Operator]:
    described = [(fault, _described(inspection, [fault])) for fault in inspection.faults]
    return [
        {"path": fault.path, "ratio": finite(fault.ratio), "detail": words(said), "parameters": as_json(said.values)}
        for fault, said in described
    ]


def modules(inspection: Inspection) -> Modules:
    readings, matching = inspection.readings, inspection.matching
    layout, placed = readings.bench.layout, readings.bench.placed
    lines: defaultdict[tuple[str, str | None], Counter[str]] = defaultdict(Counter)
    for view, by in sorted(matching.by.items(), key=lambda pair: placed[pair[0]].node):
        lines[folded(layout, view.label, placed[view])][by] += 1
    matched: list[Match] = [{"name": name, "site": str(site), "by": dict(by)} for (name, site), by in lines.items()]
    reasons = Counter((folded(layout, label, None)[0], words(why)) for label, why in matching.unmatched.items())
    alone = {folded(layout, label, None)[0]: label for label in matching.unmatched}
    unmatched: list[Unmatched] = [
        {"name": name if count > 1 else alone[name], "count": count, "reason": why}
        for (name, why), count in reasons.items()
    ]
    roles = {site: layout.role(site.name) for site in readings.by_site}
    shown = set(roles.values())
    order = [role for role in dict.fromkeys(layout.role(site.name) for site in layout.sites) if role in shown]
    return {
        "layers": layout.layers,
        "roles": order,
        "readings": [
            {
                "role": order.index(roles[site]),
                "layer": site.layer if 0 <= site.layer < layout.layers else None,
                "ratio": finite(reading.ratio, 3) if reading.ratio < HUGE else None,
                "wrong": reading.off,
            }
            for site, reading in readings.by_site.items()
        ],
        "matched": matched,
        "unmatched": unmatched,
    }
