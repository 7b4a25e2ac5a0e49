"""Where in a wrong tensor the error lies: at which tokens, heads and channels."""

import torch
from torch import Tensor

from driftmatrix.explain.operators.readings import Readings
from driftmatrix.judge.bounds import BOUNDS, SUDDEN
from driftmatrix.judge.errors import HUGE
from driftmatrix.judge.ratio import rms
from driftmatrix.models.sites import Site
from driftmatrix.statement import Statement, state

_MOST = 0.9
"""The share of a phase's tokens at which the error counts as being at all of them."""
_EDGE = 8
"""The tokens at the end of a phase that are compared with the first wrong ones."""
_STANDS_OUT = 3.0
"""How many times the error of any head or channel that is left out, those that are named must have."""


def extent(readings: Readings, site: Site) -> Statement:
    bench, reading = readings.bench, readings.by_site[site]
    truth, floor = (bench.run(runner, site.layer, site.layer) for runner in (bench.oracle, readings.floor))
    views = bench.views()[site]
    _, error, theirs, true = (part[reading.wrong] for part in bench.errors(site, views, truth, floor))
    scale = reading.floor[reading.wrong, None]
    # Large channels round more coarsely, so each stands against its own floor, or the tensor's if that is wider.
    by_channel = rms((error.nan_to_num(HUGE, HUGE, HUGE) / scale).T) / rms((theirs.nan_to_num() / scale).T).clamp(min=1)
    heads = channels = None
    in_attention = any(
        f"{site.path}.".startswith(f"{one.path}.")
        for one in bench.layout.between(site.layer, site.layer)
        if one.port == "key"
    )
    by_head = (
        in_attention and (site.port or _feeds_attention(readings, site)) and site.width % bench.layout.head_dim == 0
    )
    if by_head and (apart := _standing_out(rms(by_channel.reshape(-1, bench.layout.head_dim)))) is not None:
        heads = apart.tolist()
    elif not site.whole and (span := _span(by_channel)):
        ids = views[0].columns
        channels = list(span) if ids is None else [int(ids[0, at]) for at in span] if ids.stride(0) == 0 else None
    part = slice(None) if channels is None or site.port == "logits" else slice(channels[0], channels[1] + 1)
    wrong = reading.wrong | (
        reading.ratios > BOUNDS["module_token"]
    )  # the first token needs less, once another is wrong
    phases = [
        "decode" if reading.rows[phase][0] >= bench.prompt else "prefill"
        for phase in reading.phases
        if wrong[phase].float().mean() >= _MOST
    ]
    # A phase is shown to be right only if its last tokens are far better than the first wrong ones.
    least = reading.ratios[wrong][:_EDGE].median() / SUDDEN
    others = any(
        phase.sum() > 2 and not wrong[phase].any() and reading.ratios[phase][-_EDGE:].median() < least
        for phase in reading.phases
    )
    everywhere = len(phases) + others == len(reading.phases) and bool(phases)
    return state(
        "extent",
        positions=None if everywhere else reading.rows[wrong].tolist(),
        only=phases[0] if everywhere and others else None,
        heads=heads,
        channels=channels,
        zero=bool(channels and ((error + true)[:, part] == 0).all()),
    )


def _feeds_attention(readings: Readings, site: Site) -> bool:
    """Whether it comes before attention's output is projected, so that its channels are laid out by head."""
    layer = readings.bench.layout.between(site.layer, site.layer)
    return site.node < max(one.node for one in layer if one.port in ("query", "key", "value"))


def _standing_out(errors: Tensor) -> Tensor | None:
    """The indices above the largest gap between errors, if that is wide and leaves the rest near their floor."""
    ranked, order = errors.clamp(min=1).sort(descending=True)
    gaps = torch.where(ranked[1:] < _STANDS_OUT, ranked[:-1] / ranked[1:], 0)
    return order[: int(gaps.argmax()) + 1].sort().values if len(gaps) and gaps.max() > _STANDS_OUT else None


def _span(errors: Tensor) -> tuple[int, int] | None:
    """The first and last of a run of channels that are off, if those outside it are at their floor."""
    off = (errors > _STANDS_OUT**2 / 2).nonzero().flatten()
    if not len(off):
        return None
    first, last = int(off[0]), int(off[-1])
    outside = torch.cat([errors[:first], errors[last + 1 :]])
    dense = len(off) > 0.6 * (last + 1 - first) and len(outside) >= len(errors) / 8
    return (first, last) if dense and rms(outside) < 2 else None
