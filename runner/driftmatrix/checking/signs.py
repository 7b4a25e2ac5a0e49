"""What the check of a cell showed of live's precision, apart from its verdict."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median

import torch

from driftmatrix.checking.result import CellResult
from driftmatrix.explain.case import Case
from driftmatrix.explain.operators import Inspection
from driftmatrix.explain.places import place_of
from driftmatrix.judge.bounds import BOUNDS
from driftmatrix.judge.fineness import grid_of, level_of
from driftmatrix.models.numerics import NUMERICS
from driftmatrix.plan.names import PRECISIONS, Precision


@dataclass
class Signs:
    prove_the_precision: bool = False
    """Live is wrong in one place, and whole layers show that it otherwise computes as finely as it was judged."""
    _parts: list[float] = field(default_factory=list)
    """The error in parts of live that no fault has reached, in times the floor."""

    def see_cache(self, case: Case) -> None:
        if not (slots := case.judgement.slots):
            return
        slots, layers = slots.span(0, len(case.request.ids)), slots.size.flatten(1).any(1).nonzero().flatten()
        if not len(layers):
            return
        first = slots.by_head(case.yardstick.experts)[layers[:2]].flatten(1).amax(1).tolist()
        self._parts.append(first[0])
        # The second layer's K and V are made from all that the first computed.
        # FP16 is too near BF16 for this: llama.cpp's healthy F16 cache can reach BF16's error in its later layers.
        is_fine = case.yardstick.numerics.in_fp32 and max(first) <= BOUNDS["layer"]
        self.prove_the_precision |= is_fine and case.judgement.verdict == "drift" and bool(slots.off_tensors.any())

    def see_modules(self, case: Case, inspection: Inspection) -> None:
        readings, layout = inspection.readings, inspection.readings.bench.layout
        if not (inspection.matching.by and readings.by_site) or inspection.stored:
            return
        self._parts.append(median(reading.typical for reading in readings.by_site.values()))
        paths = [fault.path for fault in inspection.faults]
        wrong = {fault.conviction.site for fault in inspection.faults}
        grid = grid_of(view.read() for view, site in readings.bench.placed.items() if site in wrong)
        if not (paths and all(paths)) or (grid or "fp32") != case.cell.precision:
            return
        right: defaultdict[int, list[bool]] = defaultdict(list)
        for site, reading in readings.by_site.items():
            right[site.layer].append(not reading.off)
        clean = {layer for layer in range(layout.layers) if right[layer] and all(right[layer])}
        # No engine narrows just one of its linear layers or norms, but many narrow their attention.
        is_single = len(set(map(layout.role, paths))) == 1 and place_of(case, paths[0]).kind not in (
            "attention",
            "other",
        )
        self.prove_the_precision |= is_single or any(layer + 1 in clean for layer in clean)

    def finer_than(self, precision: Precision, result: CellResult) -> Precision | None:
        """The finer precision that a part of live suggests, or its error apart from a fault that was named."""
        cause = result.leader.decision.cause
        left = cause.parameters.get("ratio") if cause and cause.is_named else None
        unit = torch.finfo(NUMERICS[precision].compute).eps / torch.finfo(torch.bfloat16).eps
        level = level_of(unit * min([*self._parts, *([] if left is None else [left])], default=1 / unit))
        return level if PRECISIONS.index(level) > PRECISIONS.index(precision) else None
