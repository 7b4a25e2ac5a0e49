"""Names the module that is at fault, from the tensors that live shows inside the model.

`matching` finds where each tensor belongs, `readings` judges each on live's own inputs, `convictions` finds the modules
to blame, and `explaining` tries simple explanations on them.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from driftmatrix.explain.case import Case
from driftmatrix.explain.hypothesis import Fit
from driftmatrix.explain.operators.bench import Bench, Runner
from driftmatrix.explain.operators.convictions import Conviction, convict, narrowing
from driftmatrix.explain.operators.explaining import Convicted, again, explain
from driftmatrix.explain.operators.extent import extent
from driftmatrix.explain.operators.matching import Matching, match
from driftmatrix.explain.operators.readings import Readings
from driftmatrix.explain.operators.views import Viewer
from driftmatrix.explain.places import enclosing
from driftmatrix.kv.shape import layer_of
from driftmatrix.models.attention import other_kernel
from driftmatrix.models.matmul import with_running_attention
from driftmatrix.models.numerics import Numerics
from driftmatrix.plan.activation_map import read_activation_map
from driftmatrix.routes.abilities import Replays
from driftmatrix.statement import Statement, state

_SEARCHES = 4
"""Convictions of one kind of module on which every hypothesis is tried. The others get only those that have fitted."""


@dataclass(frozen=True)
class Fault:
    conviction: Conviction
    ratio: float
    extent: Statement
    explained: list[Fit] = field(default_factory=list)
    narrowing: list[str] = field(default_factory=list)

    @property
    def path(self) -> str:
        """The smallest module that the evidence convicts; empty if that is the whole model."""
        return enclosing(
            [one.hypothesis.module for one in self.explained if one.hypothesis.module] or self.conviction.suspects
        )


@dataclass(frozen=True)
class Inspection:
    readings: Readings
    matching: Matching
    faults: list[Fault]
    stored: torch.dtype | None
    """The dtype that the activations were judged in, if it is coarser than live claims."""
    failures: list[str]
    """What went wrong in the search for explanations."""


def inspect(case: Case, with_cache: bool = True, explains: bool = True) -> Inspection:
    """Where live has no activations, only the cache and the logits are shown, and only an explained fault is returned.

    Without `with_cache`, only the prefill is judged: a fault of storage would be blamed on the attention that read it.
    """
    # Live may round a few weights otherwise than the grid that was found, which would convict every linear layer.
    case = replace(case, reference=case.reference.without_found_grid() or case.reference)
    request, live, reference = case.request, case.live, case.reference
    layout, activations = case.layered, live.activations
    own = not case.route.offers(Replays)  # or else the output is the reference's
    ids = (*request.ids, *((live.tokens or ())[:-1] if own else ()))
    numerics, stored = _numerics(reference.numerics, activations)
    bench = Bench(layout, ids, len(request.ids), numerics, Runner(reference.oracle_model()))
    if case.judgement.verdict != "drift":  # a decoder may round its states at each step, which one pass does not repeat
        bench.prefill_only = frozenset(layer_of(one.name) for one in reference.shape.states if not one.whole)
    viewer = Viewer(layout, bench.prompt, len(ids), live.cut)
    bench.placed |= viewer.of_cache(live, own) if with_cache else {}
    sharp = live.logits is not None or (case.judgement.verdict == "drift" and not live.served)
    if own and with_cache and sharp and case.judgement.yardstick and case.yardstick.oracle.logits is not None:
        bench.placed |= viewer.of_logits(live, case.yardstick.oracle.logits, case.yardstick.vocab)
    path = case.cell.activation_map if activations else None
    matching = match(bench, viewer, activations, read_activation_map(path, layout.layers) if path else {})
    if not with_cache:
        _cut_to_prompt(bench, matching)
    if not matching.by and case.judgement.slots and (first := case.judgement.slots.first_off()):
        # From the cache alone only the first fault is sought. Later layers show whether it was used or only stored.
        bench.placed = {view: site for view, site in bench.placed.items() if site.layer <= first[0] + 2}
    floor, *others = stock_floors(case, numerics, stored)
    readings = Readings(bench, floor)
    readings.take(others)
    for view in readings.contradicted:
        if matching.by.pop(view, None):
            matching.unmatched[view.label] = state("unmatched.contradicted")
    failures: list[str] = []
    faults = [
        one for one in _faults(case, readings, not matching.by, explains, failures) if matching.by or one.explained
    ]
    return Inspection(readings, matching, faults, stored, failures)


def _numerics(claimed: Numerics, activations: Mapping[str, Tensor]) -> tuple[Numerics, torch.dtype | None]:
    """The numerics to judge in, and the dtype that all tensors were saved in, if that is coarser than live claims."""
    for dtype in (torch.bfloat16, torch.float16):
        floats = (tensor for tensor in activations.values() if tensor.is_floating_point())
        coarser = torch.finfo(dtype).eps > torch.finfo(claimed.compute).eps
        if activations and coarser and all(x.to(dtype).to(x.dtype).nan_to_num().equal(x.nan_to_num()) for x in floats):
            return Numerics(dtype, dtype), dtype
    return claimed, None


def _cut_to_prompt(bench: Bench, matching: Matching) -> None:
    for view, site in list(bench.placed.items()):
        rows = range(view.rows.start, min(view.rows.stop, bench.prompt))
        if rows != view.rows:
            cut = replace(view, rows=rows, read=lambda view=view, rows=rows: view.read()[: len(rows)])  # type: ignore[misc]
            by, _ = matching.by.pop(view), bench.placed.pop(view)
            if rows:
                bench.placed[cut], matching.by[cut] = site, by
            else:
                matching.unmatched[view.label] = state("unmatched.decoded")


def stock_floors(case: Case, numerics: Numerics, stored: torch.dtype | None) -> Iterator[Runner]:
    """The floor, and then the other stock roundings. In 16 bits the first sums in the FP32 kernel, which is faster."""
    reference, in_fp32 = case.reference, case.cell.floor_precision == "fp32"
    first = reference.floor_model(None if in_fp32 else "summing")
    yield Runner(first, stored)
    if kernel := other_kernel(first):
        yield Runner(reference.floor_model(kernel), stored)
    if not in_fp32 and not stored:
        yield Runner(first, numerics.compute)
    elif not stored:
        yield Runner(with_running_attention(reference.weights.resummed("fp32", case.cell.reference_device, "eager")))


def _faults(case: Case, readings: Readings, from_cache: bool, explains: bool, failures: list[str]) -> Iterator[Fault]:
    layout, searched = readings.bench.layout, Counter[str]()
    fitting: list[Fit] = []
    for conviction in convict(readings)[: 1 if from_cache else None]:
        evidence, site = Convicted(readings, conviction), conviction.site
        role, explained = layout.role(site.name), again(evidence, fitting)
        if explains and not explained and searched[role] < _SEARCHES and searched.total() < 3 * _SEARCHES:
            searched[role] += 1
            fitting += (explained := explain(case, evidence, from_cache, failures))
        ratio, finer = readings.by_site[site].ratio, [] if explained else narrowing(readings, conviction)
        yield Fault(conviction, ratio, extent(readings, site), explained, finer)
