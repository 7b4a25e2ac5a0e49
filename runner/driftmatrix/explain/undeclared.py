"""The `quant` key that accepts a quantization which a search has confirmed."""

import math
from dataclasses import replace

from driftmatrix.explain.case import Case
from driftmatrix.explain.diagnosis import Diagnosis
from driftmatrix.judge.judgement import judge
from driftmatrix.models.quantized.emulation import WeightGrid
from driftmatrix.plan.names import Rounding
from driftmatrix.plan.quant_options import KV_FORMATS
from driftmatrix.statement import Statement, state
from driftmatrix.trace import Trace

_VALUES = {"kv": KV_FORMATS, "weights": ("int8", "fp8", "int4:g32")}
_LEAST = 0.4
"""An error under this share of a quantization's floor is too small to come from that quantization."""


def undeclared(case: Case, cause: Diagnosis) -> Statement | None:
    """Unless the cause was confirmed for the whole model, a key is offered only if it would let this request pass."""
    key, grid = {"kv_quantized": "kv", "weight_quantized": "weights"}.get(cause.name), cause.parameters.get("grid")
    if not key or getattr(case.reference.weights.claim, key) or not case.judgement.by_size:
        return None
    if declared := cause.parameters.get("declared"):
        return state("note.undeclared", key=f"quant.{key}={declared}")
    named = [value for value in _VALUES[key] if grid and grid.lower().replace(" ", "_") in value]
    fits = _fitting(case, key, named) or _fitting(case, key, [one for one in _VALUES[key] if one not in named])
    nearest = min(fits, key=lambda value: abs(math.log(fits[value])), default=None)
    return state("note.undeclared", key=f"quant.{key}={nearest}") if nearest else None


def _fitting(case: Case, key: str, values: list[str]) -> dict[str, float]:
    return {value: ratio for value in values if (ratio := _ratio(case, key, value))}


def _ratio(case: Case, key: str, value: str) -> float | None:
    """Live's error over the floor that this key would give, if that is no drift and is of the floor's size."""
    declared = {key: WeightGrid.of(value) if key == "weights" else value}
    reference = case.reference.under(replace(case.reference.weights.claim, **declared))  # type: ignore[arg-type]
    assert case.live.tokens
    try:
        # In 16 bits the FP32 kernel is the faster one, and any stock rounding will do beside a quantization.
        way: Rounding | None = None if case.cell.floor_precision == "fp32" else "summing"
        yardstick = reference.yardstick(case.request, case.live.tokens, Trace(None), way)
    finally:
        reference.weights.forget_claim()
    judgement = judge(case.request, case.live, Trace(None), yardstick)
    overall = [ratio.ratio for ratio in judgement.ratios if ratio.name in ("layer", "logits")]
    fits = overall and all(ratio.within for ratio in judgement.ratios) and max(overall) > _LEAST
    return overall[0] if fits and overall[0] else None
