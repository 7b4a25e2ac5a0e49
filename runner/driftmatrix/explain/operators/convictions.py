"""From the sites that are wrong to the modules that are to blame."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from driftmatrix.explain.operators.readings import Readings
from driftmatrix.judge.errors import HUGE
from driftmatrix.models.sites import Site

_WITNESSES = 2
"""An operation is cleared if this many of the next tensors that it feeds are right. Later ones dilute its error."""
_RIGHT, _SMALLER = 1.3, 5.0
"""A tensor counts as right at a ratio under the first of these, or under the wrong tensor's divided by the second."""


@dataclass
class Conviction:
    site: Site
    """The first site that is wrong."""
    nodes: set[int]
    """The operations that may be at fault."""
    suspects: list[str]
    """Their modules, in the order in which they run."""
    followers: list[Site] = field(default_factory=list)
    """Later sites that are wrong, and that the same operations feed."""


def convict(readings: Readings) -> list[Conviction]:
    operations = readings.bench.layout.operations
    convictions: list[Conviction] = []
    lost = False
    for site in readings.wrong:
        reading, at = readings.by_site[site], readings.position(site)
        region = readings.behind(site, at)[0]
        prefill = readings.in_prefill(site, at) if at >= readings.bench.prompt else set()
        if earlier := next((one for one in convictions if not one.nodes.isdisjoint(region | prefill)), None):
            earlier.followers.append(site)
            continue
        not_finite = bool((reading.error[reading.wrong] >= HUGE).all())
        if lost and not_finite:  # kernels differ in how far they spread a NaN
            continue
        lost |= not_finite
        rows, limit = reading.rows[reading.wrong], max(_RIGHT, reading.ratio / _SMALLER)
        others = {other: its for other, its in readings.by_site.items() if other is not site}
        same_phase = (
            (readings.behind(other, at)[0], ratio <= limit and not its.off)
            for other, its in others.items()
            if (ratio := its.at(rows)) is not None
        )
        of_prefill = (
            (readings.in_prefill(other, int(its.rows[0])), its.typical <= limit and not its.off)
            for other, its in others.items()
        )
        nodes = _not_cleared(region, same_phase) | _not_cleared(prefill, of_prefill)
        scopes = [scope for node in sorted(nodes) if (scope := operations[node].scope)]
        own = [site.path] * (site.port != "input" or not scopes)
        nodes = {node for node in nodes if operations[node].scope} | {site.node}
        convictions.append(Conviction(site, nodes, list(dict.fromkeys([*scopes, *own]))))
    return convictions


def _not_cleared(nodes: set[int], witnesses: Iterable[tuple[set[int], bool]]) -> set[int]:
    """The operations among `nodes` that no right tensor clears.

    Each witness is the set of operations that feed a later tensor, and whether that tensor is right.
    """
    heard: dict[int, list[bool]] = {node: [] for node in nodes}
    for region, is_right in witnesses if nodes else ():
        for node in region & nodes:
            heard[node].append(is_right)
    return {node for node, is_right in heard.items() if not (is_right and all(is_right[:_WITNESSES]))}


def narrowing(readings: Readings, conviction: Conviction) -> list[str]:
    """The sites that would tell the suspects apart, the outermost first."""
    layout, inside = readings.bench.layout, conviction.nodes - {conviction.site.node}
    sites = [
        site
        for site in layout.sites
        if site not in readings.by_site
        and site.node < conviction.site.node
        and site.port in ("", "input")
        and layout.maker(site) in inside
    ]
    distinct = {layout.maker(site): site for site in sites}  # of one tensor's names, the outermost is the last
    distinct.pop(layout.maker(conviction.site), None)
    return [site.name for site in sorted(distinct.values(), key=lambda site: (site.path.count("."), bool(site.port)))]
